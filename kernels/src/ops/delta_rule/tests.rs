mod runs;
mod sizes;
mod twin;

use std::ops::Range;

use super::{DeltaInputs, DeltaRule, Recurrence};
use crate::device::gpu::Limits;
use crate::ops::Sequences;
use crate::testing::{
    Data, Grid, Heads, Tolerance, Trial, column_sums, grid, on_every_device, positions, run_cases, stretch,
};
use crate::{DType, Device, Gpu, Result, Tensor};

#[derive(Clone)]
struct Case {
    layer: Layer,
    /// The numbers of key heads and of value heads.
    heads: [usize; 2],
    dims: [usize; 2],
    sequences: usize,
    documents: &'static [usize],
    /// Each log decay is drawn from one of these ranges.
    g: &'static [Range<f64>],
    beta: Range<f64>,
    keys: Keys,
}

#[derive(Clone, Copy, PartialEq)]
enum Layer {
    Gdn,
    Kda,
    Mamba2,
}

#[derive(Clone, Copy, PartialEq)]
enum Keys {
    Random,
    /// One key throughout, as a repeated token gives.
    Repeated,
    /// Keys so short that the norm's epsilon counts.
    Tiny,
}

const SLOW: &[Range<f64>] = &[-0.05..0.0, -0.01..0.0];
const NONE: &[Range<f64>] = &[0.0..0.0];
const SLIGHT: &[Range<f64>] = &[0.0..0.0, -0.002..0.0];
const MIXED: &[Range<f64>] = &[0.0..0.0, 0.0..0.0, -0.1..0.0, -3.0..0.0, -30.0..-30.0, -1000.0..-1000.0];
const RARELY_STRONG: &[Range<f64>] = &{
    let mut ranges = [const { -0.01..0.0 }; 100];
    ranges[0] = -30.0..-20.0;
    ranges
};

const USUAL: Case = Case {
    layer: Layer::Gdn,
    heads: [2, 2],
    dims: [64, 64],
    sequences: 1,
    documents: &[100],
    g: SLOW,
    beta: 0.0..1.0,
    keys: Keys::Random,
};
const REPEATED: Case = Case { keys: Keys::Repeated, documents: &[200], g: NONE, ..USUAL };
const LARGE: Case = Case { heads: [1, 1], documents: &[130, 9], ..USUAL };
/// A case with few heads, and a memory longer than a segment.
const LONG: Case = Case { heads: [1, 1], dims: [16, 32], documents: &[1700], g: SLIGHT, beta: 0.0..0.02, ..USUAL };

const CASES: [(&str, Case); 47] = [
    ("no history", Case { documents: &[1], ..USUAL }),
    ("just short of a chunk", Case { documents: &[63], ..USUAL }),
    ("one whole chunk", Case { documents: &[64], ..USUAL }),
    ("one token past a chunk", Case { documents: &[65], ..USUAL }),
    ("a short last chunk", USUAL),
    ("many chunks", Case { documents: &[453], ..USUAL }),
    ("packed documents", Case { sequences: 2, documents: &[37, 51, 40, 1, 2, 64, 61], ..USUAL }),
    ("documents at chunk edges", Case { documents: &[64, 63, 1, 1, 150, 1], ..USUAL }),
    ("only one-token documents", Case { documents: &[1; 70], ..USUAL }),
    ("sequences of an odd length", Case { sequences: 3, documents: &[67; 3], ..USUAL }),
    ("no decay", Case { g: NONE, ..USUAL }),
    ("fast decay", Case { g: &[-1.0..0.0, -5.0..0.0], ..USUAL }),
    ("nearly the strongest decay that a GPU takes in one step", Case { g: &[-1.05..-1.0], ..USUAL }),
    ("a rare strong decay", Case { g: RARELY_STRONG, documents: &[300], dims: [8, 8], ..USUAL }),
    ("log decay -30", Case { g: &[-30.0..-30.0], ..USUAL }),
    ("log decay -1000", Case { g: &[-1000.0..-1000.0], documents: &[65], ..USUAL }),
    ("log decay 0 or -30", Case { g: &[0.0..0.0, -30.0..-30.0], documents: &[63], ..USUAL }),
    ("mixed decay", Case { g: MIXED, documents: &[150, 50], ..USUAL }),
    ("grouped heads", Case { heads: [2, 6], sequences: 2, documents: &[70, 30, 40], ..USUAL }),
    ("one key head", Case { heads: [1, 4], ..USUAL }),
    ("beta near 0", Case { beta: 0.0..1e-5, ..USUAL }),
    ("beta up to 2", Case { beta: 0.0..2.0, documents: &[150, 50], ..USUAL }),
    ("tiny keys", Case { keys: Keys::Tiny, ..USUAL }),
    ("one key, beta 1", Case { beta: 1.0..1.0, ..REPEATED }),
    ("one key, beta 1, slight decay", Case { beta: 1.0..1.0, g: SLIGHT, ..REPEATED }),
    ("one key, beta 2", Case { beta: 2.0..2.0, ..REPEATED }),
    ("one key, beta 2, slight decay", Case { beta: 2.0..2.0, g: SLIGHT, ..REPEATED }),
    ("one key, beta near 2", Case { beta: 1.9..2.0, ..REPEATED }),
    ("heads of 8", Case { dims: [8, 8], heads: [3, 3], ..USUAL }),
    ("heads of 20", Case { dims: [20, 20], heads: [3, 6], documents: &[70, 61], ..USUAL }),
    ("heads of 32 and 64", Case { dims: [32, 64], ..USUAL }),
    ("heads of 80 and 48", Case { dims: [80, 48], heads: [1, 2], ..LARGE }),
    ("heads of 128", Case { dims: [128, 128], heads: [2, 2], ..LARGE }),
    ("grouped heads of 128, packed", Case { dims: [128, 128], heads: [1, 2], g: MIXED, ..LARGE }),
    ("heads of 128, one key, beta near 2", Case { dims: [128, 128], beta: 1.9..2.0, heads: [1, 1], ..REPEATED }),
    ("heads of 144 and 16", Case { dims: [144, 16], ..LARGE }),
    ("heads of 64 and 192", Case { dims: [64, 192], ..LARGE }),
    ("heads of 128 and 256", Case { dims: [128, 256], documents: &[70], ..LARGE }),
    ("more chunks than cores", Case { dims: [32, 64], heads: [30, 30], sequences: 30, documents: &[3; 30], ..USUAL }),
    ("heads of 256", Case { dims: [256, 256], documents: &[130], ..LARGE }),
    ("heads of 256 and 512", Case { dims: [256, 512], documents: &[66], ..LARGE }),
    ("heads of 64 and 512", Case { dims: [64, 512], documents: &[66], ..LARGE }),
    ("heads of 256 and 16", Case { dims: [256, 16], ..LARGE }),
    ("heads of 16 and 256", Case { dims: [16, 256], ..LARGE }),
    ("a sequence that a GPU cuts", Case { documents: &[1100], ..LONG }),
    ("documents in a sequence that a GPU cuts", Case { documents: &[320, 700, 80], ..LONG }),
    ("more heads than cores", Case { dims: [8, 8], heads: [35, 70], sequences: 4, documents: &[66; 4], ..USUAL }),
];

const MAMBA2: Case = Case { layer: Layer::Mamba2, heads: [1, 3], beta: 0.0..5.0, ..USUAL };

const MAMBA2_CASES: [(&str, Case); 17] = [
    ("no history", Case { documents: &[1], ..MAMBA2 }),
    ("one whole chunk", Case { documents: &[64], ..MAMBA2 }),
    ("one token past a chunk", Case { documents: &[65], ..MAMBA2 }),
    ("many chunks", Case { documents: &[300], ..MAMBA2 }),
    ("packed documents", Case { sequences: 2, documents: &[37, 51, 40, 1, 2, 64, 61], ..MAMBA2 }),
    ("no decay", Case { g: NONE, ..MAMBA2 }),
    ("log decay -30", Case { g: &[-30.0..-30.0], ..MAMBA2 }),
    ("mixed decay", Case { g: MIXED, ..MAMBA2 }),
    ("two groups", Case { heads: [2, 6], ..MAMBA2 }),
    ("tiny steps", Case { beta: 0.0..1e-5, ..MAMBA2 }),
    ("huge steps", Case { beta: 0.0..300.0, ..MAMBA2 }),
    ("heads of 20", Case { dims: [20, 20], ..MAMBA2 }),
    ("heads of 128 and 64", Case { dims: [128, 64], ..MAMBA2 }),
    ("more heads than a block shares", Case { dims: [128, 64], heads: [2, 20], documents: &[70, 5], ..MAMBA2 }),
    ("values in several slices", Case { dims: [128, 256], heads: [1, 2], documents: &[70], ..MAMBA2 }),
    ("heads of 256 and 80", Case { dims: [256, 80], heads: [1, 2], documents: &[70], ..MAMBA2 }),
    ("more chunks than SMs", Case { dims: [32, 64], heads: [30, 90], sequences: 30, documents: &[3; 30], ..MAMBA2 }),
];

/// The second sequence has documents that start at a cut between pieces, just after one, and elsewhere.
const RESUMED: Case =
    Case { heads: [2, 4], dims: [32, 64], sequences: 2, documents: &[160, 2, 1, 30, 38, 89], ..USUAL };

const RESUME_CASES: [(&str, Case); 6] = [
    ("GDN", RESUMED),
    ("GDN with beta up to 2", Case { beta: 0.0..2.0, dims: [64, 64], ..RESUMED }),
    ("GDN with heads of 20", Case { dims: [20, 20], ..RESUMED }),
    ("KDA", Case { layer: Layer::Kda, ..RESUMED }),
    ("Mamba2", Case { layer: Layer::Mamba2, dims: [128, 64], ..RESUMED }),
    ("a piece that a GPU cuts", Case { documents: &[1000], ..LONG }),
];

mod gdn {
    super::on_every_device!(super::CASES, super::matches_twin);
}

mod kda {
    use super::{CASES, Case, Layer};

    super::on_every_device!(CASES.map(|(why, case)| (why, Case { layer: Layer::Kda, ..case })), super::matches_twin);
}

mod mamba2 {
    super::on_every_device!(super::MAMBA2_CASES, super::matches_twin);
}

mod resume {
    super::on_every_device!(super::RESUME_CASES, super::pieces_match_the_whole);
}

/// Tests the portable tier on any GPU. On Hopper, the tests above run the Hopper tier for the usual head sizes.
#[test]
#[ignore = "needs a GPU"]
fn gpu_portable_tier() {
    let device = Device::Gpu(Gpu::open_portable(0).unwrap());
    let usual = CASES.into_iter().filter(|(_, case)| [[64, 64], [128, 128]].contains(&case.dims) && case.heads[1] <= 2);
    let cases: Vec<_> = usual
        .flat_map(|(why, case)| [Layer::Gdn, Layer::Kda].map(|layer| (why, Case { layer, ..case.clone() })))
        .collect();
    run_cases(&device, DType::Bf16, &cases, matches_twin);
}

/// With the shared memory of an L4 or an RTX card, KDA's backward leaves q and k in global memory.
#[test]
#[ignore = "needs a GPU"]
fn gpu_kda_in_99_kib() {
    let large = CASES.into_iter().filter(|(_, case)| case.dims[0] == 128 && case.heads[1] <= 2);
    let cases = Vec::from_iter(large.map(|(why, case)| (why, Case { layer: Layer::Kda, ..case })));
    run_cases(&Device::Gpu(Gpu::open_with(0, Limits::with_99_kib).unwrap()), DType::Bf16, &cases, matches_twin);
}

impl Case {
    fn rule(&self) -> DeltaRule {
        let [key_heads, value_heads] = self.heads;
        let [key_dim, value_dim] = self.dims;
        let recurrence = match self.layer {
            Layer::Mamba2 => Recurrence::Mamba2,
            _ if self.beta.end > 1.0 => Recurrence::DeltaUpToTwo,
            _ => Recurrence::Delta,
        };
        DeltaRule { key_heads, value_heads, key_dim, value_dim, recurrence }
    }

    /// Random q, k, v, g and β.
    fn inputs(&self, t: &mut Trial, tokens: usize) -> Result<[Data; 5]> {
        let [keys, values] = [0, 1].map(|side| Heads::padded(self.heads[side], self.dims[side]));
        let per_head = Heads::exact(self.heads[1]);
        let gates = if self.layer == Layer::Kda { Heads::padded(self.heads[1], self.dims[0]) } else { per_head };
        let reach = if self.keys == Keys::Tiny { 2e-4 } else { 1.0 };
        let mut k = t.random.grid(tokens, keys.used(), -reach..reach);
        if self.keys == Keys::Repeated {
            k = vec![k[0].clone(); tokens];
        }
        let g = grid(tokens, gates.used(), |_, _| {
            let range = &self.g[t.random.uniform(&(0.0..self.g.len() as f64)) as usize];
            t.random.uniform(range)
        });
        Ok([
            t.input(tokens, keys, -reach..reach)?,
            t.activation(&k, keys)?,
            t.input(tokens, values, -1.0..1.0)?,
            t.dense_f32(&g, gates)?,
            t.parameter(tokens, per_head, self.beta.clone())?,
        ])
    }

    /// Mamba2's skip weights, which are added to the twin's `o`.
    fn skip(&self, t: &mut Trial, v: &Grid, o: &mut Grid) -> Result<Option<Data>> {
        if self.layer != Layer::Mamba2 {
            return Ok(None);
        }
        let skip = t.parameter(1, Heads::exact(self.heads[1]), -2.0..2.0)?;
        *o = self.plus_skipped(o, &skip, v);
        Ok(Some(skip))
    }

    fn plus_skipped(&self, sum: &Grid, skip: &Data, x: &Grid) -> Grid {
        grid(sum.len(), sum[0].len(), |i, c| sum[i][c] + skip[0][c / self.dims[1]] * x[i][c])
    }

    /// The tolerance for a result. A GPU rounds its MMAs' operands to bf16, and a repeated key makes every error add
    /// up.
    fn tolerance(&self, t: &Trial, result: &Tensor) -> Tolerance {
        match (t.device.is_cpu(), self.keys == Keys::Repeated) {
            (true, true) if result.dtype() == DType::F32 => Tolerance::relative(2e-4),
            (true, _) => t.tolerance(result.dtype()),
            (false, true) => Tolerance::relative(if self.layer == Layer::Kda { 0.2 } else { 0.1 }),
            (false, false) => t.tolerance(DType::Bf16),
        }
    }

    /// The size below which dg is not judged relatively. Strong decay leaves dg near zero, where a GPU's limit on g
    /// shows. So does a key that erases all that it wrote, but there dg is a difference of terms that are not small.
    fn least_dg(&self) -> f64 {
        if self.keys == Keys::Repeated && self.layer == Layer::Gdn { 0.03 } else { 1e-6 }
    }
}

/// A case's inputs, and the twin's results.
struct Checked {
    positions: Vec<i32>,
    inputs: DeltaInputs,
    d_o: Tensor,
    heads: [Heads; 5],
    o: Grid,
    grads: twin::Inputs,
    dskip: Grid,
}

impl Checked {
    fn new(t: &mut Trial, case: &Case) -> Result<Self> {
        let positions = positions(case.documents);
        let data = case.inputs(t, positions.len())?;
        let heads = data.each_ref().map(|data| data.heads);
        let d_o = t.input(positions.len(), heads[2], -1.0..1.0)?;
        let [q, k, v, g, beta] = data.each_ref().map(|data| data.tensor.clone());
        let values = data.map(|data| data.values);
        let (mut o, mut grads) = twin::run(&case.rule(), &values, &positions, &d_o.values);
        let skip = case.skip(t, &values[2], &mut o)?;
        if let Some(skip) = &skip {
            grads[2] = case.plus_skipped(&grads[2], skip, &d_o.values);
        }
        let width = case.dims[1];
        let by_head = |i: usize, h: usize| (h * width..(h + 1) * width).map(|c| d_o[i][c] * values[2][i][c]).sum();
        let dskip = column_sums(positions.len(), case.heads[1], by_head);
        let inputs = DeltaInputs { q, k, v, g, beta, skip: skip.map(|skip| skip.tensor) };
        Ok(Self { positions, inputs, d_o: d_o.tensor, heads, o, grads, dskip })
    }

    fn check(&self, t: &mut Trial, case: &Case, o: &Tensor, grads: &DeltaInputs) -> Result<()> {
        // Without decay, the forward's split operands keep a repeated key's errors from adding up.
        let is_split = !t.device.is_cpu() && case.rule().recurrence == Recurrence::DeltaUpToTwo && case.g == NONE;
        let tolerance = if is_split { t.tolerance(DType::Bf16) } else { case.tolerance(t, o) };
        t.check_within(tolerance, "o", o, self.heads[2], &self.o)?;
        let named = [("dq", &grads.q), ("dk", &grads.k), ("dv", &grads.v), ("dg", &grads.g), ("dbeta", &grads.beta)];
        for (((name, got), heads), want) in named.into_iter().zip(self.heads).zip(&self.grads) {
            let mut tolerance = case.tolerance(t, got);
            if name == "dg" {
                tolerance.floor = case.least_dg();
            }
            t.check_within(tolerance, name, got, heads, want)?;
        }
        grads.skip.iter().try_for_each(|dskip| t.check("dskip", dskip, self.heads[4], &self.dskip))
    }
}

fn matches_twin(t: &mut Trial, case: &Case) -> Result<()> {
    if sizes::is_duly_refused(&t.device, case) {
        return Ok(());
    }
    let rule = case.rule();
    let checked = Checked::new(t, case)?;
    let Checked { positions, inputs, d_o, heads, .. } = &checked;
    let tokens = checked.positions.len();
    let sequences = Sequences::new(&t.device, tokens / case.sequences, positions)?;
    t.poison_results(t.dtype, tokens, heads[2])?;
    let (o, saved) = rule.forward(inputs, &sequences)?;

    let [q, k, v] = t.outputs(tokens, [heads[0], heads[1], heads[2]])?;
    let g = t.dense_output(DType::F32, inputs.g.shape(), 0)?;
    let beta = t.dense_output(DType::F32, inputs.beta.shape(), 0)?;
    let grads = DeltaInputs { q, k, v, g, beta, skip: inputs.empty_like()?.skip };
    rule.backward(inputs, &sequences, &saved, d_o, &grads)?;
    checked.check(t, case, &o, &grads)
}

fn pieces_match_the_whole(t: &mut Trial, case: &Case) -> Result<()> {
    let rule = case.rule();
    let positions = positions(case.documents);
    let length = positions.len() / case.sequences;
    let data = case.inputs(t, positions.len())?;
    let values = data.each_ref().map(|data| data.values.clone());
    let (mut want_o, _) = twin::run(&rule, &values, &positions, &values[2]);
    let skip = case.skip(t, &values[2], &mut want_o)?.map(|skip| skip.tensor);

    let state = rule.zero_state(&t.device, case.sequences)?;
    for piece in [0, 1, 2, 70, 71, length - 25, length].windows(2).map(|cuts| cuts[0]..cuts[1]) {
        let [q, k, v, g, beta] = data.each_ref().map(|data| stretch(&data.tensor, length, &piece));
        let inputs = DeltaInputs { q: q?, k: k?, v: v?, g: g?, beta: beta?, skip: skip.clone() };
        let tokens: Vec<usize> = (0..positions.len()).filter(|token| piece.contains(&(token % length))).collect();
        let positions: Vec<i32> = tokens.iter().map(|&token| positions[token]).collect();
        let o = rule.resume(&inputs, &Sequences::continuing(&t.device, piece.len(), &positions)?, &state)?;
        let want = tokens.iter().map(|&token| want_o[token].clone()).collect();
        t.check_within(case.tolerance(t, &o), &format!("o {piece:?}"), &o, data[2].heads, &want)?;
    }
    Ok(())
}
