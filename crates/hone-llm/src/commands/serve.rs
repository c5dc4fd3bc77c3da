use std::sync::Arc;

use hone_engine::Engine;
use hone_graph::Device;
use hone_models::Checkpoint;
use hone_server::Server;

use crate::Result;
use crate::options::{DeviceArgs, ModelArg};
use crate::terminal::say;

pub const DEFAULT_PORT: u16 = 8000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The port on 127.0.0.1; 0 takes any free one
    #[arg(long, value_name = "N", default_value_t = DEFAULT_PORT)]
    port: u16,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result {
    let server = Server::bind(args.port)?;
    let device: Arc<dyn Device> = args.device.start()?;
    serve(server, args.model.open()?, vec![args.model.model.to_string_lossy().into_owned()], &device)
}

/// Requests may also call the model by any of `other_names`.
pub fn serve(server: Server, checkpoint: Checkpoint, other_names: Vec<String>, device: &Arc<dyn Device>) -> Result {
    let names = [vec![checkpoint.name.clone(), format!("{}.gguf", checkpoint.name)], other_names].concat();
    let engine = Engine::load(checkpoint, device)?;
    let (address, context) = (server.address()?, engine.limits().context);
    say(format_args!(
        "Serving {} at http://{address}/v1 on {}, with a context of {context}",
        names[0],
        device.describe()
    ));
    Ok(server.run(engine, names)?)
}
