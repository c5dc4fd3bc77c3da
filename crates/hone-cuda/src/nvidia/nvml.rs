//! NVML, which says how a card is doing. It comes with the driver. A card may withhold any figure.

use std::sync::OnceLock;

use hone_graph::Vitals;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::{Device, Nvml};

use super::driver::Card;

fn library() -> Option<&'static Nvml> {
    static LIBRARY: OnceLock<Option<Nvml>> = OnceLock::new();
    LIBRARY.get_or_init(|| Nvml::init().ok()).as_ref()
}

/// NVML numbers cards differently, and ignores `CUDA_VISIBLE_DEVICES`. A MIG slice goes by another prefix.
fn find(card: &Card) -> Option<Device<'static>> {
    let library = library()?;
    library.device_by_uuid(card.uuid.as_str()).or_else(|_| library.device_by_uuid(card.uuid.replace("GPU", "MIG"))).ok()
}

pub(crate) fn driver_release() -> Option<String> {
    library()?.sys_driver_version().ok()
}

pub(crate) fn installed_cards() -> Option<usize> {
    Some(library()?.device_count().ok()? as usize)
}

pub(crate) fn vitals(card: &Card) -> Option<Vitals> {
    let device = find(card)?;
    let memory = device.memory_info().ok();
    Some(Vitals {
        id: card.uuid.clone(),
        used_bytes: memory.as_ref().map(|memory| memory.used as f64),
        total_bytes: memory.map(|memory| memory.total as f64),
        busy_share: device.utilization_rates().ok().map(|rates| f64::from(rates.gpu) / 100.0),
        watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
        most_watts: device.enforced_power_limit().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
        celsius: device.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
    })
}

pub(crate) struct Condition {
    pub throttling: Option<ThrottleReasons>,
    pub has_ecc: Option<bool>,
    /// Since the driver was loaded.
    pub corrected_errors: Option<u64>,
    pub uncorrected_errors: Option<u64>,
}

pub(crate) fn condition(card: &Card) -> Option<Condition> {
    let device = find(card)?;
    Some(Condition {
        throttling: device.current_throttle_reasons().ok(),
        has_ecc: device.is_ecc_enabled().ok().map(|mode| mode.currently_enabled),
        corrected_errors: device.total_ecc_errors(MemoryError::Corrected, EccCounter::Volatile).ok(),
        uncorrected_errors: device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).ok(),
    })
}
