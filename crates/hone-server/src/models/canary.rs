//! A version on trial beside the live one: which requests it gets, and how they went.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use hone_ops::release::{Canary, Harm, Observed, Trial};

use super::{Registry, Served};
use crate::call::{Call, Record};
use crate::error::Result;
use crate::fields::Fields;
use crate::generation::Route;
use crate::lock;

/// More copies than this are not sent, so that a slow shadow takes no more of the machine.
const MOST_SHADOWED: usize = 16;
/// These say nothing of a version.
const CLIENTS_OWN: [u16; 3] = [408, 429, 499];

pub(crate) struct Candidate {
    pub(super) settings: Canary,
    pub(super) model: Arc<Served>,
    /// The same engine under another name, so that its copies stay out of the clients' metrics.
    pub(super) shadow: Option<Arc<Served>>,
    pub(super) requests: Mutex<Trial>,
    /// What the gates found, if they did not pass.
    pub(super) failure: Mutex<Option<Harm>>,
    /// The gates load one version after the other, so times are not kept meanwhile.
    pub(super) is_being_judged: AtomicBool,
}

/// A request's part in a trial.
pub(crate) struct Part {
    candidate: Arc<Candidate>,
    is_canary: bool,
}

impl Candidate {
    pub(super) fn harm(&self) -> Option<Harm> {
        lock(&self.failure).clone().or_else(|| lock(&self.requests).harm(self.settings.max_slowdown))
    }
}

impl Part {
    /// Whether it is a copy, which no client waits for.
    pub(crate) fn is_shadow(&self) -> bool {
        self.is_canary && self.candidate.shadow.is_some()
    }

    pub(crate) fn end(&self, call: &Call, record: &Record) {
        let has_failed = record.status() >= 400;
        let time = |name: &str| record.phases.iter().rfind(|own| own.0 == name).map(|own| own.1.end - own.1.start);
        // From the queue on, since a copy skips the rails and the client's upload.
        let first = time("prefill").or(time("compute")).map(|own| own + time("queue").unwrap_or_default());
        let later = time("decode").zip(record.completion_tokens.filter(|own| *own > 1));
        let seconds = [first.map(|own| own.as_secs_f64()), later.map(|own| own.0.as_secs_f64() / (own.1 - 1) as f64)];
        if !CLIENTS_OWN.contains(&record.status()) && (has_failed || first.is_some()) {
            let is_timed = !has_failed && !self.candidate.is_being_judged.load(Ordering::Relaxed);
            let observed = Observed { has_failed, seconds: seconds.map(|own| own.filter(|_| is_timed)) };
            lock(&self.candidate.requests).note(self.is_canary, observed);
            let role = if self.is_canary { "canary" } else { "live" };
            let labels = [&self.candidate.model.name[..], role, if has_failed { "error" } else { "success" }];
            call.app.metrics.trial_requests.with_label_values(&labels).inc();
        }
    }
}

impl Registry {
    /// The version that is to answer. A request that `names_version` has no part in a trial.
    pub(crate) fn route(&self, call: &Call, model: Arc<Served>, names_version: bool) -> Arc<Served> {
        let (mut record, mut model) = (call.record(), model);
        if let Some(candidate) = self.slot(&model.name).and_then(|slot| slot.candidate).filter(|_| !names_version) {
            let is_canary = candidate.shadow.is_none() && fastrand::f64() < candidate.settings.share;
            if is_canary {
                model = Arc::clone(&candidate.model);
            }
            record.part = Some(Part { candidate, is_canary });
        }
        (record.model, record.version) = (Some(model.name.clone()), Some(model.version));
        model
    }

    /// As Triton's protocol names it. An empty `version` is the live one, or its canary.
    pub(crate) fn route_to(&self, call: &Call, name: &str, version: &str) -> Result<Arc<Served>> {
        Ok(self.route(call, self.find(name, version)?, !version.is_empty()))
    }
}

impl Fields {
    /// Gives a shadow, if there is one, what the live version is about to get.
    pub(crate) fn copy_to_shadow(&self, route: Route, call: &Call) {
        let candidate = call.record().part.as_ref().map(|own| Arc::clone(&own.candidate));
        let Some(candidate) = candidate.filter(|own| fastrand::f64() < own.settings.share) else { return };
        let has_room = |model: &Arc<Served>| model.load().running + model.load().waiting < MOST_SHADOWED;
        let Some(model) = candidate.shadow.clone().filter(has_room) else { return };
        let (copy, mut fields) = (Call::new(Arc::clone(&call.app), call.head.clone()), self.clone());
        copy.record().part = Some(Part { candidate, is_canary: true });
        call.app.runtime.spawn(async move {
            let run = async { copy.aside(move |copy| fields.submit_alone(route, model, copy)).await?.gather().await };
            match run.await {
                Ok(_) => copy.record().status = Some(200),
                Err(error) => copy.note_error(&error),
            }
        });
    }
}
