//! The ops at the two ends of a model: from tokens, and to the loss.

use std::ops::Range;

use primus_rt_kernels::ops::{self, CrossEntropy};
use primus_rt_kernels::{Device, Tensor, padded};

use super::{Tape, Var};
use crate::error::Result;
use crate::params::ParamId;

#[derive(Clone, Copy)]
pub(crate) struct Embedding {
    pub table: ParamId,
    /// The token whose row gets no gradient from being looked up.
    pub frozen: Option<i32>,
}

#[derive(Clone, Copy)]
pub(crate) struct Head {
    pub weight: ParamId,
    pub vocab: usize,
}

impl Head {
    /// How many tokens' logits exist at once. Each chunk rereads the weight and its gradient, so it should be large.
    fn chunk(self, device: &Device) -> usize {
        let logits = if device.is_cpu() { 1 << 25 } else { 1 << 31 };
        (logits / padded(self.vocab)).clamp(64, 8192)
    }
}

/// What a micro-batch should predict, and what becomes of its loss.
#[derive(Clone, Copy)]
pub(crate) struct Targets<'a> {
    pub ids: &'a [i32],
    /// The summed loss is added to this one f32.
    pub loss: &'a Tensor,
    /// Gradients are those of this multiple of the summed loss. Evaluation has none.
    pub gradient_scale: Option<f32>,
}

impl Tape<'_> {
    pub fn embed(&mut self, tokens: &[i32], Embedding { table, frozen }: Embedding) -> Result<Var> {
        let x = ops::embed(&self.shards.weight(table)?, tokens)?;
        let tokens = tokens.to_vec();
        Ok(self.record(x, move |backward, dx| {
            backward
                .for_weights(move |shards| Ok(ops::embed_backward(&dx, &tokens, frozen, &shards.gradient(table)?)?));
            Ok(())
        }))
    }

    /// The unpadded logits of some tokens, on the host.
    pub fn logits(&self, x: &Var, tokens: Range<usize>, head: Head) -> Result<Vec<f32>> {
        let logits = ops::linear(&x.value.rows(tokens)?, &self.shards.weight(head.weight)?)?;
        Ok(logits.columns(0..head.vocab)?.to_f32()?)
    }

    /// The head and its cross-entropy. Logits are too large to keep, so both gradients are made here, chunk by chunk.
    pub fn head_loss(&mut self, x: Var, head: Head, Targets { ids, loss, gradient_scale }: Targets) -> Result<()> {
        let (weight, device) = (self.shards.weight(head.weight)?, self.shards.device());
        let (ids, chunk) = (Tensor::from_i32(device, ids)?, head.chunk(device));
        let dx = gradient_scale.map(|_| x.gradient.open()).transpose()?;
        for first in (0..ids.len()).step_by(chunk) {
            let rows = first..ids.len().min(first + chunk);
            let x = x.value.rows(rows.clone())?;
            let logits = ops::linear(&x, &weight)?;
            CrossEntropy { vocab: head.vocab, gradient_scale }.run(&logits, &ids.rows(rows.clone())?, loss)?;
            if let Some(dx) = &dx {
                let dlogits = logits;
                ops::linear_input_grad(&dlogits, &weight, &dx.rows(rows)?)?;
                ops::linear_weight_grad(&dlogits, &x, &self.shards.gradient(head.weight)?)?;
            }
        }
        Ok(())
    }
}
