//! The tier for Hopper, on `wgmma` and the copy engine. It takes every shape.

use super::Shape;
use super::gpu::{COMMON, KEYS, Launch, Pass, QUERIES};
use crate::device::gpu::{Grid, Program, Source, WARPGROUP, WGMMA_M, arguments, head_tensor_map, source};
use crate::{DType, Result, Tensor};

const JOBS: Source = source!("hopper_attention_producer.cuh");
const STEPS: Source = source!("hopper_attention_consumer.cuh");
const FORWARD: Source = source!("hopper_attention.cu", COMMON, QUERIES, KEYS, JOBS, STEPS);
const DQ: Source = source!("hopper_attention_dq.cu", COMMON, QUERIES, KEYS, JOBS, STEPS);
const DKV: Source = source!("hopper_attention_dkv.cu", COMMON, KEYS, JOBS, STEPS);

/// A block ends once it may have streamed this many tokens. A collective that starts late then waits for a free
/// multiprocessor for a few milliseconds or one job, and not for the whole launch.
const TOKENS_PER_BLOCK: usize = 1 << 17;

struct Tiling {
    /// Three warpgroups have 160 registers a thread, and two have 240.
    groups: usize,
    step: usize,
    /// Whether a step's sums are added during the next step's arithmetic, which takes more registers.
    overlap: bool,
}

impl Tiling {
    /// The fastest on an H100 of those that fit.
    fn new(shape: &Shape, pass: Pass) -> Self {
        let (groups, step, overlap) = match (pass, shape.key_dim, shape.value_dim) {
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
        Self { groups, step, overlap }
    }
}

pub(super) fn step(shape: &Shape, pass: Pass) -> usize {
    Tiling::new(shape, pass).step
}

pub(super) fn launch(launch: &Launch) -> Result<()> {
    let Launch { shape, pass, inputs, .. } = *launch;
    let (device, Tiling { groups, step, overlap }) = (inputs.q.device(), Tiling::new(shape, pass));
    let (block, limits) = (groups * WGMMA_M, device.limits());
    let (source, kernel, [query_box, key_box]) = match pass {
        Pass::Forward => (&FORWARD, "hopper_attention", [block, step]),
        Pass::Queries => (&DQ, "hopper_attention_dq", [block, step]),
        Pass::Keys { .. } => (&DKV, "hopper_attention_dkv", [step, block]),
    };
    let of_queries = |tensor| head_tensor_map(tensor, shape.sequences, shape.heads, query_box);
    let of_keys = |tensor| head_tensor_map(tensor, shape.sequences, shape.kv_heads, key_box);
    let mut arguments = vec![of_queries(&inputs.q)?, of_keys(&inputs.k)?, of_keys(&inputs.v)?];
    arguments.extend(launch.d_o.map(of_queries).transpose()?);

    let (schedule, blocks) = schedule(launch, block, limits.processors);
    let tickets = Tensor::zeros(device, DType::I32, 1, 1)?;
    arguments.extend(arguments![schedule, &tickets].iter().chain(launch.arguments));
    let grid = Grid { blocks, threads: (1 + groups) * WARPGROUP, shared_bytes: limits.shared_bytes };
    let tiling = [
        ("BLOCK_TOKENS", block),
        ("OWN_TILES", 1),
        ("STEP", step),
        ("OVERLAP", overlap.into()),
        ("SHARED_BYTES", grid.shared_bytes),
    ];
    Program::new(source, &[&launch.defines()[..], &tiling].concat()).launch(device, kernel, grid, &arguments)
}

/// `Schedule` in `hopper_attention_producer.cuh`, and enough blocks that every multiprocessor has one until the jobs run out.
fn schedule(launch: &Launch, block: usize, processors: usize) -> ([usize; 4], usize) {
    let (shape, [tokens, heads]) = (launch.shape, launch.owned());
    let (heads, per_head, sharing) = (shape.sequences * heads, tokens.div_ceil(block), shape.heads / shape.kv_heads);
    // With two jobs for each multiprocessor, a party's short jobs fill the time that its long ones take.
    let party = (2 * processors).div_ceil(per_head);
    let (together, streamed) = match launch.pass {
        Pass::Keys { .. } => (party, shape.queries * sharing),
        _ => (party.next_multiple_of(sharing), shape.keys),
    };
    let (jobs, quota) = (heads * per_head, TOKENS_PER_BLOCK.div_ceil(streamed));
    ([heads, per_head, together, quota], jobs.min(jobs / quota + processors))
}
