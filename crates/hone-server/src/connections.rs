//! Accepts connections, drops those that stall, and drains them at the end.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use futures_util::future::select_all;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Sleep, sleep, timeout};
use tower::ServiceExt;

use crate::Error;
use crate::app::{App, Phase};
use crate::body::watched;
use crate::gate::Peer;

/// Beyond the requests that may be unfinished. Further connections wait in the system's backlog.
const SPARE_CONNECTIONS: usize = 1024;
const MAX_HEAD_BYTES: usize = 64 << 10;

pub(crate) async fn serve(listeners: Vec<std::net::TcpListener>, app: &Arc<App>) -> Result<(), Error> {
    let adopt =
        |listener: std::net::TcpListener| listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener));
    let listeners = listeners.into_iter().map(adopt).collect::<io::Result<Vec<_>>>()?;
    let (router, most) = (crate::routes::router(app), app.options.max_queue + SPARE_CONNECTIONS);
    let (slots, mut signals) = (Arc::new(Semaphore::new(most)), Signals::new()?);
    let accept = async {
        while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
            match select_all(listeners.iter().map(|listener| Box::pin(listener.accept()))).await.0 {
                Ok((stream, peer)) => {
                    let connection = connection(stream, peer.ip(), router.clone(), Arc::clone(app));
                    tokio::spawn(async move { (connection.await, slot) });
                }
                // Most likely no file descriptor is free, until another connection ends.
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
        }
    };
    tokio::select! {
        () = accept => {}
        () = signals.next() => {}
    }
    drop(listeners);
    if app.phase.send_replace(Phase::Draining) == Phase::Loading {
        return Ok(());
    }
    let unfinished = || app.options.max_queue - app.places.available_permits();
    tracing::info!(unfinished = unfinished(), "draining; a second signal stops at once");
    tokio::select! {
        _ = timeout(app.options.drain_timeout, slots.acquire_many(most as u32)) => {}
        () = signals.next() => {}
    }
    match unfinished() {
        0 => Ok(()),
        count => Err(io::Error::other(format!("it stopped with {count} request(s) unfinished")).into()),
    }
}

async fn connection(stream: TcpStream, peer: IpAddr, router: Router, app: Arc<App>) {
    // Without this, each streamed token would wait for the last one's acknowledgement.
    stream.set_nodelay(true).ok();
    let (patience, requests) = (app.options.client_timeout, watch::Sender::new(0));
    let service = hyper::service::service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(Peer(peer));
        let (open, answer) = (OpenRequest::new(requests.clone()), router.clone().oneshot(request));
        async move { Ok::<_, Infallible>(answer.await?.map(|body| watched(body, move |_| drop(open)))) }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MAX_HEAD_BYTES);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(patience).keep_alive_timeout(patience);
    let mut connection =
        pin!(builder.serve_connection(TokioIo::new(Impatient { stream, patience, stalled: None }), service));
    tokio::select! {
        _ = connection.as_mut() => return,
        () = idle_for(patience, &requests) => {}
        () = app.reaches(Phase::Draining) => {}
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = idle_for(patience.min(Duration::from_secs(2)), &requests) => {}
    }
}

/// Time without a whole head of a request counts as idle, however many bytes trickle in.
async fn idle_for(time: Duration, requests: &watch::Sender<usize>) {
    let mut requests = requests.subscribe();
    while requests.wait_for(|&count| count == 0).await.is_ok() && timeout(time, requests.changed()).await.is_ok() {}
}

struct OpenRequest(watch::Sender<usize>);

impl OpenRequest {
    fn new(requests: watch::Sender<usize>) -> Self {
        requests.send_modify(|count| *count += 1);
        Self(requests)
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// Fails a write that the client has made no room for in time.
struct Impatient {
    stream: TcpStream,
    patience: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Impatient {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Impatient {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { stream, patience, stalled } = &mut *self;
        let written = Pin::new(stream).poll_write(context, bytes);
        if written.is_ready() {
            *stalled = None;
            return written;
        }
        let deadline = stalled.get_or_insert_with(|| Box::pin(sleep(*patience)));
        deadline.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// Ctrl-C, and SIGTERM where there is one.
struct Signals {
    #[cfg(unix)]
    both: [tokio::signal::unix::Signal; 2],
}

impl Signals {
    #[cfg(unix)]
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { both: [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?] })
    }

    #[cfg(unix)]
    async fn next(&mut self) {
        select_all(self.both.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }

    #[cfg(not(unix))]
    fn new() -> io::Result<Self> {
        Ok(Self {})
    }

    #[cfg(not(unix))]
    async fn next(&mut self) {
        tokio::signal::ctrl_c().await.ok();
    }
}
