//! Multiplying by a constant.

use primus_rt_kernels::{DType, Tensor, ops};

use crate::autograd::{Tape, Var};
use crate::error::Result;

impl Tape<'_> {
    /// `factor × x`. A factor of 1 costs nothing.
    pub fn scale(&mut self, x: Var, factor: f32) -> Result<Var> {
        if factor == 1.0 {
            return Ok(x);
        }
        let rows = x.value.height();
        let factors = Tensor::from_f32(x.value.device(), DType::F32, rows, 1, &vec![factor; rows])?;
        let y = ops::scale_rows(&x.value, &factors)?;
        let dx = x.gradient;
        Ok(self.record(y, move |_, dy| dx.send(ops::scale_rows(&dy, &factors)?)))
    }
}
