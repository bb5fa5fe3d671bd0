//! Launches `muon.cu`.

use super::{Coefficients, LEAST_NORM};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("muon.cu");
/// The elements that a thread of the elementwise kernels takes.
const VECTOR: usize = 4;
/// The threads in a block of the normalization, and so the most parts that a row's sum may have.
const THREADS: usize = 256;
/// The fewest elements that are worth a block of the normalization.
const PART_LEN: usize = 1 << 14;

/// The program for directions and weights with the dtype of `rounded`.
fn program(rounded: Option<&Tensor>) -> Program {
    let bytes = rounded.map_or(DType::Bf16, Tensor::dtype).size();
    Program::new(&SOURCE, &[("BYTES", bytes), ("VECTOR", VECTOR), ("THREADS", THREADS)])
}

pub(super) fn advance(
    Coefficients { rate, clip }: Coefficients,
    norm_squared: &Tensor,
    grad: &Tensor,
    average: &Tensor,
    direction: Option<&Tensor>,
) -> Result<()> {
    let arguments = arguments![norm_squared, grad, average, direction, grad.len(), rate, clip];
    program(direction).launch(grad.device(), "muon_momentum", Grid::covering(grad.len() / VECTOR), arguments)
}

pub(super) fn apply(
    [keep, step_size]: [f32; 2],
    norm_squared: &Tensor,
    direction: &Tensor,
    master: &Tensor,
    weights: Option<&Tensor>,
) -> Result<()> {
    let arguments = arguments![norm_squared, direction, master, weights, master.len(), keep, step_size];
    program(Some(direction)).launch(master.device(), "muon_apply", Grid::covering(master.len() / VECTOR), arguments)
}

pub(super) fn normalize_rows(x: &Tensor) -> Result<()> {
    let [rows, len] = x.shape();
    let parts = len.div_ceil(PART_LEN).min(THREADS);
    let partial = Tensor::empty(x.device(), DType::F32, rows, parts)?;
    let program = program(Some(x));
    let launch = |kernel, arguments| program.launch(x.device(), kernel, Grid::new(rows * parts, THREADS), arguments);
    let summing = arguments![x, len, parts, &partial];
    let dividing = arguments![x, len, parts, &partial, LEAST_NORM];
    launch("row_sums_of_squares", &summing[..])?;
    launch("divide_by_norms", &dividing[..])
}
