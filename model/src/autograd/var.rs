//! Variables, and how a gradient travels from the op that read a value back to the op that made it.

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use primus_rt_kernels::quantize::{Fp8Reader, Output, OutputBuffer, Written};
use primus_rt_kernels::{DType, Device, Tensor, ops};

use super::saved::Saved;
use crate::error::{Error, Result};

/// An activation `[tokens, channels]` on the tape.
///
/// It cannot be cloned, and ops take it by value. So each gradient has one writer, and is never zeroed or accumulated.
pub(crate) struct Var {
    pub value: Tensor,
    /// The place where the backward of the op that reads this variable puts its gradient.
    pub gradient: GradWriter,
    /// A way to recompute the value, under selective recompute.
    pub(super) recompute: Option<Saved>,
}

/// The writing end of a variable's gradient, held by the op that reads the variable. After a split it covers only some
/// of the columns.
pub(crate) struct GradWriter {
    slot: Rc<GradSlot>,
    columns: Range<usize>,
}

/// The reading end of a variable's gradient, held by the op that made the variable.
pub(crate) struct GradReader(Rc<GradSlot>);

struct GradSlot {
    dtype: DType,
    shape: [usize; 2],
    buffer: RefCell<OutputBuffer>,
    written_columns: Cell<usize>,
}

impl Var {
    /// A variable that holds `value`, and the reader of its gradient.
    pub fn new(value: Tensor) -> (Self, GradReader) {
        let (gradient, reader) = GradWriter::new(value.device(), value.dtype(), value.shape(), None);
        (Self::from_parts(value, gradient), reader)
    }

    /// A variable whose op was recorded before its `value` was computed.
    pub fn from_parts(value: Tensor, gradient: GradWriter) -> Self {
        Self { value, gradient, recompute: None }
    }

    /// A second variable with this value, and the reader of its gradient. The op that reads this variable must add that
    /// gradient to its own, which saves the pass over memory that a fork would take.
    pub fn twin(&self) -> (Self, GradReader) {
        let (twin, reader) = Self::new(self.value.clone());
        (Self { recompute: self.recompute.clone(), ..twin }, reader)
    }

    /// Whether [`Self::save`] would recompute the value instead of keeping it.
    pub fn is_recomputable(&self) -> bool {
        self.recompute.is_some()
    }

    /// Saves the value for the backward, as a recomputation if selective recompute offers one.
    pub fn save(self) -> (Saved, GradWriter) {
        (self.recompute.unwrap_or_else(|| Saved::keep(self.value)), self.gradient)
    }

    /// Saves the value itself for the backward, whatever the recompute policy.
    pub fn keep(self) -> (Saved, GradWriter) {
        (Saved::keep(self.value), self.gradient)
    }

    /// Splits the channels into parts of these widths. The parts are views, and so are their gradients.
    pub fn split<const N: usize>(self, widths: [usize; N]) -> Result<[Self; N]> {
        if widths.iter().sum::<usize>() != self.value.width() {
            return Err(Error::Misuse(format!("{:?} cannot be split into {widths:?}", self.value)));
        }
        let GradWriter { slot, columns } = self.gradient;
        let whole = self.recompute.map(cached);
        let mut next = 0;
        Ok(widths.map(|width| {
            let start = next;
            let end = start + width;
            next = end;
            let part_of = |whole: Saved| Saved::recompute(move |ctx| Ok(whole.get(ctx)?.columns(start..end)?));
            Self {
                value: self.value.columns(start..end).expect("the widths add up to the tensor's"),
                gradient: GradWriter { slot: Rc::clone(&slot), columns: columns.start + start..columns.start + end },
                recompute: whole.clone().map(part_of),
            }
        }))
    }
}

/// Recomputes `saved` at most once, so that the parts of a split share the result.
fn cached(saved: Saved) -> Saved {
    let cache = OnceCell::new();
    Saved::recompute(move |ctx| match cache.get() {
        Some(tensor) => Ok(Tensor::clone(tensor)),
        None => saved.get(ctx).map(|tensor| cache.get_or_init(|| tensor).clone()),
    })
}

impl GradWriter {
    /// The two ends of the gradient of an activation of this `dtype` and `shape`, which may be read in `fp8`.
    pub(super) fn new(device: &Device, dtype: DType, shape: [usize; 2], fp8: Option<Fp8Reader>) -> (Self, GradReader) {
        let buffer = RefCell::new(OutputBuffer::new(device, dtype, shape, fp8));
        let slot = Rc::new(GradSlot { dtype, shape, buffer, written_columns: Cell::new(0) });
        (Self { slot: Rc::clone(&slot), columns: 0..shape[1] }, GradReader(slot))
    }

    /// The dtype and the shape of the gradient, and so of its variable.
    pub fn dtype_and_shape(&self) -> (DType, [usize; 2]) {
        (self.slot.dtype, [self.slot.shape[0], self.columns.len()])
    }

    /// Returns an uninitialized tensor, which the caller must overwrite with the gradient.
    pub fn open(self) -> Result<Tensor> {
        Ok(self.write(OutputBuffer::tensor)?)
    }

    /// As [`Self::open`], for a kernel that can write the gradient in FP8 if that is how it will be read.
    pub fn output(self) -> Result<Output> {
        Ok(self.write(|buffer, columns| buffer.output(columns, false))?)
    }

    /// As [`Self::output`], for a caller that needs the unquantized gradient too.
    pub fn output_with_plain(self) -> Result<Output> {
        Ok(self.write(|buffer, columns| buffer.output(columns, true))?)
    }

    /// Hands over a gradient that is already computed. It may be shared, since no backward modifies its input.
    pub fn send(self, gradient: Tensor) -> Result<()> {
        if gradient.shape() != self.slot.shape {
            return Ok(ops::copy(&gradient, &self.open()?)?);
        }
        self.write(|buffer, _| buffer.set(gradient));
        Ok(())
    }

    fn write<T>(self, write: impl FnOnce(&mut OutputBuffer, Range<usize>) -> T) -> T {
        self.slot.written_columns.update(|written| written + self.columns.len());
        write(&mut self.slot.buffer.borrow_mut(), self.columns)
    }
}

impl GradReader {
    /// Takes the gradient. Columns that no op wrote are an error, so uninitialized memory is never read.
    pub fn take(self) -> Result<Tensor> {
        Ok(self.take_written()?.plain()?)
    }

    /// As [`Self::take`], for a gradient that may have been written in FP8.
    pub(super) fn take_written(self) -> Result<Written> {
        if self.0.written_columns.get() == self.0.shape[1] {
            return Ok(self.0.buffer.borrow_mut().finish()?);
        }
        let way_out = "a sublayer's ops must read its input, each `Var` that they make, and each part of a split";
        Err(Error::failed(format!("no op used all of an activation of {:?}; {way_out}", self.0.shape)))
    }

    /// Takes the gradient of a variable that may have gone unused.
    pub fn take_if_used(self) -> Result<Option<Tensor>> {
        (self.0.written_columns.get() > 0).then(|| self.take()).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(values: &[f32]) -> Result<Tensor> {
        Ok(Tensor::from_f32(&Device::cpu(), DType::F32, 1, values.len(), values)?)
    }

    #[test]
    fn the_gradients_of_parts_land_side_by_side() -> Result<()> {
        let (x, reader) = Var::new(row(&[1.0, 2.0, 3.0, 4.0])?);
        let [a, rest] = x.split([1, 3])?;
        let [b, c] = rest.split([2, 1])?;
        assert_eq!(b.value.to_f32()?, [2.0, 3.0]);
        c.gradient.open()?.write_f32(&[40.0])?;
        a.gradient.open()?.write_f32(&[10.0])?;
        b.gradient.send(row(&[20.0, 30.0])?)?;
        assert_eq!(reader.take()?.to_f32()?, [10.0, 20.0, 30.0, 40.0]);
        Ok(())
    }

    #[test]
    fn a_whole_gradient_is_not_copied() -> Result<()> {
        let (x, reader) = Var::new(row(&[1.0, 2.0])?);
        let gradient = row(&[3.0, 4.0])?;
        x.gradient.send(gradient.clone())?;
        assert!(reader.take()?.is(&gradient));
        Ok(())
    }

    #[test]
    fn a_part_that_nothing_used_is_an_error() -> Result<()> {
        let (x, reader) = Var::new(row(&[1.0, 2.0])?);
        let [used, _unused] = x.split([1, 1])?;
        used.gradient.open()?;
        assert!(reader.take_if_used().is_err_and(|error| error.to_string().starts_with("no op used all")));
        Ok(())
    }
}
