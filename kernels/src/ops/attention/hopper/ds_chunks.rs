//! When the backward stores dS, the scores' gradient, and for how many heads at a time.
//!
//! dS takes memory quadratic in the length, so the heads go through a workspace of bounded size in chunks.

use super::{Ds, Shape, block_keys, head_splits, splits_of};
use crate::device::gpu::{WGMMA_M, records};
use crate::{Device, Result, Tensor};

/// The workspace's bytes for each element of q and of the output. That is about what a layer's MLP has freed by then.
const BYTES_PER_ELEMENT: usize = 9;
/// Just enough for 16 heads of 8,192 tokens or one of 32,768, which are two work tiles for each SM of an H100.
const MOST_BYTES: usize = 1152 << 20;
/// The size of `DsBlock` in `hopper_attention_ds.cuh`.
const BLOCK_BYTES: usize = 2 * WGMMA_M * WGMMA_M;
/// The channels of a key and a value together from which loading dS is faster than recomputing it.
const LEAST_CHANNELS: usize = 256;
/// With about two work tiles, each SM gets a long one and a short one.
const LEAST_TILES_PER_SM: f64 = 1.9;

/// How a backward that stores dS divides its work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::ops::attention) struct DsChunks {
    /// The query heads of a chunk, counting through all sequences.
    pub heads: usize,
    /// See `Launch::head_splits`.
    pub head_splits: usize,
}

impl DsChunks {
    /// Returns `None` where recomputing dS is faster, on a GPU with so many SMs.
    pub fn new(shape: &Shape, sms: usize) -> Option<Self> {
        let is_triangle = shape.offset == 0 && shape.keys == shape.queries && !shape.accumulate;
        let channels = shape.key_dim + shape.value_dim;
        if !is_triangle || channels < LEAST_CHANNELS {
            return None;
        }
        let heads = shape.all_heads();
        let bytes = (BYTES_PER_ELEMENT * heads * shape.queries * channels).min(MOST_BYTES);
        let fitting = bytes / BLOCK_BYTES / blocks_of_head(shape);
        if heads <= fitting {
            return Some(Self { heads, head_splits: head_splits(shape, sms) });
        }
        // A chunk's launches must fill the GPU, and a window leaves them too little work.
        if shape.reach + 1 < shape.queries {
            return None;
        }
        // The narrowest heads gain too little to be worth the memory of partial sums.
        splits_of(shape).filter(|&splits| splits == 1 || channels > LEAST_CHANNELS).find_map(|head_splits| {
            let streamed = shape.heads / shape.kv_heads / head_splits;
            let chunks = (fitting >= streamed).then(|| (heads / streamed).div_ceil(fitting / streamed))?;
            let owned = (heads / streamed).div_ceil(chunks);
            let work_tiles = owned * shape.keys.div_ceil(block_keys(shape, Ds::Stored, sms));
            (work_tiles as f64 >= LEAST_TILES_PER_SM * sms as f64)
                .then_some(Self { heads: owned * streamed, head_splits })
        })
    }

    /// The number of a sequence's queries that the stored blocks cover.
    pub fn padded_length(shape: &Shape) -> usize {
        shape.queries.next_multiple_of(WGMMA_M)
    }

    pub fn workspace(self, shape: &Shape, device: &Device) -> Result<Tensor> {
        records(device, self.heads * blocks_of_head(shape), BLOCK_BYTES)
    }
}

/// The number of blocks of one head, as `StoredDs::index` in `hopper_attention_ds.cuh` lays them out.
fn blocks_of_head(shape: &Shape) -> usize {
    let side = shape.queries.div_ceil(WGMMA_M);
    (side + 1) * (side + 4) / 2
}
