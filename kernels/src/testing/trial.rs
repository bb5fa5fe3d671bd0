//! The tensors of one run of one case. Each is surrounded by NaNs, which expose out-of-bounds reads and writes.

use std::ops::Range;

use super::report::{Report, Tolerance};
use super::{Grid, Heads, Random, grid};
use crate::{DType, Device, Result, Tensor};

/// The number of NaNs on each side of a tensor, and of each row of a column view.
const MARGIN: usize = 8;

/// A tensor, and the values that it held at first. Indexing gives a row of those.
pub(crate) struct Data {
    pub tensor: Tensor,
    pub heads: Heads,
    pub values: Grid,
}

impl std::ops::Index<usize> for Data {
    type Output = [f64];

    fn index(&self, row: usize) -> &[f64] {
        &self.values[row]
    }
}

pub(crate) struct Trial {
    pub device: Device,
    pub dtype: DType,
    /// Whether activations are column views.
    pub views: bool,
    pub random: Random,
    pub report: Report,
    /// Views that must still be NaN at the end.
    margins: Vec<Tensor>,
}

impl Trial {
    pub(super) fn run(
        device: &Device,
        dtype: DType,
        views: bool,
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Report {
        let (random, report, margins) = Default::default();
        let mut trial = Self { device: device.clone(), dtype, views, random, report, margins };
        if let Err(error) = body(&mut trial).and_then(|()| trial.check_margins()) {
            trial.report.failures.push(error.to_string());
        }
        trial.report
    }

    /// A random activation or matrix.
    pub fn input(&mut self, rows: usize, heads: Heads, range: Range<f64>) -> Result<Data> {
        let values = self.random.grid(rows, heads.used(), range);
        self.activation(&values, heads)
    }

    /// A random dense f32 tensor: a parameter, a gate, or a gradient that is added to.
    pub fn parameter(&mut self, rows: usize, heads: Heads, range: Range<f64>) -> Result<Data> {
        let values = self.random.grid(rows, heads.used(), range);
        self.dense_f32(&values, heads)
    }

    pub fn activation(&mut self, values: &Grid, heads: Heads) -> Result<Data> {
        let [tensor] = self.outputs(values.len(), [heads])?;
        fill(tensor, values, heads)
    }

    pub fn dense_f32(&mut self, values: &Grid, heads: Heads) -> Result<Data> {
        fill(self.dense_output(DType::F32, [values.len(), heads.stored()], 0)?, values, heads)
    }

    /// A random tensor with no padding, `skew` elements off alignment, and a column view if `strided`.
    pub fn skewed(&mut self, dtype: DType, [rows, cols]: [usize; 2], skew: usize, strided: bool) -> Result<Data> {
        let stride = if strided { cols + MARGIN + skew } else { cols };
        let whole = self.dense_output(dtype, [rows, stride], skew)?;
        self.margins.push(whole.columns(cols..stride)?);
        fill(whole.columns(0..cols)?, &self.random.grid(rows, cols, -1.0..1.0), Heads::exact(cols))
    }

    /// Activations of NaN. As views, they share one buffer.
    pub fn outputs<const N: usize>(&mut self, rows: usize, heads: [Heads; N]) -> Result<[Tensor; N]> {
        let widths = heads.map(Heads::stored);
        let mut tensors = Vec::new();
        if self.views {
            let whole = self.dense_output(self.dtype, [rows, widths.iter().sum::<usize>() + N * MARGIN], 0)?;
            let mut start = 0;
            for width in widths {
                self.margins.push(whole.columns(start..start + MARGIN)?);
                tensors.push(whole.columns(start + MARGIN..start + MARGIN + width)?);
                start += MARGIN + width;
            }
        } else {
            for width in widths {
                tensors.push(self.dense_output(self.dtype, [rows, width], 0)?);
            }
        }
        Ok(tensors.try_into().unwrap())
    }

    /// A dense tensor of NaN, `skew` elements off alignment.
    pub fn dense_output(&mut self, dtype: DType, [rows, cols]: [usize; 2], skew: usize) -> Result<Tensor> {
        let start = MARGIN + skew;
        let end = MARGIN + skew + rows * cols;
        let whole = self.nans(dtype, end + MARGIN)?;
        self.margins.extend([whole.columns(0..start)?, whole.columns(end..end + MARGIN)?]);
        whole.columns(start..end)?.reshape(rows, cols)
    }

    /// Leaves NaNs in the blocks that a GPU's pool will hand out for the next results of this size.
    pub fn poison_results(&self, dtype: DType, rows: usize, heads: Heads) -> Result<()> {
        let _blocks = [self.nans(dtype, rows * heads.stored())?, self.nans(dtype, rows * heads.stored())?];
        Ok(())
    }

    /// The error that rounding explains in a result of this dtype. A GPU's exponentials and quotients are approximate.
    pub fn tolerance(&self, dtype: DType) -> Tolerance {
        Tolerance::relative(match (dtype, self.device.is_cpu()) {
            (DType::Bf16, true) => 4e-3,
            (DType::Bf16, false) => 1e-2,
            (_, true) => 1e-5,
            (_, false) => 2e-3,
        })
    }

    pub fn check(&mut self, name: &str, got: &Tensor, heads: Heads, want: &Grid) -> Result<()> {
        self.check_within(self.tolerance(got.dtype()), name, got, heads, want)
    }

    /// Checks that `added` was added to what `sum` held at first.
    pub fn check_added(&mut self, name: &str, sum: &Data, added: &Grid) -> Result<()> {
        let want = grid(added.len(), sum.heads.used(), |row, col| sum[row][col] + added[row][col]);
        self.check(name, &sum.tensor, sum.heads, &want)
    }

    pub fn check_within(
        &mut self,
        tolerance: Tolerance,
        name: &str,
        got: &Tensor,
        heads: Heads,
        want: &Grid,
    ) -> Result<()> {
        let got = self.download(name, got, heads)?;
        self.report.compare(name, &got, want, tolerance);
        Ok(())
    }

    /// A tensor's values without its padding, which is checked to be zero.
    pub fn download(&mut self, name: &str, tensor: &Tensor, heads: Heads) -> Result<Grid> {
        assert_eq!(tensor.width(), heads.stored(), "{name} has the wrong width");
        let stored = tensor.to_f32()?;
        let zeros = stored.chunks(heads.stored).flat_map(|head| &head[heads.width..]).all(|&value| value == 0.0);
        self.report.expect(zeros, || format!("the padding of {name} is not zero"));
        Ok(unpad(&stored, heads))
    }

    fn nans(&self, dtype: DType, len: usize) -> Result<Tensor> {
        Tensor::from_f32(&self.device, dtype, 1, len, &vec![f32::NAN; len])
    }

    fn check_margins(&mut self) -> Result<()> {
        for margin in self.margins.iter().filter(|margin| !margin.is_empty()) {
            let intact = margin.to_f32()?.iter().all(|value| value.is_nan());
            self.report.expect(intact, || format!("a write strayed into the margin {margin:?}"));
        }
        Ok(())
    }
}

fn fill(tensor: Tensor, values: &Grid, heads: Heads) -> Result<Data> {
    let mut stored = Vec::new();
    for head in values.iter().flat_map(|row| row.chunks(heads.width)) {
        stored.extend(head.iter().map(|&value| super::round(tensor.dtype(), value) as f32));
        stored.resize(stored.len() + heads.stored - heads.width, 0.0);
    }
    tensor.write_f32(&stored)?;
    Ok(Data { tensor, heads, values: unpad(&stored, heads) })
}

fn unpad(stored: &[f32], heads: Heads) -> Grid {
    let used =
        |row: &[f32]| row.chunks(heads.stored).flat_map(|head| &head[..heads.width]).map(|&x| x.into()).collect();
    stored.chunks(heads.stored()).map(used).collect()
}
