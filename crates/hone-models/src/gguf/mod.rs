//! The GGUF file format: versions 2 and 3 are read, and 3 is written.

mod metadata;
mod read;
mod split;
mod write;

use hone_kernels::Format;
pub use metadata::{Metadata, Number, Value};
pub(crate) use split::{parse_name, read};
pub use write::{Writer, file_bytes, main_format, set_file_type};

const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: usize = 32;
const ALIGNMENT_KEY: &str = "general.alignment";
const TEXT_CODE: u32 = 8;
const ARRAY_CODE: u32 = 9;

/// ggml's tensor types by their number. Retired numbers are blank.
#[rustfmt::skip]
const TENSOR_TYPES: [&str; 44] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K",
    "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64",
    "IQ1_M", "BF16", "", "", "", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4", "Q1_0", "Q2_0", "F8_E4M3",
];

fn type_code(format: Format) -> u32 {
    TENSOR_TYPES.iter().position(|&name| name == format.name()).expect("every format is a ggml type") as u32
}

/// The format with this number, or else the best name for the type.
fn format_of(code: u32) -> Result<Format, String> {
    let name = TENSOR_TYPES.get(code as usize).filter(|name| !name.is_empty());
    let name = name.ok_or_else(|| format!("number {code}"))?;
    Format::ALL.into_iter().find(|format| format.name() == *name).ok_or_else(|| (*name).to_owned())
}
