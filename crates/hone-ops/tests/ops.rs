//! Batching, tensors and configs. Whole models are tested through Triton's own client.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use hone_ops::*;
use serde_json::json;

#[derive(Clone, Copy, Debug)]
struct Job {
    id: usize,
    size: usize,
    kind: u8,
}

impl Work for Job {
    type Output = usize;

    fn size(&self) -> usize {
        self.size
    }

    fn can_join(&self, other: &Self) -> bool {
        self.kind == other.kind
    }
}

const FAILS: usize = 13;
const PANICS: usize = 21;

type Batches = Arc<Mutex<Vec<Vec<Job>>>>;

fn batcher(policy: BatchPolicy, instances: usize) -> (Batcher<Job>, Batches) {
    let batches = Batches::default();
    let seen = Arc::clone(&batches);
    let instance = move |batch: &[Job]| {
        seen.lock().unwrap().push(batch.to_vec());
        if batch.iter().any(|job| job.id == PANICS) {
            std::panic::resume_unwind(Box::new(()));
        }
        batch.iter().map(|job| if job.id == FAILS { Err(Error::Failed("no".into())) } else { Ok(job.id) }).collect()
    };
    (Batcher::start(policy, Arc::default(), vec![instance; instances]).unwrap(), batches)
}

fn jobs(ids: std::ops::Range<usize>) -> Vec<Job> {
    ids.map(|id| Job { id, size: 1, kind: 0 }).collect()
}

#[tokio::test]
async fn every_job_gets_its_own_result_whatever_fails_beside_it() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..40 {
        let (most_size, preferred_sizes) = (rng.usize(..12), Vec::from_iter(rng.bool().then_some(4)));
        let policy = BatchPolicy {
            preferred_sizes,
            most_delay: Duration::from_micros(rng.u64(..800)),
            ..BatchPolicy::eager(most_size)
        };
        let (batcher, batches) = batcher(policy, rng.usize(1..4));
        let results =
            join_all((0..50).map(|id| batcher.run(vec![Job { id, size: rng.usize(1..5), kind: rng.u8(..2) }]))).await;
        for (id, result) in results.into_iter().enumerate() {
            assert_eq!(result.ok().map(|done| done[0].output), (![FAILS, PANICS].contains(&id)).then_some(id));
        }
        for batch in batches.lock().unwrap().iter().filter(|batch| batch.len() > 1) {
            assert!(
                batch.iter().map(Work::size).sum::<usize>() <= most_size
                    && batch.iter().all(|job| job.can_join(&batch[0]))
            );
        }
    }
}

#[tokio::test]
async fn a_batch_waits_for_a_preferred_size_and_not_for_those_who_left() {
    let policy = BatchPolicy {
        preferred_sizes: vec![2, 3],
        most_delay: Duration::from_secs(600),
        most_waiting: 4,
        ..BatchPolicy::eager(8)
    };
    let (batcher, batches) = batcher(policy, 1);
    assert!(batcher.run(jobs(0..1)).now_or_never().is_none());
    let mut patient = Box::pin(batcher.run(jobs(1..2)));
    assert!((&mut patient).now_or_never().is_none());
    assert!(matches!(batcher.run(jobs(2..6)).await, Err(Error::Overloaded(_))));
    batcher.run(jobs(6..8)).await.unwrap();
    assert_eq!(batches.lock().unwrap().concat().iter().map(|job| job.id).collect::<Vec<_>>(), [1, 6, 7]);

    let policy = BatchPolicy {
        most_delay: Duration::from_secs(600),
        timeout: Some(Duration::from_millis(5)),
        ..BatchPolicy::eager(8)
    };
    assert!(self::batcher(policy, 1).0.run(jobs(0..1)).await.err().unwrap().to_string().contains("timed out"));
}

#[test]
fn a_type_holds_exactly_its_range_and_bytes_must_match_the_shape() {
    let tensor = |name, data| Tensor::of_json("x", DataType::named(name).unwrap(), vec![2], &data);
    for (name, ends, beyond) in [
        ("BOOL", json!([false, true]), json!([0, 2])),
        ("UINT8", json!([0, 255]), json!([0, 256])),
        ("INT16", json!([-32768, 32767]), json!([-32769, 0])),
        ("INT32", json!([i32::MIN, i32::MAX]), json!([0.5, 0])),
        ("INT64", json!([i64::MIN, i64::MAX]), json!([0, u64::MAX])),
        ("UINT64", json!([0, u64::MAX]), json!([-1, 0])),
        ("FP16", json!([-65504.0, 0.5]), json!([70000, 0])),
        ("FP32", json!([-1.5, 2f64.powi(127)]), json!([1e39, 0])),
        ("BYTES", json!(["", "語"]), json!(["a", 1])),
    ] {
        assert_eq!(json!(tensor(name, ends.clone()).unwrap().to_json().unwrap()), ends);
        assert!(tensor(name, beyond).is_err() && tensor(name, json!([ends[0]])).is_err(), "{name}");
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let shape: Vec<_> = (0..rng.usize(..4)).map(|_| [0, 1, 2, usize::MAX][rng.usize(..4)]).collect();
        let bytes = (0..rng.usize(..14)).map(|_| [0, 0, 0, 1, 255][rng.usize(..5)]).collect();
        if let Ok(tensor) = Tensor::new("x", [DataType::Bytes, DataType::I16][rng.usize(..2)], shape.clone(), bytes) {
            assert!(tensor.to_json().ok().is_none_or(|elements| elements.len() == shape.iter().product::<usize>()));
            assert!(tensor.classes(2, rng.bool(), &[]).is_ok() || tensor.scalars().count() == 0);
        }
    }
}

#[test]
fn a_repository_gives_the_versions_of_its_policy_or_names_what_is_wrong() {
    let folder = tempfile::tempdir().unwrap();
    for version in ["1", "2", "10", "03", "notes"] {
        std::fs::create_dir_all(folder.path().join("m").join(version)).unwrap();
        std::fs::write(folder.path().join("m").join(version).join("model.onnx"), "").unwrap();
    }
    let repository = Repository::open(folder.path()).unwrap();
    let read = |config: &str| {
        std::fs::write(folder.path().join("m/config.pbtxt"), config).unwrap();
        let entry = repository.read("m", None)?;
        entry.config.signature(&entry.folder)?;
        entry.config.batch_policy(entry.config.max_batch())?;
        Ok::<Vec<_>, Error>(entry.versions.iter().map(|(version, _)| *version).collect())
    };
    assert_eq!(read("\u{feff}# Saved on Windows\r\nname: \"m\"\r\n").unwrap(), [10]);
    assert_eq!(read("input # It's [\n[{ name: \"a\\\" b[\" data_type: TYPE_BOOL dims: [1] }]").unwrap(), [10]);
    assert_eq!(read("version_policy: { all { }}").unwrap(), [1, 2, 10]);
    assert_eq!(read("version_policy { latest { num_versions: 2 } }").unwrap(), [2, 10]);
    assert_eq!(read("version_policy { specific { versions: [10, 1] } }").unwrap(), [1, 10]);
    for (config, cause) in [
        ("version_policy { specific { versions: 3 } }", "version 3"),
        ("name: 'other'", "not that of its folder"),
        ("backend: 'python'", "\"python\""),
        ("name: 'm'\ninput [{\n is_shape_tensor: true\n}]\n", "on line 3"),
        ("response_cache { enable: true }", "response_cache"),
        ("max_batch_size: 4 dynamic_batching { priority_levels: 2 }", "priority_levels"),
        ("max_batch_size: 4 dynamic_batching { preferred_batch_size: 5 }", "preferred_batch_size"),
        ("dynamic_batching { }", "max_batch_size"),
        ("instance_group { kind: KIND_GPU }", "KIND_GPU"),
        ("default_model_filename: '../../m/1/model.onnx'", "not a plain name"),
        ("output { name: 'y' data_type: TYPE_FP32 dims: 1 label_filename: '/labels' }", "not a plain name"),
        ("input { name: 'x' dims: 1 }", "data_type"),
        ("input { name: 'x' data_type: TYPE_FP32 dims: 4 reshape { shape: 3 } }", "another size"),
        ("input [ {", "malformed"),
    ] {
        let error = read(config).unwrap_err().to_string();
        assert!(error.contains(cause), "{config}: {error}");
    }
    assert!(["..", "../m", "m/1", "", "."].iter().all(|name| repository.read(name, None).is_err()));
}
