mod stored_ds;
mod twin;

use super::{Attended, Attention, AttentionInputs, Span};
use crate::check::cases;
use crate::device::gpu::Limits;
use crate::device::meta::Meta;
use crate::ops::{MAX_HEAD_DIM, Sequences, copy};
use crate::testing::{Data, Grid, Heads, Tolerance, Trial, grid, on_every_device, positions, run_cases, stretch};
use crate::{DType, Device, Gpu, Result, Tensor};

#[derive(Clone, Copy)]
struct Case {
    /// The numbers of query heads and of KV heads.
    heads: [usize; 2],
    /// The channels of a key and of a value.
    dims: [usize; 2],
    window: Option<usize>,
    sequences: usize,
    documents: &'static [usize],
    /// The first token of each sequence that is a query.
    offset: usize,
    /// The first token of each sequence that is not a key.
    keys: Option<usize>,
    /// The scores' spread, relative to the usual one.
    sharpness: f32,
}

const USUAL: Case = Case {
    heads: [2, 2],
    dims: [64, 64],
    window: None,
    sequences: 1,
    documents: &[200],
    offset: 0,
    keys: None,
    sharpness: 1.0,
};
const PACKED: Case = Case { sequences: 2, documents: &[37, 51, 40, 1, 2, 64, 61], ..USUAL };
const SIZED: Case = Case { heads: [2, 1], documents: &[150, 9], ..USUAL };
/// A case with enough steps to use each buffer again, and both edges of the mask in play.
const LONG: Case = Case { documents: &[430, 70], window: Some(400), offset: 21, ..SIZED };
/// Hopper stores dS for wide heads whose queries and keys are the same tokens.
const STORED: Case = Case { dims: [128, 128], ..SIZED };

const CASES: [(&str, Case); 47] = [
    ("one token", Case { documents: &[1], ..USUAL }),
    ("just short of a tile", Case { documents: &[63], ..USUAL }),
    ("whole tiles", Case { documents: &[128], ..USUAL }),
    ("one token past a tile", Case { documents: &[129], ..USUAL }),
    ("many tiles", Case { documents: &[601], heads: [1, 1], ..USUAL }),
    ("packed documents", PACKED),
    ("documents at tile edges", Case { documents: &[128, 63, 1, 1, 300, 1], ..USUAL }),
    ("sequences of an odd length", Case { sequences: 3, documents: &[67; 3], ..USUAL }),
    ("grouped heads", Case { heads: [6, 2], ..PACKED }),
    ("one head of keys", Case { heads: [5, 1], ..PACKED }),
    ("a window of 1", Case { window: Some(1), ..USUAL }),
    ("a window of 2", Case { window: Some(2), ..USUAL }),
    ("a window of one tile", Case { window: Some(64), documents: &[400], ..USUAL }),
    ("a window and documents", Case { window: Some(45), ..PACKED }),
    ("a window beyond the length", Case { window: Some(usize::MAX), ..USUAL }),
    ("scores that differ by 100", Case { sharpness: 30.0, documents: &[300], ..USUAL }),
    ("one query and a cache", Case { offset: 199, heads: [6, 2], ..USUAL }),
    ("queries and a cache", Case { offset: 77, ..PACKED }),
    ("a cache and a window", Case { offset: 170, window: Some(20), ..USUAL }),
    ("an earlier block of keys", Case { offset: 100, keys: Some(70), ..USUAL }),
    ("some queries see no key", Case { offset: 70, keys: Some(70), ..PACKED }),
    ("no query sees a key", Case { offset: 100, keys: Some(50), window: Some(10), ..USUAL }),
    ("heads of 8", Case { dims: [8, 8], ..SIZED }),
    ("heads of 20", Case { dims: [20, 20], ..SIZED }),
    ("heads of 80 and 48", Case { dims: [80, 48], ..SIZED }),
    ("heads of 128", Case { dims: [128, 128], ..SIZED }),
    ("heads of 192 and 128", Case { dims: [192, 128], ..SIZED }),
    ("heads of 256", Case { dims: [256, 256], ..SIZED }),
    ("heads of 16 and 256", Case { dims: [16, 256], ..SIZED }),
    ("heads of 256 and 16", Case { dims: [256, 16], ..SIZED }),
    ("heads of 144 and 112", Case { dims: [144, 112], ..SIZED }),
    ("long heads of 128", Case { dims: [128, 128], ..LONG }),
    ("long heads of 192 and 128", Case { dims: [192, 128], ..LONG }),
    ("long heads of 256", Case { dims: [256, 256], ..LONG }),
    ("stored dS: one block", Case { documents: &[50], ..STORED }),
    ("stored dS: whole blocks", Case { documents: &[256], ..STORED }),
    ("stored dS: documents at block edges", Case { documents: &[128, 63, 1, 1, 300, 1], ..STORED }),
    ("stored dS: a window", Case { documents: &[430, 70], window: Some(90), ..STORED }),
    ("stored dS: packed, grouped heads", Case { heads: [6, 2], dims: STORED.dims, ..PACKED }),
    ("stored dS: heads of 192 and 128", Case { dims: [192, 128], documents: &[210, 131], ..STORED }),
    ("stored dS: heads of 256", Case { dims: [256, 256], documents: &[70, 190, 61], window: Some(150), ..STORED }),
    ("stored dS: several work tiles for each SM", Case { heads: [100, 25], documents: &[70, 135], ..STORED }),
    ("several work tiles for each SM", Case { dims: [8, 8], heads: [150, 150], documents: &[140, 60], ..USUAL }),
    (
        "several work tiles for each SM, in ping-pong",
        Case { dims: [80, 8], heads: [150, 150], documents: &[135], ..USUAL },
    ),
    ("query heads in two splits", Case { dims: [8, 8], heads: [120, 30], sequences: 4, documents: &[20; 4], ..USUAL }),
    ("query heads in one split", Case { dims: [8, 8], heads: [100, 50], sequences: 4, documents: &[20; 4], ..USUAL }),
    ("more heads than cores", Case { dims: [8, 8], heads: [70, 35], sequences: 4, documents: &[20; 4], ..USUAL }),
];

const RING_CASES: [(&str, Case); 10] = [
    ("one document", USUAL),
    ("packed, grouped heads", Case { heads: [6, 2], ..PACKED }),
    ("a window", Case { window: Some(45), offset: 90, ..USUAL }),
    ("some queries see no key", Case { offset: 70, keys: Some(70), ..PACKED }),
    ("scores that differ by 100", Case { sharpness: 30.0, offset: 150, ..USUAL }),
    ("heads of 20", Case { dims: [20, 20], offset: 100, ..SIZED }),
    ("heads of 256 and 16", Case { dims: [256, 16], ..SIZED }),
    ("heads of 128", Case { dims: [128, 128], ..SIZED }),
    ("heads of 192 and 128", Case { dims: [192, 128], ..SIZED }),
    ("heads of 256", Case { dims: [256, 256], ..SIZED }),
];

on_every_device!(CASES, matches_twin);

mod ring {
    super::on_every_device!(super::RING_CASES, super::blocks_of_keys_add_up);
}

/// Tests the portable tier on any GPU. On Hopper, the tests above run only the Hopper tier.
#[test]
#[ignore = "needs a GPU"]
fn gpu_portable_tier() {
    let device = Device::Gpu(Gpu::open_portable(0).unwrap());
    run_cases(&device, DType::Bf16, &CASES, matches_twin);
    run_cases(&device, DType::Bf16, &RING_CASES, blocks_of_keys_add_up);
}

#[test]
fn every_size_fits_an_amd_gpu() {
    let meta = Device::Meta(Meta::new(Limits::MI300X));
    let sizes = || (16..=MAX_HEAD_DIM).step_by(16);
    for (keys, values) in sizes().flat_map(|keys| sizes().map(move |values| (keys, values))) {
        cases::attention(&meta, keys, values).unwrap_or_else(|error| panic!("{keys} and {values}: {error}"));
    }
}

/// A case's tensors, and the true results.
struct Setup {
    op: Attention,
    inputs: AttentionInputs,
    /// The layouts of q, k and v.
    heads: [Heads; 3],
    d_o: Data,
    queries: Sequences,
    want: twin::Results,
}

impl Setup {
    fn new(t: &mut Trial, case: &Case) -> Result<Self> {
        let Case { heads: [heads, kv_heads], dims: [key_dim, value_dim], window, sequences, offset, .. } = *case;
        let scale = case.sharpness / (key_dim as f32).sqrt();
        let op = Attention { heads, kv_heads, key_dim, value_dim, scale, window };
        let all = positions(case.documents);
        let length = all.len() / sequences;
        let positions: Vec<i32> = all.chunks(length).flat_map(|sequence| &sequence[offset..]).copied().collect();
        let tokens = positions.len();
        let keys = sequences * case.keys.unwrap_or(length);

        let data = [
            t.input(tokens, Heads::padded(heads, key_dim), -2.0..2.0)?,
            t.input(keys, Heads::padded(kv_heads, key_dim), -2.0..2.0)?,
            t.input(keys, Heads::padded(kv_heads, value_dim), -1.0..1.0)?,
        ];
        let d_o = t.input(tokens, Heads::padded(heads, value_dim), -1.0..1.0)?;
        let [q, k, v] = data.each_ref().map(|data| data.tensor.clone());
        let heads = data.each_ref().map(|data| data.heads);
        let want = twin::run(&op, &data.map(|data| data.values), &d_o.values, &positions, sequences, offset);
        let queries = Sequences::continuing(&t.device, length - offset, &positions)?;
        Ok(Self { op, inputs: AttentionInputs { q, k, v }, heads, d_o, queries, want })
    }

    fn check_output(&self, t: &mut Trial, out: &Attended) -> Result<()> {
        // With narrow values the weights are not rounded to bf16, which an f32 result shows.
        let precise = t.dtype == DType::Bf16 && out.o.dtype() == DType::F32 && self.op.value_dim <= 32;
        let tolerance = if precise { Tolerance::relative(5e-5) } else { t.tolerance(t.dtype) };
        t.check_within(tolerance, "o", &out.o, self.d_o.heads, &self.want.o)?;
        // −∞ must be where it belongs, and the rest is compared.
        let finite = |sums: &Grid| {
            grid(sums.len(), self.op.heads, |i, h| if sums[i][h] == f64::NEG_INFINITY { 0.0 } else { 1.0 + sums[i][h] })
        };
        let got = t.download("lse", &out.lse, Heads::exact(self.op.heads))?;
        t.report.compare("lse", &finite(&got), &finite(&self.want.lse), t.tolerance(DType::F32));
        Ok(())
    }
}

/// The tolerance for a gradient. The backward starts from the rounded o. Where one key has nearly all the weight, the
/// gradients of q and k are a small difference of large terms, so there they are judged by the size of those.
fn gradient_tolerance(t: &Trial, case: &Case, name: &str) -> Tolerance {
    let one_key = case.window == Some(1) || case.documents == [1];
    let tolerance = Tolerance::relative(if t.dtype == DType::Bf16 { 1e-2 } else { 1e-5 });
    match name {
        "dq" | "dk" if one_key => Tolerance { floor: 0.3, ..tolerance },
        "dq" | "dk" if case.sharpness > 1.0 => Tolerance { floor: 0.1 * f64::from(case.sharpness), ..tolerance },
        _ => tolerance,
    }
}

fn matches_twin(t: &mut Trial, case: &Case) -> Result<()> {
    let setup = Setup::new(t, case)?;
    let Setup { op, inputs, heads, d_o, queries, want } = &setup;
    let span = Span { queries, offset: case.offset };
    t.poison_results(t.dtype, queries.tokens(), d_o.heads)?;
    let out = op.forward(inputs, span)?;
    setup.check_output(t, &out)?;

    let [q] = t.outputs(queries.tokens(), [heads[0]])?;
    let [k, v] = t.outputs(inputs.k.height(), [heads[1], heads[2]])?;
    let grads = AttentionInputs { q, k, v };
    // As large as any workspace for dS, some of which is loaded and never stored.
    t.poison_results(t.dtype, 5 * queries.tokens(), Heads::exact(heads[0].stored() + d_o.heads.stored()))?;
    op.backward(inputs, span, &out, &d_o.tensor, &grads)?;
    for (index, (name, got)) in [("dq", grads.q), ("dk", grads.k), ("dv", grads.v)].iter().enumerate() {
        t.check_within(gradient_tolerance(t, case, name), name, got, heads[index], &want.grads[index])?;
    }
    Ok(())
}

/// The keys come in two blocks, the later one first. It starts at or before the queries, as a span must.
fn blocks_of_keys_add_up(t: &mut Trial, case: &Case) -> Result<()> {
    let case = &Case { offset: case.offset.max(33), ..*case };
    let setup = Setup::new(t, case)?;
    let Setup { op, inputs, heads, d_o, queries, want } = &setup;
    let tokens = queries.tokens();
    let keys = inputs.k.height() / case.sequences;
    let mut blocks = Vec::new();
    for block in [case.offset / 2..keys, 0..case.offset / 2] {
        let k = stretch(&inputs.k, keys, &block)?;
        let v = stretch(&inputs.v, keys, &block)?;
        blocks.push((
            AttentionInputs { q: inputs.q.clone(), k, v },
            Span { queries, offset: case.offset - block.start },
            block,
        ));
    }

    let lse = t.dense_f32(&grid(tokens, op.heads, |_, _| f64::NEG_INFINITY), Heads::exact(op.heads))?.tensor;
    let running = Attended { o: t.parameter(tokens, d_o.heads, 0.0..0.0)?.tensor, lse };
    blocks.iter().try_for_each(|(inputs, span, _)| op.forward_more(inputs, *span, &running))?;
    setup.check_output(t, &running)?;

    let out = Attended { o: d_o.tensor.empty_like()?, ..running.clone() };
    copy(&running.o, &out.o)?;
    let check_added = |t: &mut Trial, name, sum: &Data, added: &Grid| {
        let want = grid(added.len(), sum.heads.used(), |i, c| sum[i][c] + added[i][c]);
        t.check_within(gradient_tolerance(t, case, name), name, &sum.tensor, sum.heads, &want)
    };
    let dq = t.parameter(tokens, heads[0], -0.1..0.1)?;
    for (inputs, span, block) in &blocks {
        let rows = inputs.k.height();
        let dk = t.parameter(rows, heads[1], -0.1..0.1)?;
        let dv = t.parameter(rows, heads[2], -0.1..0.1)?;
        let [q, k, v]: [Tensor; 3] = [&dq, &dk, &dv].map(|data| data.tensor.clone());
        op.backward_more(inputs, *span, &out, &d_o.tensor, &AttentionInputs { q, k, v })?;
        let of_block = |all: &Grid| all.chunks(keys).flat_map(|sequence| &sequence[block.clone()]).cloned().collect();
        check_added(t, "dk", &dk, &of_block(&want.grads[1]))?;
        check_added(t, "dv", &dv, &of_block(&want.grads[2]))?;
    }
    check_added(t, "dq", &dq, &want.grads[0])
}
