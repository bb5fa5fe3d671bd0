//! Launches `muon.cu`.

use super::{Coefficients, LEAST_NORM, WeightCopy};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::optim::weight_copy::WEIGHT_COPY_HEADER;
use crate::quantize::{FP8_HEADER, FP8_SHARD_HEADER};
use crate::{DType, Device, Result, Tensor};

const SOURCE: Source = source!("muon.cu", FP8_HEADER, FP8_SHARD_HEADER, WEIGHT_COPY_HEADER);
/// The elements that a thread of the elementwise kernels takes.
const VECTOR: usize = 4;
/// The threads in a block of the normalization, and so the most parts that a row's sum may have.
const THREADS: usize = 256;
/// The fewest elements that are worth a block of the normalization.
const PART_LEN: usize = 1 << 14;

/// The program for this `direction`'s dtype, and this copy of the `weights`.
fn program(device: &Device, direction: Option<&Tensor>, weights: Option<&WeightCopy>) -> Program {
    let bytes = direction.map_or(DType::Bf16, Tensor::dtype).size();
    let own = [("BYTES", bytes), ("VECTOR", VECTOR), ("THREADS", THREADS)];
    Program::new(&SOURCE, &[&own[..], &WeightCopy::defines(weights, device)].concat())
}

pub(super) fn advance(
    Coefficients { rate, clip }: Coefficients,
    norm_squared: &Tensor,
    grad: &Tensor,
    average: &Tensor,
    direction: Option<&Tensor>,
) -> Result<()> {
    let arguments = arguments![norm_squared, grad, average, direction, grad.len(), rate, clip];
    let device = grad.device();
    program(device, direction, None).launch(device, "muon_momentum", Grid::covering(grad.len() / VECTOR), arguments)
}

pub(super) fn apply(
    [keep, step_size]: [f32; 2],
    norm_squared: &Tensor,
    direction: &Tensor,
    master: &Tensor,
    weights: Option<&WeightCopy>,
) -> Result<()> {
    let device = master.device();
    let arguments = [
        &arguments![norm_squared, direction, master][..],
        &WeightCopy::arguments(weights),
        arguments![master.len(), keep, step_size],
    ];
    let grid = Grid::covering(master.len() / VECTOR);
    program(device, Some(direction), weights).launch(device, "muon_apply", grid, &arguments.concat())
}

pub(super) fn normalize_rows(x: &Tensor) -> Result<()> {
    let [rows, len] = x.shape();
    let parts = len.div_ceil(PART_LEN).min(THREADS);
    let partial = Tensor::empty(x.device(), DType::F32, rows, parts)?;
    let program = program(x.device(), Some(x), None);
    let launch = |kernel, arguments| program.launch(x.device(), kernel, Grid::new(rows * parts, THREADS), arguments);
    let summing = arguments![x, len, parts, &partial];
    let dividing = arguments![x, len, parts, &partial, LEAST_NORM];
    launch("row_sums_of_squares", &summing[..])?;
    launch("divide_by_norms", &dividing[..])
}
