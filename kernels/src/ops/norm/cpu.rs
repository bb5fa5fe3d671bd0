use super::{Gate, Norm, NormGrads};
use crate::device::cpu::{Input, LANES, Lanes, add_to, dot, fill_rows, lanes, lanes_mut, read, sum_by, sum_rows};
use crate::ops::{Activate, Activation};
use crate::quantize::Output;
use crate::{DType, Result, Tensor};

/// Sets `sums`, `[heads, tokens]`, to the sums of `x²`, or of `x ∘ dy ∘ weight` if there is a `dy`.
pub(super) fn sums(op: &Norm, x: &Tensor, dy: Option<&Tensor>, sums: &Tensor) -> Result<()> {
    let norm = Call::new(op, x, [None; 2])?;
    let dy = dy.map(read).transpose()?;
    let tokens = x.height();
    fill_rows(
        [&sums.reshape(sums.len(), 1)?],
        #[inline(always)]
        |index, [sum]| {
            let first = index / tokens * norm.vectors;
            let token = index % tokens;
            let x = &norm.x.lanes(token)[first..][..norm.vectors];
            let Some(dy) = &dy else { return sum[0] = dot(x, x) };
            let mut products = Lanes::ZERO;
            for ((&x, &dy), &weight) in x.iter().zip(&dy.lanes(token)[first..]).zip(&lanes(&norm.weight)[first..]) {
                products += dy * weight * x;
            }
            sum[0] = products.sum();
        },
    )
}

pub(super) fn forward(
    op: &Norm,
    x: &Tensor,
    addend: Option<&Tensor>,
    squares: Option<&Tensor>,
    y: &Output,
) -> Result<Tensor> {
    if let Some(gate) = op.input_gate() {
        return forward(&Norm { gate: None, ..*op }, &gating(gate, x).forward()?, None, squares, y).map(|_| x.clone());
    }
    let sum = addend.map_or_else(|| Ok(x.clone()), |addend| add(x, addend))?;
    let centered = centered(op, &sum)?;
    let norm = Call::new(op, &centered, [squares, None])?;
    fill_rows(
        [y.plain()?],
        #[inline(always)]
        |token, [y]| norm.forward(token, lanes_mut(y)),
    )?;
    Ok(sum)
}

pub(super) fn forward_onto(op: &Norm, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
    let sum = x.empty_like()?;
    let centered = centered(op, x)?;
    let norm = Call::new(op, &centered, [None; 2])?;
    let residual = read(residual)?;
    fill_rows(
        [&sum],
        #[inline(always)]
        |token, [sum]| {
            norm.forward(token, lanes_mut(sum));
            sum.iter_mut().zip(residual.row(token)).for_each(|(sum, residual)| *sum += residual);
        },
    )?;
    Ok(sum)
}

pub(super) fn backward(op: &Norm, x: &Tensor, grads: &NormGrads, sums: Option<[&Tensor; 2]>) -> Result<()> {
    if let (Some(gate), Some(dz)) = (op.input_gate(), grads.dz) {
        let gating = gating(gate, x);
        let dgated = x.empty_like()?;
        let ungated_grads = NormGrads { dx: &Output::of(&dgated), dz: None, ..*grads };
        backward(&Norm { gate: None, ..*op }, &gating.forward()?, &ungated_grads, sums)?;
        return gating.backward(&dgated, dz.plain()?, Some(grads.dx.plain()?));
    }
    let centered = centered(op, x)?;
    let norm = Call::new(op, &centered, sums.map_or([None; 2], |sums| sums.map(Some)))?;
    let dy = read(grads.dy)?;
    let bypass = grads.bypass.map(read).transpose()?;
    let bypass = bypass.as_ref();
    let width = op.weight.len();
    let dweight = match grads.dz {
        Some(dz) => sum_rows(
            x.shape(),
            [grads.dx.plain()?, dz.plain()?],
            width,
            #[inline(always)]
            |token, [dx, dz], dweight| {
                norm.gate_backward(token, dy.lanes(token), lanes_mut(dx), lanes_mut(dz));
                norm.backward(token, bypass, lanes_mut(dx), lanes_mut(dweight));
            },
        ),
        None => sum_rows(
            x.shape(),
            [grads.dx.plain()?],
            width,
            #[inline(always)]
            |token, [dx], dweight| {
                dx.copy_from_slice(dy.row(token));
                norm.backward(token, bypass, lanes_mut(dx), lanes_mut(dweight));
            },
        ),
    };
    add_to(grads.dweight, dweight?.into_iter().map(|sum| f64::from(op.factor) * sum))
}

pub(super) fn add(x: &Tensor, addend: &Tensor) -> Result<Tensor> {
    let sum = x.empty_like()?;
    let x = read(x)?;
    let addend = read(addend)?;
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

/// The op that multiplies x by a gate that comes before the norm.
fn gating<'a>(gate: Gate<'a>, x: &'a Tensor) -> Activate<'a> {
    Activate { activation: gate.activation, z: gate.z, factor: Some(x) }
}

/// The tensor to normalize: x, less its mean in a LayerNorm.
fn centered(op: &Norm, x: &Tensor) -> Result<Tensor> {
    if op.bias.is_none() {
        return Ok(x.clone());
    }
    let centered = Tensor::empty(x.device(), DType::F32, x.height(), x.width())?;
    let x = read(x)?;
    fill_rows(
        [&centered],
        #[inline(always)]
        |token, [row]| {
            row.copy_from_slice(x.row(token));
            centre(&mut row[..op.width]);
        },
    )?;
    Ok(centered)
}

#[inline(always)]
fn centre(values: &mut [f32]) {
    let mean = (sum_by(values, |value| value) / values.len() as f64) as f32;
    values.iter_mut().for_each(|value| *value -= mean);
}

/// A norm and its inputs. The methods work on one token.
struct Call<'a> {
    x: Input<'a>,
    gate: Option<(Input<'a>, Activation)>,
    /// The weight, with its offset added and times the factor.
    weight: Vec<f32>,
    bias: Option<Vec<f32>>,
    /// The sums over all ranks of a split norm, `[heads, tokens]`.
    squares: Option<Input<'a>>,
    products: Option<Input<'a>>,
    width: usize,
    /// The number of [`Lanes`] in a head.
    vectors: usize,
    eps: f32,
}

impl<'a> Call<'a> {
    fn new(op: &Norm<'a>, x: &'a Tensor, [squares, products]: [Option<&'a Tensor>; 2]) -> Result<Self> {
        Ok(Self {
            x: read(x)?,
            gate: op.gate.map(|gate| read(gate.z).map(|z| (z, gate.activation))).transpose()?,
            weight: op.weight.to_f32()?.iter().map(|weight| op.factor * (op.weight_offset + weight)).collect(),
            bias: op.bias.map(Tensor::to_f32).transpose()?,
            squares: squares.map(read).transpose()?,
            products: products.map(read).transpose()?,
            width: op.width,
            vectors: op.stored / LANES,
            eps: op.eps,
        })
    }

    #[inline(always)]
    fn inverse_rms(&self, token: usize, head: usize, x: &[Lanes]) -> f32 {
        let squares = if let Some(squares) = &self.squares { squares.row(head)[token] } else { dot(x, x) };
        (squares / self.width as f32 + self.eps).sqrt().recip()
    }

    /// Sets `y` to the norm's output before the gate.
    #[inline(always)]
    fn normalize(&self, token: usize, y: &mut [Lanes]) {
        let heads = y.chunks_mut(self.vectors).zip(self.x.lanes(token).chunks(self.vectors));
        for ((head, (y, x)), weight) in heads.enumerate().zip(lanes(&self.weight).chunks(self.vectors).cycle()) {
            let scale = self.inverse_rms(token, head, x);
            for ((y, &x), &weight) in y.iter_mut().zip(x).zip(weight) {
                *y = x * scale * weight;
            }
        }
    }

    #[inline(always)]
    fn forward(&self, token: usize, y: &mut [Lanes]) {
        self.normalize(token, y);
        for (y, &bias) in y.iter_mut().zip(self.bias.as_deref().map_or(&[][..], lanes)) {
            *y += bias;
        }
        let Some((z, activation)) = &self.gate else { return };
        for (y, &z) in y.iter_mut().zip(z.lanes(token)) {
            *y *= activation.with_slope(z).0;
        }
    }

    /// Sets `dz`, and `dnormed` to the gradient of the output before the gate.
    #[inline(always)]
    fn gate_backward(&self, token: usize, dy: &[Lanes], dnormed: &mut [Lanes], dz: &mut [Lanes]) {
        let Some((z, activation)) = &self.gate else { return };
        self.normalize(token, dz);
        for (((dnormed, dz), &z), &dy) in dnormed.iter_mut().zip(dz).zip(z.lanes(token)).zip(dy) {
            let (gate, slope) = activation.with_slope(z);
            *dnormed = dy * gate;
            *dz *= dy * slope;
        }
    }

    /// Turns `grad` from the gradient of the output before the gate into that of x.
    #[inline(always)]
    fn backward(&self, token: usize, bypass: Option<&Input>, grad: &mut [Lanes], dweight: &mut [Lanes]) {
        let heads = grad.chunks_mut(self.vectors).zip(self.x.lanes(token).chunks(self.vectors));
        for ((head, (grad, x)), first) in heads.enumerate().zip((0..dweight.len()).step_by(self.vectors).cycle()) {
            let scale = self.inverse_rms(token, head, x);
            let weight = &lanes(&self.weight)[first..];
            for (((grad, dweight), &x), &weight) in grad.iter_mut().zip(&mut dweight[first..]).zip(x).zip(weight) {
                *dweight += *grad * x * scale;
                *grad *= weight;
            }
            let product = if let Some(products) = &self.products { products.row(head)[token] } else { dot(grad, x) };
            let along_x = product * scale * scale / self.width as f32;
            for (grad, &x) in grad.iter_mut().zip(x) {
                *grad = (*grad - x * along_x) * scale;
            }
        }
        if self.bias.is_some() {
            centre(&mut bytemuck::cast_slice_mut(grad)[..self.width]);
        }
        let Some(bypass) = bypass else { return };
        for (grad, &bypass) in grad.iter_mut().zip(bypass.lanes(token)) {
            *grad += bypass;
        }
    }
}
