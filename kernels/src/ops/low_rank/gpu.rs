//! Launches `low_rank.cu`.

use super::LowRank;
use crate::device::gpu::{Grid, Program, Source, TILE, arguments, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("low_rank.cu");
const VECTOR: usize = 8;
const WARPS: usize = 4;
/// The tiles down and across that one warp computes.
const WARP_TILES: [usize; 2] = [2, 4];

pub(super) fn add(update: &LowRank, weight: &Tensor, sum: &Tensor) -> Result<()> {
    let LowRank { up, down, scale } = update;
    let [rows, cols] = weight.shape();
    let blocks = rows.div_ceil(WARP_TILES[0] * TILE) * cols.div_ceil(WARPS * WARP_TILES[1] * TILE);
    let grid = Grid::new(blocks, threads(weight));
    let arguments = arguments![weight, up, down, *scale, sum, [rows, cols, down.height()]];
    program(weight).launch(weight.device(), "add_low_rank", grid, arguments)
}

pub(super) fn scale(factor: &Tensor, scale: f32, scaled: &Tensor) -> Result<()> {
    let arguments = arguments![factor, scale, scaled, factor.height(), factor.width()];
    program(factor).launch(factor.device(), "scale_factor", Grid::covering(factor.len() / VECTOR), arguments)
}

fn threads(on: &Tensor) -> usize {
    WARPS * on.device().limits().arch.warp()
}

fn program(on: &Tensor) -> Program {
    let [down, across] = WARP_TILES;
    Program::new(&SOURCE, &[("THREADS", threads(on)), ("DOWN", down), ("ACROSS", across), ("SCALED_AT_ONCE", VECTOR)])
}
