//! Variables, and the way of their gradients from the op that reads a value back to the op that made it.

use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::rc::Rc;

use primus_rt_kernels::ops::Source;
use primus_rt_kernels::{DType, Device, Tensor, ops};

use crate::error::{Error, Result};
use crate::zero::ShardedParams;

/// A way to have a value in the backward.
pub(crate) type Saved = Rc<dyn Fn(&ShardedParams) -> Result<Tensor>>;

/// An activation `[tokens, channels]`.
///
/// It cannot be cloned, and ops take it by value. So each gradient has one writer, and is never zeroed or added to.
pub(crate) struct Var {
    pub(crate) value: Tensor,
    pub(crate) gradient: GradWriter,
    /// How to compute it again, if that is better than keeping it.
    pub(crate) remake: Option<Saved>,
    /// Present if it is left to the quantizer of the one product that reads it. `value` then only has its shape and type.
    pub(crate) deferred: Option<Source>,
}

/// Where an op's backward puts the gradient of an input: some columns of its maker's [`GradReader`].
pub(crate) struct GradWriter {
    slot: Rc<Slot>,
    columns: Range<usize>,
}

/// Where an op's backward finds the gradient of its output.
pub(crate) struct GradReader(Rc<Slot>);

struct Slot {
    device: Device,
    dtype: DType,
    shape: [usize; 2],
    /// Allocated by the first writer.
    tensor: Cell<Option<Tensor>>,
    written_columns: Cell<usize>,
}

impl Var {
    pub(crate) fn new(value: Tensor) -> (Self, GradReader) {
        let (device, dtype, shape) = (value.device().clone(), value.dtype(), value.shape());
        let slot = Rc::new(Slot { device, dtype, shape, tensor: Cell::new(None), written_columns: Cell::new(0) });
        let gradient = GradWriter { slot: Rc::clone(&slot), columns: 0..value.width() };
        (Self { value, gradient, remake: None, deferred: None }, GradReader(slot))
    }

    /// What the backward of its reader needs of it.
    pub(crate) fn save(self) -> (Saved, GradWriter) {
        let Self { value, gradient, remake, .. } = self;
        (remake.unwrap_or_else(|| Rc::new(move |_| Ok(value.clone()))), gradient)
    }

    /// Cuts the channels into parts of these widths. The parts are views, and so are their gradients.
    pub fn split<const N: usize>(self, widths: [usize; N]) -> Result<[Self; N]> {
        if widths.iter().sum::<usize>() != self.value.width() {
            return Err(Error::Misuse(format!("{:?} cannot be split into {widths:?}", self.value)));
        }
        let GradWriter { slot, columns } = self.gradient;
        let (remake, mut end) = (self.remake.map(only_once), 0);
        Ok(widths.map(|width| {
            let start = end;
            end += width;
            let gradient = GradWriter { slot: Rc::clone(&slot), columns: columns.start + start..columns.start + end };
            let value = self.value.columns(start..end).expect("the widths add up to the tensor's");
            let part_of =
                |whole: Saved| Rc::new(move |shards: &ShardedParams| Ok(whole(shards)?.columns(start..start + width)?));
            Self { value, gradient, remake: remake.clone().map(|whole| part_of(whole) as Saved), deferred: None }
        }))
    }
}

/// Keeps what `remake` makes, for as long as any part may still ask for it.
fn only_once(remake: Saved) -> Saved {
    let made = OnceCell::new();
    Rc::new(move |shards| match made.get() {
        Some(tensor) => Ok(Tensor::clone(tensor)),
        None => remake(shards).map(|tensor| made.get_or_init(|| tensor).clone()),
    })
}

impl GradWriter {
    /// The tensor that the backward must overwrite with the gradient.
    pub fn open(self) -> Result<Tensor> {
        let Slot { device, dtype, shape: [rows, columns], tensor, .. } = &*self.slot;
        let whole = tensor.take().map_or_else(|| Tensor::empty(device, *dtype, *rows, *columns), Ok)?;
        let part = whole.columns(self.columns.clone())?;
        self.fill(whole);
        Ok(part)
    }

    /// Hands over a gradient that exists already. It may be shared, since no backward changes what it is given.
    pub fn send(self, gradient: Tensor) -> Result<()> {
        if gradient.shape() != self.slot.shape {
            return Ok(ops::copy(&gradient, &self.open()?)?);
        }
        self.fill(gradient);
        Ok(())
    }

    fn fill(self, whole: Tensor) {
        self.slot.tensor.set(Some(whole));
        self.slot.written_columns.update(|written| written + self.columns.len());
    }
}

impl GradReader {
    /// The gradient. If some of the variable went unused, that is an error rather than memory that nobody wrote.
    pub fn take(self) -> Result<Tensor> {
        let complete = self.0.written_columns.get() == self.0.shape[1];
        let gradient = self.0.tensor.take().filter(|_| complete);
        let way_out = "a sublayer's ops must read its input, each `Var` that they make, and each part of a split";
        gradient
            .ok_or_else(|| Error::failed(format!("no op used all of an activation of {:?}; {way_out}", self.0.shape)))
    }

    /// The gradient of a variable that need not be used.
    pub(crate) fn take_if_used(self) -> Result<Option<Tensor>> {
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
        let (x, inbox) = Var::new(row(&[1.0, 2.0, 3.0, 4.0])?);
        let [a, rest] = x.split([1, 3])?;
        let [b, c] = rest.split([2, 1])?;
        assert_eq!(b.value.to_f32()?, [2.0, 3.0]);
        c.gradient.open()?.write_f32(&[40.0])?;
        a.gradient.open()?.write_f32(&[10.0])?;
        b.gradient.send(row(&[20.0, 30.0])?)?;
        assert_eq!(inbox.take()?.to_f32()?, [10.0, 20.0, 30.0, 40.0]);
        Ok(())
    }

    #[test]
    fn a_whole_gradient_is_not_copied() -> Result<()> {
        let ((x, inbox), gradient) = (Var::new(row(&[1.0, 2.0])?), row(&[3.0, 4.0])?);
        x.gradient.send(gradient.clone())?;
        assert!(inbox.take()?.is(&gradient));
        Ok(())
    }

    #[test]
    fn a_part_that_nothing_used_is_an_error() -> Result<()> {
        let (x, inbox) = Var::new(row(&[1.0, 2.0])?);
        let [used, _unused] = x.split([1, 1])?;
        used.gradient.open()?;
        assert!(inbox.take_if_used().is_err_and(|error| error.to_string().starts_with("no op used all")));
        Ok(())
    }
}
