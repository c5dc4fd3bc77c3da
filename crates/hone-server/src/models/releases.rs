//! Keeps what is served in step with the repository's releases, and withdraws a canary that does harm.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use hone_ops::Repository;
use hone_ops::release::{Canary, Harm, Judging, Releases};

use super::canary::Candidate;
use super::sources::Failure;
use super::{Backend, Registry, Served};
use crate::lock;

const PAUSE: Duration = Duration::from_millis(250);
/// A version may not have fitted beside one that was still finishing its requests.
const RETRY: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Watched {
    /// The last trouble, which is told once.
    problem: Option<String>,
    /// The live version that did not load, and when.
    failed: Option<(u64, Instant)>,
    /// It stays out even if the repository cannot be written.
    withdrawn: Option<Canary>,
}

impl Registry {
    /// Until the server goes.
    pub(super) fn watch_releases(self: &Arc<Self>) -> std::io::Result<()> {
        let (this, mut watched) = (Arc::downgrade(self), HashMap::<_, Watched>::new());
        let watch = move || {
            while let Some(this) = this.upgrade() {
                let Some(repository) = &this.repository else { return };
                for name in repository.names().unwrap_or_default() {
                    let own = watched.entry(name.clone()).or_default();
                    let problem = this.follow(repository, &name, own).err().map(|error| error.to_string());
                    if let Some(problem) = problem.as_ref().filter(|_| problem != own.problem) {
                        tracing::error!(model = name, "its releases are not followed: {problem}");
                    }
                    own.problem = problem;
                }
                drop(this);
                std::thread::sleep(PAUSE);
            }
        };
        std::thread::Builder::new().name("hone-releases".into()).spawn(watch).map(drop)
    }

    fn follow(self: &Arc<Self>, repository: &Repository, name: &str, watched: &mut Watched) -> Result<(), Failure> {
        let Some(Releases { live: Some(live), canary, .. }) = repository.releases(name)? else { return Ok(()) };
        let _turn = self.changing.blocking_lock();
        let is_wanted = self.sources.first.as_ref().is_none_or(|all| all.iter().any(|own| own == name));
        let slot = self.slot(name);
        if slot.as_ref().map_or(!is_wanted, |slot| slot.is_unloaded || slot.argument.is_some()) {
            return Ok(());
        }
        let (slot, canary) = (slot.unwrap_or_default(), canary.filter(|own| Some(own) != watched.withdrawn.as_ref()));
        let loaded = |version| slot.versions.iter().find(|own| own.version == version).cloned();
        if slot.candidate.as_ref().is_some_and(|own| Some(&own.settings) != canary.as_ref()) {
            self.end_trial(name, loaded(live));
        } else if slot.versions.last().map(|own| own.version) != Some(live) {
            if watched.failed.is_some_and(|(version, at)| version == live && at.elapsed() < RETRY) {
                return watched.problem.clone().map_or(Ok(()), |problem| Err(problem.into()));
            }
            let outcome = self.load_again(name, None);
            watched.failed = outcome.is_err().then(|| (live, Instant::now()));
            outcome.map_err(|error| error.message)?;
        } else if let Some(canary) = canary {
            let harm = match &slot.candidate {
                Some(candidate) => candidate.harm(),
                None => self
                    .begin_trial(repository, name, &canary)
                    .err()
                    .map(|error| Harm { kind: "loading", message: error.to_string() }),
            };
            let Some(Harm { kind, message }) = harm else { return Ok(()) };
            self.end_trial(name, None);
            self.metrics.withdrawals.with_label_values(&[name, kind]).inc();
            tracing::warn!(model = name, version = canary.version, "the canary is withdrawn: {message}");
            repository.withdraw_canary(name, watched.withdrawn.insert(canary), &format!("{kind}: {message}"))?;
        }
        Ok(())
    }

    /// `live` is the version to go on with, if that may be the canary.
    fn end_trial(&self, name: &str, live: Option<Arc<Served>>) {
        let _ended = self.with_slot(name, |slot| {
            let kept = Vec::from_iter(live.or(slot.versions.last().cloned()));
            (slot.candidate.take(), std::mem::replace(&mut slot.versions, kept))
        });
    }

    fn begin_trial(self: &Arc<Self>, repository: &Repository, name: &str, settings: &Canary) -> Result<(), Failure> {
        let entry = repository.read_version(name, settings.version)?;
        let model = self.load_beside(name, entry)?;
        let shadow = match (&model.backend, settings.is_shadow) {
            (_, false) => None,
            (Backend::Generator(..), _) => Some(Arc::new(self.sharing(&model, &format!("{name}@shadow"), 0))),
            _ => return Err("only a model that generates can be a shadow".into()),
        };
        let (settings, (requests, failure, is_being_judged)) = (settings.clone(), Default::default());
        let candidate = Arc::new(Candidate { settings, model, shadow, requests, failure, is_being_judged });
        let (this, weak) = (Arc::downgrade(self), Arc::downgrade(&candidate));
        self.with_slot(name, |slot| {
            slot.versions.insert(0, Arc::clone(&candidate.model));
            slot.candidate = Some(candidate);
        });
        std::thread::Builder::new().name("hone-golden".into()).spawn(move || judge_on_schedule(&this, &weak))?;
        Ok(())
    }

    pub(crate) fn judging(&self) -> Judging<'_> {
        Judging { device: &self.sources.device, progress: &hone_io::Quiet }
    }

    /// `None` if it has none, or they cannot be read.
    pub(crate) fn releases(&self, name: &str) -> Option<Releases> {
        self.repository.as_ref()?.releases(name).ok().flatten()
    }

    /// The gates, on the very engines that serve. Gives what did not pass.
    fn judge(&self, candidate: &Candidate) -> Result<Vec<String>, Failure> {
        let (name, repository) = (&candidate.model.name, self.repository.as_ref().ok_or("there is no repository")?);
        let gates = repository.require_releases(name)?.gates;
        let (Ok(live), false) = (self.find(name, ""), gates.is_empty()) else { return Ok(Vec::new()) };
        let sides = live.judged().zip(candidate.model.judged()).ok_or("its gates are for models that generate")?;
        let verdicts = gates.judge(sides.into(), self.judging())?;
        let unmet = Vec::from_iter(verdicts.iter().filter(|own| !own.passed).map(ToString::to_string));
        tracing::info!(
            model = name,
            version = candidate.model.version,
            passed = unmet.is_empty(),
            "the gates were run"
        );
        Ok(unmet)
    }
}

/// At once, and then at each interval until the trial ends. A canary that cannot be judged does not stay.
fn judge_on_schedule(registry: &Weak<Registry>, candidate: &Weak<Candidate>) {
    let mut last = None::<Instant>;
    while let Some((registry, candidate)) = registry.upgrade().zip(candidate.upgrade()) {
        if last.is_none_or(|own| own.elapsed().as_secs_f64() >= candidate.settings.golden_seconds) {
            candidate.is_being_judged.store(true, Ordering::Relaxed);
            let unmet = registry.judge(&candidate).unwrap_or_else(|error| vec![format!("to be run: {error}")]);
            candidate.is_being_judged.store(false, Ordering::Relaxed);
            if !unmet.is_empty() {
                *lock(&candidate.failure) =
                    Some(Harm { kind: "golden", message: format!("not met: {}", unmet.join("; ")) });
                return;
            }
            last = Some(Instant::now());
        }
        drop((registry, candidate));
        std::thread::sleep(PAUSE);
    }
}
