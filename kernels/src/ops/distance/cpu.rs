use crate::device::cpu::{add_to, read, sum_by, sum_rows};
use crate::{Result, Tensor};

pub(super) fn run([y, wanted, targets]: [&Tensor; 3], scale: f32, total: &Tensor, dy: &Tensor) -> Result<()> {
    let y = read(y)?;
    let wanted = read(wanted)?;
    let targets = targets.to_i32()?;
    let sum = sum_rows(
        dy.shape(),
        [dy],
        1,
        #[inline(always)]
        |token, [dy], sum| {
            if targets[token] < 0 {
                return dy.fill(0.0);
            }
            dy.iter_mut().zip(y.row(token)).zip(wanted.row(token)).for_each(|((dy, y), wanted)| *dy = y - wanted);
            let distance = sum_by(dy, |error| error * error).sqrt() as f32;
            let factor = if distance == 0.0 { 0.0 } else { scale / distance };
            dy.iter_mut().for_each(|dy| *dy *= factor);
            sum[0] += distance;
        },
    )?;
    add_to(total, sum)
}
