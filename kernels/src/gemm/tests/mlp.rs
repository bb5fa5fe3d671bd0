//! An MLP's six GEMMs with every mix of epilogues, precision and experts. The inputs make each sum exact, so the results
//! must be those of f64 sums and separate ops, bit for bit.

use std::ops::{Add, Range};

use crate::gemm::{Activated, Gemm, Operand};
use crate::ops::{self, Activation, Groups, MlpActivation, Permutation};
use crate::quantize::{Element, QuantizedTensor, Quantizer, Scaling, Source};
use crate::testing::{Data, Grid, Heads, Tolerance, Trial, column_sums, grid, run_cases};
use crate::{DType, Device, Result, Tensor};

const GELU: MlpActivation = MlpActivation { function: Activation::GeluTanh, gated: false };
const GEGLU: MlpActivation = MlpActivation { gated: true, ..GELU };
const RELU_SQUARED: MlpActivation = MlpActivation { function: Activation::ReluSquared, gated: false };

#[derive(Clone, Copy)]
struct Case {
    /// Each expert's tokens. One count makes a dense MLP.
    counts: &'static [usize],
    hidden: usize,
    width: usize,
    activation: MlpActivation,
    bias: bool,
    fp8: bool,
}

const DENSE: Case =
    Case { counts: &[257], hidden: 144, width: 272, activation: MlpActivation::SWIGLU, bias: false, fp8: false };
const FP8: Case = Case { fp8: true, ..DENSE };

const CASES: [(&str, Case); 22] = [
    ("SwiGLU with a bias", Case { bias: true, ..DENSE }),
    ("GELU with a bias", Case { activation: GELU, bias: true, ..DENSE }),
    ("experts", Case { counts: &[0, 1, 129, 0, 37], ..DENSE }),
    ("gated GELU", Case { activation: GEGLU, ..DENSE }),
    ("squared ReLU experts", Case { counts: &[0, 1, 129, 0, 37], activation: RELU_SQUARED, ..DENSE }),
    ("FP8 squared ReLU experts", Case { counts: &[0, 1, 129, 0, 37], activation: RELU_SQUARED, ..FP8 }),
    ("FP8", FP8),
    ("FP8 GELU of one token", Case { counts: &[1], activation: GELU, bias: true, ..FP8 }),
    ("FP8 experts with 0, 1 and 129 tokens", Case { counts: &[0, 1, 129, 0, 37, 3], ..FP8 }),
    ("FP8 experts that fill clusters", Case { counts: &[1101, 1003], hidden: 48, width: 16, ..FP8 }),
    ("FP8 experts whose sums are promoted", Case { counts: &[3, 2], hidden: 8208, width: 16, ..FP8 }),
    ("a dense FP8 sum that is too long to fuse", Case { counts: &[3], hidden: 8208, width: 16, ..FP8 }),
    ("GELU with a long K", Case { hidden: 1552, activation: GELU, bias: true, ..DENSE }),
    ("experts with a long K", Case { counts: &[0, 1, 129, 0, 37], hidden: 1552, ..DENSE }),
    ("FP8 with a long K", Case { counts: &[131], hidden: 3088, width: 144, ..FP8 }),
    ("FP8 experts with a long K", Case { counts: &[70, 0, 19], hidden: 3088, width: 144, ..FP8 }),
    ("a weight gradient whose K is split", Case { counts: &[9001], hidden: 32, width: 16, ..FP8 }),
    ("wide tiles", Case { counts: &[4353], hidden: 16, width: 1040, ..FP8 }),
    (
        "FP8 experts in several wide tiles for each cluster",
        Case { counts: &[1500, 1450, 1403], hidden: 32, width: 2064, ..FP8 },
    ),
    (
        "experts in several wide tiles for each cluster",
        Case { counts: &[1500, 1450, 1403], hidden: 32, width: 2064, ..DENSE },
    ),
    (
        "FP8 experts' weight gradients in wide tiles",
        Case { counts: &[131, 0, 267, 45, 190, 7, 301, 59], hidden: 528, width: 528, ..FP8 },
    ),
    ("wide tiles with a bias", Case { counts: &[4353], hidden: 16, width: 1040, activation: GELU, bias: true, ..FP8 }),
];

#[test]
fn cpu_bf16() {
    run_cases(&Device::cpu(), DType::Bf16, &CASES[..10], matches_separate_ops);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_matches_separate_ops() {
    run_cases(&Device::gpu(0).unwrap(), DType::Bf16, &CASES, matches_separate_ops);
}

/// Mostly zeros, and otherwise ±1/2 or ±1, which FP8 holds and whose sums fit its accumulator.
fn exact(t: &mut Trial, rows: usize, cols: usize) -> Result<Data> {
    let values = grid(rows, cols, |_, _| (t.random.uniform(&(-1.0..1.0)).powi(5) * 2.0).round() / 2.0);
    t.activation(&values, Heads::exact(cols))
}

fn quantizer(element: Element, seen: Option<&Tensor>) -> Quantizer {
    Quantizer { element, scaling: Scaling::Current, seen: seen.cloned() }
}

fn as_operand(x: &Activated) -> Operand<'_> {
    match x {
        Activated::Plain(x) => x.into(),
        Activated::Quantized(x) => Operand::Quantized(x),
    }
}

/// The rows of `tokens` of `a`ᵀ times those of `b`.
fn outer_sum(a: &Grid, b: &Grid, tokens: Range<usize>) -> Grid {
    grid(a[0].len(), b[0].len(), |i, j| tokens.clone().map(|token| a[token][i] * b[token][j]).sum())
}

fn matches_separate_ops(t: &mut Trial, &Case { counts, hidden, width, activation, bias, fp8 }: &Case) -> Result<()> {
    let tokens = counts.iter().sum();
    let both = activation.parts() * width;
    let sorted = Permutation::of_counts(&t.device, counts)?;
    let groups = (counts.len() > 1).then(|| sorted.groups());
    let expert: Vec<_> = counts.iter().enumerate().flat_map(|(expert, &count)| vec![expert; count]).collect();
    let x = exact(t, tokens, hidden)?;
    let dy = exact(t, tokens, hidden)?;
    let up = exact(t, counts.len() * both, hidden)?;
    let down = exact(t, counts.len() * hidden, width)?;
    let bias = bias.then(|| t.parameter(1, Heads::exact(both), -1.0..1.0)).transpose()?;
    let bias = bias.as_ref().map(|bias| &bias.tensor);
    // Experts have a weight for each row.
    let weights = groups.map(|_| t.parameter(tokens, Heads::exact(1), 0.1..1.0)).transpose()?;
    let weights = weights.as_ref().map(|weights| &weights.tensor);
    let operand = |data: &Data, element| {
        let quantized = QuantizedTensor::new(data.tensor.clone(), quantizer(element, None));
        if fp8 { Activated::Quantized(quantized.into()) } else { Activated::Plain(data.tensor.clone()) }
    };
    let [x8, up8, down8] = [&x, &up, &down].map(|data| operand(data, Element::E4M3));
    let dy8 = operand(&dy, Element::E5M2);
    let seen = Tensor::zeros(&t.device, DType::F32, 1, 1)?;

    // The sums start from +0, as a GEMM's do, so that zeros have the same sign.
    let want =
        grid(tokens, both, |i, o| (0..hidden).map(|c| x[i][c] * up[expert[i] * both + o][c]).fold(0.0, f64::add));
    let want_z = t.activation(&want, Heads::exact(both))?.tensor;
    bias.map(|bias| ops::add_bias(bias, &want_z)).transpose()?;
    let forward = Gemm::forward(as_operand(&x8), as_operand(&up8)).grouped(groups, both);
    let [z] = t.outputs(tokens, [Heads::exact(both)])?;
    forward.store_with_bias(bias, &z)?;
    t.report.expect(z.to_f32()? == want_z.to_f32()?, || "the plain result differs".into());
    let residual = exact(t, tokens, both)?.tensor;
    let want = t.download("z plus a residual", &ops::sum(&want_z, &residual)?, Heads::exact(both))?;
    t.poison_results(t.dtype, tokens, Heads::exact(both))?;
    t.check("z plus a residual", &forward.plus(bias, &residual)?, Heads::exact(both), &want)?;
    t.poison_results(t.dtype, tokens, Heads::exact(both))?;
    let (z, inner) =
        forward.weighted_activate(bias, activation, weights, fp8.then(|| quantizer(Element::E4M3, Some(&seen))))?;
    t.report.expect(z.to_f32()? == want_z.to_f32()?, || "z differs".into());
    let inner_values = check_result(t, &inner, activation.weighted_forward(&z, weights)?, Element::E4M3, &seen)?;

    let want =
        grid(tokens, width, |i, c| (0..hidden).map(|o| dy[i][o] * down[expert[i] * hidden + o][c]).fold(0.0, f64::add));
    let dinner = t.activation(&want, Heads::exact(width))?.tensor;
    let want_dz = activation.weighted_backward(&z, weights, &dinner)?;
    let want_dweights = t.download("dweights", &activation.weights_grad(&z, &dinner)?, Heads::exact(1))?;
    t.poison_results(DType::F32, width.div_ceil(128), Heads::exact(tokens))?;
    let dbias = t.parameter(1, Heads::exact(both), -1.0..1.0)?;
    t.poison_results(DType::F32, tokens.div_ceil(16), Heads::exact(both))?;
    let backward = Gemm::input_grad(as_operand(&dy8), as_operand(&down8)).grouped(groups, hidden);
    let (dz, dweights) = backward.weighted_activation_grad(
        activation,
        weights,
        bias.map(|_| &dbias.tensor),
        z,
        fp8.then(|| quantizer(Element::E5M2, Some(&seen))),
    )?;
    t.report.expect(dweights.is_some() == weights.is_some(), || "the weights' gradient is missing".into());
    dweights.map(|dweights| t.check("dweights", &dweights, Heads::exact(1), &want_dweights)).transpose()?;
    let stored_dz = t.download("dz", &want_dz, Heads::exact(both))?;
    bias.map(|_| t.check_added("dbias", &dbias, &column_sums(tokens, both, |i, c| stored_dz[i][c]))).transpose()?;
    let dz_values = check_result(t, &dz, want_dz, Element::E5M2, &seen)?;

    check_weight_grad(t, [(&dy8, &dy.values), (&inner, &inner_values)], counts, groups)?;
    check_weight_grad(t, [(&dz, &dz_values), (&x8, &x.values)], counts, groups)
}

/// Compares an epilogue's result and its amax with the quantize kernel's for `want`, and returns its values.
fn check_result(t: &mut Trial, got: &Activated, want: Tensor, element: Element, seen: &Tensor) -> Result<Grid> {
    let heads = Heads::exact(want.width());
    let got = match got {
        Activated::Plain(got) => {
            t.report.expect(got.to_f32()? == want.to_f32()?, || "the epilogue's result differs".into());
            return t.download("the result", &want, heads);
        }
        Activated::Quantized(got) => got.copy(false)?,
    };
    let amax = want.to_f32()?.iter().fold(0.0, |amax: f32, x| amax.max(x.abs()));
    t.report.expect(seen.to_f32()? == [amax], || format!("the amax of {element:?} is not {amax}"));
    seen.zero()?;
    let want = QuantizedTensor::new(Source::from(want), quantizer(element, None));
    let [got_bytes, want_bytes] = [got, want.copy(false)?].map(|copy| -> Result<[Vec<u8>; 2]> {
        let scale = copy.encoding.map(|encoding| encoding.scales.read_raw()).transpose()?;
        Ok([copy.values.read_raw()?, scale.unwrap_or_default()])
    });
    t.report.expect(got_bytes? == want_bytes?, || format!("the bytes of {element:?} differ"));
    t.download("the result", &want.rounded_rowwise()?, heads)
}

/// `operands` are the output's gradient and the input, each with its values.
fn check_weight_grad(
    t: &mut Trial,
    operands: [(&Activated, &Grid); 2],
    counts: &[usize],
    groups: Option<&Groups>,
) -> Result<()> {
    let [(dy, dy_values), (x, x_values)] = operands;
    let outputs = dy_values[0].len();
    let heads = Heads::exact(x_values[0].len());
    let dweight = t.parameter(counts.len() * outputs, heads, -1.0..1.0)?;
    Gemm::weight_grad(as_operand(dy), as_operand(x)).grouped(groups, outputs).add_to(&dweight.tensor)?;
    let mut end = 0;
    let of_expert = |&count: &usize| {
        end += count;
        outer_sum(dy_values, x_values, end - count..end)
    };
    let added: Grid = counts.iter().flat_map(of_expert).collect();
    let want = grid(added.len(), heads.used(), |row, col| dweight[row][col] + added[row][col]);
    t.check_within(Tolerance::relative(1e-3), "dweight", &dweight.tensor, heads, &want)?;
    Gemm::weight_grad(as_operand(dy), as_operand(x)).grouped(groups, outputs).store(&dweight.tensor)?;
    t.check_within(Tolerance::relative(1e-3), "stored dweight", &dweight.tensor, heads, &added)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_logits_come_with_their_log_sum_exp() -> Result<()> {
    let device = Device::gpu(0)?;
    let mut random = crate::check::random::Random::new(&device);
    let [x, weight] = [random.bf16(301, 80)?, random.bf16(720, 80)?]
        .map(|tensor| QuantizedTensor::new(tensor, quantizer(Element::E4M3, None)));
    let vocab = 700;
    let (logits, lse) = crate::gemm::head::logits(Gemm::forward(&x, &weight).inputs()?, vocab)?;
    assert_eq!(lse.is_some(), x.has_hopper_kernels());
    let library = Gemm::forward(&x, &weight).compute(DType::Bf16)?;
    assert!(crate::check::self_check::distance(&logits, &library)? < 3e-3);
    for (row, got) in logits.to_f32()?.chunks(720).zip(lse.map_or(Ok(Vec::new()), |lse| lse.to_f32())?) {
        let want = row[..vocab].iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        assert!((f64::from(got) - want).abs() < 1e-4, "{got}, not {want}");
    }
    Ok(())
}
