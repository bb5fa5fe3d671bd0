use super::{CausalConv, ConvGrads};
use crate::cpu::{Input, LANES, Lanes, add_to, fill_rows, lanes, lanes_mut, read, sum_rows};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

pub(super) fn forward(op: &CausalConv, x: &Tensor) -> Result<Tensor> {
    let (y, filter, x) = (x.empty_like()?, Filter::new(op, x.width())?, read(x)?);
    fill_rows(
        [&y],
        #[inline(always)]
        |token, [y]| {
            let y = lanes_mut(y);
            filter.sum(&x, token, y);
            for y in y {
                *y = y.silu().0;
            }
        },
    )?;
    Ok(y)
}

pub(super) fn backward(op: &CausalConv, x: &Tensor, dy: &Tensor, grads: &ConvGrads) -> Result<()> {
    let ([tokens, channels], width) = (x.shape(), op.width());
    // The gradient in front of the SiLU.
    let dsum = Tensor::empty(x.device(), DType::F32, tokens, channels)?;
    let (filter, x, dy) = (Filter::new(op, channels)?, read(x)?, read(dy)?);
    let dtaps = sum_rows(
        dsum.shape(),
        [&dsum],
        width * channels,
        #[inline(always)]
        |token, [dsum], dtaps| {
            let dsum = lanes_mut(dsum);
            filter.sum(&x, token, dsum);
            for (dsum, &dy) in dsum.iter_mut().zip(dy.lanes(token)) {
                *dsum = dy * dsum.silu().1;
            }
            for (lag, source) in filter.sources(token).enumerate() {
                add_product(&mut lanes_mut(dtaps)[lag * channels / LANES..], dsum, x.lanes(source));
            }
        },
    )?;
    grads.dbias.map(|dbias| add_column_sums(&dsum, dbias)).transpose()?;
    let dsum = read(&dsum)?;
    fill_rows(
        [grads.dx],
        #[inline(always)]
        |token, [dx]| {
            dx.fill(0.0);
            filter.add_taps(&dsum, filter.readers(token), lanes_mut(dx));
        },
    )?;
    let by_channel = (0..dtaps.len()).map(|index| dtaps[(width - 1 - index % width) * channels + index / width]);
    grads.dweight.map_or(Ok(()), |dweight| add_to(dweight, by_channel))
}

struct Filter {
    /// For each lag from 0, the weights of all channels.
    taps: Vec<Vec<f32>>,
    bias: Vec<f32>,
    positions: Vec<i32>,
}

impl Filter {
    fn new(op: &CausalConv, channels: usize) -> Result<Self> {
        let weight = op.weight.map_or_else(|| Ok(vec![1.0; channels]), Tensor::to_f32)?;
        let taps = (0..op.width()).rev().map(|tap| weight.iter().skip(tap).step_by(op.width()).copied().collect());
        let bias = op.bias.map_or_else(|| Ok(vec![0.0; channels]), Tensor::to_f32)?;
        Ok(Self { taps: taps.collect(), bias, positions: op.sequences.positions().to_i32()? })
    }

    /// The tokens that `token` reads, by lag.
    #[inline(always)]
    fn sources(&self, token: usize) -> impl Iterator<Item = usize> {
        (0..self.taps.len().min(self.positions[token] as usize + 1)).map(move |lag| token - lag)
    }

    /// The tokens that read `token`, by lag.
    #[inline(always)]
    fn readers(&self, token: usize) -> impl Iterator<Item = usize> {
        let end = self.positions.len().min(token + self.taps.len());
        (token..end).take_while(move |&reader| reader == token || self.positions[reader] != 0)
    }

    /// Sets `out` to what the SiLU gets.
    #[inline(always)]
    fn sum(&self, x: &Input, token: usize, out: &mut [Lanes]) {
        out.copy_from_slice(lanes(&self.bias));
        self.add_taps(x, self.sources(token), out);
    }

    /// Adds the weighted rows of `tokens` to `out`.
    #[inline(always)]
    fn add_taps(&self, input: &Input, tokens: impl Iterator<Item = usize>, out: &mut [Lanes]) {
        for (tap, token) in self.taps.iter().zip(tokens) {
            add_product(out, lanes(tap), input.lanes(token));
        }
    }
}

#[inline(always)]
fn add_product(out: &mut [Lanes], a: &[Lanes], b: &[Lanes]) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out += a * b;
    }
}
