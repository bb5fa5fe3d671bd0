//! Transposing matrices of FP8 bytes, several in one launch.

mod gpu;
#[cfg(test)]
mod tests;

use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// Transposes each matrix of the row of bytes `from` into the same elements of the row `to`. The matrices have these
/// padded `shapes`, and lie back to back from the start.
pub fn transpose_bytes(shapes: &[[usize; 2]], from: &Tensor, to: &Tensor) -> Result<()> {
    let check = Check::new("transpose_bytes", from);
    for tensor in [from, to] {
        check.dense("the bytes", tensor, DType::U8, [1, from.len()])?;
        check.that(tensor.byte_offset().is_multiple_of(16), || format!("{tensor:?} must be aligned to 16 bytes"))?;
    }
    let is_padded = shapes.iter().flatten().all(|side| side.is_multiple_of(16));
    check.that(is_padded && len(shapes) <= from.len(), || format!("{shapes:?} are no padded parts of {from:?}"))?;
    if from.device().is_cpu() { on_cpu(shapes, from, to) } else { gpu::transpose(shapes, from, to) }
}

/// The number of elements in all the matrices.
fn len(shapes: &[[usize; 2]]) -> usize {
    shapes.iter().map(|[rows, cols]| rows * cols).sum()
}

fn on_cpu(shapes: &[[usize; 2]], from: &Tensor, to: &Tensor) -> Result<()> {
    let bytes = from.read_raw::<u8>()?;
    let mut transposed = Vec::with_capacity(bytes.len());
    for &[rows, cols] in shapes {
        let matrix = &bytes[transposed.len()..];
        transposed.extend((0..rows * cols).map(|place| matrix[place % rows * cols + place / rows]));
    }
    to.columns(0..transposed.len())?.write_raw(&transposed)
}
