//! Launches `norm.cu`.

use super::{Activation, NormGrads, RmsNorm};
use crate::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor, padded};

const SOURCE: Source = source!("norm.cu");
/// The backward's blocks loop over rows. This many fill whole waves, whether 1, 2, 3, 4 or 6 are resident.
const BLOCKS_PER_PROCESSOR: usize = 12;

/// The program, and a grid with a group of threads for every head of every token.
fn plan(norm: &RmsNorm, x: &Tensor, residual: bool) -> (Program, Grid) {
    let stored = padded(norm.width);
    let vectors = stored / 8;
    let lanes =
        if vectors <= 32 { vectors.next_power_of_two() } else { vectors.div_ceil(2).next_power_of_two().min(512) };
    let threads = lanes.max(256);
    let gate = norm.gate.map_or(0, |gate| match gate.activation {
        Activation::Silu => 1,
        Activation::Sigmoid => 2,
    });
    let defines = [
        ("WIDTH", norm.width),
        ("STORED", stored),
        ("HEADS", x.width() / stored),
        ("LANES", lanes),
        ("THREADS", threads),
        ("RESIDUAL", residual.into()),
        ("GATE", gate),
    ];
    (Program::new(&SOURCE, &defines), Grid::new((x.len() / stored).div_ceil(threads / lanes), threads))
}

pub(super) fn forward(norm: &RmsNorm, x: &Tensor, addend: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
    let (program, grid) = plan(norm, x, addend.is_some());
    let (sum, y) = (if addend.is_some() { x.empty_like()? } else { x.clone() }, x.empty_like()?);
    let arguments = arguments![x, addend, norm.gate.map(|gate| gate.z), norm.weight, &sum, &y, x.height(), norm.eps];
    program.launch(x.device(), "rms_norm", grid, arguments)?;
    Ok((sum, y))
}

pub(super) fn backward(norm: &RmsNorm, x: &Tensor, grads: &NormGrads) -> Result<()> {
    let (program, mut grid) = plan(norm, x, grads.bypass.is_some());
    grid.blocks = grid.blocks.min(x.device().limits().processors * BLOCKS_PER_PROCESSOR);
    let partial = Tensor::empty(x.device(), DType::F32, grid.blocks, norm.weight.len())?;
    let (NormGrads { dy, bypass, dx, dz, dweight }, z) = (*grads, norm.gate.map(|gate| gate.z));
    let arguments = arguments![x, z, norm.weight, dy, bypass, dx, dz, &partial, x.height(), norm.eps];
    program.launch(x.device(), "rms_norm_backward", grid, arguments)?;
    add_column_sums(&partial, dweight)
}
