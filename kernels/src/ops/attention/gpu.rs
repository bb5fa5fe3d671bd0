//! Runs attention's passes on the GPU's tier: Hopper's or the portable one.

use super::hopper::DsChunks;
use super::launch::{Ds, Launch, Pass, STATS_BYTES};
use super::{Attended, AttentionInputs, Shape, hopper, portable};
use crate::device::gpu::{Arch, Argument, TILE, arguments, records};
use crate::{DType, Result, Tensor};

struct Tier {
    launch: fn(&Launch) -> Result<()>,
    /// The tokens in a main-loop step of the dK and dV kernel, or a multiple of that, on a GPU with so many SMs.
    key_step: fn(&Shape, Pass, Ds, usize) -> usize,
    /// Chooses [`Launch::head_splits`] for a GPU with so many SMs.
    head_splits: fn(&Shape, usize) -> usize,
    /// Chooses whether to store dS, for a GPU with so many SMs.
    ds_chunks: fn(&Shape, usize) -> Option<DsChunks>,
}

/// What a backward launches.
struct BackwardPlan {
    /// The launches for each chunk of heads, in order.
    passes: &'static [(Pass, Ds)],
    /// Unless dS is stored, all heads are one chunk.
    chunks: Option<DsChunks>,
    /// [`Launch::head_splits`] in the passes that own keys.
    head_splits: usize,
    stats_tiles: usize,
}

impl Tier {
    fn plan_backward(&self, shape: &Shape, sms: usize) -> BackwardPlan {
        let chunks = (self.ds_chunks)(shape, sms);
        let passes = shape.backward_passes(chunks.is_some());
        let (queries, head_splits) = match chunks {
            Some(chunks) => (DsChunks::padded_length(shape), chunks.head_splits),
            None => (shape.queries, (self.head_splits)(shape, sms)),
        };
        let key_passes = passes.iter().filter(|(pass, _)| *pass != Pass::Queries);
        let streamed = key_passes.map(|&(pass, ds)| queries.next_multiple_of((self.key_step)(shape, pass, ds, sms)));
        BackwardPlan { passes, chunks, head_splits, stats_tiles: streamed.fold(0, usize::max) / TILE }
    }

    fn run(&self, launch: &Launch) -> Result<()> {
        let _cost = launch.inputs.q.device().costs(|| launch.cost());
        (self.launch)(launch)
    }

    fn of(tensor: &Tensor) -> Self {
        if tensor.device().limits().arch == Arch::Sm90 {
            Self {
                launch: hopper::launch,
                key_step: hopper::step,
                head_splits: hopper::head_splits,
                ds_chunks: DsChunks::new,
            }
        } else {
            Self {
                launch: portable::launch,
                key_step: |_, _, _, _| portable::LONGEST_STEP,
                head_splits: |_, _| 1,
                ds_chunks: |_, _| None,
            }
        }
    }
}

pub(super) fn forward(shape: &Shape, inputs: &AttentionInputs, positions: &Tensor, out: &Attended) -> Result<()> {
    let arguments = arguments![shape, positions, &out.o, &out.lse, shape.scale];
    Tier::of(positions).run(&Launch {
        shape,
        pass: Pass::Forward,
        ds: Ds::Recomputed,
        stored: None,
        heads: &(0..shape.all_heads()),
        inputs,
        d_o: None,
        stats_tiles: 0,
        head_splits: 1,
        arguments,
    })
}

pub(super) fn backward(
    shape: &Shape,
    inputs: &AttentionInputs,
    positions: &Tensor,
    out: &Attended,
    d_o: &Tensor,
    grads: &AttentionInputs,
) -> Result<()> {
    let tier = Tier::of(d_o);
    let device = d_o.device();
    let scale = shape.scale;
    let BackwardPlan { passes, chunks, head_splits: splits, stats_tiles } =
        tier.plan_backward(shape, device.limits().sms);
    let stats = &records(device, shape.all_heads() * stats_tiles, STATS_BYTES)?;
    let stored = chunks.map(|chunks| chunks.workspace(shape, device)).transpose()?;
    let stored = stored.as_ref();
    if stored.is_some() {
        hopper::fill_stats(shape, positions, out, d_o, stats, stats_tiles)?;
    }

    let partial = |of: &Tensor| match splits {
        1 => Ok(of.clone()),
        _ => Tensor::empty(device, DType::F32, of.height(), splits * of.width()),
    };
    let [dq, dk, dv] = [&grads.q, &partial(&grads.k)?, &partial(&grads.v)?];
    let at_once = chunks.map_or(shape.all_heads(), |chunks| chunks.heads);
    for first in (0..shape.all_heads()).step_by(at_once) {
        let heads = &(first..shape.all_heads().min(first + at_once));
        for &(pass, ds) in passes {
            let (gradient, head_splits) = if pass == Pass::Queries { (dq, 1) } else { (dk, splits) };
            let arguments: &[Argument] = match (pass, ds) {
                (_, Ds::Loaded) => arguments![shape, positions, gradient, scale],
                (Pass::Queries, _) => {
                    arguments![shape, positions, &out.o, &out.lse, d_o, dq, stats, stats_tiles, scale]
                }
                _ => arguments![shape, positions, dk, dv, stats, stats_tiles, scale],
            };
            tier.run(&Launch {
                shape,
                pass,
                ds,
                stored,
                heads,
                inputs,
                d_o: Some(d_o),
                stats_tiles,
                head_splits,
                arguments,
            })?;
        }
    }
    if splits == 1 { Ok(()) } else { hopper::sum_head_splits(shape, [dk, dv], splits, [&grads.k, &grads.v]) }
}

/// The shape as `Sizes` in `attention.cuh`.
impl From<&Shape> for Argument {
    fn from(shape: &Shape) -> Self {
        [shape.queries, shape.keys, shape.offset, shape.reach].into()
    }
}

impl Shape {
    /// The launches of the backward, in order. dK and dV share one if their accumulators take at most 160 of a thread's
    /// 255 registers.
    fn backward_passes(&self, stores_ds: bool) -> &'static [(Pass, Ds)] {
        use Ds::{Loaded, Recomputed, Stored};
        const DQ: Pass = Pass::Queries;
        const DK: Pass = Pass::Keys { dk: true, dv: false };
        const DV: Pass = Pass::Keys { dk: false, dv: true };
        const DKV: Pass = Pass::Keys { dk: true, dv: true };
        match (stores_ds, (self.key_dim + self.value_dim) / 2 <= 160) {
            (false, true) => &[(DQ, Recomputed), (DKV, Recomputed)],
            (false, false) => &[(DQ, Recomputed), (DK, Recomputed), (DV, Recomputed)],
            (true, true) => &[(DKV, Stored), (DQ, Loaded)],
            (true, false) => &[(DV, Stored), (DK, Loaded), (DQ, Loaded)],
        }
    }
}
