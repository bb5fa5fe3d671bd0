use super::SwiGlu;
use crate::cpu::{fill_rows, lanes_mut, read};
use crate::{Result, Tensor};

pub(super) fn forward(op: &SwiGlu) -> Result<Tensor> {
    let (y, gate, up) = (op.gate.empty_like()?, read(op.gate)?, read(op.up)?);
    fill_rows(
        [&y],
        #[inline(always)]
        |token, [y]| {
            for ((y, gate), &up) in lanes_mut(y).iter_mut().zip(gate.lanes(token)).zip(up.lanes(token)) {
                *y = gate.silu().0 * up;
            }
        },
    )?;
    Ok(y)
}

pub(super) fn backward(op: &SwiGlu, dy: &Tensor, dgate: &Tensor, dup: &Tensor) -> Result<()> {
    let (gate, up, dy) = (read(op.gate)?, read(op.up)?, read(dy)?);
    fill_rows(
        [dgate, dup],
        #[inline(always)]
        |token, [dgate, dup]| {
            let inputs = gate.lanes(token).iter().zip(up.lanes(token)).zip(dy.lanes(token));
            for (((gate, &up), &dy), (dgate, dup)) in inputs.zip(lanes_mut(dgate).iter_mut().zip(lanes_mut(dup))) {
                let (silu, slope) = gate.silu();
                *dgate = dy * up * slope;
                *dup = dy * silu;
            }
        },
    )
}
