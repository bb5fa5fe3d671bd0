use super::SwiGlu;
use crate::cpu::{fill_rows, lanes_mut, read};
use crate::{Result, Tensor};

pub(super) fn forward(op: &SwiGlu) -> Result<Tensor> {
    let y = op.gate.empty_like()?;
    times_silu(op.up, op.gate, &y)?;
    Ok(y)
}

/// One pass for each result: they usually share a buffer, and a second sigmoid costs less than a copy.
pub(super) fn backward(op: &SwiGlu, dy: &Tensor, dgate: &Tensor, dup: &Tensor) -> Result<()> {
    times_silu(dy, op.gate, dup)?;
    let (gate, up, dy) = (read(op.gate)?, read(op.up)?, read(dy)?);
    fill_rows(
        [dgate],
        #[inline(always)]
        |token, [dgate]| {
            let inputs = gate.lanes(token).iter().zip(up.lanes(token)).zip(dy.lanes(token));
            for (dgate, ((gate, &up), &dy)) in lanes_mut(dgate).iter_mut().zip(inputs) {
                *dgate = dy * up * gate.silu().1;
            }
        },
    )
}

/// Sets `out = x ∘ silu(gate)`.
fn times_silu(x: &Tensor, gate: &Tensor, out: &Tensor) -> Result<()> {
    let (x, gate) = (read(x)?, read(gate)?);
    fill_rows(
        [out],
        #[inline(always)]
        |token, [out]| {
            for ((out, &x), gate) in lanes_mut(out).iter_mut().zip(x.lanes(token)).zip(gate.lanes(token)) {
                *out = x * gate.silu().0;
            }
        },
    )
}
