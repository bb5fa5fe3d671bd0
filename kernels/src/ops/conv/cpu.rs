use super::CausalConv;
use crate::cpu::{Input, LANES, Lanes, add_to, fill_rows, lanes, lanes_mut, read, sum_rows};
use crate::{DType, Result, Tensor};

pub(super) fn forward(op: &CausalConv, x: &Tensor) -> Result<Tensor> {
    let (y, filter, x) = (x.empty_like()?, Filter::new(op, x.width())?, read(x)?);
    fill_rows(
        [&y],
        #[inline(always)]
        |token, [y]| {
            let y = lanes_mut(y);
            filter.apply(&x, filter.sources(token), y);
            for y in y {
                *y = y.silu().0;
            }
        },
    )?;
    Ok(y)
}

pub(super) fn backward(op: &CausalConv, x: &Tensor, dy: &Tensor, dx: &Tensor, dweight: Option<&Tensor>) -> Result<()> {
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
            filter.apply(&x, filter.sources(token), dsum);
            for (dsum, &dy) in dsum.iter_mut().zip(dy.lanes(token)) {
                *dsum = dy * dsum.silu().1;
            }
            for (lag, source) in filter.sources(token).enumerate() {
                add_product(&mut lanes_mut(dtaps)[lag * channels / LANES..], dsum, x.lanes(source));
            }
        },
    )?;
    let dsum = read(&dsum)?;
    fill_rows(
        [dx],
        #[inline(always)]
        |token, [dx]| filter.apply(&dsum, filter.readers(token), lanes_mut(dx)),
    )?;
    let by_channel = (0..dtaps.len()).map(|index| dtaps[(width - 1 - index % width) * channels + index / width]);
    dweight.map_or(Ok(()), |dweight| add_to(dweight, by_channel))
}

struct Filter {
    /// For each lag from 0, the weights of all channels.
    taps: Vec<Vec<f32>>,
    positions: Vec<i32>,
}

impl Filter {
    fn new(op: &CausalConv, channels: usize) -> Result<Self> {
        let weight = op.weight.map_or_else(|| Ok(vec![1.0; channels]), Tensor::to_f32)?;
        let taps = (0..op.width()).rev().map(|tap| weight.iter().skip(tap).step_by(op.width()).copied().collect());
        Ok(Self { taps: taps.collect(), positions: op.sequences.positions().to_i32()? })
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

    /// Sets `out` to the weighted sum of the rows of `tokens`.
    #[inline(always)]
    fn apply(&self, input: &Input, tokens: impl Iterator<Item = usize>, out: &mut [Lanes]) {
        out.fill(Lanes::ZERO);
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
