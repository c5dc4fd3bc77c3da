//! cuBLASLt. Its matrices are column-major, so it is asked for the transposed product: `outᵀ = rightᵀ · leftᵀ`.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Setting, cublasLtMatmulPreferenceAttributes_t as Wish, cublasStatus_t,
    cudaDataType_t,
};
use hone_graph::DeviceError;

use super::driver::Context;
use super::{Version, libraries};
use crate::arithmetic::Element;
use crate::memory::Address;
use crate::products::{Factor, Product};
use crate::{Fault, Result};

/// What NVIDIA advises for Hopper, which is more than for earlier cards.
pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;
const REMEMBERED_SHAPES: usize = 1 << 14;

fn check(call: &str, status: cublasStatus_t) -> Result<()> {
    if status == cublasStatus_t::CUBLAS_STATUS_SUCCESS {
        return Ok(());
    }
    // SAFETY: it gives a static string for any status.
    let meaning = unsafe { CStr::from_ptr(sys::cublasLtGetStatusString(status)) }.to_string_lossy();
    Err(DeviceError(format!("the GPU failed in {call}: {meaning}")))
}

macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the library is loaded, each handle is alive, and each host pointer outlives the call.
        check(stringify!($name), unsafe { sys::$name($($argument),*) })
    };
}

fn untyped<T>(value: &T) -> *const c_void {
    std::ptr::from_ref(value).cast()
}

/// Loads the library.
pub(crate) fn version(driver: Version) -> Result<Version, Fault> {
    let package = if driver.0 == 12 { "nvidia-cublas-cu12" } else { "'nvidia-cublas==13.*'" };
    let remedy = format!("run `pip install {package}`, or set CUDA_HOME to a CUDA {} toolkit", driver.0.min(13));
    libraries::preload("cublasLt", driver.0);
    // SAFETY: the library may be loaded at any time, and is asked for its version only if it is there.
    let Some(number) = (unsafe { sys::is_culib_present().then(|| sys::cublasLtGetVersion() as u32) }) else {
        return Err(Fault::new("cuBLASLt was not found, so prompts and training are slow", remedy));
    };
    match Version(number / 10_000, number % 10_000 / 100) {
        version if (12..=driver.0).contains(&version.0) => Ok(version),
        version => Err(Fault::new(
            format!("cuBLASLt {version} does not fit a driver for CUDA {driver}"),
            format!("take it off the library path, and {remedy}"),
        )),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Algorithm([u64; 8]);

/// The descriptors of one product. Each is null until it is made.
struct Described {
    operation: sys::cublasLtMatmulDesc_t,
    /// Of A, B, and both C and D.
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    wishes: sys::cublasLtMatmulPreference_t,
}

impl Described {
    fn new(product: &Product) -> Result<Self> {
        let mut own = Self { operation: null_mut(), layouts: [null_mut(); 3], wishes: null_mut() };
        let sums = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        call!(cublasLtMatmulDescCreate(&raw mut own.operation, sums, cudaDataType_t::CUDA_R_32F))?;
        for (layout, factor) in own.layouts.iter_mut().zip([product.right, product.left, product.out]) {
            let element = match factor.element {
                Element::F32 => cudaDataType_t::CUDA_R_32F,
                Element::F16 => cudaDataType_t::CUDA_R_16F,
                Element::Bf16 => cudaDataType_t::CUDA_R_16BF,
                Element::Fp8 => cudaDataType_t::CUDA_R_8F_E4M3,
            };
            let Factor { rows, columns, stride, .. } = if factor.is_turned { factor.turned() } else { factor };
            call!(cublasLtMatrixLayoutCreate(layout, element, columns as u64, rows as u64, stride as i64))?;
        }
        let sides = [
            (product.right, Setting::CUBLASLT_MATMUL_DESC_TRANSA, Setting::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER),
            (product.left, Setting::CUBLASLT_MATMUL_DESC_TRANSB, Setting::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER),
        ];
        for (factor, turning, scaling) in sides {
            call!(cublasLtMatmulDescSetAttribute(own.operation, turning, untyped(&i32::from(factor.is_turned)), 4))?;
            if factor.scale != Address::NONE {
                call!(cublasLtMatmulDescSetAttribute(own.operation, scaling, untyped(&factor.scale.0), 8))?;
            }
        }
        Ok(own)
    }
}

impl Drop for Described {
    fn drop(&mut self) {
        for layout in self.layouts.into_iter().filter(|layout| !layout.is_null()) {
            _ = call!(cublasLtMatrixLayoutDestroy(layout));
        }
        _ = (!self.operation.is_null()).then(|| call!(cublasLtMatmulDescDestroy(self.operation)));
        _ = (!self.wishes.is_null()).then(|| call!(cublasLtMatmulPreferenceDestroy(self.wishes)));
    }
}

/// The largest power of two, up to 256, that every row of a matrix starts at a multiple of.
fn alignment(factor: Factor) -> u32 {
    1 << (factor.address.0 | (factor.stride * factor.element.bytes()) as u64 | 256).trailing_zeros()
}

pub(crate) struct Cublas {
    handle: usize,
    workspace: Address,
    /// By a product whose addresses are replaced by their alignments.
    chosen: HashMap<Product, Option<Algorithm>>,
}

impl Cublas {
    /// The library must be loaded. The workspace lasts as long as the context.
    pub(crate) fn new(workspace: Address) -> Result<Self> {
        let mut handle = null_mut();
        call!(cublasLtCreate(&raw mut handle))?;
        Ok(Self { handle: handle as usize, workspace, chosen: HashMap::new() })
    }

    /// `None` if the library has no kernel for such a product.
    pub(crate) fn choose(&mut self, product: &Product) -> Result<Option<Algorithm>> {
        let [left, right, out] = [product.left, product.right, product.out].map(|factor| Factor {
            address: Address(alignment(factor).into()),
            scale: Address::NONE,
            ..factor
        });
        let shape = Product { left, right, out, ..*product };
        if let Some(&known) = self.chosen.get(&shape) {
            return Ok(known);
        }
        if self.chosen.len() == REMEMBERED_SHAPES {
            self.chosen.clear();
        }
        let found = self.search(product)?;
        Ok(*self.chosen.entry(shape).or_insert(found))
    }

    fn search(&self, product: &Product) -> Result<Option<Algorithm>> {
        let mut described = Described::new(product)?;
        call!(cublasLtMatmulPreferenceCreate(&raw mut described.wishes))?;
        let (Described { operation, layouts: [a, b, c], wishes }, room) = (&described, WORKSPACE_BYTES as u64);
        let most = Wish::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        call!(cublasLtMatmulPreferenceSetAttribute(*wishes, most, untyped(&room), 8))?;
        for (wish, factor) in [
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, product.right),
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, product.left),
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, product.out),
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, product.out),
        ] {
            call!(cublasLtMatmulPreferenceSetAttribute(*wishes, wish, untyped(&alignment(factor)), 4))?;
        }
        let (mut count, handle) = (0, self.handle as _);
        // SAFETY: zeros are a valid result, there is room for the one that is asked for, and the handles are alive.
        let (status, best) = unsafe {
            let mut best: sys::cublasLtMatmulHeuristicResult_t = std::mem::zeroed();
            let (results, count) = (&raw mut best, &raw mut count);
            (sys::cublasLtMatmulAlgoGetHeuristic(handle, *operation, *a, *b, *c, *c, *wishes, 1, results, count), best)
        };
        if status != cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED {
            check("cublasLtMatmulAlgoGetHeuristic", status)?;
        }
        Ok((count > 0).then_some(Algorithm(best.algo.data)))
    }

    pub(crate) fn multiply(&self, context: &Context, product: &Product, algorithm: Algorithm) -> Result<()> {
        let (described, algorithm) = (Described::new(product)?, sys::cublasLtMatmulAlgo_t { data: algorithm.0 });
        let ([a, b, c], [alpha, beta]) = (described.layouts, [1.0, f32::from(product.adds)]);
        let [right, left, out] = [product.right, product.left, product.out].map(|own| own.address.0 as *mut c_void);
        call!(cublasLtMatmul(
            self.handle as _,
            described.operation,
            untyped(&alpha),
            right,
            a,
            left,
            b,
            untyped(&beta),
            out,
            c,
            out,
            c,
            &raw const algorithm,
            self.workspace.0 as _,
            WORKSPACE_BYTES,
            context.stream().cast()
        ))
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        _ = call!(cublasLtDestroy(self.handle as _));
    }
}
