//! The driver's encoding of a tensor for the copy engine.

use cudarc::driver::sys::{
    self, CUtensorMapDataType::*, CUtensorMapFloatOOBfill::*, CUtensorMapInterleave::*, CUtensorMapL2promotion::*,
    CUtensorMapSwizzle::*,
};

use super::{call, library_has};
use crate::Result;

/// A bf16 tensor of four dimensions, innermost first, and the box that one copy takes of it. All count elements.
/// A box's rows land with the 128-byte swizzle, and what lies outside the tensor as zeros.
pub struct TensorMap {
    pub address: u64,
    pub sizes: [usize; 4],
    /// Of the outer three.
    pub strides: [usize; 3],
    pub box_sizes: [usize; 4],
}

impl TensorMap {
    /// Drivers before CUDA 12 have none.
    pub(super) fn is_supported() -> bool {
        library_has!(cuTensorMapEncodeTiled)
    }

    pub fn encode(&self) -> Result<[u64; 16]> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        let (sizes, stride_bytes) = (self.sizes.map(|size| size as u64), self.strides.map(|stride| 2 * stride as u64));
        let box_sizes = self.box_sizes.map(|size| size as u32);
        // SAFETY: the arrays are as long as four dimensions need, and the address is only recorded.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                &mut map,
                CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                4,
                std::ptr::without_provenance_mut(self.address as usize),
                sizes.as_ptr(),
                stride_bytes.as_ptr(),
                box_sizes.as_ptr(),
                [1; 4].as_ptr(),
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))?;
        }
        Ok(map.opaque)
    }
}
