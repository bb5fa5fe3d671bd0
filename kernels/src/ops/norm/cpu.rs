use super::{Activation, NormGrads, RmsNorm};
use crate::cpu::{Input, Lanes, add_to, dot, fill_rows, lanes, lanes_mut, read, sum_rows};
use crate::{Result, Tensor};

pub(super) fn forward(op: &RmsNorm, x: &Tensor, addend: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
    let (sum, y) = (addend.map_or_else(|| Ok(x.clone()), |addend| add(x, addend))?, x.empty_like()?);
    let norm = Norm::new(op, &sum)?;
    fill_rows(
        [&y],
        #[inline(always)]
        |token, [y]| norm.forward(token, lanes_mut(y)),
    )?;
    Ok((sum.clone(), y))
}

pub(super) fn backward(op: &RmsNorm, x: &Tensor, grads: &NormGrads) -> Result<()> {
    let (norm, dy, bypass) = (Norm::new(op, x)?, read(grads.dy)?, grads.bypass.map(read).transpose()?);
    let (bypass, width) = (bypass.as_ref(), op.weight.len());
    let dweight = match grads.dz {
        Some(dz) => sum_rows(
            x.shape(),
            [grads.dx, dz],
            width,
            #[inline(always)]
            |token, [dx, dz], dweight| {
                norm.gate_backward(token, dy.lanes(token), lanes_mut(dx), lanes_mut(dz));
                norm.backward(token, bypass, lanes_mut(dx), lanes_mut(dweight));
            },
        ),
        None => sum_rows(
            x.shape(),
            [grads.dx],
            width,
            #[inline(always)]
            |token, [dx], dweight| {
                dx.copy_from_slice(dy.row(token));
                norm.backward(token, bypass, lanes_mut(dx), lanes_mut(dweight));
            },
        ),
    };
    add_to(grads.dweight, dweight?)
}

fn add(x: &Tensor, addend: &Tensor) -> Result<Tensor> {
    let (sum, x, addend) = (x.empty_like()?, read(x)?, read(addend)?);
    fill_rows(
        [&sum],
        #[inline(always)]
        |token, [sum]| {
            for ((sum, x), addend) in sum.iter_mut().zip(x.row(token)).zip(addend.row(token)) {
                *sum = x + addend;
            }
        },
    )?;
    Ok(sum)
}

/// A norm and its inputs. The methods work on one token.
struct Norm<'a> {
    x: Input<'a>,
    gate: Option<(Input<'a>, Activation)>,
    weight: Vec<f32>,
    width: f32,
    eps: f32,
}

impl<'a> Norm<'a> {
    fn new(op: &RmsNorm<'a>, x: &'a Tensor) -> Result<Self> {
        let gate = op.gate.map(|gate| read(gate.z).map(|z| (z, gate.activation))).transpose()?;
        Ok(Self { x: read(x)?, gate, weight: op.weight.to_f32()?, width: op.width as f32, eps: op.eps })
    }

    #[inline(always)]
    fn inverse_rms(&self, head: &[Lanes]) -> f32 {
        (dot(head, head) / self.width + self.eps).sqrt().recip()
    }

    /// The output in front of the gate.
    #[inline(always)]
    fn normalise(&self, token: usize, y: &mut [Lanes]) {
        let weight = lanes(&self.weight);
        for (y, x) in y.chunks_mut(weight.len()).zip(self.x.lanes(token).chunks(weight.len())) {
            let scale = self.inverse_rms(x);
            for ((y, &x), &weight) in y.iter_mut().zip(x).zip(weight) {
                *y = x * scale * weight;
            }
        }
    }

    #[inline(always)]
    fn forward(&self, token: usize, y: &mut [Lanes]) {
        self.normalise(token, y);
        let Some((z, activation)) = &self.gate else { return };
        for (y, &z) in y.iter_mut().zip(z.lanes(token)) {
            *y *= activate(*activation, z).0;
        }
    }

    /// Sets `dz`, and `dnormed` to the gradient in front of the gate.
    #[inline(always)]
    fn gate_backward(&self, token: usize, dy: &[Lanes], dnormed: &mut [Lanes], dz: &mut [Lanes]) {
        let Some((z, activation)) = &self.gate else { return };
        self.normalise(token, dz);
        for (((dnormed, dz), &z), &dy) in dnormed.iter_mut().zip(dz).zip(z.lanes(token)).zip(dy) {
            let (gate, slope) = activate(*activation, z);
            *dnormed = dy * gate;
            *dz *= dy * slope;
        }
    }

    /// Turns `grad` from the gradient in front of the gate into that of x.
    #[inline(always)]
    fn backward(&self, token: usize, bypass: Option<&Input>, grad: &mut [Lanes], dweight: &mut [Lanes]) {
        let weight = lanes(&self.weight);
        for (grad, x) in grad.chunks_mut(weight.len()).zip(self.x.lanes(token).chunks(weight.len())) {
            let scale = self.inverse_rms(x);
            for (((grad, dweight), &x), &weight) in grad.iter_mut().zip(&mut *dweight).zip(x).zip(weight) {
                *dweight += *grad * x * scale;
                *grad *= weight;
            }
            let along_x = dot(grad, x) * scale * scale / self.width;
            for (grad, &x) in grad.iter_mut().zip(x) {
                *grad = (*grad - x * along_x) * scale;
            }
        }
        let Some(bypass) = bypass else { return };
        for (grad, &bypass) in grad.iter_mut().zip(bypass.lanes(token)) {
            *grad += bypass;
        }
    }
}

/// The gate and its derivative.
#[inline(always)]
fn activate(activation: Activation, z: Lanes) -> (Lanes, Lanes) {
    match activation {
        Activation::Silu => z.silu(),
        Activation::Sigmoid => z.sigmoid(),
    }
}
