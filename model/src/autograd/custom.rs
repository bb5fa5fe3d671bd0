//! What the public tape is made of.

use primus_rt_kernels::{DType, Tensor};

use super::{Recording, Tape, Var};
use crate::error::{Error, Result};
use crate::parallel::dense_as;
use crate::zero::ShardedParams;

impl Var {
    pub fn tensor(&self) -> &Tensor {
        &self.value
    }
}

impl<'a> Tape<'a> {
    pub fn shards(&self) -> &'a ShardedParams {
        self.shards
    }

    /// An empty tape that records as this one does.
    pub fn branch(&self) -> Self {
        Self { steps: Vec::new(), ..*self }
    }

    pub fn join(&mut self, Recording(steps): Recording) {
        self.steps.extend(steps);
    }

    /// Lets `review` see and change how the backward of all ops so far has ended.
    pub fn review_backward(&mut self, review: impl FnOnce(Result<()>) -> Result<()> + 'static) {
        let recording = Recording(std::mem::take(&mut self.steps));
        self.record_step(move |backward| review(recording.run(backward)));
    }

    /// An op whose `backward` returns the gradients of its `inputs`. Every tensor is brought to `dtype`.
    pub fn custom<const N: usize>(
        &mut self,
        inputs: [Var; N],
        (output, dtype): (&Tensor, DType),
        backward: impl FnOnce(&ShardedParams, Tensor) -> Result<[Tensor; N]> + 'static,
    ) -> Result<Var> {
        let inputs = inputs.map(|input| (input.value.shape(), input.gradient));
        Ok(self.record(dense_as(output, dtype)?, move |context, dy| {
            let gradients = backward(context.shards, dy)?;
            inputs.into_iter().zip(gradients).try_for_each(|((shape, outbox), gradient)| {
                if gradient.shape() != shape {
                    let given = gradient.shape();
                    return Err(Error::failed(format!(
                        "a backward gave a gradient of {given:?} for an input of {shape:?}"
                    )));
                }
                outbox.send(dense_as(&gradient, dtype)?)
            })
        }))
    }
}
