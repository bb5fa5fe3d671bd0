//! Launches `adamw.cu`.

use super::{Coefficients, Moments};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("adamw.cu");

pub(super) fn update(
    coefficients: &Coefficients,
    grad: &Tensor,
    norm_squared: &Tensor,
    state: &Moments,
    weights: Option<&Tensor>,
) -> Result<()> {
    let Coefficients { rates, keep, step_size, second_scale, eps, clip } = *coefficients;
    let Moments { master, first, second } = *state;
    let len = grad.len();
    let aligned = [grad, master, first, second].into_iter().chain(weights).all(Tensor::is_vectorized);
    let vector = if aligned { 4 } else { 1 };
    let defines = [("VECTOR", vector), ("WEIGHT_BYTES", weights.unwrap_or(master).dtype().size())];
    let arguments = arguments![
        grad,
        norm_squared,
        master,
        first,
        second,
        weights,
        len,
        rates[0],
        rates[1],
        keep,
        step_size,
        second_scale,
        eps,
        clip
    ];
    Program::new(&SOURCE, &defines).launch(grad.device(), "adamw", Grid::covering(len / vector), arguments)
}
