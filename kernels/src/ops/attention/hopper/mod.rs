//! Attention's Hopper tier: warp-specialized persistent kernels on wgmma and TMA. It takes every shape.

use super::Shape;
use super::launch::{COMMON, KEYS, Launch, Pass, QUERIES};
use crate::device::gpu::{Grid, Program, Source, WARPGROUP, WGMMA_M, arguments, counters, head_tensor_map, source};
use crate::{Result, Tensor};

const PRODUCER: Source = source!("hopper_attention_producer.cuh");
const CONSUMER: Source = source!("hopper_attention_consumer.cuh");
const FORWARD: Source = source!("hopper_attention.cu", COMMON, QUERIES, KEYS, PRODUCER, CONSUMER);
const DQ: Source = source!("hopper_attention_dq.cu", COMMON, QUERIES, KEYS, PRODUCER, CONSUMER);
const DKV: Source = source!("hopper_attention_dkv.cu", COMMON, KEYS, PRODUCER, CONSUMER);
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
    fn new(shape: &Shape, pass: Pass, sms: usize) -> Self {
        // With few work tiles a launch lasts as long as its longest one, so smaller tiles are faster.
        let is_small = shape.sequences * shape.heads * shape.queries.div_ceil(3 * WGMMA_M) < 3 * sms / 2;
        let (warpgroups, step, overlap) = match (pass, shape.key_dim, shape.value_dim) {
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

pub(super) fn step(shape: &Shape, pass: Pass, sms: usize) -> usize {
    Tiling::new(shape, pass, sms).step
}

/// Among how many work tiles the dK and dV kernel splits the query heads that share a KV head.
///
/// Under a causal mask the longest tile takes twice the average, so it takes more tiles than SMs to keep all busy.
pub(super) fn head_splits(shape: &Shape, pass: Pass, sms: usize) -> usize {
    let block = Tiling::new(shape, pass, sms).warpgroups * WGMMA_M;
    let work_tiles = shape.sequences * shape.kv_heads * shape.keys.div_ceil(block);
    let sharing = shape.heads / shape.kv_heads;
    let fills = |&splits: &usize| sharing.is_multiple_of(splits) && 2 * work_tiles * splits >= 3 * sms;
    (1..sharing).find(fills).unwrap_or(sharing)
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
    let Launch { shape, pass, inputs, .. } = *launch;
    let device = inputs.q.device();
    let limits = device.limits();
    let Tiling { warpgroups, step, overlap } = Tiling::new(shape, pass, limits.sms);
    let block = warpgroups * WGMMA_M;
    let (source, kernel, [query_box, key_box]) = match pass {
        Pass::Forward => (&FORWARD, "hopper_attention", [block, step]),
        Pass::Queries => (&DQ, "hopper_attention_dq", [block, step]),
        Pass::Keys { .. } => (&DKV, "hopper_attention_dkv", [step, block]),
    };
    let of_queries = |tensor| head_tensor_map(tensor, shape.sequences, shape.heads, query_box);
    let of_keys = |tensor| head_tensor_map(tensor, shape.sequences, shape.kv_heads, key_box);
    let mut arguments = vec![of_queries(&inputs.q)?, of_keys(&inputs.k)?, of_keys(&inputs.v)?];
    arguments.extend(launch.d_o.map(of_queries).transpose()?);

    let (scheduler, blocks) = tile_scheduler(launch, block, limits.sms);
    arguments.extend(arguments![scheduler, counters(device)].iter().chain(launch.arguments));
    let grid = Grid { blocks, threads: (1 + warpgroups) * WARPGROUP, shared_bytes: limits.shared_bytes };
    let tiling = [
        ("BLOCK_TOKENS", block),
        ("OWN_TILES", 1),
        ("STEP", step),
        ("OVERLAP", overlap.into()),
        ("SHARED_BYTES", grid.shared_bytes),
    ];
    Program::new(source, &[&launch.defines()[..], &tiling].concat()).launch(device, kernel, grid, &arguments)
}

/// Returns `TileScheduler` of `hopper_attention_producer.cuh`, and enough blocks that every SM has one until the work
/// tiles run out.
fn tile_scheduler(launch: &Launch, block: usize, sms: usize) -> ([usize; 4], usize) {
    let shape = launch.shape;
    let [tokens, heads] = launch.owned();
    let heads = shape.sequences * heads;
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
    ([heads, per_head, group_heads, quota], work_tiles.min(work_tiles / quota + sms))
}
