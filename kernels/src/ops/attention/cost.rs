//! What attention's passes cost a GPU, for the meta device's clock.

use super::Shape;
use super::launch::{Ds, Launch, Pass};
use crate::Tensor;
use crate::device::meta::{Cost, GemmKernel};

/// The softmax's cost between a pass's GEMMs, as the number of extra channels in each GEMM that would take as long.
const SOFTMAX_CHANNELS: usize = 14;
/// Roughly the tokens that a block owns. It works through whole tiles, so each query meets half as many extra keys.
const BLOCK_TOKENS: usize = 128;

impl Launch<'_> {
    /// The launch's cost, as if each sequence were one document.
    pub fn cost(&self) -> Cost {
        let shape = self.shape;
        let device = self.inputs.q.device();
        let [by_key, by_value] = match self.pass {
            _ if self.ds == Ds::Loaded => [1, 0],
            Pass::Forward => [1, 1],
            Pass::Queries => [2, 1],
            Pass::Keys { dk, dv } => [1 + usize::from(dk), usize::from(dk || self.ds == Ds::Stored) + usize::from(dv)],
        };
        let channels = by_key * (shape.key_dim + SOFTMAX_CHANNELS) + by_value * (shape.value_dim + SOFTMAX_CHANNELS);
        let all = self.heads.len() as f64 * shape.pairs();
        // With few heads and tokens, most SMs wait for the longest block.
        let streamed = match self.pass {
            Pass::Keys { .. } => shape.queries.min(shape.reach + 1) * (shape.heads / shape.kv_heads / self.head_splits),
            _ => shape.keys.min(shape.reach + 1),
        };
        let longest = (device.limits().sms * BLOCK_TOKENS) as f64 * streamed as f64;
        let share = |tensor: &Tensor| tensor.bytes() / shape.all_heads() * self.heads.len();
        let [q, k, v] = [&self.inputs.q, &self.inputs.k, &self.inputs.v].map(share);
        // Storing dS hides behind the GEMMs, and loading it does not.
        let ds = if self.ds == Ds::Loaded { 2 * all as usize } else { 0 };
        let flops = 2.0 * channels as f64 * all.max(longest);
        Cost::Gemm { kernel: GemmKernel::Own, fp8: false, flops, read: q + k + v + ds, written: q }
    }
}

impl Shape {
    /// The number of query-key pairs that are scored in one head of one sequence.
    fn pairs(&self) -> f64 {
        // The pairs at least `distance` apart: a triangle, less its parts beyond the last key and before the first
        // query.
        let apart = |distance: f64| {
            let triangle = |side: f64| side.max(0.0).powi(2) / 2.0;
            let queries = self.queries as f64;
            let keys = self.keys as f64;
            let first = self.offset as f64 - distance;
            triangle(first + queries) - triangle(first + queries - keys) - triangle(first) + triangle(first - keys)
        };
        apart(-(BLOCK_TOKENS as f64) / 2.0) - apart(self.reach as f64 + 1.0)
    }
}
