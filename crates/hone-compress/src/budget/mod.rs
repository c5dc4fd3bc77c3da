//! The limits that a user states, and the choice of a format for each tensor within them.

mod knapsack;
mod pace;
mod planner;
mod q4_k_m;

use std::path::PathBuf;

use hone_io::bytes_text;
use hone_report::{FileRecord, number};
use serde::Serialize;
use serde_json::{Value, json};

pub(crate) use self::planner::{Choice, Planner};
pub(crate) use self::q4_k_m::as_q4_k_m;

/// With no limit at all, the size is that of a Q4_K_M.
#[derive(Clone, Debug, Default)]
pub struct Budget {
    pub max_size: Option<u64>,
    /// Of a server that runs `streams` conversations of `context` tokens each.
    pub max_memory: Option<u64>,
    pub context: Option<usize>,
    pub streams: Option<usize>,
    pub max_kl: Option<f64>,
    /// Decoded tokens a second.
    pub min_speed: Option<f64>,
    /// Seconds from a prompt of `prompt_tokens` to its first token.
    pub max_latency: Option<f64>,
    pub prompt_tokens: Option<usize>,
    /// A saved profile of the machine that speeds are for, if that is not this one.
    pub profile: Option<PathBuf>,
}

/// Each is `None` where it has no limit, or was not measured.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Figures {
    pub size: Option<u64>,
    pub memory: Option<u64>,
    pub kl: Option<f64>,
    pub speed: Option<f64>,
    pub latency: Option<f64>,
}

/// A limit or a gate, held against the finished file.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Check {
    pub limit: String,
    pub found: String,
    pub met: bool,
}

/// To three digits, away from the side that could not be met.
fn generous(value: f64, is_most: bool) -> f64 {
    let unit = 10f64.powf(value.log10().floor() - 2.0);
    if value <= 0.0 {
        0.0
    } else {
        unit * if is_most { (value / unit - 1e-9).ceil() } else { (value / unit + 1e-9).floor() }
    }
}

impl Figures {
    /// Each with its option, its value in words, and a number that is worse the higher it is.
    fn listed(self) -> [Option<(&'static str, String, f64)>; 5] {
        let bytes = |option, bytes: u64| (option, bytes_text(bytes), bytes as f64);
        [
            self.size.map(|own| bytes("--max-size", own)),
            self.memory.map(|own| bytes("--max-memory", own)),
            self.kl.map(|own| ("--max-kl", number(own, 3), own)),
            self.speed.map(|own| ("--min-speed", number(own, 3), -own)),
            self.latency.map(|own| ("--max-latency", format!("{} ms", number(1e3 * own, 3)), own)),
        ]
    }

    /// As the options that would allow these figures.
    pub(crate) fn as_options(self) -> String {
        let bytes = |option: &str, bytes: u64| {
            let (unit, name) =
                [(1e9, "GB"), (1e6, "MB")].into_iter().find(|(unit, _)| bytes as f64 >= *unit).unwrap_or((1e3, "kB"));
            format!("{option} {}{name}", number(generous(bytes as f64 / unit, true), 3))
        };
        let all = [
            self.size.map(|own| bytes("--max-size", own)),
            self.memory.map(|own| bytes("--max-memory", own)),
            self.kl.map(|own| format!("--max-kl {}", number(generous(own, true), 3))),
            self.speed.map(|own| format!("--min-speed {}", number(generous(own, false), 3))),
            self.latency.map(|own| format!("--max-latency {}ms", number(generous(1e3 * own, true), 3))),
        ];
        Vec::from_iter(all.into_iter().flatten()).join(" ")
    }

    /// Each limit, or the figure that was found where that misses it.
    pub(crate) fn eased_to(self, found: Self) -> Self {
        let most = |limit: Option<f64>, found: Option<f64>| limit.map(|limit| limit.max(found.unwrap_or(limit)));
        Self {
            size: self.size.map(|limit| limit.max(found.size.unwrap_or(0))),
            memory: self.memory.map(|limit| limit.max(found.memory.unwrap_or(0))),
            kl: most(self.kl, found.kl),
            speed: self.speed.map(|limit| limit.min(found.speed.unwrap_or(limit))),
            latency: most(self.latency, found.latency),
        }
    }

    pub(crate) fn check(self, found: Self) -> Vec<Check> {
        let pairs = self.listed().into_iter().zip(found.listed()).filter_map(|(limit, found)| limit.zip(found));
        let check = |((option, limit, most), (_, found, value)): ((&str, String, f64), (_, _, f64))| Check {
            limit: format!("{option} {limit}"),
            found,
            met: value <= most,
        };
        pairs.map(check).collect()
    }
}

impl Budget {
    pub(crate) fn limits(&self) -> Figures {
        let Self { max_size: size, max_memory: memory, max_kl: kl, min_speed: speed, max_latency: latency, .. } = *self;
        Figures { size, memory, kl, speed, latency }
    }

    pub fn has_limit(&self) -> bool {
        self.limits().listed().iter().any(Option::is_some)
    }

    pub(crate) fn recorded(&self) -> Value {
        json!({
            "max_size": self.max_size,
            "max_memory": self.max_memory,
            "context": self.context,
            "streams": self.streams,
            "max_kl": self.max_kl,
            "min_speed": self.min_speed,
            "max_latency": self.max_latency,
            "prompt_tokens": self.prompt_tokens,
            "profile": self.profile.as_deref().map(FileRecord::name_of),
        })
    }
}
