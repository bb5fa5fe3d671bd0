//! The residual stream, and the two ops that join and split the graph: add and fork.

use primus_rt_kernels::quantize::Output;
use primus_rt_kernels::{Tensor, ops};

use super::tape::Tape;
use super::var::{GradReader, GradWriter, Var};
use crate::contiguous::dense_as;
use crate::error::Result;

/// The residual stream as the unevaluated sum `residual + update`, so that the next norm's kernel can fuse the add.
pub(crate) struct Residual {
    pub residual: Var,
    /// The last sublayer's output, if it has not been added yet.
    pub update: Option<Var>,
}

/// Sends the gradient of a [`Residual`] to both terms of its sum.
pub(crate) struct ResidualGradWriter {
    residual: GradWriter,
    update: Option<GradWriter>,
}

impl From<Var> for Residual {
    fn from(residual: Var) -> Self {
        Self { residual, update: None }
    }
}

impl Residual {
    /// Starts a residual stream from a tensor that no op on this tape made. The backward fills the returned reader.
    pub fn from_input(value: Tensor) -> (Self, GradReader) {
        let (residual, gradient) = Var::new(value);
        (residual.into(), gradient)
    }

    /// Ends the stream as a plain tensor. Its gradient must be sent to the returned writer before the backward.
    pub fn into_output(self) -> Result<(Tensor, ResidualGradWriter)> {
        Ok((self.sum()?, self.into_gradient()))
    }

    /// Evaluates `residual + update`, without recording a backward.
    pub fn sum(&self) -> Result<Tensor> {
        match &self.update {
            Some(update) => Ok(ops::sum(&self.residual.value, &update.value)?),
            None => Ok(self.residual.value.clone()),
        }
    }

    /// Drops the values, and keeps the destination of the sum's gradient.
    pub fn into_gradient(self) -> ResidualGradWriter {
        ResidualGradWriter { residual: self.residual.gradient, update: self.update.map(|update| update.gradient) }
    }
}

impl ResidualGradWriter {
    pub fn send(self, gradient: &Tensor) -> Result<()> {
        [self.residual].into_iter().chain(self.update).try_for_each(|term| term.send(gradient.clone()))
    }

    /// Has `kernel` write the gradient, also in FP8 if the last sublayer reads it so.
    pub fn write(self, kernel: impl FnOnce(&Output) -> Result<()>) -> Result<()> {
        let Some(update) = self.update else { return kernel(&self.residual.output()?) };
        let output = update.output_with_plain()?;
        kernel(&output)?;
        let gradient = output.plain()?;
        self.residual.send(dense_as(gradient, gradient.dtype())?)
    }
}

impl Tape<'_> {
    /// Returns the stream's sum twice: for the skip connection, and for a sublayer that has no norm in front.
    pub fn add_and_fork(&mut self, stream: Residual) -> Result<(Var, Var)> {
        let (sum, dsum) = stream.into_output()?;
        let (first, dfirst) = Var::new(sum.clone());
        let second = self.record(sum, move |_, dsecond| dsum.send(&ops::sum(&dfirst.take()?, &dsecond)?));
        Ok((first, second))
    }

    /// Returns `x` twice, for two ops to read. The backward adds their gradients.
    pub fn fork(&mut self, x: Var) -> Result<(Var, Var)> {
        let recompute = x.recompute.clone();
        let (first, second) = self.add_and_fork(x.into())?;
        Ok((Var { recompute: recompute.clone(), ..first }, Var { recompute, ..second }))
    }

    /// `a + b`.
    pub fn add(&mut self, a: Var, b: Var) -> Result<Var> {
        let (sum, dsum) = Residual { residual: a, update: Some(b) }.into_output()?;
        Ok(self.record(sum, move |_, dy| dsum.send(&dy)))
    }
}
