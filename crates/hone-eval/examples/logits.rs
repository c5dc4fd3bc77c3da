//! `logits MODEL KV_TYPE`: reads a JSON list of token windows from stdin, and writes the logits of every token to
//! stdout as little-endian f32. `benchmarks/gguf_kl.py` scores them beside llama.cpp's.

use std::error::Error;
use std::io::Write;
use std::sync::Arc;

use hone_engine::{LoadOptions, Model};
use hone_graph::{Batch, Device, KvType, PAGE_TOKENS};
use hone_models::Checkpoint;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, path, kv_type] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: logits MODEL KV_TYPE".into());
    };
    let kv_type = KvType::ALL.into_iter().find(|known| known.name() == kv_type).ok_or("no such KV type")?;
    let device: Arc<dyn Device> = Arc::new(hone_cpu::Cpu::new(hone_io::machine::default_threads())?);
    let options = LoadOptions { kv_type, ..LoadOptions::default() };
    let mut model = Model::load(&Checkpoint::open_path(path.as_ref())?, &device, options)?;
    for window in serde_json::from_reader::<_, Vec<Vec<u32>>>(std::io::stdin())? {
        let mut batch = Batch::default();
        batch.push(&window, 0, (0..window.len().div_ceil(PAGE_TOKENS) as u32).collect(), window.len());
        let logits = device.download(&model.run(&batch, &[])?[0])?;
        std::io::stdout().write_all(&logits.iter().flat_map(|logit| logit.to_le_bytes()).collect::<Vec<_>>())?;
    }
    Ok(std::io::stdout().flush()?)
}
