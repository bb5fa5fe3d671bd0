use super::TimeStep;
use crate::device::cpu::scalar::{sigmoid, softplus};
use crate::device::cpu::{add_to, fill_rows, read, sum_rows};
use crate::ops::DecayGrads;
use crate::{DType, Result, Tensor};

pub(super) fn forward(op: &TimeStep, a: &Tensor) -> Result<[Tensor; 2]> {
    let g = Tensor::empty(a.device(), DType::F32, a.height(), op.a_log.len())?;
    let beta = g.empty_like()?;
    let a = read(a)?;
    let heads = rates_and_biases(op)?;
    let [least, most] = op.limits;
    fill_rows(
        [&g, &beta],
        #[inline(always)]
        |token, [g, beta]| {
            for (((g, beta), a), (rate, bias)) in g.iter_mut().zip(beta).zip(a.row(token)).zip(&heads) {
                *beta = softplus(a + bias).clamp(least, most);
                *g = -rate * *beta;
            }
        },
    )?;
    Ok([g, beta])
}

pub(super) fn backward(op: &TimeStep, a: &Tensor, [dg, dbeta]: [&Tensor; 2], grads: &DecayGrads) -> Result<()> {
    let a = read(a)?;
    let dg = read(dg)?;
    let dbeta = read(dbeta)?;
    let heads = rates_and_biases(op)?;
    let [least, most] = op.limits;
    let sums = sum_rows(
        grads.da.shape(),
        [grads.da],
        2 * heads.len(),
        #[inline(always)]
        |token, [da], sums| {
            let a = a.row(token);
            let dg = dg.row(token);
            let dbeta = dbeta.row(token);
            let (dbiases, dlog_rates) = sums.split_at_mut(heads.len());
            for (h, (rate, bias)) in heads.iter().enumerate() {
                let step = softplus(a[h] + bias);
                da[h] =
                    if step < least || step > most { 0.0 } else { (dbeta[h] - rate * dg[h]) * sigmoid(a[h] + bias) };
                dbiases[h] += da[h];
                dlog_rates[h] -= dg[h] * rate * step.clamp(least, most);
            }
            da[heads.len()..].fill(0.0);
        },
    )?;
    let (dbiases, dlog_rates) = sums.split_at(heads.len());
    add_to(grads.ddt_bias, dbiases.iter().copied())?;
    add_to(grads.da_log, dlog_rates.iter().copied())
}

/// The decay rate `exp(A_log)` and the bias of each head.
fn rates_and_biases(op: &TimeStep) -> Result<Vec<(f32, f32)>> {
    Ok(op.a_log.to_f32()?.into_iter().map(f32::exp).zip(op.dt_bias.to_f32()?).collect())
}
