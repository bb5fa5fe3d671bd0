//! Runs attention's passes on the GPU's tier: Hopper's or the portable one.

use super::launch::{Launch, Pass, STATS_BYTES};
use super::{Attended, AttentionInputs, Shape, hopper, portable};
use crate::device::gpu::{Arch, Argument, TILE, arguments, records};
use crate::{DType, Result, Tensor};

struct Tier {
    launch: fn(&Launch) -> Result<()>,
    /// The tokens in a main-loop step of the dK and dV kernel, or a multiple of that, on a GPU with so many SMs.
    key_step: fn(&Shape, Pass, usize) -> usize,
    /// Chooses [`Launch::head_splits`] for a GPU with so many SMs.
    head_splits: fn(&Shape, Pass, usize) -> usize,
}

impl Tier {
    fn run(&self, launch: &Launch) -> Result<()> {
        let _cost = launch.inputs.q.device().costs(|| launch.cost());
        (self.launch)(launch)
    }

    fn of(tensor: &Tensor) -> Self {
        if tensor.device().limits().arch == Arch::Sm90 {
            Self { launch: hopper::launch, key_step: hopper::step, head_splits: hopper::head_splits }
        } else {
            Self { launch: portable::launch, key_step: |_, _, _| portable::LONGEST_STEP, head_splits: |_, _, _| 1 }
        }
    }
}

pub(super) fn forward(shape: &Shape, inputs: &AttentionInputs, positions: &Tensor, out: &Attended) -> Result<()> {
    let arguments = arguments![shape, positions, &out.o, &out.lse, shape.scale];
    Tier::of(positions).run(&Launch {
        shape,
        pass: Pass::Forward,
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
    let key_passes = shape.key_passes();
    let scale = shape.scale;
    let sms = d_o.device().limits().sms;
    let streamed = key_passes.iter().map(|&pass| shape.queries.next_multiple_of((tier.key_step)(shape, pass, sms)));
    let stats_tiles = streamed.fold(0, usize::max) / TILE;
    let stats = &records(d_o.device(), shape.sequences * shape.heads * stats_tiles, STATS_BYTES)?;

    let arguments = arguments![shape, positions, &out.o, &out.lse, d_o, &grads.q, stats, stats_tiles, scale];
    let launch = Launch { shape, pass: Pass::Queries, inputs, d_o: Some(d_o), stats_tiles, head_splits: 1, arguments };
    tier.run(&launch)?;
    let head_splits = (tier.head_splits)(shape, key_passes[0], sms);
    let run_key_passes = |dk: &Tensor, dv: &Tensor| {
        let arguments = arguments![shape, positions, dk, dv, stats, stats_tiles, scale];
        key_passes.iter().try_for_each(|&pass| tier.run(&Launch { pass, head_splits, arguments, ..launch }))
    };
    if head_splits == 1 {
        return run_key_passes(&grads.k, &grads.v);
    }
    let partial = |of: &Tensor| Tensor::empty(of.device(), DType::F32, of.height(), head_splits * of.width());
    let dk = partial(&grads.k)?;
    let dv = partial(&grads.v)?;
    run_key_passes(&dk, &dv)?;
    hopper::sum_head_splits(shape, [&dk, &dv], head_splits, [&grads.k, &grads.v])
}

/// The shape as `Sizes` in `attention.cuh`.
impl From<&Shape> for Argument {
    fn from(shape: &Shape) -> Self {
        [shape.queries, shape.keys, shape.offset, shape.reach].into()
    }
}

impl Shape {
    /// The launches for dK and dV. The two share one if their accumulators take at most 160 of a thread's 255
    /// registers.
    fn key_passes(&self) -> &'static [Pass] {
        if (self.key_dim + self.value_dim) / 2 <= 160 {
            &[Pass::Keys { dk: true, dv: true }]
        } else {
            &[Pass::Keys { dk: true, dv: false }, Pass::Keys { dk: false, dv: true }]
        }
    }
}
