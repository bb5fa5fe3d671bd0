//! Copies and sums between float tensors of any dtypes and strides.

mod cpu;
mod gpu;
mod host;
#[cfg(test)]
mod tests;

use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// How a copy updates its target.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Overwrite,
    Add,
    /// The source is one row, which is added to every row.
    AddRow,
}

/// Sets `target = source`, rounding to the target's dtype. They may be views of one buffer that do not overlap.
///
/// Dense integers can be copied too, to integers, and so can bytes that make up whole words.
pub fn copy(source: &Tensor, target: &Tensor) -> Result<()> {
    let check = Check::new("copy", target);
    let shape = target.shape();
    if target.dtype() == DType::U8 {
        check.dense("source", source, DType::U8, shape)?;
        return copy(&source.words()?, &target.words()?);
    }
    if target.dtype() == DType::I32 {
        // Integers are moved as the floats with the same bits.
        check.dense("source", source, DType::I32, shape)?;
    } else {
        check.floats("source", source, shape)?;
    }
    apply(Mode::Overwrite, source, target)
}

/// Sets `target += source`. They may be views of one buffer that do not overlap.
pub fn add(source: &Tensor, target: &Tensor) -> Result<()> {
    Check::new("add", target).floats("source", source, target.shape())?.floats("target", target, target.shape())?;
    apply(Mode::Add, source, target)
}

/// Returns `a + b`, dense and in the dtype of `a`.
pub fn sum(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Check::new("sum", a).floats("a", a, a.shape())?.floats("b", b, a.shape())?;
    let sum = a.empty_like()?;
    if a.device().is_cpu() {
        cpu::apply(Mode::Overwrite, a, &sum)?;
        cpu::apply(Mode::Add, b, &sum)?;
    } else {
        gpu::apply(Mode::Add, b, a, &sum)?;
    }
    Ok(sum)
}

/// Adds `bias` to every row of `target`. Its gradient is [`add_column_sums`](super::add_column_sums).
pub fn add_bias(bias: &Tensor, target: &Tensor) -> Result<()> {
    Check::new("add_bias", target).parameter("bias", bias, target.width())?.floats("target", target, target.shape())?;
    apply(Mode::AddRow, &bias.reshape(1, bias.len())?, target)
}

fn apply(mode: Mode, source: &Tensor, target: &Tensor) -> Result<()> {
    if target.device().is_cpu() { cpu::apply(mode, source, target) } else { gpu::apply(mode, source, target, target) }
}
