//! Launches `norm.cu`.

use super::{Norm, NormGrads};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("norm.cu");
/// The number of the backward's blocks for each SM; they loop over rows. This many fill whole waves, whether 1, 2, 3, 4
/// or 6 are resident.
const BLOCKS_PER_SM: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Whole,
    /// A part of a [`SplitNorm`](super::SplitNorm), for which the sums over all ranks are given.
    Split,
    /// A forward that computes only each token's scale, and leaves the output to the quantizer.
    Deferred,
    /// A forward that adds its output to a residual.
    Onto,
}

/// The program, and a grid with a group of threads for every head of every token.
fn plan(norm: &Norm, x: &Tensor, residual: bool, form: Form) -> (Program, Grid) {
    let vectors = norm.stored / 8;
    let weights = norm.weight.len() / norm.stored;
    let lanes = if vectors <= x.device().limits().arch.warp() { vectors } else { vectors.div_ceil(2) }
        .next_power_of_two()
        .min(512);
    let threads = lanes.max(256);
    let defines = [
        ("WIDTH", norm.width),
        ("STORED", norm.stored),
        ("HEADS", x.width() / norm.stored),
        ("WEIGHTS", weights),
        ("LANES", lanes),
        ("THREADS", threads),
        ("RESIDUAL", residual.into()),
        ("SPLIT", (form == Form::Split).into()),
        ("DEFERRED", (form == Form::Deferred).into()),
        ("ONTO", (form == Form::Onto).into()),
        ("CENTERED", norm.bias.is_some().into()),
        ("GATE_INPUT", norm.input_gate().is_some().into()),
        ("GATE", norm.gate.map_or(0, |gate| gate.activation.gpu_code())),
    ];
    let blocks = (x.len() / norm.weight.len()).div_ceil(threads / lanes) * weights;
    (Program::new(&SOURCE, &defines), Grid::new(blocks, threads))
}

pub(super) fn sums(norm: &Norm, x: &Tensor, dy: Option<&Tensor>, sums: &Tensor) -> Result<()> {
    let (program, grid) = plan(norm, x, false, Form::Split);
    program.launch(x.device(), "norm_sums", grid, arguments![x, dy, norm.weight, sums, x.height(), norm.weight_offset])
}

pub(super) fn forward(
    norm: &Norm,
    x: &Tensor,
    addend: Option<&Tensor>,
    squares: Option<&Tensor>,
) -> Result<(Tensor, Tensor)> {
    let (program, grid) = plan(norm, x, addend.is_some(), squares.map_or(Form::Whole, |_| Form::Split));
    let z = norm.gate.map(|gate| gate.z);
    let sum = if addend.is_some() { x.empty_like()? } else { x.clone() };
    let y = x.empty_like()?;
    let tokens = x.height();
    let offset = norm.weight_offset;
    let arguments = arguments![
        x,
        addend,
        z,
        norm.weight,
        norm.bias,
        &sum,
        &y,
        None,
        squares,
        tokens,
        offset,
        norm.factor,
        norm.eps
    ];
    program.launch(x.device(), "norm_forward", grid, arguments)?;
    Ok((sum, y))
}

pub(super) fn forward_onto(norm: &Norm, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
    let (program, grid) = plan(norm, x, false, Form::Onto);
    let &Norm { weight, bias, weight_offset, factor, eps, .. } = norm;
    let y = x.empty_like()?;
    let arguments =
        arguments![x, residual, None, weight, bias, None, &y, None, None, x.height(), weight_offset, factor, eps];
    program.launch(x.device(), "norm_forward", grid, arguments)?;
    Ok(y)
}

/// Returns the residual sum, and sets each token's scale: the reciprocal of its RMS.
pub(super) fn scales(norm: &Norm, x: &Tensor, addend: Option<&Tensor>, scales: &Tensor) -> Result<Tensor> {
    let (program, grid) = plan(norm, x, addend.is_some(), Form::Deferred);
    let sum = if addend.is_some() { x.empty_like()? } else { x.clone() };
    let arguments = arguments![x, addend, None, None, None, &sum, None, scales, None, x.height(), 0.0, 1.0, norm.eps];
    program.launch(x.device(), "norm_forward", grid, arguments).map(|()| sum)
}

pub(super) fn backward(norm: &Norm, x: &Tensor, grads: &NormGrads, sums: Option<[&Tensor; 2]>) -> Result<()> {
    let (program, mut grid) = plan(norm, x, grads.bypass.is_some(), sums.map_or(Form::Whole, |_| Form::Split));
    let weights = norm.weight.len() / norm.stored;
    let tokens = x.height();
    let offset = norm.weight_offset;
    grid.blocks = grid.blocks.min((x.device().limits().sms * BLOCKS_PER_SM / weights).max(1) * weights);
    let partial = Tensor::empty(x.device(), DType::F32, grid.blocks / weights, norm.weight.len())?;
    let NormGrads { dy, bypass, dx, dz, dweight, .. } = *grads;
    let z = norm.gate.map(|gate| gate.z);
    let (squares, products) = sums.map(<(_, _)>::from).unzip();
    let arguments = arguments![
        x,
        z,
        norm.weight,
        dy,
        bypass,
        dx,
        dz,
        &partial,
        squares,
        products,
        tokens,
        offset,
        norm.factor,
        norm.eps
    ];
    program.launch(x.device(), "norm_backward", grid, arguments)?;
    add_column_sums(&partial, dweight)
}
