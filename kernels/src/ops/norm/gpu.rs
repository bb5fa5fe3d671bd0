//! Launches `norm.cu`.

use super::{Norm, NormGrads};
use crate::device::gpu::{Argument, Grid, Program, Source, arguments, source};
use crate::ops::{ROPE_HEADER, Rope, add_column_sums_to_each};
use crate::quantize::{FP8_HEADER, OUTPUT_HEADER, Output};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("norm.cu", ROPE_HEADER, OUTPUT_HEADER, FP8_HEADER);
/// The vectors of each input that a thread holds of a wide head.
const ITEMS: usize = 2;
/// The most heads that a thread takes at a time.
const MAX_RUN: usize = 4;

#[derive(Clone, Copy)]
pub(super) enum Form<'a> {
    Whole,
    /// A part of a [`SplitNorm`](super::SplitNorm), with the sums over all ranks that are known: of x², and of x ∘ dy.
    Split([Option<&'a Tensor>; 2]),
    /// A forward that computes only each token's scale, into this tensor, and leaves the output to the quantizer.
    Deferred(&'a Tensor),
    /// A forward that adds its output to the addend.
    Onto,
    /// A norm whose output is rotated.
    Rotated(&'a Rope<'a>),
}

impl<'a> Form<'a> {
    fn sums(self) -> [Option<&'a Tensor>; 2] {
        if let Self::Split(sums) = self { sums } else { [None; 2] }
    }

    fn rope(self) -> Option<&'a Rope<'a>> {
        if let Self::Rotated(rope) = self { Some(rope) } else { None }
    }
}

struct Plan {
    program: Program,
    /// A grid with a group of threads for every run of heads of every token.
    grid: Grid,
    /// The number of the backward's blocks that an SM holds.
    resident: usize,
}

/// Plans a kernel whose threads hold about this many `items` of a head that is wider than a warp's vectors.
fn plan(
    norm: &Norm,
    x: &Tensor,
    items: usize,
    residual: bool,
    form: Form,
    outputs: [Option<&Output>; 2],
) -> Result<Plan> {
    let vectors = norm.stored / 8;
    let weights = norm.weight.len() / norm.stored;
    let lanes = if vectors <= x.device().limits().arch.warp() { vectors } else { vectors.div_ceil(items) }
        .next_power_of_two()
        .min(512);
    let threads = lanes.max(256);
    let heads = x.width() / norm.stored;
    // One vector at a time, the instructions that do not touch the values would outlast the memory's transfers.
    let has_runs = vectors <= lanes && weights == 1 && !matches!(form, Form::Split(_));
    let run = (1..=MAX_RUN).rfind(|&run| has_runs && heads.is_multiple_of(run)).unwrap_or(1);
    // More would spill registers.
    let resident = match run * vectors.div_ceil(lanes) {
        _ if threads > 256 => 1,
        1 => 3,
        _ => 2,
    };
    let defines = [
        ("WIDTH", norm.width),
        ("STORED", norm.stored),
        ("HEADS", heads),
        ("RUN", run),
        ("WEIGHTS", weights),
        ("LANES", lanes),
        ("THREADS", threads),
        ("RESIDENT", resident),
        ("RESIDUAL", residual.into()),
        ("SPLIT", matches!(form, Form::Split(_)).into()),
        ("DEFERRED", matches!(form, Form::Deferred(_)).into()),
        ("ONTO", matches!(form, Form::Onto).into()),
        ("ROTATES", form.rope().is_some().into()),
        ("CENTERED", norm.bias.is_some().into()),
        ("GATE_INPUT", norm.input_gate().is_some().into()),
        ("GATE", norm.gate.map_or(0, |gate| gate.activation.gpu_code())),
    ];
    let rope_defines = form.rope().into_iter().flat_map(Rope::defines);
    let defines: Vec<_> = defines.into_iter().chain(rope_defines).chain(Output::defines(outputs)?).collect();
    let blocks = (x.len() / norm.weight.len() / run).div_ceil(threads / lanes) * weights;
    Ok(Plan { program: Program::new(&SOURCE, &defines), grid: Grid::new(blocks, threads), resident })
}

/// The arguments for `COMMON_PARAMETERS`.
fn common_arguments(norm: &Norm, form: Form, x: &Tensor) -> [Argument; 11] {
    let &Norm { weight, weight_offset, factor, eps, gate, .. } = norm;
    let z = gate.map(|gate| gate.z);
    let frequencies = form.rope().map(|rope| rope.frequencies);
    let positions = form.rope().map(|rope| rope.sequences.positions());
    let rope_scale = form.rope().map_or(1.0, |rope| rope.scale);
    *arguments![
        x,
        z,
        weight,
        form.sums()[0],
        x.height(),
        weight_offset,
        factor,
        eps,
        frequencies,
        positions,
        rope_scale
    ]
}

pub(super) fn sums(norm: &Norm, x: &Tensor, dy: Option<&Tensor>, sums: &Tensor) -> Result<()> {
    let Plan { program, grid, .. } = plan(norm, x, ITEMS, false, Form::Split([None; 2]), [None; 2])?;
    program.launch(x.device(), "norm_sums", grid, arguments![x, dy, norm.weight, sums, x.height(), norm.weight_offset])
}

/// Launches the forward. With a `sum`, the addend is added to x and stored there.
pub(super) fn launch_forward(
    norm: &Norm,
    form: Form,
    x: &Tensor,
    addend: Option<&Tensor>,
    sum: Option<&Tensor>,
    y: Option<&Output>,
) -> Result<()> {
    // With one input, a thread needs more vectors to keep the memory busy. An addend must not change the order of sums.
    let items = if norm.gate.is_some() { ITEMS } else { 2 * ITEMS };
    let Plan { program, grid, .. } = plan(norm, x, items, sum.is_some(), form, [y, None])?;
    let scales = if let Form::Deferred(scales) = form { Some(scales) } else { None };
    let own = arguments![addend, norm.bias, sum, scales];
    let arguments = [&common_arguments(norm, form, x)[..], own, &Output::arguments(y)].concat();
    program.launch(x.device(), "norm_forward", grid, &arguments)
}

pub(super) fn forward(
    norm: &Norm,
    x: &Tensor,
    addend: Option<&Tensor>,
    squares: Option<&Tensor>,
    y: &Output,
) -> Result<Tensor> {
    let sum = addend.map(Tensor::empty_like).transpose()?;
    let form = squares.map_or(Form::Whole, |_| Form::Split([squares, None]));
    launch_forward(norm, form, x, addend, sum.as_ref(), Some(y))?;
    Ok(sum.unwrap_or_else(|| x.clone()))
}

pub(super) fn forward_onto(norm: &Norm, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
    let y = x.empty_like()?;
    launch_forward(norm, Form::Onto, x, Some(residual), None, Some(&Output::of(&y))).map(|()| y)
}

/// Returns the residual sum, and sets each token's scale: the reciprocal of its RMS.
pub(super) fn scales(norm: &Norm, x: &Tensor, addend: Option<&Tensor>, scales: &Tensor) -> Result<Tensor> {
    let sum = addend.map(Tensor::empty_like).transpose()?;
    launch_forward(norm, Form::Deferred(scales), x, addend, sum.as_ref(), None)?;
    Ok(sum.unwrap_or_else(|| x.clone()))
}

pub(super) fn backward(norm: &Norm, x: &Tensor, grads: &NormGrads, sums: Option<[&Tensor; 2]>) -> Result<()> {
    launch_backward(norm, sums.map_or(Form::Whole, |sums| Form::Split(sums.map(Some))), x, grads)
}

/// Launches the backward as one wave of blocks, which loop over the rows.
pub(super) fn launch_backward(norm: &Norm, form: Form, x: &Tensor, grads: &NormGrads) -> Result<()> {
    let NormGrads { dy, bypass, dx, dz, dweight, dbias } = *grads;
    let Plan { program, mut grid, resident } = plan(norm, x, ITEMS, bypass.is_some(), form, [Some(dx), dz])?;
    let weights = norm.weight.len() / norm.stored;
    grid.blocks = grid.blocks.min((x.device().limits().sms * resident / weights).max(1) * weights);
    let parameters = dweight.len() + dbias.map_or(0, Tensor::len);
    let partial = Tensor::empty(x.device(), DType::F32, grid.blocks / weights, parameters)?;
    let arguments = [
        &common_arguments(norm, form, x)[..],
        arguments![dy, bypass, &partial, form.sums()[1]],
        &Output::arguments(Some(dx)),
        &Output::arguments(dz),
    ];
    program.launch(x.device(), "norm_backward", grid, &arguments.concat())?;
    add_column_sums_to_each(&partial, [Some(dweight), dbias])
}
