//! What a saved profile tells of its machine.

use std::path::Path;

use hone_graph::Format;
use serde::Deserialize;

use super::{FORMAT_VERSION, KernelRate, KernelRates, Rates};
use crate::Result;

#[derive(Clone, Deserialize)]
pub struct SavedProfile {
    format_version: u32,
    pub machine: String,
    ceilings: Rates,
    #[serde(default)]
    kernels: KernelRates,
}

impl SavedProfile {
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |problem: String| hone_io::Error::content(path, problem).into();
        let found = serde_json::from_value::<Self>(hone_io::read_json(path, 64_000_000)?);
        let found = found.map_err(|error| refuse(format!("it is not a NAME.profile.json of `hone profile`: {error}")));
        let (this, is_sound): (Self, _) = (found?, |rate: f64| (1.0..1e20).contains(&rate));
        let Rates { bytes_per_second, float_operations_per_second, integer_operations_per_second } = this.ceilings;
        let ceilings = [bytes_per_second, float_operations_per_second, integer_operations_per_second];
        match this.kernels.values().flat_map(|own| [own.decode, own.prefill]).chain(ceilings).all(is_sound) {
            _ if this.format_version > FORMAT_VERSION => Err(refuse("this profile was written by a newer hone".into())),
            true => Ok(this),
            false => Err(refuse("it has a rate that no machine has".into())),
        }
    }

    /// Whether it lacks a rate that is among `here`, which must then be guessed from the ceilings.
    pub fn lacks_any(&self, here: &KernelRates) -> bool {
        here.keys().any(|name| !self.kernels.contains_key(name))
    }

    /// Its own rates for the formats of `here`. With this machine's `ceilings`, any that it lacks follow from those.
    pub fn rates(&self, here: &KernelRates, ceilings: Option<Rates>) -> KernelRates {
        let (ours, theirs) = (ceilings.unwrap_or(self.ceilings), self.ceilings);
        let rate = |(name, own): (&String, &KernelRate)| {
            let computing = match Format::named(name).is_some_and(Format::takes_int8) {
                true => theirs.integer_operations_per_second / ours.integer_operations_per_second,
                false => theirs.float_operations_per_second / ours.float_operations_per_second,
            };
            let reading = theirs.bytes_per_second / ours.bytes_per_second;
            let guess = KernelRate { decode: own.decode * reading.min(computing), prefill: own.prefill * computing };
            (name.clone(), self.kernels.get(name).copied().unwrap_or(guess))
        };
        here.iter().map(rate).collect()
    }
}
