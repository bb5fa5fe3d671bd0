//! Recording ops whose backward a user of the library has written.

use primus_rt_kernels::{DType, Tensor};

use super::backward::Recording;
use super::ctx::Ctx;
use super::tape::Tape;
use super::var::Var;
use crate::contiguous::dense_as;
use crate::error::{Error, Result};

impl Tape<'_> {
    /// An empty tape with this one's context and policy. [`Self::join`] appends what it records.
    pub fn branch(&self) -> Self {
        Self::new(self.ctx, self.recompute()).replaying(self.replay.clone())
    }

    /// Appends the steps of a [branch](Self::branch).
    pub fn join(&mut self, branch: Tape) {
        self.steps.extend(branch.steps);
    }

    /// Lets `review` inspect and replace the result of the backward of all the ops recorded so far.
    pub fn review_backward(&mut self, review: impl FnOnce(Result<()>) -> Result<()> + 'static) {
        let recording = Recording(std::mem::take(&mut self.steps));
        self.record_step(move |backward| review(recording.run(backward)));
    }

    /// Records an op whose `backward` returns the gradients of its `inputs`.
    ///
    /// The output and those gradients are made contiguous and rounded to `dtype`.
    pub fn custom<const N: usize>(
        &mut self,
        inputs: [Var; N],
        output: &Tensor,
        dtype: DType,
        backward: impl FnOnce(Ctx, Tensor) -> Result<[Tensor; N]> + 'static,
    ) -> Result<Var> {
        let inputs = inputs.map(|input| (input.value.shape(), input.gradient));
        Ok(self.record(dense_as(output, dtype)?, move |state, dy| {
            let gradients = backward(state.ctx, dy)?;
            for ((shape, writer), gradient) in inputs.into_iter().zip(gradients) {
                let given = gradient.shape();
                if given != shape {
                    let problem = format!("a backward gave a gradient of {given:?} for an input of {shape:?}");
                    return Err(Error::failed(problem));
                }
                writer.send(dense_as(&gradient, dtype)?)?;
            }
            Ok(())
        }))
    }
}
