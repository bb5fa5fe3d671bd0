//! Matrix products through cuBLASLt.
//!
//! cuBLASLt is column-major, and a row-major matrix is its transpose there. So `out = a b` is asked as `outᵀ = bᵀ aᵀ`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{from_ref, null_mut};

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t::*, cublasLtMatmulDescAttributes_t::*, cublasLtMatmulPreferenceAttributes_t::*,
    cublasLtReductionScheme_t::*, cublasStatus_t, cudaDataType_t::*,
};

use super::{Stream, call, library_has};
use crate::ops::{Element, Product};
use crate::{DType, Error, Result, Tensor};

pub fn version() -> Result<String> {
    if !library_has!(cublasLtGetVersion, cublasLtMatmul) {
        let fix = "install the CUDA toolkit (12 or 13), and add its lib64 folder to LD_LIBRARY_PATH";
        return Err(Error::MissingLibrary { library: "libcublasLt.so", fix });
    }
    // SAFETY: the library is present, and the call has no preconditions.
    let version = unsafe { sys::cublasLtGetVersion() };
    Ok(format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100))
}

/// The library's handle, and a plan for each shape seen. Its context must be bound to the calling thread.
pub struct Blas {
    plans: HashMap<Problem, Plan>,
    handle: Owned<sys::cublasLtContext>,
}

// SAFETY: cuBLASLt's handles belong to no thread, and `&mut self` keeps calls apart.
unsafe impl Send for Blas {}

impl Blas {
    pub fn new() -> Result<Self> {
        version()?;
        // SAFETY: the pointer is to a live handle.
        let handle = Owned::new(sys::cublasLtDestroy, |raw| unsafe { call!(cublasLtCreate(raw)) })?;
        Ok(Self { plans: HashMap::new(), handle })
    }

    pub fn multiply(&mut self, stream: &Stream, product: &Product, workspace: &Tensor) -> Result<()> {
        let [a_code, b_code] = product.codes;
        let scales = [b_code, a_code].map(|code| code.map(|code| code.scales.address()));
        let tensors = [(product.b, b_code), (product.a, a_code), (product.out, None)];
        let problem = Problem {
            layouts: tensors.map(|(tensor, code)| Layout::of(tensor, code.map(|code| code.element))),
            transposes: [product.transpose_b, product.transpose_a],
            has_block_scales: a_code.is_some_and(|code| code.is_by_blocks()),
            workspace_bytes: workspace.len() * workspace.dtype().size(),
        };
        let plan = match self.plans.entry(problem) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Plan::new(self.handle.raw, &problem, scales)?),
        };
        set_scales(&plan.operation, scales)?;
        let (alpha, beta) = (1.0f32, f32::from(product.accumulate));
        let [first, second, out, scratch] =
            [product.b, product.a, product.out, workspace].map(|t| t.address() as *mut c_void);
        let [first_layout, second_layout, out_layout] = plan.layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: each layout was made from its tensor. The scalars are read before the call returns, and the pool
        // reuses the tensors' memory only for work that is queued later on this stream.
        unsafe {
            call!(cublasLtMatmul(
                self.handle.raw,
                plan.operation.raw,
                from_ref(&alpha).cast(),
                first,
                first_layout,
                second,
                second_layout,
                from_ref(&beta).cast(),
                out,
                out_layout,
                out,
                out_layout,
                &plan.algorithm,
                scratch,
                problem.workspace_bytes,
                stream.raw().cast(),
            ))
        }
    }
}

/// All that the choice of an algorithm depends on: never a timing, so that runs repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Problem {
    layouts: [Layout; 3],
    transposes: [bool; 2],
    has_block_scales: bool,
    workspace_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Layout {
    dtype: DType,
    /// What its bytes are, if it holds bytes.
    element: Option<Element>,
    shape: [usize; 2],
    stride: usize,
    alignment: u32,
}

impl Layout {
    fn of(tensor: &Tensor, element: Option<Element>) -> Self {
        // Buffers start on 256 bytes, so only the view's offset matters.
        let alignment = 1 << (tensor.byte_offset() | 256).trailing_zeros();
        Self { dtype: tensor.dtype(), element, shape: tensor.shape(), stride: tensor.stride(), alignment }
    }

    fn describe(&self) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
        let dtype = match (self.element, self.dtype) {
            (Some(Element::E4M3), _) => CUDA_R_8F_E4M3,
            (Some(Element::E5M2), _) => CUDA_R_8F_E5M2,
            (None, DType::Bf16) => CUDA_R_16BF,
            (None, _) => CUDA_R_32F,
        };
        let ([rows, cols], stride) = (self.shape.map(|size| size as u64), self.stride as i64);
        // SAFETY: the pointer is to a live handle.
        let create = |raw| unsafe { call!(cublasLtMatrixLayoutCreate(raw, dtype, cols, rows, stride)) };
        Owned::new(sys::cublasLtMatrixLayoutDestroy, create)
    }
}

struct Plan {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Plan {
    fn new(handle: sys::cublasLtHandle_t, problem: &Problem, scales: [Option<u64>; 2]) -> Result<Self> {
        let (operation, preference) = (operation(problem)?, preference(problem)?);
        set_scales(&operation, scales)?;
        let [first, second, out] = &problem.layouts;
        let layouts = [first.describe()?, second.describe()?, out.describe()?];
        let [first, second, out] = layouts.each_ref().map(|layout| layout.raw);
        let (mut best, mut found) = (MaybeUninit::<sys::cublasLtMatmulHeuristicResult_t>::zeroed(), 0);
        // SAFETY: every handle is live, and there is room for the one result asked for, whose zeros are valid too.
        let best = unsafe {
            let (operation, preference, result) = (operation.raw, preference.raw, best.as_mut_ptr());
            call!(cublasLtMatmulAlgoGetHeuristic(
                handle, operation, first, second, out, out, preference, 1, result, &mut found
            ))?;
            best.assume_init()
        };
        if found == 0 {
            return Err(Error::Unavailable(format!("cuBLASLt has no algorithm for {problem:?}")));
        }
        Ok(Self { operation, layouts, algorithm: best.algo })
    }
}

fn operation(problem: &Problem) -> Result<Owned<sys::cublasLtMatmulDescOpaque_t>> {
    // SAFETY: the pointer is to a live handle.
    let create = |raw| unsafe { call!(cublasLtMatmulDescCreate(raw, CUBLAS_COMPUTE_32F, CUDA_R_32F)) };
    let operation = Owned::new(sys::cublasLtMatmulDescDestroy, create)?;
    let transposes = [CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB].into_iter();
    let modes = [CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE].into_iter();
    let by_blocks = sys::cublasLtMatmulMatrixScale_t::CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0 as i32;
    let modes = modes.filter(|_| problem.has_block_scales).map(|mode| (mode, by_blocks));
    for (attribute, value) in transposes.zip(problem.transposes.map(i32::from)).chain(modes) {
        // SAFETY: each attribute is an int32. In a transposition, CUBLAS_OP_N is 0 and CUBLAS_OP_T is 1.
        unsafe { call!(cublasLtMatmulDescSetAttribute(operation.raw, attribute, from_ref(&value).cast(), 4))? };
    }
    Ok(operation)
}

/// The addresses of each FP8 factor's scales. Fast accumulation stays off, as it is by default.
fn set_scales(operation: &Owned<sys::cublasLtMatmulDescOpaque_t>, scales: [Option<u64>; 2]) -> Result<()> {
    let attributes = [CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER];
    for (attribute, address) in attributes.into_iter().zip(scales) {
        let Some(address) = address else { continue };
        // SAFETY: both attributes are a pointer, which only the product on the device follows.
        unsafe { call!(cublasLtMatmulDescSetAttribute(operation.raw, attribute, from_ref(&address).cast(), 8))? };
    }
    Ok(())
}

fn preference(problem: &Problem) -> Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>> {
    // SAFETY: the pointer is to a live handle.
    let create = |raw| unsafe { call!(cublasLtMatmulPreferenceCreate(raw)) };
    let preference = Owned::new(sys::cublasLtMatmulPreferenceDestroy, create)?;
    let set = |attribute, value: &[u8]| {
        // SAFETY: the length is the value's own, and the library checks it against the attribute.
        unsafe {
            call!(cublasLtMatmulPreferenceSetAttribute(preference.raw, attribute, value.as_ptr().cast(), value.len()))
        }
    };
    let [first, second, out] = problem.layouts.map(|layout| layout.alignment.to_ne_bytes());
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(problem.workspace_bytes as u64).to_ne_bytes())?;
    // The other schemes add up a split sum in bf16, or in an order that varies.
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32).to_ne_bytes())?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &first)?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &second)?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &out)?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &out)?;
    Ok(preference)
}

/// A handle of the library's, with the function that destroys it.
struct Owned<T> {
    raw: *mut T,
    destroy: unsafe fn(*mut T) -> cublasStatus_t,
}

impl<T> Owned<T> {
    fn new(
        destroy: unsafe fn(*mut T) -> cublasStatus_t,
        create: impl FnOnce(*mut *mut T) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = null_mut();
        create(&mut raw)?;
        Ok(Self { raw, destroy })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle was created in `new`, and is not used again.
        unsafe { (self.destroy)(self.raw) };
    }
}
