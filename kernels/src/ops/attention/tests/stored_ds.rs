//! Backwards whose dS goes through its workspace in several chunks. They are too large for the twin, so they are
//! compared with a step of ring attention, which recomputes dS.

use crate::check::random::Random;
use crate::device::gpu::Limits;
use crate::ops::Sequences;
use crate::ops::attention::hopper::DsChunks;
use crate::ops::attention::{Attention, AttentionInputs, Span};
use crate::testing::positions;
use crate::{DType, Device, Result, Tensor};

struct Case {
    heads: [usize; 2],
    dim: usize,
    sequences: usize,
    documents: &'static [usize],
    chunks: DsChunks,
}

const CASES: [Case; 2] = [
    // The first chunk ends inside a sequence, and the last is shorter.
    Case {
        heads: [22, 11],
        dim: 128,
        sequences: 3,
        documents: &[2100, 999, 1101, 2100],
        chunks: DsChunks { heads: 34, head_splits: 1 },
    },
    // A chunk has a quarter of a KV head's query heads.
    Case { heads: [8, 1], dim: 256, sequences: 1, documents: &[16_001], chunks: DsChunks { heads: 2, head_splits: 8 } },
];

impl Case {
    fn on(&self, device: &Device) -> Result<(Attention, AttentionInputs, Sequences)> {
        let Self { heads: [heads, kv_heads], dim, .. } = *self;
        let op = Attention { heads, kv_heads, key_dim: dim, value_dim: dim, scale: 0.1, window: None };
        let positions = positions(self.documents);
        let inputs = Random::new(device).attention_inputs(&op, positions.len())?;
        Ok((op, inputs, Sequences::new(device, positions.len() / self.sequences, &positions)?))
    }
}

#[test]
fn heads_that_overflow_the_workspace_go_in_chunks_that_fill_an_h100() -> Result<()> {
    for case in CASES {
        let (op, inputs, queries) = &case.on(&Device::meta())?;
        let shape = op.shape(inputs, Span { queries, offset: 0 }, false)?;
        assert_eq!(DsChunks::new(&shape, Limits::H100.sms), Some(case.chunks));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_chunks_of_stored_ds_give_the_recomputed_gradients() -> Result<()> {
    let device = &Device::gpu(0)?;
    for case in CASES {
        let (op, inputs, queries) = &case.on(device)?;
        let span = Span { queries, offset: 0 };
        let out = op.forward(inputs, span)?;
        let d_o = inputs.q.clone();
        let got = inputs.empty_like()?;
        op.backward(inputs, span, &out, &d_o, &got)?;
        let zeros = |like: &Tensor| Tensor::zeros(device, DType::F32, like.height(), like.width());
        let want = AttentionInputs { q: zeros(&got.q)?, k: zeros(&got.k)?, v: zeros(&got.v)? };
        op.backward_more(inputs, span, &out, &d_o, &want)?;
        for (name, got, want) in [("dq", got.q, want.q), ("dk", got.k, want.k), ("dv", got.v, want.v)] {
            let [got, want] = [got.to_f32()?, want.to_f32()?];
            // Each token's gradient of each head, so that one wrong block shows.
            for (index, (got, want)) in got.chunks(case.dim).zip(want.chunks(case.dim)).enumerate() {
                let error: f32 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
                let size: f32 = want.iter().map(|want| want * want).sum();
                assert!(error.sqrt() <= 1e-2 * size.sqrt() + 1e-4, "{name} of heads of {}: row {index}", case.dim);
            }
        }
    }
    Ok(())
}
