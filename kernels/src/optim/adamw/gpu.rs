//! Launches `adamw.cu`.

use super::{Coefficients, Moments, WeightCopy};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::optim::weight_copy::WEIGHT_COPY_HEADER;
use crate::quantize::{FP8_HEADER, FP8_SHARD_HEADER};
use crate::{Result, Tensor};

const SOURCE: Source = source!("adamw.cu", FP8_HEADER, FP8_SHARD_HEADER, WEIGHT_COPY_HEADER);

pub(super) fn update(
    coefficients: &Coefficients,
    grad: &Tensor,
    norm_squared: &Tensor,
    state: &Moments,
    weights: Option<&WeightCopy>,
) -> Result<()> {
    let Coefficients { rates, keep, step_size, second_scale, eps, clip } = *coefficients;
    let Moments { master, first, second } = *state;
    let len = grad.len();
    let copy = weights.map(WeightCopy::elements);
    let aligned = [grad, master, first, second].into_iter().chain(copy).all(Tensor::is_vectorized);
    let vector = if aligned { 4 } else { 1 };
    let device = grad.device();
    let defines = [&[("VECTOR", vector)][..], &WeightCopy::defines(weights, device)].concat();
    let arguments = [
        &arguments![grad, norm_squared, master, first, second][..],
        &WeightCopy::arguments(weights),
        arguments![len, rates[0], rates[1], keep, step_size, second_scale, eps, clip],
    ];
    Program::new(&SOURCE, &defines).launch(device, "adamw", Grid::covering(len / vector), &arguments.concat())
}
