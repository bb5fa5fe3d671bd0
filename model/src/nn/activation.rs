//! Activation functions, plain or gated.

use primus_rt_kernels::ops::{Activate, Activation};

use crate::autograd::{Ctx, GradWriter, Tape, Var};
use crate::error::Result;

impl Tape<'_> {
    /// `activation(z)`, times `factor` if there is one.
    pub fn activate(&mut self, activation: Activation, z: Var, factor: Option<Var>) -> Result<Var> {
        let (z, dz) = z.keep();
        let (factor, dfactor) = factor.map(Var::keep).unzip();
        let inputs = move |ctx: Ctx| -> Result<_> {
            Ok((z.get(ctx)?, factor.as_ref().map(|factor| factor.get(ctx)).transpose()?))
        };
        let forward = {
            let inputs = inputs.clone();
            move |ctx: Ctx| {
                let (z, factor) = inputs(ctx)?;
                Ok(Activate { activation, z: &z, factor: factor.as_ref() }.forward()?)
            }
        };
        let y = self.record(forward(self.ctx)?, move |backward, dy| {
            let (z, factor) = inputs(backward.ctx)?;
            let dz = dz.open()?;
            let dfactor = dfactor.map(GradWriter::open).transpose()?;
            Ok(Activate { activation, z: &z, factor: factor.as_ref() }.backward(&dy, &dz, dfactor.as_ref())?)
        });
        Ok(self.recomputable(y, forward))
    }
}
