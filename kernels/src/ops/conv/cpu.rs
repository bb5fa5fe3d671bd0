use super::{CausalConv, ConvGrads};
use crate::device::cpu::{Input, LANES, Lanes, add_to, fill_rows, lanes, lanes_mut, read, sum_rows};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

pub(super) fn forward(op: &CausalConv, x: &Tensor) -> Result<Tensor> {
    let y = x.empty_like()?;
    let filter = Filter::new(op, x)?;
    fill_rows(
        [&y],
        #[inline(always)]
        |token, [y]| {
            let y = lanes_mut(y);
            filter.sum(token, y);
            for y in y {
                *y = y.silu().0;
            }
        },
    )?;
    Ok(y)
}

pub(super) fn backward(op: &CausalConv, x: &Tensor, dy: &Tensor, grads: &ConvGrads) -> Result<()> {
    let [tokens, channels] = x.shape();
    let width = op.width();
    // The gradient of the SiLU's input.
    let dsum = Tensor::empty(x.device(), DType::F32, tokens, channels)?;
    let filter = Filter::new(op, x)?;
    let dy = read(dy)?;
    let dtaps = sum_rows(
        dsum.shape(),
        [&dsum],
        width * channels,
        #[inline(always)]
        |token, [dsum], dtaps| {
            let dsum = lanes_mut(dsum);
            filter.sum(token, dsum);
            for (dsum, &dy) in dsum.iter_mut().zip(dy.lanes(token)) {
                *dsum = dy * dsum.silu().1;
            }
            for (lag, source) in filter.sources(token).enumerate() {
                add_product(&mut lanes_mut(dtaps)[lag * channels / LANES..], dsum, source);
            }
        },
    )?;
    grads.dbias.map(|dbias| add_column_sums(&dsum, dbias)).transpose()?;
    let dsum = read(&dsum)?;
    let length = filter.length;
    fill_rows(
        [grads.dx],
        #[inline(always)]
        |token, [dx]| filter.input_grad(&dsum, token, 0, dx),
    )?;
    if let Some(dhistory) = grads.dhistory {
        let kept = width - 1;
        fill_rows([dhistory], |row, [dx]| filter.input_grad(&dsum, row / kept * length, kept - row % kept, dx))?;
    }
    let by_channel = (0..dtaps.len()).map(|index| dtaps[(width - 1 - index % width) * channels + index / width]);
    grads.dweight.map_or(Ok(()), |dweight| add_to(dweight, by_channel))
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
    fn new(op: &CausalConv<'a>, x: &'a Tensor) -> Result<Self> {
        let weight = op.weight.map_or_else(|| Ok(vec![1.0; x.width()]), Tensor::to_f32)?;
        let taps = (0..op.width()).rev().map(|tap| weight.iter().skip(tap).step_by(op.width()).copied().collect());
        Ok(Self {
            taps: taps.collect(),
            bias: op.bias.map_or_else(|| Ok(vec![0.0; x.width()]), Tensor::to_f32)?,
            positions: op.sequences.positions().to_i32()?,
            length: op.sequences.length(),
            x: read(x)?,
            history: op.history.map(read).transpose()?,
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

    /// Sets `out` to the convolution at `token`, before the SiLU.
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
