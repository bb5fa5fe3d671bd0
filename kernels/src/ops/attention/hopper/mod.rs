//! Attention's Hopper tier: warp-specialized persistent kernels on wgmma and TMA. It takes every shape.

mod ds_chunks;

pub(super) use self::ds_chunks::DsChunks;
use super::launch::{COMMON, Ds, KEYS, Launch, Pass, QUERIES};
use super::{Attended, Shape};
use crate::device::gpu::{
    Arch, Argument, Grid, Program, Source, TILE, WARPGROUP, WGMMA_M, arguments, counters, head_tensor_map, source,
};
use crate::{Result, Tensor};

const PRODUCER: Source = source!("hopper_attention_producer.cuh");
const CONSUMER: Source = source!("hopper_attention_consumer.cuh");
const DS: Source = source!("hopper_attention_ds.cuh");
const FORWARD: Source = source!("hopper_attention.cu", COMMON, QUERIES, KEYS, DS, PRODUCER, CONSUMER);
const DQ: Source = source!("hopper_attention_dq.cu", COMMON, QUERIES, KEYS, DS, PRODUCER, CONSUMER);
const DKV: Source = source!("hopper_attention_dkv.cu", COMMON, KEYS, DS, PRODUCER, CONSUMER);
const FROM_DS: Source = source!("hopper_attention_from_ds.cu", COMMON, KEYS, DS, PRODUCER, CONSUMER);
const STATS: Source = source!("hopper_attention_stats.cu", COMMON, QUERIES);
const HEAD_SPLITS: Source = source!("hopper_head_splits.cu");

/// A block exits once it may have streamed this many tokens. A collective that starts late then waits for a free SM for
/// a few milliseconds or one work tile, and not for the whole launch.
const TOKENS_PER_BLOCK: usize = 1 << 17;

struct Tiling {
    /// The number of consumer warpgroups. Three have 160 registers a thread, and two have 240.
    warpgroups: usize,
    step: usize,
    /// Whether a step's second GEMMs overlap the next step's softmax, which takes more registers.
    overlap: bool,
}

impl Tiling {
    /// The fastest tiling on an H100, of those that fit.
    fn new(shape: &Shape, pass: Pass, ds: Ds, sms: usize) -> Self {
        // With few work tiles a launch lasts as long as its longest one, so smaller tiles are faster.
        let is_small = shape.all_heads() * shape.queries.div_ceil(3 * WGMMA_M) < 3 * sms / 2;
        let (warpgroups, step, overlap) = match (pass, shape.key_dim, shape.value_dim) {
            _ if ds == Ds::Loaded => (2, WGMMA_M, false),
            (Pass::Keys { dk: false, .. }, ..) if ds == Ds::Stored => (2, 48, false),
            // Narrower values split their weights in two, which ptxas cannot overlap with the softmax.
            (Pass::Forward, ..=128, 33..=128) if is_small => (2, 128, true),
            (Pass::Queries, ..=64, ..=64) if is_small => (2, 128, true),
            (Pass::Queries, ..=128, ..=128) if is_small => (2, 64, true),
            (Pass::Keys { .. }, ..=64, ..=64) if is_small => (2, 128, false),
            (Pass::Forward, ..=128, ..=128) => (3, 128, false),
            (Pass::Forward, ..=192, ..=128) => (3, 96, false),
            (Pass::Forward, ..) => (2, 80, true),
            (Pass::Queries, ..=64, ..=64) => (3, 64, true),
            (Pass::Queries, ..=128, ..=128) => (3, 64, false),
            (Pass::Queries, ..=192, ..=128) => (2, 64, true),
            (Pass::Keys { .. }, ..=64, ..=64) => (3, 64, false),
            (Pass::Keys { .. }, ..=128, ..=128) => (2, 80, false),
            (Pass::Keys { dk: false, .. }, ..) => (2, 80, true),
            (Pass::Queries | Pass::Keys { .. }, ..) => (2, 48, false),
        };
        Self { warpgroups, step, overlap }
    }
}

pub(super) fn step(shape: &Shape, pass: Pass, ds: Ds, sms: usize) -> usize {
    Tiling::new(shape, pass, ds, sms).step
}

/// The keys of a work tile of the dK and dV kernel.
fn block_keys(shape: &Shape, ds: Ds, sms: usize) -> usize {
    Tiling::new(shape, Pass::Keys { dk: true, dv: true }, ds, sms).warpgroups * WGMMA_M
}

/// Among how many work tiles the dK and dV kernel splits the query heads that share a KV head.
///
/// Under a causal mask the longest tile takes twice the average, so it takes more tiles than SMs to keep all busy.
pub(super) fn head_splits(shape: &Shape, sms: usize) -> usize {
    let work_tiles = shape.sequences * shape.kv_heads * shape.keys.div_ceil(block_keys(shape, Ds::Recomputed, sms));
    splits_of(shape).find(|splits| 2 * work_tiles * splits >= 3 * sms).unwrap_or(shape.heads / shape.kv_heads)
}

/// The numbers of equal parts into which a KV head's query heads can be split, from the smallest.
fn splits_of(shape: &Shape) -> impl Iterator<Item = usize> {
    let sharing = shape.heads / shape.kv_heads;
    (1..=sharing).filter(move |&splits| sharing.is_multiple_of(splits))
}

/// Computes the softmax statistics for the dK and dV kernel, which has `tiles` of them for each sequence and head.
pub(super) fn fill_stats(
    shape: &Shape,
    positions: &Tensor,
    out: &Attended,
    d_o: &Tensor,
    stats: &Tensor,
    tiles: usize,
) -> Result<()> {
    let sizes = [("HEADS", shape.heads), ("KV_HEADS", 1), ("KEY_DIM", shape.key_dim), ("VALUE_DIM", shape.value_dim)];
    let unused = [("HEAD_SPLITS", 1), ("ACCUMULATE", 0), ("STEP", TILE), ("OWN_TILES", 1)];
    let arguments = arguments![shape, positions, &out.o, &out.lse, d_o, stats, tiles, shape.sequences];
    let grid = Grid::covering(shape.all_heads() * tiles * Arch::Sm90.warp());
    Program::new(&STATS, &[sizes, unused].concat()).launch(d_o.device(), "attention_stats", grid, arguments)
}

/// Sets dK and dV to the sums of each head's `splits` partial gradients, or adds those to them.
pub(super) fn sum_head_splits(shape: &Shape, partial: [&Tensor; 2], splits: usize, out: [&Tensor; 2]) -> Result<()> {
    let [dk, dv] = out;
    let defines = [
        ("SPLITS", splits),
        ("KV_HEADS", shape.kv_heads),
        ("KEY_DIM", shape.key_dim),
        ("VALUE_DIM", shape.value_dim),
        ("ACCUMULATE", shape.accumulate.into()),
    ];
    let arguments = arguments![partial[0], partial[1], dk, dv, dk.height()];
    let grid = Grid::covering((dk.len() + dv.len()) / 8);
    Program::new(&HEAD_SPLITS, &defines).launch(dk.device(), "sum_head_splits", grid, arguments)
}

pub(super) fn launch(launch: &Launch) -> Result<()> {
    let Launch { shape, pass, ds, inputs, .. } = *launch;
    let device = inputs.q.device();
    let limits = device.limits();
    let Tiling { warpgroups, step, overlap } = Tiling::new(shape, pass, ds, limits.sms);
    let block = warpgroups * WGMMA_M;
    let (source, kernel) = match pass {
        _ if ds == Ds::Loaded => (&FROM_DS, "hopper_attention_from_ds"),
        Pass::Forward => (&FORWARD, "hopper_attention"),
        Pass::Queries => (&DQ, "hopper_attention_dq"),
        Pass::Keys { .. } => (&DKV, "hopper_attention_dkv"),
    };
    let owns_keys = matches!(pass, Pass::Keys { .. });
    let [query_box, key_box] = if owns_keys { [step, block] } else { [block, step] };
    let of_queries = |tensor| head_tensor_map(tensor, shape.sequences, shape.heads, query_box);
    let of_keys = |tensor| head_tensor_map(tensor, shape.sequences, shape.kv_heads, key_box);
    let mut arguments = match ds {
        Ds::Loaded if owns_keys => vec![of_queries(&inputs.q)?],
        Ds::Loaded => vec![of_keys(&inputs.k)?],
        _ => vec![of_queries(&inputs.q)?, of_keys(&inputs.k)?, of_keys(&inputs.v)?],
    };
    arguments.extend(launch.d_o.filter(|_| ds != Ds::Loaded).map(of_queries).transpose()?);

    let (scheduler, blocks) = tile_scheduler(launch, block, limits.sms);
    arguments.extend(arguments![scheduler, counters(device)].iter().chain(launch.arguments));
    arguments.extend((owns_keys || ds == Ds::Loaded).then(|| Argument::from(launch.stored)));
    let grid = Grid { blocks, threads: (1 + warpgroups) * WARPGROUP, shared_bytes: limits.shared_bytes };
    let tiling = [
        ("BLOCK_TOKENS", block),
        ("OWN_TILES", 1),
        ("STEP", step),
        ("OVERLAP", overlap.into()),
        ("STORES_DS", (ds == Ds::Stored).into()),
        ("LOADS_DS", (ds == Ds::Loaded).into()),
        ("SHARED_BYTES", grid.shared_bytes),
    ];
    Program::new(source, &[&launch.defines()[..], &tiling].concat()).launch(device, kernel, grid, &arguments)
}

/// Returns `TileScheduler` of `hopper_attention_producer.cuh`, and enough blocks that every SM has one until the work
/// tiles run out.
fn tile_scheduler(launch: &Launch, block: usize, sms: usize) -> ([usize; 5], usize) {
    let shape = launch.shape;
    let [tokens, owned_heads] = launch.owned();
    let [first_head, heads] = [launch.heads.start, launch.heads.len()].map(|heads| heads / (shape.heads / owned_heads));
    let per_head = tokens.div_ceil(block);
    let sharing = shape.heads / shape.kv_heads;
    // With two work tiles for each SM, a head group's short tiles fill the time that its long ones take.
    let group = (2 * sms).div_ceil(per_head);
    let (group_heads, streamed) = match launch.pass {
        Pass::Keys { .. } => (group, shape.queries * sharing / launch.head_splits),
        _ => (group.next_multiple_of(sharing), shape.keys),
    };
    let work_tiles = heads * per_head;
    let quota = TOKENS_PER_BLOCK.div_ceil(streamed);
    ([first_head, heads, per_head, group_heads, quota], work_tiles.min(work_tiles / quota + sms))
}
