//! The kernels' sources, the variants that they are compiled in, and the cache of those on disk.

use std::path::PathBuf;

use hone_graph::Format;
use hone_io::Sha256;

use crate::Result;
use crate::arithmetic::Element;
use crate::attention::Tiling;
use crate::matrix::body_of;
use crate::nvidia::nvrtc::{Nvrtc, Target};

macro_rules! source {
    ($name:literal) => {
        ($name, include_str!(concat!("../kernels/", $name)))
    };
}

const HEADERS: [(&str, &str); 6] = [
    source!("ptx.cuh"),
    source!("common.cuh"),
    source!("formats.cuh"),
    source!("tile.cuh"),
    source!("pages.cuh"),
    source!("attention.cuh"),
];
/// Starts a cached file. The image's digest and the image follow.
const CACHE_HEADING: &str = "hone kernels 1\n";

/// A source file with its settings. Each is compiled when it is first needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Module {
    Rows,
    Rotary,
    Rounding,
    Convolution,
    Images,
    Sampling,
    Training,
    /// With the dimensions of a key for each lane.
    DeltaRule(usize),
    Product(Element),
    Weights(Format),
    Attention(Tiling),
}

impl Module {
    fn file(self) -> (&'static str, &'static str) {
        match self {
            Self::Rows => source!("rows.cu"),
            Self::Rotary => source!("rotary.cu"),
            Self::Rounding => source!("rounding.cu"),
            Self::Convolution => source!("convolution.cu"),
            Self::Images => source!("images.cu"),
            Self::Sampling => source!("sampling.cu"),
            Self::Training => source!("training.cu"),
            Self::DeltaRule(_) => source!("delta_rule.cu"),
            Self::Product(_) => source!("product.cu"),
            Self::Weights(_) => source!("weights.cu"),
            Self::Attention(tiling) if tiling.is_backward => source!("attention_backward.cu"),
            Self::Attention(_) => source!("attention.cu"),
        }
    }

    pub(crate) fn options(self) -> Vec<String> {
        // The warning is for code that a module's settings make unreachable.
        let mut options = ["--std=c++17", "--device-as-default-execution-space", "--diag-suppress=111,128"]
            .map(String::from)
            .to_vec();
        let numbers = match self {
            Self::DeltaRule(share) => vec![("SHARE", share)],
            Self::Product(element) => vec![("ELEMENT", element as usize)],
            Self::Attention(tiling) => tiling.settings(),
            Self::Weights(format) => {
                options.push(format!("-DFORMAT={format}"));
                let (body, rest) = (body_of(format).len(), format.block_bytes() - body_of(format).len());
                vec![("BLOCK_LEN", format.block_len()), ("BODY_BYTES", body), ("REST_BYTES", rest)]
            }
            _ => Vec::new(),
        };
        options.extend(numbers.into_iter().map(|(name, number)| format!("-D{name}={number}")));
        options
    }

    /// Gives the image and the compiler's log.
    pub(crate) fn compile(self, nvrtc: &Nvrtc, target: Target, options: &[String]) -> Result<(Vec<u8>, String)> {
        let book = self.book();
        nvrtc.compile(self.file(), &[&HEADERS[..], &[("book.cuh", &book)]].concat(), target, options)
    }

    /// A codebook's levels as signed bytes, four to a word.
    fn book(self) -> String {
        let levels = if let Self::Weights(format) = self { format.codebook() } else { &[] };
        let word = |four: &[f32; 4]| format!("{:#x},", u32::from_le_bytes(four.map(|level| level as i8 as u8)));
        format!(
            "__device__ const u32 ENTRIES[] = {{{} 0}};\n",
            levels.as_chunks().0.iter().map(word).collect::<String>()
        )
    }
}

pub(crate) struct Compiler {
    pub nvrtc: Nvrtc,
    pub target: Target,
}

impl Compiler {
    pub(crate) fn cache_folder() -> PathBuf {
        hone_io::machine::cache_home().join("hone").join("kernels")
    }

    /// A cache that is damaged or cannot be written only costs time.
    pub(crate) fn image(&self, module: Module) -> Result<Vec<u8>> {
        let options = module.options();
        let recipe = (self.nvrtc.version, self.target.option(), &options, module.file(), HEADERS, module.book());
        let path = Self::cache_folder().join(Sha256::of(format!("{recipe:?}").as_bytes()));
        let sealed = |image: &[u8]| [CACHE_HEADING.as_bytes(), Sha256::of(image).as_bytes(), image].concat();
        let stored = std::fs::read(&path).unwrap_or_default();
        if let Some(image) = stored.get(sealed(&[]).len()..).filter(|image| sealed(image) == stored) {
            return Ok(image.to_vec());
        }
        let (image, _) = module.compile(&self.nvrtc, self.target, &options)?;
        _ = std::fs::create_dir_all(Self::cache_folder());
        if let Err(error) = hone_io::write_atomically(&path, &sealed(&image)) {
            hone_io::warn_once!("kernels will be compiled at every start: {error}; set XDG_CACHE_HOME");
        }
        Ok(image)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::attention::Storage;
    use crate::nvidia::Version;

    /// With whether a usual model spends its time there.
    fn variants() -> Vec<(Module, bool)> {
        use {Element::*, Module::*, Storage::*};
        let plain = [Rows, Rotary, Rounding, Convolution, Images, Sampling, Training, DeltaRule(4)];
        let tiling = |(element, storage, dim, is_backward)| {
            Attention(Tiling::new(element, storage, dim, is_backward, 99 << 10).unwrap())
        };
        let hot = [
            (F16, Paged(hone_graph::KvType::F16), 64, false),
            (F16, Paged(hone_graph::KvType::F16), 128, false),
            (F16, Paged(hone_graph::KvType::Q8), 256, false),
            (Bf16, Unpaged, 128, false),
            (Bf16, Unpaged, 128, true),
            (F16, Unpaged, 64, true),
        ];
        let rare = [(F32, Paged(hone_graph::KvType::F32), 20, false), (F32, Unpaged, 32, true)];
        let hot = plain.into_iter().chain([F32, F16, Bf16].map(Product)).chain(hot.map(tiling));
        hot.map(|module| (module, true))
            .chain(Format::ALL.map(|format| (Weights(format), !format.is_decoded_for_products())))
            .chain(rare.map(|own| (tiling(own), false)))
            .collect()
    }

    #[test]
    #[ignore = "needs NVRTC, with which .ci/run runs it"]
    fn nvrtc_compiles_every_kernel_and_the_hot_ones_do_not_spill() {
        let nvrtc = Nvrtc::load(Version(13, 0)).unwrap();
        let faults = |capability: i32| {
            let mut faults = Vec::new();
            for (module, is_hot) in variants() {
                let options = [module.options(), vec!["--ptxas-options=-v".into()]].concat();
                match module.compile(&nvrtc, Target::Cubin(capability), &options) {
                    Err(error) => faults.push(format!("{module:?}: {error}")),
                    Ok((_, log)) => {
                        let counts: Vec<_> = log.lines().filter(|line| line.contains("spill stores")).collect();
                        assert!(counts.len() >= module.file().1.matches("\nKERNEL(").count(), "{log}");
                        let spills = counts.iter().any(|line| !line.contains(" 0 bytes spill stores"));
                        if log.contains("warning") || is_hot && spills {
                            faults.push(format!("{module:?} on sm_{capability}:\n{log}"));
                        }
                    }
                }
            }
            faults
        };
        let faults = crate::in_parallel(&[80, 90], |&capability| Ok(faults(capability))).unwrap().concat();
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }
}
