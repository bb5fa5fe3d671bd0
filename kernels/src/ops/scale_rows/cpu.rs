use crate::device::cpu::{fill_rows, read};
use crate::{Result, Tensor};

pub(super) fn run(x: &Tensor, factors: &Tensor, y: &Tensor) -> Result<()> {
    let x = read(x)?;
    let factors = factors.to_f32()?;
    fill_rows([y], |token, [y]| y.iter_mut().zip(x.row(token)).for_each(|(y, x)| *y = x * factors[token]))
}
