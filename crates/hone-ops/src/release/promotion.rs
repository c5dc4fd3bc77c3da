//! Making a version live or a canary, and going back.

use hone_eval::Verdict;

use super::{Canary, Event, Gates, Judging, Releases};
use crate::{Backend, Error, Repository, Result};

#[derive(Clone, Debug, Default)]
pub struct Promotion {
    /// The newest, if none.
    pub version: Option<u64>,
    /// They are kept for later promotions. If empty, the kept ones are run.
    pub gates: Gates,
    /// Whether the gates are left out.
    pub is_forced: bool,
    /// Its version and its event are filled in.
    pub canary: Option<Canary>,
}

fn latest_event(releases: &Releases) -> Event {
    releases.events.last().cloned().expect("one was just noted")
}

impl Repository {
    /// The event is `refused` if a verdict did not pass.
    pub fn promote(&self, name: &str, promotion: Promotion, judging: Judging<'_>) -> Result<(Event, Vec<Verdict>)> {
        let (before, Promotion { version, gates, is_forced, canary }) = (self.require_releases(name)?, promotion);
        let refuse = |problem: &str| Err(Error::Request(format!("{name}: {problem}")));
        let Some(version) = version.or(self.versions(name)?.last().map(|own| own.0)) else {
            return refuse("it has no version");
        };
        let gates = if gates.is_empty() { before.gates } else { gates }.checked()?;
        match (before.live, &canary) {
            (Some(live), _) if live == version => return refuse(&format!("version {version} is live already")),
            (None, Some(_)) => return refuse("a canary needs a live version beside it; promote one first"),
            (Some(_), _) if gates.is_empty() && !is_forced => {
                return refuse("it has no gates; give --task or --text, or else --force");
            }
            _ => {}
        }
        let (backend, path) = self.verified(name, version)?;
        if canary.is_some() {
            self.read_version(name, version)?
                .config
                .refuse(&["sequence_batching"], "a canary, which would split a sequence")?;
        }
        let mut verdicts = Vec::new();
        if !gates.is_empty() && !is_forced {
            if backend != Backend::Hone {
                return refuse("gates are for models that generate text; promote this one with --force");
            }
            // The first is held against itself, so that only pass marks and bounds can stop it.
            let live = before.live.unwrap_or(version);
            let live_path = self.read_version(name, live)?.versions.swap_remove(0).1;
            verdicts = gates.judge([(live, &live_path, None), (version, &path, None)], judging)?;
        }
        let line = |own: &Verdict| format!("{}: {own}", if own.passed { "met" } else { "NOT MET" });
        let details =
            Vec::from_iter(verdicts.iter().map(line).chain(is_forced.then(|| "forced past the gates".into())));
        let event = self.change_releases(name, |releases| {
            if releases.live != before.live {
                return Err(Error::Repository(format!("{name}'s live version changed meanwhile; run this again")));
            }
            releases.gates = gates;
            if verdicts.iter().any(|own| !own.passed) {
                releases.note("refused", version, details);
                return Ok(latest_event(releases));
            }
            releases.canary.take_if(|own| own.version == version);
            releases.withdraw_canary(&format!("version {version} took its place"));
            let action = canary.as_ref().map_or("promoted", |own| if own.is_shadow { "shadow" } else { "canary" });
            match canary {
                Some(own) => releases.canary = Some(Canary { version, event: releases.events.len(), ..own }),
                None => releases.earlier.extend(releases.live.replace(version)),
            }
            releases.note(action, version, details);
            Ok(latest_event(releases))
        })?;
        Ok((event, verdicts))
    }

    /// Ends a trial if there is one, and otherwise goes back to the version before. `to` is any that has been live.
    pub fn roll_back(&self, name: &str, to: Option<u64>) -> Result<Event> {
        self.require_releases(name)?;
        self.change_releases(name, |releases| {
            let had_canary = releases.canary.is_some();
            releases.withdraw_canary("`hone release rollback` was run");
            if had_canary && to.is_none_or(|to| Some(to) == releases.live) {
                return Ok(latest_event(releases));
            }
            let Some(at) = releases.earlier.iter().rposition(|own| to.is_none_or(|to| to == *own)) else {
                let known = &releases.earlier;
                return Err(Error::Request(format!("{name} cannot go back there; those live before are {known:?}")));
            };
            let version = releases.earlier.split_off(at)[0];
            self.verified(name, version)?;
            let left = releases.live.replace(version).map(|own| format!("from version {own}"));
            releases.note("rolled back", version, Vec::from_iter(left));
            Ok(latest_event(releases))
        })
    }
}
