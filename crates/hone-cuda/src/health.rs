//! Looks over the driver, the libraries and each card.

use hone_io::bytes_text;
use nvml_wrapper::bitmasks::device::ThrottleReasons;

use crate::modules::Compiler;
use crate::nvidia::driver::{self, Card};
use crate::nvidia::nvrtc::{Nvrtc, Target};
use crate::nvidia::{cublas, nvml};
use crate::start::require_capability;
use crate::{Fault, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Ok,
    /// It works, but not as well as it could.
    Warning,
    Fault,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Fault => "fault",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub subject: String,
    pub verdict: Verdict,
    pub found: String,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn ok(subject: &str, found: impl Into<String>) -> Self {
        Self { subject: subject.into(), verdict: Verdict::Ok, found: found.into(), remedy: None }
    }

    pub fn unless(self, is_amiss: bool, verdict: Verdict, remedy: &str) -> Self {
        if is_amiss { Self { verdict, remedy: Some(remedy.into()), ..self } } else { self }
    }

    pub fn of_fault(subject: &str, fault: Fault) -> Self {
        let verdict = if fault.is_absence { Verdict::Ok } else { Verdict::Fault };
        Self::ok(subject, fault.problem).unless(true, verdict, &fault.remedy)
    }
}

/// With the numbers of the cards that should open.
pub fn examine() -> (Vec<Finding>, Vec<usize>) {
    let mut findings = Vec::new();
    let usable = look(&mut findings).unwrap_or_else(|(subject, fault)| {
        findings.push(Finding::of_fault(subject, fault));
        Vec::new()
    });
    (findings, usable)
}

fn look(findings: &mut Vec<Finding>) -> Result<Vec<usize>, (&'static str, Fault)> {
    let version = driver::version().map_err(|fault| ("driver", fault))?;
    let release = nvml::driver_release().map_or(String::new(), |release| format!("{release}, "));
    findings.push(Finding::ok("driver", format!("{release}for CUDA up to {version}")));
    let cards = driver::cards().map_err(|fault| ("visibility", fault))?;
    let installed = nvml::installed_cards().map_or(String::new(), |count| format!(" of {count}"));
    let list =
        std::env::var("CUDA_VISIBLE_DEVICES").map_or(String::new(), |list| format!(", by CUDA_VISIBLE_DEVICES={list}"));
    findings.push(Finding::ok("visibility", format!("{}{installed} GPUs{list}", cards.len())));
    findings.push(match cublas::version(version) {
        Ok(own) => Finding::ok("cublaslt", format!("{own}, which fits the driver")),
        Err(fault) => Finding { verdict: Verdict::Warning, ..Finding::of_fault("cublaslt", fault) },
    });
    findings.extend(cards.iter().flat_map(look_at));
    let nvrtc = Nvrtc::load(version).map_err(|fault| ("nvrtc", fault))?;
    let found =
        format!("{}, which fits the driver; kernels are kept in {}", nvrtc.version, Compiler::cache_folder().display());
    let is_old = cards.iter().any(|card| matches!(nvrtc.target(card.capability), Target::Ptx(_)));
    findings.push(Finding::ok("nvrtc", found).unless(
        is_old,
        Verdict::Warning,
        "it is older than a card: install a newer one",
    ));
    Ok(cards.iter().filter(|card| require_capability(card).is_ok()).map(|card| card.index).collect())
}

fn look_at(card: &Card) -> Vec<Finding> {
    let subject = |part: &str| format!("cuda:{}{part}", card.index);
    let found = format!("{}, compute capability {}, {} processors", card.name, card.capability, card.processors);
    let mut findings = vec![
        require_capability(card)
            .map_or_else(|fault| Finding::of_fault(&subject(""), fault), |()| Finding::ok(&subject(""), found)),
    ];
    let (Some(vitals), Some(condition)) = (nvml::vitals(card), nvml::condition(card)) else {
        let remedy = "install the driver's libnvidia-ml; in a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES";
        findings.push(Finding::ok(&subject(" state"), "NVML does not answer for it").unless(
            true,
            Verdict::Warning,
            remedy,
        ));
        return findings;
    };
    if let (Some(used), Some(total)) = (vitals.used_bytes, vitals.total_bytes) {
        let found = format!("{} of {} in use", bytes_text(used as u64), bytes_text(total as u64));
        let remedy = "end what nvidia-smi shows on it, or choose another card";
        findings.push(Finding::ok(&subject(" memory"), found).unless(used > 0.9 * total, Verdict::Warning, remedy));
    }
    let causes = [
        (ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN, "heat", "see to its cooling"),
        (
            ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN | ThrottleReasons::HW_SLOWDOWN,
            "its hardware",
            "see to its power supply and cooling",
        ),
        (ThrottleReasons::SW_POWER_CAP, "its power limit", "raise that with `nvidia-smi --power-limit`"),
        (ThrottleReasons::APPLICATIONS_CLOCKS_SETTING, "a clock setting", "run `nvidia-smi --reset-gpu-clocks`"),
    ];
    let heat = vitals.celsius.map_or(String::new(), |celsius| format!(", at {celsius} °C"));
    let throttling = |found: &str| Finding::ok(&subject(" throttling"), format!("{found}{heat}"));
    findings.push(match condition.throttling.map(|now| causes.into_iter().find(|cause| now.intersects(cause.0))) {
        Some(Some((_, cause, remedy))) => {
            throttling(&format!("slowed by {cause}")).unless(true, Verdict::Warning, remedy)
        }
        Some(None) => throttling("none"),
        None => throttling("not reported"),
    });
    let ecc = |found: &str| Finding::ok(&subject(" ecc"), found);
    findings.push(match (condition.has_ecc, condition.corrected_errors, condition.uncorrected_errors) {
        (Some(true), Some(corrected), Some(uncorrected)) => {
            let remedy = "results cannot be trusted: reset the card or reboot, and replace it if they return";
            ecc(&format!(
                "on, with {corrected} corrected and {uncorrected} uncorrected errors since the driver started"
            ))
            .unless(uncorrected > 0, Verdict::Fault, remedy)
        }
        (Some(true), ..) => ecc("on"),
        (Some(false), ..) => ecc("off").unless(true, Verdict::Warning, "run `nvidia-smi --ecc-config=1`, and reboot"),
        (None, ..) => ecc("the card has none"),
    });
    findings
}
