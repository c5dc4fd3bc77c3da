//! The HTTP server: OpenAI's completion routes over one engine.

mod body;
mod constraint;
mod error;
mod fields;
mod logprobs;
mod reply;
mod routes;
mod sampling;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use hone_engine::Engine;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("port {0} is already in use; stop what is listening there, or choose another with --port")]
    PortInUse(u16),
    #[error("cannot listen on port {port}: {source}; choose another with --port")]
    Listen { port: u16, source: std::io::Error },
    #[error("the server failed: {0}")]
    Serve(#[from] std::io::Error),
}

/// A loopback port, taken before a model is loaded so that a clash shows at once.
pub struct Server {
    listener: TcpListener,
}

impl Server {
    /// Port 0 takes any free one.
    pub fn bind(port: u16) -> Result<Self, Error> {
        match TcpListener::bind((Ipv4Addr::LOCALHOST, port)) {
            Ok(listener) => Ok(Self { listener }),
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => Err(Error::PortInUse(port)),
            Err(source) => Err(Error::Listen { port, source }),
        }
    }

    pub fn address(&self) -> Result<SocketAddr, Error> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves until the process ends. Requests may call the model by any of `names`; the first is the one listed.
    pub fn run(self, engine: Engine, names: Vec<String>) -> Result<(), Error> {
        use axum::serve::ListenerExt;
        self.listener.set_nonblocking(true)?;
        // One thread is plenty for HTTP, and leaves the cores to the model. Memory is set aside for one more to tokenize.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build()?;
        Ok(runtime.block_on(async {
            // Without this, each streamed token would wait for the last one's acknowledgement.
            let listener =
                tokio::net::TcpListener::from_std(self.listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
            axum::serve(listener, routes::router(engine, names)).await
        })?)
    }
}
