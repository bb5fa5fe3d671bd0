//! Attention's portable tier, on `mma.sync` or MFMA. The byte counts follow the kernels' structs, which assert them.

use super::Shape;
use super::launch::{COMMON, KEYS, Launch, Pass, QUERIES, STATS_BYTES};
use crate::Result;
use crate::device::gpu::{Grid, Limits, Program, Source, TILE, arguments, rows_bytes, source};

const MAINLOOP: Source = source!("portable_attention_mainloop.cuh");
const FORWARD: Source = source!("attention.cu", COMMON, QUERIES, MAINLOOP);
const DQ: Source = source!("attention_dq.cu", COMMON, QUERIES, MAINLOOP);
const DKV: Source = source!("attention_dkv.cu", COMMON, QUERIES, KEYS, MAINLOOP);

const WARPS: usize = 4;
pub(super) const LONGEST_STEP: usize = 64;
/// The most of a thread's 255 registers that the output accumulators and the scores may take together.
const ACCUMULATOR_REGISTERS: usize = 192;

pub(super) fn launch(launch: &Launch) -> Result<()> {
    let Launch { shape, pass, inputs, .. } = *launch;
    let (source, kernel, d_o) = match pass {
        Pass::Forward => (&FORWARD, "attention", None),
        Pass::Queries => (&DQ, "attention_dq", None),
        Pass::Keys { .. } => (&DKV, "attention_dkv", launch.d_o),
    };
    let device = inputs.q.device();
    let [tokens, heads] = launch.owned();
    let Tiling { own_tiles, block, step, stages, resident, shared_bytes } = Tiling::new(shape, pass, device.limits());
    let grid = Grid {
        blocks: shape.sequences * heads * tokens.div_ceil(block),
        threads: WARPS * device.limits().arch.warp(),
        shared_bytes,
    };
    let tiling = [
        ("BLOCK_TOKENS", block),
        ("OWN_TILES", own_tiles),
        ("STEP", step),
        ("STAGES", stages),
        ("THREADS", grid.threads),
        ("RESIDENT", resident),
        ("SHARED_BYTES", shared_bytes),
    ];
    let mut arguments = arguments![&inputs.q, &inputs.k, &inputs.v].to_vec();
    arguments.extend(d_o.map(Into::into).iter().chain(launch.arguments));
    Program::new(source, &[&launch.defines()[..], &tiling].concat()).launch(device, kernel, grid, &arguments)
}

struct Tiling {
    own_tiles: usize,
    block: usize,
    step: usize,
    stages: usize,
    /// The number of blocks that are resident on an SM.
    resident: usize,
    shared_bytes: usize,
}

impl Tiling {
    fn new(shape: &Shape, pass: Pass, limits: Limits) -> Self {
        let channels = match pass {
            Pass::Forward => shape.value_dim,
            Pass::Queries => shape.key_dim,
            Pass::Keys { dk, dv } => usize::from(dk) * shape.key_dim + usize::from(dv) * shape.value_dim,
        };
        // Two tiles per warp halve the loads from shared memory. An accumulator tile takes 8 registers.
        let own_tiles = if channels <= 128 { 2 } else { 1 };
        let block = WARPS * own_tiles * TILE;
        let score_sets = if pass == Pass::Forward { 1 } else { 2 };
        let pair = |tokens| rows_bytes(tokens, shape.key_dim) + rows_bytes(tokens, shape.value_dim);
        // AMD keeps the block's own rows in registers. Its copies are synchronous, so a second stage would hide
        // nothing.
        let (copied, stages) = if limits.wide_waves() { (0, 1) } else { (block, 2) };
        let staged_bytes = |stages: usize, step| match pass {
            Pass::Forward => rows_bytes(copied, shape.key_dim) + stages * pair(step),
            Pass::Queries => pair(copied) + stages * pair(step),
            Pass::Keys { .. } => pair(copied) + stages * (pair(step) + step / TILE * STATS_BYTES),
        };
        // The largest heads leave room for only one stage on a card with 99 KiB.
        let stages = if staged_bytes(stages, TILE) <= limits.shared_bytes { stages } else { 1 };
        let shared_bytes = |step| staged_bytes(stages, step);
        let fits = |step: usize, resident: usize| {
            own_tiles * (channels + score_sets * step) / 2 <= ACCUMULATOR_REGISTERS
                && limits.resident_blocks(shared_bytes(step)) >= resident
        };
        let choices = [(LONGEST_STEP, 2), (32, 2), (LONGEST_STEP, 1), (32, 1)];
        let (step, resident) = choices.into_iter().find(|&(step, resident)| fits(step, resident)).unwrap_or((TILE, 1));
        Self { own_tiles, block, step, stages, resident, shared_bytes: shared_bytes(step) }
    }
}
