//! Contiguous copies of tensors that may be strided views.

use primus_rt_kernels::{DType, Tensor, ops};

use crate::error::Result;

/// A contiguous tensor of `dtype` with the values of `source`. It copies only if `source` is not one already.
pub(crate) fn dense_as(source: &Tensor, dtype: DType) -> Result<Tensor> {
    if source.is_dense() && source.dtype() == dtype {
        return Ok(source.clone());
    }
    let copy = Tensor::empty(source.device(), dtype, source.height(), source.width())?;
    ops::copy(source, &copy)?;
    Ok(copy)
}

/// A contiguous copy of `source` that shares no memory with it.
pub(crate) fn dense_copy(source: &Tensor) -> Result<Tensor> {
    let copy = source.empty_like()?;
    ops::copy(source, &copy)?;
    Ok(copy)
}
