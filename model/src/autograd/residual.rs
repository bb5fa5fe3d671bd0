//! The residual stream.

use primus_rt_kernels::{Tensor, ops};

use super::var::{GradReader, GradWriter};
use super::{Tape, Var};
use crate::error::Result;

/// The stream as `residual + update`. The sum is left to the next norm, which reads both anyway.
pub(crate) struct Residual {
    pub residual: Var,
    pub update: Option<Var>,
}

/// Where the gradient of a stream's sum goes: to both of its terms.
pub(crate) struct SumGradient([Option<GradWriter>; 2]);

impl From<Var> for Residual {
    fn from(residual: Var) -> Self {
        Self { residual, update: None }
    }
}

impl Residual {
    /// A stream that comes from off the tape, and where its gradient will be.
    pub fn entering(value: Tensor) -> (Self, GradReader) {
        let (residual, gradient) = Var::new(value);
        (residual.into(), gradient)
    }

    /// Takes it off the tape.
    pub fn leave(self) -> Result<(Tensor, SumGradient)> {
        Ok((self.sum()?, self.into_gradient()))
    }

    pub fn sum(&self) -> Result<Tensor> {
        self.update.as_ref().map_or(Ok(self.residual.value.clone()), |update| add(&self.residual.value, &update.value))
    }

    pub(crate) fn into_gradient(self) -> SumGradient {
        SumGradient([Some(self.residual), self.update].map(|term| term.map(|term| term.gradient)))
    }
}

impl SumGradient {
    pub fn send(self, gradient: &Tensor) -> Result<()> {
        self.0.into_iter().flatten().try_for_each(|term| term.send(gradient.clone()))
    }
}

impl Tape<'_> {
    /// Returns the stream's sum twice, for a sublayer that has no norm in front of it.
    pub fn add_and_fork(&mut self, stream: Residual) -> Result<(Var, Var)> {
        let (sum, dsum) = stream.leave()?;
        let (first, dfirst) = Var::new(sum.clone());
        Ok((first, self.record(sum, move |_, dsecond| dsum.send(&add(&dfirst.take()?, &dsecond)?))))
    }

    /// Returns `x` twice, for two readers.
    pub fn fork(&mut self, x: Var) -> Result<(Var, Var)> {
        let (remake, (first, second)) = (x.remake.clone(), self.add_and_fork(x.into())?);
        Ok((Var { remake: remake.clone(), ..first }, Var { remake, ..second }))
    }

    pub fn add(&mut self, a: Var, b: Var) -> Result<Var> {
        let (sum, dsum) = Residual { residual: a, update: Some(b) }.leave()?;
        Ok(self.record(sum, move |_, dy| dsum.send(&dy)))
    }
}

fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let sum = crate::parallel::dense_copy(a)?;
    ops::add(b, &sum)?;
    Ok(sum)
}
