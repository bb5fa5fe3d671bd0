//! Layerwise distillation: each changed mixer gets the teacher's input, and learns the teacher's output.
//!
//! No gradient crosses a mixer, so each one's backward follows its forward at once, and a pipeline sends no gradients.

use std::ops::Range;

use primus_rt_collectives::Axis;
use primus_rt_kernels::{Tensor, ops};

use super::Stage;
use super::teacher::Teacher;
use crate::autograd::{Residual, Tape};
use crate::error::Result;
use crate::nn::{Targets, TokenInfo};
use crate::partition::Partition;
use crate::tokens::LocalBatch;
use crate::zero::WeightUse;

/// What the mixers' losses on one micro-batch share.
struct LossInputs<'a> {
    tokens: &'a TokenInfo,
    /// The target ids of this rank's rows of the residual stream. Only rows with a target count.
    targets: Tensor,
    gradient_scale: f32,
    /// The sum of the distances.
    total: Tensor,
}

impl Stage {
    /// Runs the teacher's `units` but its head, and trains the student's mixers among them. Returns the teacher's
    /// stream.
    pub(super) fn train_mixers(
        &mut self,
        teacher: &mut Teacher,
        units: Range<usize>,
        batch: &LocalBatch,
        input: Option<Tensor>,
        targets: &Targets,
    ) -> Result<Option<Tensor>> {
        let own_rows = Partition::in_group(self.mesh.group(Axis::Tp)).range(targets.ids.len());
        let inputs = LossInputs {
            tokens: &batch.info,
            targets: Tensor::from_i32(&self.device, &targets.ids[own_rows])?,
            gradient_scale: targets.gradient_scale.unwrap_or(0.0),
            total: targets.sums.distillation()?,
        };
        let Teacher { stage: teacher, taught_mixers, .. } = teacher;
        let units = units.start..units.end.min(teacher.transformer.last_unit());
        let mut stream = input.map(|input| Residual::from_input(input).0);
        for unit in units.clone() {
            teacher.unshard_and_prefetch((unit, WeightUse::Forward), &units, unit + 1, None)?;
            let t = &mut Tape::new(teacher.ctx(), None);
            let Some((layer, mut residual)) = unit.checked_sub(1).zip(stream.take()) else {
                stream = Some(teacher.transformer.forward(t, unit, None, batch, false)?);
                continue;
            };
            for index in 0..teacher.spec.layers[layer].sublayers.len() {
                let (x, y) = teacher.transformer.layers[layer].branch(index, t, residual, &batch.info)?;
                if taught_mixers.contains(&[layer, index]) {
                    self.unshard_and_prefetch((unit, WeightUse::Both), &units, unit + 1, None)?;
                    self.train_mixer([layer, index], &x.value, &y.value, &inputs)?;
                    self.shards.reduce(unit, false)?;
                }
                residual = teacher.transformer.layers[layer].join(index, t, x, y)?;
            }
            stream = Some(residual);
        }
        stream.map(|stream| stream.sum()).transpose()
    }

    /// Runs one mixer forward from the teacher's stream `x`, and backward from its distance to the `wanted` output.
    fn train_mixer(&self, [layer, index]: [usize; 2], x: &Tensor, wanted: &Tensor, inputs: &LossInputs) -> Result<()> {
        let mut t = Tape::new(self.ctx(), Some(self.options.recompute));
        let (stream, _unused_gradient) = Residual::from_input(x.clone());
        let (residual, y) = self.transformer.layers[layer].branch(index, &mut t, stream, inputs.tokens)?;
        let dy = ops::distance(&y.value, wanted, &inputs.targets, inputs.gradient_scale, &inputs.total)?;
        Residual { residual, update: Some(y) }.into_gradient().send(&dy)?;
        t.finish().backward(self.ctx())
    }
}
