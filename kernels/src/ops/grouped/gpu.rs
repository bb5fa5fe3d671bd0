//! Launches `grouped.cu`, with enough blocks for any split of the rows among the experts.

use super::{Groups, Pass};
use crate::gpu::{Grid, Program, Source, WARP, arguments, rows_bytes, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("grouped.cu");
/// A block's rows and columns of the result, and the terms of one step.
const SIDE: usize = 128;
const DEPTH: usize = 64;
const THREADS: usize = 4 * WARP;

pub(super) fn product(groups: &Groups, pass: Pass, a: &Tensor, b: &Tensor, out: &Tensor) -> Result<()> {
    let experts = groups.experts();
    let (kernel, down) = match pass {
        Pass::Forward => ("grouped_linear", groups.rows / SIDE + experts),
        Pass::InputGrad { .. } => ("grouped_input_grad", groups.rows / SIDE + experts),
        Pass::WeightGrad => ("grouped_weight_grad", experts * a.width().div_ceil(SIDE)),
    };
    // Two steps of two factors, each in the larger of its layouts.
    let shared_bytes = 4 * rows_bytes(SIDE, DEPTH);
    let grid = Grid { blocks: down * out.width().div_ceil(SIDE), threads: THREADS, shared_bytes };
    let defines = [("SIDE", SIDE), ("DEPTH", DEPTH), ("THREADS", THREADS), ("SHARED_BYTES", shared_bytes)];
    let sizes = [experts, a.width(), out.width(), (pass == Pass::InputGrad { add: true }).into()];
    Program::new(&SOURCE, &defines).launch(a.device(), kernel, grid, arguments![&groups.offsets, a, b, out, sizes])
}
