//! Chooses the Hopper GEMM's tiles from its shape alone, with no autotuning, so that runs are reproducible.

use crate::device::gpu::COUNTERS;
use crate::gemm::Pass;
use crate::gemm::inputs::Inputs;

pub(super) const BLOCK_M: usize = 128;
pub(super) const WIDEST_BLOCK_N: usize = 256;
/// A block exits once it has run through this many bytes of K, so that a collective gets an SM within a few
/// milliseconds.
const K_BYTES_PER_BLOCK: usize = 1 << 19;
/// The bytes of A that the tiles of one raster group share in L2.
const RASTER_BYTES: usize = 8 << 20;
/// The bytes of K in one step of the main loop.
const STEP_BYTES: usize = 128;
/// The cost of adding a tile to an f32 result, in steps of the main loop.
const STEPS_TO_ACCUMULATE: usize = 8;
const MAX_SPLITS: usize = 32;

/// The sizes that a kernel is compiled for and launched with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tiling {
    pub block_n: usize,
    pub cluster_blocks: usize,
    /// Whether FP8 sums are promoted to f32 as they go.
    pub promotes: bool,
    /// The number of splits of a dense weight gradient's K (split-K), and the length of each.
    pub splits: usize,
    pub split_k: usize,
    pub raster: usize,
    /// The number of cluster tiles, including the idle ones of a grouped GEMM.
    pub tiles: usize,
    pub quota: usize,
    pub blocks: usize,
}

impl Tiling {
    /// Chooses the tiling. `widths` are the values of `BLOCK_N` that the epilogue supports.
    pub fn choose(inputs: &Inputs, b_parts: usize, widths: &[usize]) -> Self {
        let &Inputs { pass, groups, m, n, k, .. } = inputs;
        let is_wgrad = pass == Pass::WeightGrad;
        let experts = inputs.experts();
        let element_bytes = inputs.a.values.dtype().size();
        let promotes = super::promotes(inputs);
        // Two blocks that share B need fewer loads, but waste more of an expert's last tile.
        let fills_two_blocks = if groups.is_some() && !is_wgrad { m / experts >= 8 * BLOCK_M } else { m > BLOCK_M };
        let cluster_blocks = if fills_two_blocks { 2 } else { 1 };
        let clusters = (inputs.device().gemm_sms() / cluster_blocks).max(1);
        let cluster_m = cluster_blocks * BLOCK_M;
        let (tiles_m, terms) = match groups {
            Some(groups) if !is_wgrad => (groups.tiles(cluster_m), k),
            _ => (experts * m.div_ceil(cluster_m), k.div_ceil(experts)),
        };
        let block_k = STEP_BYTES / element_bytes;
        let steps = terms.div_ceil(block_k);

        let candidate = |block_n: usize, splits: usize| {
            let split_steps = steps.div_ceil(splits);
            let splits = steps.div_ceil(split_steps);
            let tiles = tiles_m * (n / b_parts).div_ceil(block_n / b_parts) * splits;
            // A cluster takes its next tile early, which must not leave another without any.
            let quota = if tiles <= clusters { 1 } else { K_BYTES_PER_BLOCK.div_ceil(split_steps * STEP_BYTES) };
            let blocks = cluster_blocks * tiles.min(tiles / quota + clusters);
            // Beside a collective no block exits early, since the next one would take an SM that is to stay free.
            let stays = tiles > clusters && inputs.device().spare_sms() > 0;
            let (quota, blocks) = if stays { (tiles, cluster_blocks * clusters) } else { (quota, blocks) };
            let raster = (RASTER_BYTES / (cluster_m * split_steps * STEP_BYTES)).clamp(4, 16);
            let split_k = split_steps * block_k;
            Self { block_n, cluster_blocks, promotes, splits, split_k, raster, tiles, quota, blocks }
        };
        let time = |tiling: &Self| {
            let accumulates = if is_wgrad { STEPS_TO_ACCUMULATE } else { 0 };
            // The splits of one tile that run at the same time add one after the other.
            let queued = (tiling.splits * clusters / tiling.tiles).clamp(1, tiling.splits) - 1;
            let steps = tiling.tiles.div_ceil(clusters) * (tiling.split_k / block_k + accumulates);
            // A narrower tile loads more bytes for each FLOP.
            (steps + queued * accumulates / 2) * (tiling.block_n + 64)
        };
        // Beside an epilogue's warps, only a narrow tile leaves registers for promotion.
        let widths = widths.iter().filter(|&&block_n| is_wgrad || !promotes || block_n < WIDEST_BLOCK_N);
        // A split needs a semaphore for each tile, after the two words of the tile counter.
        let has_semaphores = 2 + cluster_blocks * tiles_m * n.div_ceil(WIDEST_BLOCK_N / 2) <= COUNTERS;
        let max_splits = if is_wgrad && groups.is_none() && has_semaphores { MAX_SPLITS } else { 1 };
        let candidates = widths.flat_map(|&block_n| (1..=max_splits).map(move |splits| (block_n, splits)));
        let best = candidates.map(|(block_n, splits)| candidate(block_n, splits)).min_by_key(time);
        best.unwrap_or_else(|| candidate(WIDEST_BLOCK_N / 2, 1))
    }
}
