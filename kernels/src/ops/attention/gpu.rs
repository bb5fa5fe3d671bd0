//! Chooses attention's tiles, and launches its kernels. The byte counts follow their structs, which assert them.

use super::{Attended, AttentionInputs, Shape};
use crate::gpu::{Argument, Grid, Program, Source, TILE, WARP, arguments, records, rows_bytes, source};
use crate::{Device, Result, Tensor};

const FORWARD: Source = source!("attention.cu", source!("attention.cuh"), source!("attention_queries.cuh"));
const QUERIES: Source = source!("attention_dq.cu", source!("attention.cuh"), source!("attention_queries.cuh"));
const KEYS: Source = source!("attention_dkv.cu", source!("attention.cuh"));

const STATS_BYTES: usize = 3 * TILE * 4;
const WARPS: usize = 4;
const LONGEST_STEP: usize = 64;
/// Of a thread's 255 registers, the most for results, and for results and scores together.
const RESULT_REGISTERS: usize = 160;
const SUM_REGISTERS: usize = 192;

pub(super) fn forward(shape: &Shape, inputs: &AttentionInputs, positions: &Tensor, out: &Attended) -> Result<()> {
    let AttentionInputs { q, k, v } = inputs;
    let arguments = arguments![shape, q, k, v, positions, &out.o, &out.log_sum, shape.scale];
    shape.launch(q.device(), Pass::Forward, arguments)
}

pub(super) fn backward(
    shape: &Shape,
    inputs: &AttentionInputs,
    positions: &Tensor,
    out: &Attended,
    d_o: &Tensor,
    grads: &AttentionInputs,
) -> Result<()> {
    let (AttentionInputs { q, k, v }, device, scale) = (inputs, d_o.device(), shape.scale);
    let tiles = shape.queries.next_multiple_of(LONGEST_STEP) / TILE;
    let stats = &records(device, shape.sequences * shape.heads * tiles, STATS_BYTES)?;
    let arguments = arguments![shape, q, k, v, positions, &out.o, &out.log_sum, d_o, &grads.q, stats, tiles, scale];
    shape.launch(device, Pass::Queries, arguments)?;

    let arguments = arguments![shape, q, k, v, positions, d_o, &grads.k, &grads.v, stats, tiles, scale];
    let together = (shape.key_dim + shape.value_dim) / 2 <= RESULT_REGISTERS;
    let parts: &[_] = if together { &[[true, true]] } else { &[[true, false], [false, true]] };
    parts.iter().try_for_each(|&[dk, dv]| shape.launch(device, Pass::Keys { dk, dv }, arguments))
}

/// `Sizes` in `attention.cuh`.
impl From<&Shape> for Argument {
    fn from(shape: &Shape) -> Self {
        [shape.queries, shape.keys, shape.offset, shape.reach].into()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Queries,
    Keys { dk: bool, dv: bool },
}

impl Shape {
    fn launch(&self, device: &Device, pass: Pass, arguments: &[Argument]) -> Result<()> {
        let (source, kernel, channels, [tokens, heads]) = match pass {
            Pass::Forward => (&FORWARD, "attention", self.value_dim, [self.queries, self.heads]),
            Pass::Queries => (&QUERIES, "attention_dq", self.key_dim, [self.queries, self.heads]),
            Pass::Keys { dk, dv } => {
                let channels = usize::from(dk) * self.key_dim + usize::from(dv) * self.value_dim;
                (&KEYS, "attention_dkv", channels, [self.keys, self.kv_heads])
            }
        };
        // Two tiles per warp halve the loads from shared memory. A tile of sums takes 8 registers.
        let own_tiles = if channels <= 128 { 2 } else { 1 };
        let (block, score_sets) = (WARPS * own_tiles * TILE, if pass == Pass::Forward { 1 } else { 2 });
        let fits = |step: usize, resident: usize| {
            own_tiles * (channels + score_sets * step) / 2 <= SUM_REGISTERS
                && device.limits().resident_blocks(self.shared_bytes(pass, block, step)) >= resident
        };
        let choices = [(LONGEST_STEP, 2), (32, 2), (LONGEST_STEP, 1), (32, 1)];
        let (step, resident) = choices.into_iter().find(|&(step, resident)| fits(step, resident)).unwrap_or((TILE, 1));

        let shared_bytes = self.shared_bytes(pass, block, step);
        let grid =
            Grid { blocks: self.sequences * heads * tokens.div_ceil(block), threads: WARPS * WARP, shared_bytes };
        let defines = [
            ("HEADS", self.heads),
            ("KV_HEADS", self.kv_heads),
            ("KEY_DIM", self.key_dim),
            ("VALUE_DIM", self.value_dim),
            ("ACCUMULATE", self.accumulate.into()),
            ("DK", matches!(pass, Pass::Keys { dk: true, .. }).into()),
            ("DV", matches!(pass, Pass::Keys { dv: true, .. }).into()),
            ("OWN_TILES", own_tiles),
            ("STEP", step),
            ("THREADS", grid.threads),
            ("RESIDENT", resident),
            ("SHARED_BYTES", shared_bytes),
        ];
        Program::new(source, &defines).launch(device, kernel, grid, arguments)
    }

    fn shared_bytes(&self, pass: Pass, block: usize, step: usize) -> usize {
        let pair = |tokens| rows_bytes(tokens, self.key_dim) + rows_bytes(tokens, self.value_dim);
        match pass {
            Pass::Forward => rows_bytes(block, self.key_dim) + 2 * pair(step),
            Pass::Queries => pair(block) + 2 * pair(step),
            Pass::Keys { .. } => pair(block) + 2 * (pair(step) + step / TILE * STATS_BYTES),
        }
    }
}
