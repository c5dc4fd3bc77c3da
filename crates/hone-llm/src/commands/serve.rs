use std::sync::Arc;

use hone_engine::{Engine, EngineOptions, Limits};
use hone_graph::Device;
use hone_io::bytes_text;
use hone_models::Checkpoint;
use hone_server::Server;

use crate::Result;
use crate::options::{DeviceArgs, EngineArgs, ModelArg};
use crate::terminal::say;

pub const DEFAULT_PORT: u16 = 8000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The port on 127.0.0.1; 0 takes any free one
    #[arg(long, value_name = "N", default_value_t = DEFAULT_PORT)]
    port: u16,
    /// The most prompt tokens in a step that other streams wait for; fewer makes streams smoother and prompts slower
    #[arg(long, value_name = "N", default_value_t = Limits::PROMPT_TOKENS_BESIDE_STREAMS as u16)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=4096))]
    prefill_chunk: u16,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result {
    let server = Server::bind(args.port)?;
    let device: Arc<dyn Device> = args.device.start()?;
    let options = EngineOptions { prompt_tokens_beside_streams: args.prefill_chunk.into(), ..args.engine.options() };
    let typed_name = args.model.model.to_string_lossy().into_owned();
    serve(
        server,
        args.engine.precision.apply(args.model.open()?)?,
        args.engine.open_draft()?,
        vec![typed_name],
        &device,
        options,
    )
}

/// Requests may also call the model by any of `other_names`.
pub fn serve(
    server: Server,
    checkpoint: Checkpoint,
    draft: Option<Checkpoint>,
    other_names: Vec<String>,
    device: &Arc<dyn Device>,
    options: EngineOptions,
) -> Result {
    let names = [vec![checkpoint.name.clone(), format!("{}.gguf", checkpoint.name)], other_names].concat();
    let drafted = draft.as_ref().map_or(String::new(), |draft| format!(" and drafts from {}", draft.name));
    let engine = Engine::load(checkpoint, draft, device, options)?;
    let (address, Limits { context, running, .. }, memory) = (server.address()?, engine.limits(), engine.memory());
    let [limit, weights, working, cache] =
        [memory.limit, memory.weights, memory.working, memory.kv_bytes()].map(bytes_text);
    let (tokens, kv_type) = (memory.kv_tokens(), options.load.kv_type.name());
    say(format_args!(
        "Memory: at most {limit}, with {weights} for weights, {working} to work in and {cache} for the KV cache"
    ));
    if memory.states > 0 {
        let each = bytes_text(memory.state_bytes);
        say(format_args!(
            "Its recurrent layers have room for {} states of {each}, for requests and cached prefixes",
            memory.states
        ));
    }
    say(format_args!(
        "The cache holds {tokens} tokens as {kv_type}: {} full context(s), or up to {running} shorter requests at once; more wait",
        running.min(tokens / context)
    ));
    say(format_args!(
        "Serving {} at http://{address}/v1 on {}, with a context of {context}{drafted}",
        names[0],
        device.describe()
    ));
    Ok(server.run(engine, names)?)
}
