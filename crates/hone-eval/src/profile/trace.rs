//! A profile in the Trace Event format, which Perfetto and Chrome open: one track for each run, with ops inside steps.

use std::ops::Range;
use std::time::Instant;

use serde_json::{Value, json};

use super::{FORMAT_VERSION, Profile};

impl Profile {
    pub fn to_trace(&self) -> String {
        let name = |kind: &str, track: usize, name: &str| json!({"ph": "M", "name": kind, "pid": 1, "tid": track, "args": {"name": name}});
        let mut events = vec![name("process_name", 0, &self.model)];
        for (track, run) in (2..).zip(&self.runs) {
            events.push(name(
                "thread_name",
                track,
                &(run.workload.to_owned() + if run.fusion { "" } else { " unfused" }),
            ));
            let Some(origin) = run.steps.iter().flatten().next().map(|(_, time)| time.start) else { continue };
            // Whole microseconds, rounded from one origin, keep every op inside its step.
            let slice = |name: &str, time: Range<Instant>| -> Value {
                let [start, end] = [time.start, time.end].map(|at| (at - origin).as_micros() as u64);
                json!({"ph": "X", "name": name, "pid": 1, "tid": track, "ts": start, "dur": end - start})
            };
            for (index, step) in run.steps.iter().enumerate() {
                let (Some((_, first)), Some((_, last))) = (step.first(), step.last()) else { continue };
                events.push(slice(&format!("step {index}"), first.start..last.end));
                events.extend(step.iter().map(|(name, time)| slice(name, time.clone())));
            }
        }
        json!({"traceEvents": events, "otherData": {"format_version": FORMAT_VERSION, "machine": self.machine}})
            .to_string()
    }
}
