//! NVRTC, which compiles CUDA C++ with no toolkit and no GPU.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};
use hone_graph::DeviceError;

use super::{Version, libraries};
use crate::{Fault, Result};

fn check(call: &str, status: nvrtcResult) -> Result<()> {
    if status == nvrtcResult::NVRTC_SUCCESS {
        return Ok(());
    }
    // SAFETY: it gives a static string for any status.
    let meaning = unsafe { CStr::from_ptr(sys::nvrtcGetErrorString(status)) }.to_string_lossy();
    Err(DeviceError(format!("{call} failed with {meaning}")))
}

macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: NVRTC is loaded, the program is alive, and each buffer has the size that NVRTC gave for it.
        check(stringify!($name), unsafe { sys::$name($($argument),*) })
    };
}

pub(crate) struct Nvrtc {
    pub version: Version,
    /// The compute capabilities that it knows, times ten and in rising order.
    targets: Vec<i32>,
}

/// Machine code for one kind of card, or PTX for the driver to finish.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    Cubin(i32),
    Ptx(i32),
}

impl Target {
    pub(crate) fn option(self) -> String {
        match self {
            Self::Cubin(number) => format!("--gpu-architecture=sm_{number}"),
            Self::Ptx(number) => format!("--gpu-architecture=compute_{number}"),
        }
    }
}

struct Program(nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        _ = call!(nvrtcDestroyProgram(&raw mut self.0));
    }
}

fn c_strings<'a>(texts: impl IntoIterator<Item = &'a str>) -> (Vec<CString>, Vec<*const c_char>) {
    let owned: Vec<_> = texts.into_iter().map(|text| CString::new(text).expect("source has no zero")).collect();
    let pointers = owned.iter().map(|text| text.as_ptr()).collect();
    (owned, pointers)
}

impl Nvrtc {
    /// A driver runs what any NVRTC of its own major version makes, and of older ones.
    pub(crate) fn load(driver: Version) -> Result<Self, Fault> {
        let package = if driver.0 == 12 { "nvidia-cuda-nvrtc-cu12" } else { "'nvidia-cuda-nvrtc==13.*'" };
        let remedy = format!("run `pip install {package}`, or set CUDA_HOME to a CUDA {} toolkit", driver.0.min(13));
        libraries::preload("nvrtc", driver.0);
        // SAFETY: NVRTC may be loaded at any time.
        if !unsafe { sys::is_culib_present() } {
            return Err(Fault::new("NVRTC, which compiles the kernels, was not found", remedy));
        }
        let (mut major, mut minor, mut count) = (0, 0, 0);
        call!(nvrtcVersion(&raw mut major, &raw mut minor))?;
        let version = Version(major as u32, minor as u32);
        if !(12..=driver.0).contains(&version.0) {
            let problem = format!("NVRTC {version} does not fit a driver for CUDA {driver}");
            return Err(Fault::new(problem, format!("take it off the library path, and {remedy}")));
        }
        call!(nvrtcGetNumSupportedArchs(&raw mut count))?;
        let mut targets = vec![0; count as usize];
        call!(nvrtcGetSupportedArchs(targets.as_mut_ptr()))?;
        Ok(Self { version, targets })
    }

    /// A cubin also runs on later cards of its own major capability.
    pub(crate) fn target(&self, card: Version) -> Target {
        let own = (10 * card.0 + card.1) as i32;
        let nearest = self.targets.iter().copied().filter(|&known| known <= own).max().unwrap_or(own);
        if nearest / 10 == own / 10 { Target::Cubin(nearest) } else { Target::Ptx(nearest) }
    }

    /// `file` and `headers` are names with their text. Gives the image and the compiler's log.
    pub(crate) fn compile(
        &self,
        file: (&str, &str),
        headers: &[(&str, &str)],
        target: Target,
        options: &[String],
    ) -> Result<(Vec<u8>, String)> {
        let (own, architecture) = (c_strings([file.1, file.0]), target.option());
        let (names, texts) = (c_strings(headers.iter().map(|own| own.0)), c_strings(headers.iter().map(|own| own.1)));
        let options = c_strings(options.iter().chain([&architecture]).map(String::as_str));
        let (mut handle, count, mut len) = (null_mut(), headers.len() as i32, 0);
        call!(nvrtcCreateProgram(&raw mut handle, own.1[0], own.1[1], count, texts.1.as_ptr(), names.1.as_ptr()))?;
        let program = Program(handle);
        let compiled = call!(nvrtcCompileProgram(program.0, options.1.len() as i32, options.1.as_ptr()));
        call!(nvrtcGetProgramLogSize(program.0, &raw mut len))?;
        let mut log = vec![0u8; len];
        call!(nvrtcGetProgramLog(program.0, log.as_mut_ptr().cast()))?;
        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
        compiled.map_err(|error| DeviceError(format!("{error} on {}:\n{log}", file.0)))?;
        match target {
            Target::Cubin(_) => call!(nvrtcGetCUBINSize(program.0, &raw mut len))?,
            Target::Ptx(_) => call!(nvrtcGetPTXSize(program.0, &raw mut len))?,
        }
        let mut image = vec![0u8; len];
        match target {
            Target::Cubin(_) => call!(nvrtcGetCUBIN(program.0, image.as_mut_ptr().cast()))?,
            Target::Ptx(_) => call!(nvrtcGetPTX(program.0, image.as_mut_ptr().cast()))?,
        }
        Ok((image, log))
    }
}
