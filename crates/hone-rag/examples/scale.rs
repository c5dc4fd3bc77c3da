//! Times searches over many synthetic chunks, beside one pass over as many bytes at the speed of memory.
//!
//! Usage: `scale KB [CHUNKS]`. Words follow Zipf's law, and vectors are random, so no model's time is in the figures.

#![allow(clippy::print_stdout)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use hone_cpu::Cpu;
use hone_eval::load::Percentiles;
use hone_rag::documents::InProcess;
use hone_rag::{Embedder, Indexing, Query, Result, Scope, Searcher, Store};

const WIDTH: usize = 384;
const VOCABULARY: f64 = 100_000.0;
const CHUNK_WORDS: usize = 120;
const QUERY_WORDS: usize = 10;
const QUERIES: usize = 300;

struct Synthetic;

impl Embedder for Synthetic {
    fn name(&self) -> &str {
        "synthetic"
    }

    fn room(&self) -> Result<usize> {
        Ok(256)
    }

    fn token_ends(&self, text: &str) -> Result<Vec<usize>> {
        Ok(text.match_indices(' ').map(|own| own.0).chain([text.len()]).collect())
    }

    fn passages(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        texts.iter().map(|text| self.query(text)).collect()
    }

    fn query(&self, text: &str) -> Result<Vec<f32>> {
        let mut hasher = DefaultHasher::new();
        text.hash(&mut hasher);
        let (mut rng, size) = (fastrand::Rng::with_seed(hasher.finish()), (WIDTH as f32).sqrt().recip());
        Ok((0..WIDTH).map(|_| if rng.bool() { size } else { -size }).collect())
    }
}

fn words(rng: &mut fastrand::Rng, count: usize) -> String {
    Vec::from_iter((0..count).map(|_| format!("w{}", VOCABULARY.powf(rng.f64()) as usize))).join(" ")
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let store = Store::at(arguments.next().ok_or("usage: scale KB [CHUNKS]")?.as_ref())?;
    let chunks: usize = arguments.next().map_or(Ok(100_000), |own| own.parse())?;
    let (mut rng, mut file) = (fastrand::Rng::with_seed(1), tempfile::Builder::new().suffix(".jsonl").tempfile()?);
    let rows =
        (0..chunks).map(|id| serde_json::json!({"id": id, "part": id % 10, "text": words(&mut rng, CHUNK_WORDS)}));
    file.write_all(String::from_iter(rows.map(|row| format!("{row}\n"))).as_bytes())?;
    let (indexing, began) =
        (Indexing { paths: vec![file.path().into()], prunes: true, ..Indexing::default() }, Instant::now());
    let changes = hone_rag::update(&store, &indexing, &Synthetic, &mut InProcess, &hone_io::Quiet)?;
    println!("{} chunks indexed in {:.1} s", changes.chunks, began.elapsed().as_secs_f64());

    let (host, began) = (Arc::new(Cpu::new(std::thread::available_parallelism()?.get())?), Instant::now());
    let searcher = Searcher::open(store, Box::new(Synthetic), None, Arc::clone(&host))?;
    println!("opened in {:.2} s", began.elapsed().as_secs_f64());
    let (bytes, speed) = ((chunks * WIDTH * 4) as f64, host.kernels().ceilings(1 << 30).bytes_read);
    println!("one pass over the vectors at {:.1} GB/s: {:.2} ms", speed / 1e9, 1e3 * bytes / speed);
    let tenth = Scope { filters: vec![("part".into(), "3".into())], ..Scope::default() };
    for (title, scope) in [("all chunks", Scope::default()), ("a tenth, by a filter", tenth)] {
        let search = |_| Ok(searcher.stages(&Query::new(&words(&mut rng, QUERY_WORDS), &scope, 20), false)?.0);
        let runs = (0..QUERIES).map(search).collect::<Result<Vec<_>>>()?;
        println!("{title}:");
        for name in runs[0].iter().map(|stage| stage.name).chain(["whole"]) {
            let time = |run: &Vec<hone_rag::Stage>| {
                run.iter()
                    .filter(|own| name == "whole" || own.name == name)
                    .map(|own| 1e3 * own.time.as_secs_f64())
                    .sum()
            };
            let times = Percentiles::of(runs.iter().map(time)).ok_or("nothing ran")?;
            println!("  {name:10} p50 {:7.2} ms, p95 {:7.2} ms", times.p50, times.p95);
        }
    }
    Ok(())
}
