//! What the GPU's two tiers share: the passes, their arguments and the constants of `attention.cuh`.

use std::ops::Range;

use super::{AttentionInputs, Shape};
use crate::Tensor;
use crate::device::gpu::{Argument, Source, TILE, source};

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

/// What a pass does with dS, the scores' gradient, besides using it. Only Hopper's tier stores it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ds {
    Recomputed,
    Stored,
    Loaded,
}

/// One launch, as either tier takes it.
pub(super) struct Launch<'a> {
    pub shape: &'a Shape,
    pub pass: Pass,
    pub ds: Ds,
    /// The workspace for dS, unless that is recomputed.
    pub stored: Option<&'a Tensor>,
    /// The query heads to work on, counting through all sequences. Unless dS is stored, that is all of them.
    pub heads: &'a Range<usize>,
    pub inputs: &'a AttentionInputs,
    pub d_o: Option<&'a Tensor>,
    /// The tiles of queries in a sequence's softmax statistics, which may go past the sequence's end.
    pub stats_tiles: usize,
    /// The parts into which the dK and dV kernel splits the query heads of a KV head. It is 1 for the other kernels.
    pub head_splits: usize,
    /// The kernel's arguments from `sizes` on. The tier puts the MMA operands before them.
    pub arguments: &'a [Argument],
}

impl Launch<'_> {
    /// The numbers of tokens per sequence and of heads that the blocks divide among themselves.
    pub fn owned(&self) -> [usize; 2] {
        match self.pass {
            Pass::Keys { .. } => [self.shape.keys, self.shape.kv_heads * self.head_splits],
            _ if self.ds == Ds::Loaded => [self.shape.queries, self.shape.heads],
            _ => [self.shape.queries.max(self.stats_tiles * TILE), self.shape.heads],
        }
    }

    /// The preprocessor constants that do not depend on the tiling.
    pub fn defines(&self) -> [(&'static str, usize); 9] {
        [
            ("HEADS", self.shape.heads),
            ("KV_HEADS", self.shape.kv_heads),
            ("HEAD_SPLITS", self.head_splits),
            ("KEY_DIM", self.shape.key_dim),
            ("VALUE_DIM", self.shape.value_dim),
            ("ACCUMULATE", self.shape.accumulate.into()),
            ("DQ", (self.pass == Pass::Queries).into()),
            ("DK", matches!(self.pass, Pass::Keys { dk: true, .. }).into()),
            ("DV", matches!(self.pass, Pass::Keys { dv: true, .. }).into()),
        ]
    }
}
