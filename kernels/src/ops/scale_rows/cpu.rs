use crate::device::cpu::{dot, fill_rows, read};
use crate::{Result, Tensor};

pub(super) fn run(x: &Tensor, factors: &Tensor, y: &Tensor) -> Result<()> {
    let x = read(x)?;
    let factors = factors.to_f32()?;
    fill_rows([y], |token, [y]| y.iter_mut().zip(x.row(token)).for_each(|(y, x)| *y = x * factors[token]))
}

pub(super) fn backward(x: &Tensor, factors: &Tensor, dy: &Tensor, [dx, dfactors]: [&Tensor; 2]) -> Result<()> {
    run(dy, factors, dx)?;
    let x = read(x)?;
    let dy = read(dy)?;
    fill_rows(
        [dfactors],
        #[inline(always)]
        |token, [dfactor]| dfactor[0] = dot(dy.lanes(token), x.lanes(token)),
    )
}
