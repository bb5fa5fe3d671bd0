//! Runs an op's table of cases on each device and precision, against its *twin*: a slow reference in f64.

mod all_ops;
mod report;
mod trial;
pub(crate) mod waves;

use std::ops::Range;

pub(crate) use report::Tolerance;
pub(crate) use trial::{Data, Trial};

use crate::ops::Activation;
use crate::{DType, Device, Result, Tensor, padded};

/// A matrix of a twin, without padding.
pub(crate) type Grid = Vec<Vec<f64>>;

/// Declares the tests that run `$body` on each `(why, case)` of `$cases`.
macro_rules! on_every_device {
    ($cases:expr, $body:expr) => {
        #[test]
        fn cpu_f32() {
            $crate::testing::run_cases(&$crate::Device::cpu(), $crate::DType::F32, &$cases, $body);
        }

        #[test]
        fn cpu_bf16() {
            $crate::testing::run_cases(&$crate::Device::cpu(), $crate::DType::Bf16, &$cases, $body);
        }

        #[test]
        #[ignore = "needs a GPU"]
        fn gpu_bf16() {
            $crate::testing::run_cases(&$crate::Device::gpu(0).unwrap(), $crate::DType::Bf16, &$cases, $body);
        }

        #[test]
        #[ignore = "needs a GPU"]
        fn gpu_wide_waves() {
            $crate::testing::waves::run_cases(&$cases, $body);
        }
    };
}
pub(crate) use on_every_device;

/// Runs each case on dense tensors and on column views, and checks that a run on more threads gives the same bits.
/// It prints every error, and fails only at the end.
pub(crate) fn run_cases<Case: Sync>(
    device: &Device,
    dtype: DType,
    cases: &[(impl AsRef<str>, Case)],
    body: fn(&mut Trial, &Case) -> Result<()>,
) {
    if !device.is_cpu() {
        // A dry run lets the kernels compile side by side.
        let stand_in = device.to_meta();
        cases.iter().for_each(|(_, case)| drop(Trial::run(&stand_in, dtype, false, |t| body(t, case))));
        device.precompile(&stand_in).unwrap();
    }
    let pools = [1, 3].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    let mut failures = Vec::new();
    for (why, case) in cases {
        let run = |pool: usize, views| pools[pool].install(|| Trial::run(device, dtype, views, |t| body(t, case)));
        let mut dense = run(0, false);
        let views = run(1, true);
        // A GPU may choose other kernels for views.
        let again = (!device.is_cpu()).then(|| run(1, false));
        dense.expect_same_bits(again.as_ref().unwrap_or(&views));
        for (layout, report) in [("dense", dense), ("views", views)] {
            let label = format!("{} ({layout})", why.as_ref());
            println!("{label}: {}", report.errors.join(", "));
            failures.extend(report.failures.iter().map(|failure| format!("{label}: {failure}")));
        }
    }
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
}

/// How a twin's columns lie in a tensor: `count` heads, each `width` wide and followed by zeros up to `stored`.
#[derive(Clone, Copy)]
pub(crate) struct Heads {
    count: usize,
    width: usize,
    stored: usize,
}

impl Heads {
    pub fn padded(count: usize, width: usize) -> Self {
        Self { count, width, stored: padded(width) }
    }

    pub fn exact(width: usize) -> Self {
        Self { count: 1, width, stored: width }
    }

    pub fn used(self) -> usize {
        self.count * self.width
    }

    pub fn stored(self) -> usize {
        self.count * self.stored
    }
}

pub(crate) fn grid(rows: usize, cols: usize, mut value: impl FnMut(usize, usize) -> f64) -> Grid {
    (0..rows).map(|row| (0..cols).map(|col| value(row, col)).collect()).collect()
}

/// A grid of one row, with each column's sum over `rows`.
pub(crate) fn column_sums(rows: usize, cols: usize, value: impl Fn(usize, usize) -> f64) -> Grid {
    grid(1, cols, |_, col| (0..rows).map(|row| value(row, col)).sum())
}

/// The positions of tokens in documents of these lengths.
pub(crate) fn positions(documents: &[usize]) -> Vec<i32> {
    documents.iter().flat_map(|&length| 0..length as i32).collect()
}

pub(crate) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub(crate) fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

pub(crate) fn activate(activation: Activation, z: f64) -> f64 {
    match activation {
        Activation::Silu => silu(z),
        Activation::Sigmoid => sigmoid(z),
        Activation::GeluTanh => {
            z * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (z + 0.044715 * z.powi(3))).tanh()) / 2.0
        }
        Activation::Gelu => z * normal_distribution(z),
        Activation::Relu => z.max(0.0),
        Activation::ReluSquared => z.max(0.0).powi(2),
    }
}

/// The standard normal distribution function, by its Taylor series. It is constant in f64 beyond ±9.
fn normal_distribution(x: f64) -> f64 {
    let x = x.clamp(-9.0, 9.0);
    let series = (1..200).rfold(x, |sum, term| x + sum * x * x / f64::from(2 * term + 1));
    0.5 + series * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()
}

/// The derivative at x, by central differences.
pub(crate) fn slope(function: impl Fn(f64) -> f64, x: f64) -> f64 {
    (function(x + 1e-5) - function(x - 1e-5)) / 2e-5
}

/// Repeatable random numbers.
#[derive(Default)]
pub(crate) struct Random(u64);

impl Random {
    pub fn uniform(&mut self, range: &Range<f64>) -> f64 {
        self.0 += 1;
        let fraction = (xxhash_rust::xxh3::xxh3_64(&self.0.to_le_bytes()) >> 11) as f64 / (1u64 << 53) as f64;
        range.start + fraction * (range.end - range.start)
    }

    pub fn grid(&mut self, rows: usize, cols: usize, range: Range<f64>) -> Grid {
        grid(rows, cols, |_, _| self.uniform(&range))
    }
}

/// The value that a tensor of this dtype stores for an f32 result.
pub(crate) fn round(dtype: DType, value: f64) -> f64 {
    if dtype == DType::Bf16 { half::bf16::from_f32(value as f32).to_f64() } else { f64::from(value as f32) }
}

pub(crate) fn zeros_like(like: &Grid) -> Grid {
    grid(like.len(), like[0].len(), |_, _| 0.0)
}

/// The dot product, over the shorter of the two slices.
pub(crate) fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Adds `factor` times `x` to `sum`, over the shorter of the two slices.
pub(crate) fn add_multiple(sum: &mut [f64], factor: f64, x: &[f64]) {
    sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += factor * x);
}

/// Checks a twin's gradients against finite differences.
pub(crate) fn assert_gradients<const N: usize>(
    inputs: &[Grid; N],
    grads: &[Grid; N],
    loss: impl Fn(&[Grid; N]) -> f64,
) {
    for (input, grad) in grads.iter().enumerate() {
        for (index, got) in grad.concat().into_iter().enumerate() {
            let nudged = |nudge| {
                let mut inputs = inputs.clone();
                inputs[input][index / grad[0].len()][index % grad[0].len()] += nudge;
                loss(&inputs)
            };
            let want = slope(nudged, 0.0);
            assert!((got - want).abs() < 1e-7, "element {index} of input {input}: {got}, not {want}");
        }
    }
}

/// A copy of the same `tokens` of each sequence of this length.
pub(crate) fn stretch(tensor: &Tensor, length: usize, tokens: &Range<usize>) -> Result<Tensor> {
    let values = tensor.to_f32()?;
    let cols = tensor.width();
    let parts: Vec<_> =
        values.chunks(length * cols).map(|sequence| &sequence[tokens.start * cols..tokens.end * cols]).collect();
    Tensor::from_f32(tensor.device(), tensor.dtype(), parts.len() * tokens.len(), cols, &parts.concat())
}
