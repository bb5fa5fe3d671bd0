use super::{Decay, DecayGrads};
use crate::device::cpu::scalar::{sigmoid, sigmoid_slope, softplus};
use crate::device::cpu::{add_to, fill_rows, read, sum_rows};
use crate::{DType, Result, Tensor};

pub(super) fn forward(op: &Decay, a: &Tensor) -> Result<Tensor> {
    let g = Tensor::empty(a.device(), DType::F32, a.height(), op.gates())?;
    let a = read(a)?;
    let rates = rates(op)?;
    let biases = op.dt_bias.to_f32()?;
    fill_rows(
        [&g],
        #[inline(always)]
        |token, [g]| {
            let gates = g.iter_mut().zip(a.row(token)).zip(&biases).zip(&rates);
            if let Some(bound) = op.lower_bound {
                for (((g, a), bias), rate) in gates {
                    *g = bound * sigmoid(rate * (a + bias));
                }
            } else {
                for (((g, a), bias), rate) in gates {
                    *g = -rate * softplus(a + bias);
                }
            }
        },
    )?;
    Ok(g)
}

pub(super) fn backward(op: &Decay, a: &Tensor, dg: &Tensor, grads: &DecayGrads) -> Result<()> {
    let shape = a.shape();
    let gates = op.gates();
    let a = read(a)?;
    let dg = read(dg)?;
    let rates = rates(op)?;
    let biases = op.dt_bias.to_f32()?;
    let sums = sum_rows(
        shape,
        [grads.da],
        2 * gates,
        #[inline(always)]
        |token, [da], sums| {
            let (dbiases, dlog_rates) = sums.split_at_mut(gates);
            let inputs = a.row(token).iter().zip(&biases).zip(&rates).zip(dg.row(token));
            let each_gate = inputs.zip(da.iter_mut().zip(dlog_rates));
            if let Some(bound) = op.lower_bound {
                for ((((a, bias), rate), dg), (da, dlog_rate)) in each_gate {
                    *da = dg * bound * rate * sigmoid_slope(rate * (a + bias));
                    *dlog_rate += *da * (a + bias);
                }
            } else {
                for ((((a, bias), rate), dg), (da, dlog_rate)) in each_gate {
                    *da = -dg * rate * sigmoid(a + bias);
                    *dlog_rate -= dg * rate * softplus(a + bias);
                }
            }
            dbiases.iter_mut().zip(&*da).for_each(|(dbias, da)| *dbias += da);
            da[gates..].fill(0.0);
        },
    )?;
    let (dbiases, dlog_rates) = sums.split_at(gates);
    add_to(grads.ddt_bias, dbiases.iter().copied())?;
    add_to(grads.da_log, dlog_rates.chunks(gates / op.heads()).map(|head| head.iter().sum()))
}

/// The decay rate `exp(A_log)` of each gate.
fn rates(op: &Decay) -> Result<Vec<f32>> {
    let per_head = op.gates() / op.heads();
    Ok(op.a_log.to_f32()?.into_iter().flat_map(|a_log| std::iter::repeat_n(a_log.exp(), per_head)).collect())
}
