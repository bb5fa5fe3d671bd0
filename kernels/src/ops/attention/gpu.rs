//! What the GPU's two tiers share: the passes, their arguments and the constants of `attention.cuh`.

use super::{Attended, AttentionInputs, Shape, hopper, portable};
use crate::device::gpu::{Arch, Argument, Source, TILE, arguments, records, source};
use crate::{Result, Tensor};

pub(super) const COMMON: Source = source!("attention.cuh");
pub(super) const QUERIES: Source = source!("attention_queries.cuh");
pub(super) const KEYS: Source = source!("attention_keys.cuh");

/// The size of `QueryStats` in `attention.cuh`.
pub(super) const STATS_BYTES: usize = 3 * TILE * 4;

/// The kernel that one launch runs: the forward, dQ, or dK and dV.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Forward,
    Queries,
    Keys { dk: bool, dv: bool },
}

/// One launch, as either tier takes it.
pub(super) struct Launch<'a> {
    pub shape: &'a Shape,
    pub pass: Pass,
    pub inputs: &'a AttentionInputs,
    pub d_o: Option<&'a Tensor>,
    /// The tiles of queries in a sequence's softmax statistics, which may go past the sequence's end.
    pub stats_tiles: usize,
    /// The kernel's arguments from `sizes` on. The tier puts the MMA operands before them.
    pub arguments: &'a [Argument],
}

struct Tier {
    launch: fn(&Launch) -> Result<()>,
    /// The tokens in a main-loop step of the dK and dV kernel, or a multiple of that.
    key_step: fn(&Shape, Pass) -> usize,
}

impl Tier {
    fn run(&self, launch: &Launch) -> Result<()> {
        let _cost = launch.inputs.q.device().costs(|| launch.cost());
        (self.launch)(launch)
    }

    fn of(tensor: &Tensor) -> Self {
        if tensor.device().limits().arch == Arch::Sm90 {
            Self { launch: hopper::launch, key_step: hopper::step }
        } else {
            Self { launch: portable::launch, key_step: |_, _| portable::LONGEST_STEP }
        }
    }
}

pub(super) fn forward(shape: &Shape, inputs: &AttentionInputs, positions: &Tensor, out: &Attended) -> Result<()> {
    let arguments = arguments![shape, positions, &out.o, &out.log_sum, shape.scale];
    Tier::of(positions).run(&Launch { shape, pass: Pass::Forward, inputs, d_o: None, stats_tiles: 0, arguments })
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
    let streamed = key_passes.iter().map(|&pass| shape.queries.next_multiple_of((tier.key_step)(shape, pass)));
    let stats_tiles = streamed.fold(0, usize::max) / TILE;
    let stats = &records(d_o.device(), shape.sequences * shape.heads * stats_tiles, STATS_BYTES)?;

    let arguments = arguments![shape, positions, &out.o, &out.log_sum, d_o, &grads.q, stats, stats_tiles, scale];
    let launch = Launch { shape, pass: Pass::Queries, inputs, d_o: Some(d_o), stats_tiles, arguments };
    tier.run(&launch)?;
    let arguments = arguments![shape, positions, &grads.k, &grads.v, stats, stats_tiles, scale];
    key_passes.iter().try_for_each(|&pass| tier.run(&Launch { pass, arguments, ..launch }))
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

impl Launch<'_> {
    /// The numbers of tokens per sequence and of heads that the blocks divide among themselves.
    pub fn owned(&self) -> [usize; 2] {
        match self.pass {
            Pass::Keys { .. } => [self.shape.keys, self.shape.kv_heads],
            _ => [self.shape.queries.max(self.stats_tiles * TILE), self.shape.heads],
        }
    }

    /// The preprocessor constants that do not depend on the tiling.
    pub fn defines(&self) -> [(&'static str, usize); 8] {
        [
            ("HEADS", self.shape.heads),
            ("KV_HEADS", self.shape.kv_heads),
            ("KEY_DIM", self.shape.key_dim),
            ("VALUE_DIM", self.shape.value_dim),
            ("ACCUMULATE", self.shape.accumulate.into()),
            ("DQ", (self.pass == Pass::Queries).into()),
            ("DK", matches!(self.pass, Pass::Keys { dk: true, .. }).into()),
            ("DV", matches!(self.pass, Pass::Keys { dv: true, .. }).into()),
        ]
    }
}
