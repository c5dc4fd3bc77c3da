//! Where the last hour's time and errors went, step by step, with its spikes and the releases beside them.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use axum::Json;
use axum::extract::Query;
use serde_json::{Value, json};

use crate::call::{Call, Caller, Record};
use crate::error::Result;
use crate::lock;

/// A model that does not generate has only prefill. The last has reading, tokenizing and another server's time.
const PARTS: [&str; 6] = ["queue", "prefill", "decode", "rails", "retrieval", "other"];
const STEP_SECONDS: u64 = 2;
const KEPT_SECONDS: u64 = 3600;
/// Calm requests before anything can be a spike, and requests or errors in one.
const FEWEST: [u32; 2] = [10, 3];
/// A spike's mean is over so many times the calm one, and over it by so many seconds.
const SLOW: [f64; 2] = [2.0, 0.05];
/// The seconds without a request after which a spike is another one.
const LONGEST_LULL: u64 = 30;
const FAILING_SHARE: f64 = 0.05;
/// How long before a spike, and after it, a release is shown beside it.
const NEAR_SECONDS: [u64; 2] = [300, 60];

#[derive(Clone, Copy, Debug, Default)]
struct Span {
    start: u64,
    end: u64,
    requests: u32,
    seconds: [f64; PARTS.len()],
    errors: [u32; PARTS.len()],
}

/// By model. Requests that were turned away before they named one have the empty name.
#[derive(Default)]
pub(crate) struct Timeline(Mutex<HashMap<String, VecDeque<Span>>>);

fn place_of(part: &str) -> usize {
    let part = if part == "compute" { "prefill" } else { part };
    PARTS.iter().position(|own| *own == part).unwrap_or(PARTS.len() - 1)
}

impl Span {
    fn add(&mut self, other: &Self) {
        (self.end, self.requests) = (other.end, self.requests + other.requests);
        (0..PARTS.len()).for_each(|at| {
            (self.seconds[at], self.errors[at]) =
                (self.seconds[at] + other.seconds[at], self.errors[at] + other.errors[at])
        });
    }

    fn means(&self) -> [f64; PARTS.len()] {
        self.seconds.map(|own| own / f64::from(self.requests.max(1)))
    }

    fn is_slow(&self, calm: &Self) -> bool {
        let [own, usual] = [self, calm].map(|own| own.means().iter().sum::<f64>());
        calm.requests >= FEWEST[0] && own > (usual * SLOW[0]).max(usual + SLOW[1])
    }

    fn is_failing(&self) -> bool {
        f64::from(self.errors.iter().sum::<u32>()) > FAILING_SHARE * f64::from(self.requests)
    }

    fn to_json(self) -> Value {
        let named = |values: [Value; PARTS.len()]| Value::from_iter(PARTS.into_iter().zip(values));
        let (seconds, errors) = (named(self.means().map(Value::from)), named(self.errors.map(Value::from)));
        json!({"start": self.start, "end": self.end, "requests": self.requests, "seconds": seconds, "errors": errors})
    }
}

impl Timeline {
    pub(crate) fn note(&self, call: &Call, record: &Record) {
        let (status, start) = (record.status(), crate::unix_time() / STEP_SECONDS * STEP_SECONDS);
        let failed_in = match status {
            _ if record.has_failed_rail => Some("rails"),
            429 => Some("queue"),
            500.. if record.error.as_ref().is_some_and(|own| own.code == Some("index_unavailable")) => {
                Some("retrieval")
            }
            500.. => {
                Some(record.phases.last().map(|own| own.0).filter(|own| PARTS[..3].contains(own)).unwrap_or("other"))
            }
            _ => None,
        };
        if failed_in.is_none() && (status >= 400 || record.model.is_none()) {
            return;
        }
        let mut own = Span { start, end: start + STEP_SECONDS, requests: 1, ..Span::default() };
        record
            .phases
            .iter()
            .for_each(|(name, times)| own.seconds[place_of(name)] += (times.end - times.start).as_secs_f64());
        // Those on the output run between the tokens, and have no phase.
        own.seconds[place_of("rails")] = record.rail_seconds;
        own.seconds[place_of("other")] =
            (call.started.elapsed().as_secs_f64() - own.seconds.iter().sum::<f64>()).max(0.0);
        failed_in.into_iter().for_each(|part| own.errors[place_of(part)] = 1);
        let mut all = lock(&self.0);
        let steps = all.entry(record.model.clone().unwrap_or_default()).or_default();
        steps.drain(..steps.partition_point(|step| step.end + KEPT_SECONDS < start));
        match steps.back_mut().filter(|last| last.start >= start) {
            Some(last) => last.add(&own),
            None => steps.push_back(own),
        }
    }

    fn steps(&self, model: &str) -> Vec<Span> {
        let (all, now) = (lock(&self.0), crate::unix_time());
        let own = [model, ""].into_iter().filter_map(|name| all.get(name)).flatten();
        let mut steps = Vec::from_iter(own.filter(|step| step.end + KEPT_SECONDS >= now).copied());
        steps.sort_by_key(|step| step.start);
        steps.dedup_by(|later, earlier| (later.start == earlier.start).then(|| earlier.add(later)).is_some());
        steps
    }
}

/// Each run of slow or failing steps, with all the calm ones before it.
fn spikes(steps: &[Span]) -> Vec<[Span; 2]> {
    let (mut calm, mut all, mut is_open) = (Span::default(), Vec::<[Span; 2]>::new(), false);
    for step in steps {
        let is_bad = step.is_failing() || step.is_slow(&calm);
        match (is_bad, all.last_mut().filter(|own| is_open && own[0].end + LONGEST_LULL >= step.start)) {
            (true, Some([spike, _])) => spike.add(step),
            (true, None) => all.push([*step, calm]),
            (false, _) => calm.add(step),
        }
        is_open = is_bad;
    }
    all.retain(|[own, calm]| {
        own.errors.iter().sum::<u32>() >= FEWEST[1] || (own.requests >= FEWEST[1] && own.is_slow(calm))
    });
    all
}

pub(crate) async fn timeline(call: Caller, query: Query<HashMap<String, String>>) -> Result<Json<Value>> {
    let answer = call.aside(move |call| {
        let (models, now) = (&call.app.models, crate::unix_time());
        let name = &models.choose(query.get("model").map_or("", String::as_str), |_| true)?.name;
        let event = |own: hone_ops::release::Event| {
            let time = own.time.parse::<jiff::Timestamp>().ok()?.as_second().cast_unsigned();
            let is_felt = !["added", "adopted", "refused"].contains(&&own.action[..])
                && time + KEPT_SECONDS + NEAR_SECONDS[0] >= now;
            is_felt.then(|| (time, json!({"time": time, "action": own.action, "version": own.version})))
        };
        let events = models.releases(name).into_iter().flat_map(|own| own.events);
        let (releases, steps) = (Vec::from_iter(events.filter_map(event)), call.app.timeline.steps(name));
        let spike = |[own, calm]: [Span; 2]| {
            let is_failing = own.errors.iter().sum::<u32>() >= FEWEST[1];
            let weight =
                |at: usize| if is_failing { own.errors[at].into() } else { own.means()[at] - calm.means()[at] };
            let cause = (0..PARTS.len()).max_by(|&a, &b| weight(a).total_cmp(&weight(b))).map(|at| PARTS[at]);
            let near = releases
                .iter()
                .filter(|(time, _)| time + NEAR_SECONDS[0] >= own.start && *time <= own.end + NEAR_SECONDS[1]);
            let mut spike = own.to_json();
            (spike["kind"], spike["cause"]) = (if is_failing { "errors" } else { "latency" }.into(), cause.into());
            (spike["usual_seconds"], spike["releases"]) =
                (calm.to_json()["seconds"].take(), near.map(|own| own.1.clone()).collect());
            spike
        };
        let spikes = Value::from_iter(spikes(&steps).into_iter().map(spike));
        let (steps, releases) = (
            Value::from_iter(steps.into_iter().map(Span::to_json)),
            Value::from_iter(releases.into_iter().map(|own| own.1)),
        );
        Ok(json!({"time": now, "model": name, "steps": steps, "spikes": spikes, "releases": releases}))
    });
    answer.await.map(Json)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spike_is_a_run_of_slow_or_failing_steps_and_one_odd_request_is_none() {
        let given =
            [(20, 0.1, 0), (1, 5.0, 0), (20, 0.15, 1), (2, 0.5, 0), (2, 0.9, 0), (9, 0.1, 0), (9, 0.1, 4), (9, 0.1, 0)];
        let step = |(start, (requests, mean, errors)): (u64, (u32, f64, u32))| {
            let mut own = Span { start, end: start + 1, requests, ..Span::default() };
            (own.seconds[0], own.errors[1]) = (mean * f64::from(requests), errors);
            own
        };
        let found = spikes(&Vec::from_iter((0..).zip(given).map(step)));
        assert_eq!(
            Vec::from_iter(found.iter().map(|[own, calm]| (own.start, own.end, calm.requests))),
            [(3, 5, 40), (6, 7, 49)]
        );
    }
}
