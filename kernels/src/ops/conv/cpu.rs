use super::{CausalConv, ConvGrads};
use crate::device::cpu::{Input, LANES, Lanes, add_to, fill_rows, lanes, lanes_mut, read, sum_rows};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

pub(super) fn forward(op: &CausalConv, x: &Tensor) -> Result<Tensor> {
    let y = op.gate.unwrap_or(x).empty_like()?;
    let (input, history) = filter_inputs(op, x)?;
    let filter = Filter::new(op, &input, history.as_ref())?;
    let gate = op.gate.map(read).transpose()?;
    fill_rows(
        [&y],
        #[inline(always)]
        |token, [y]| {
            let y = lanes_mut(y);
            filter.sum(token, y);
            if let Some(gate) = &gate {
                return multiply(y, gate.lanes(token));
            }
            for y in y {
                *y = y.silu().0;
            }
        },
    )?;
    Ok(y)
}

pub(super) fn backward(op: &CausalConv, x: &Tensor, dy: &Tensor, grads: &ConvGrads) -> Result<()> {
    let [tokens, channels] = dy.shape();
    let width = op.width();
    // The gradient of the convolution, before the SiLU or the gate.
    let dsum = Tensor::empty(x.device(), DType::F32, tokens, channels)?;
    let (input, history) = filter_inputs(op, x)?;
    let filter = Filter::new(op, &input, history.as_ref())?;
    let gate = op.gate.map(read).transpose()?;
    let dy = read(dy)?;
    if let Some(dgate) = grads.dgate {
        fill_rows([dgate.plain()?], |token, [dgate]| {
            filter.sum(token, lanes_mut(dgate));
            multiply(lanes_mut(dgate), dy.lanes(token));
        })?;
    }
    let dtaps = sum_rows(
        dsum.shape(),
        [&dsum],
        width * channels,
        #[inline(always)]
        |token, [dsum], dtaps| {
            let dsum = lanes_mut(dsum);
            if let Some(gate) = &gate {
                dsum.copy_from_slice(gate.lanes(token));
            } else {
                filter.sum(token, dsum);
                for dsum in dsum.iter_mut() {
                    *dsum = dsum.silu().1;
                }
            }
            multiply(dsum, dy.lanes(token));
            for (lag, source) in filter.sources(token).enumerate() {
                add_product(&mut lanes_mut(dtaps)[lag * channels / LANES..], dsum, source);
            }
        },
    )?;
    grads.dbias.map(|dbias| add_column_sums(&dsum, dbias)).transpose()?;
    let dsum = read(&dsum)?;
    let halves = op.gate.map(|_| read(x)).transpose()?;
    fill_rows(
        [grads.dx.plain()?],
        #[inline(always)]
        |token, [dx]| {
            filter.input_grad(&dsum, token, 0, &mut dx[..channels]);
            halves.iter().for_each(|halves| product_backward(halves.lanes(token), lanes_mut(dx)));
        },
    )?;
    if let Some(dhistory) = grads.dhistory {
        let kept = width - 1;
        let halves = op.gate.and(op.history).map(read).transpose()?;
        fill_rows([dhistory], |row, [dx]| {
            let first_token = row / kept * filter.length;
            let back = kept - row % kept;
            dx.fill(0.0);
            if back <= filter.positions[first_token] as usize {
                filter.input_grad(&dsum, first_token, back, &mut dx[..channels]);
                halves.iter().for_each(|halves| product_backward(halves.lanes(row), lanes_mut(dx)));
            }
        })?;
    }
    let by_channel = (0..dtaps.len()).map(|index| dtaps[(width - 1 - index % width) * channels + index / width]);
    grads.dweight.map_or(Ok(()), |dweight| add_to(dweight, by_channel))
}

/// What the filter reads of x and of the history: those themselves, or with a gate the products of their halves.
fn filter_inputs(op: &CausalConv, x: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
    let input = |x: &Tensor| {
        let Some(gate) = op.gate else { return Ok(x.clone()) };
        let product = Tensor::empty(x.device(), DType::F32, x.height(), gate.width())?;
        let halves = read(x)?;
        fill_rows([&product], |row, [product]| {
            let (a, b) = halves.row(row).split_at(product.len());
            product.copy_from_slice(a);
            multiply(lanes_mut(product), lanes(b));
        })
        .map(|()| product)
    };
    Ok((input(x)?, op.history.map(input).transpose()?))
}

/// Turns the gradient of `a ∘ b`, which is in the first half of `gradient`, into that of the `halves`, `a | b`.
#[inline(always)]
fn product_backward(halves: &[Lanes], gradient: &mut [Lanes]) {
    let (a, b) = halves.split_at(halves.len() / 2);
    let (da, db) = gradient.split_at_mut(a.len());
    db.copy_from_slice(da);
    multiply(da, b);
    multiply(db, a);
}

struct Filter<'a> {
    /// For each lag from 0, the weights of all channels.
    taps: Vec<Vec<f32>>,
    bias: Vec<f32>,
    positions: Vec<i32>,
    length: usize,
    x: Input<'a>,
    history: Option<Input<'a>>,
}

impl<'a> Filter<'a> {
    fn new(op: &CausalConv, x: &'a Tensor, history: Option<&'a Tensor>) -> Result<Self> {
        let weight = op.weight.map_or_else(|| Ok(vec![1.0; x.width()]), Tensor::to_f32)?;
        let taps = (0..op.width()).rev().map(|tap| weight.iter().skip(tap).step_by(op.width()).copied().collect());
        Ok(Self {
            taps: taps.collect(),
            bias: op.bias.map_or_else(|| Ok(vec![0.0; x.width()]), Tensor::to_f32)?,
            positions: op.sequences.positions().to_i32()?,
            length: op.sequences.length(),
            x: read(x)?,
            history: history.map(read).transpose()?,
        })
    }

    /// The inputs that `token` reads, by lag.
    #[inline(always)]
    fn sources(&self, token: usize) -> impl Iterator<Item = &[Lanes]> {
        let history_end = (token / self.length + 1) * (self.taps.len() - 1);
        let place = token % self.length;
        (0..self.taps.len().min(self.positions[token] as usize + 1)).map(move |lag| match &self.history {
            Some(history) if lag > place => history.lanes(history_end + place - lag),
            _ => self.x.lanes(token - lag),
        })
    }

    /// Sets `out` to the convolution at `token`, before the SiLU or the gate.
    #[inline(always)]
    fn sum(&self, token: usize, out: &mut [Lanes]) {
        out.copy_from_slice(lanes(&self.bias));
        for (tap, source) in self.taps.iter().zip(self.sources(token)) {
            add_product(out, lanes(tap), source);
        }
    }

    /// Sets `out` to the gradient of the input that lies `back` tokens before `token`, from the outputs at `token` and
    /// later.
    #[inline(always)]
    fn input_grad(&self, dsum: &Input, token: usize, back: usize, out: &mut [f32]) {
        out.fill(0.0);
        for (lag, reader) in (back..self.taps.len()).zip(token..(token + 1).next_multiple_of(self.length)) {
            if lag <= self.positions[reader] as usize {
                add_product(lanes_mut(out), lanes(&self.taps[lag]), dsum.lanes(reader));
            }
        }
    }
}

#[inline(always)]
fn add_product(out: &mut [Lanes], a: &[Lanes], b: &[Lanes]) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out += a * b;
    }
}

#[inline(always)]
fn multiply(out: &mut [Lanes], factors: &[Lanes]) {
    for (out, &factor) in out.iter_mut().zip(factors) {
        *out *= factor;
    }
}
