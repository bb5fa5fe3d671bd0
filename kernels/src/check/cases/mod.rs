//! Every op on small, seeded inputs: what `self_check` runs on each device, and what shows that every kernel compiles.

mod distill;
pub(crate) mod experts;
mod gemm;
mod low_rank;
mod optim;
pub(crate) mod outputs;

use crate::check::random::Random;
use crate::ops::{self, Activation, DeltaInputs, DeltaRule, MlpActivation, Recurrence, Sequences};
use crate::quantize::{Element, Output, Scaling};
use crate::{DType, Device, Result, Tensor, padded};

/// A test case: it runs an op forward and backward in bf16, and returns every result.
pub(crate) type Case = fn(&Device) -> Result<Vec<Tensor>>;

pub(crate) const ALL: [(&str, Case); 54] = [
    ("linear", gemm::linear),
    ("fp8 linear", |device| gemm::quantized_linear(device, Scaling::Current, Element::E5M2)),
    ("mxfp8 linear", |device| gemm::quantized_linear(device, Scaling::Mx, Element::E4M3)),
    ("fp8 MLP", |device| gemm::fp8_mlp(device, false)),
    ("fp8 experts", |device| gemm::fp8_mlp(device, true)),
    ("fp8 head", gemm::fp8_head),
    ("quantized activations", gemm::quantized_activations),
    ("mxfp8 weights", gemm::packed_weights),
    ("LoRA merge", low_rank::merge),
    ("LoRA gradient", low_rank::up_grad),
    ("bias", bias),
    ("scale_rows", scale_rows),
    ("embedding", embedding),
    ("rms_norm", |device| norm(device, 1, 1000, false, None)),
    ("layer_norm", |device| norm(device, 1, 96, true, None)),
    ("gated_rms_norm", |device| norm(device, 3, 64, false, Some(false))),
    ("rms_norm of a gated input", |device| norm(device, 2, 600, false, Some(true))),
    ("split_rms_norm", split_norm),
    ("swiglu", swiglu),
    ("SwiGLU epilogues", |device| gemm::epilogues(device, MlpActivation::SWIGLU, 272)),
    ("SwiGLU epilogues with a long K", |device| gemm::epilogues(device, MlpActivation::SWIGLU, 1552)),
    ("GELU epilogues", |device| gemm::epilogues(device, gemm::GELU, 272)),
    ("squared ReLU epilogues", |device| gemm::epilogues(device, gemm::RELU_SQUARED, 272)),
    ("causal_conv", |device| causal_conv(device, false)),
    ("gated causal_conv", |device| causal_conv(device, true)),
    ("gates", gates),
    ("gdn", |device| delta_rule(device, [32, 64], false, Recurrence::Delta)),
    ("kda", |device| delta_rule(device, [32, 64], true, Recurrence::Delta)),
    ("gdn, heads of 128", |device| delta_rule(device, [128, 128], false, Recurrence::Delta)),
    ("kda, heads of 128", |device| delta_rule(device, [128, 128], true, Recurrence::Delta)),
    ("kda, beta up to 2", |device| delta_rule(device, [32, 64], true, Recurrence::DeltaUpToTwo)),
    ("mamba2", |device| delta_rule(device, [32, 64], false, Recurrence::Mamba2)),
    ("gdn in runs", |device| delta_runs(device, false)),
    ("kda in runs", |device| delta_runs(device, true)),
    ("time_step", time_step),
    ("simulated transfer", transfer),
    ("mamba2, states of 128", |device| delta_rule(device, [128, 64], false, Recurrence::Mamba2)),
    ("attention", |device| attention(device, 64, 32)),
    ("attention, heads of 128", |device| attention(device, 128, 128)),
    ("ring attention, heads of 128", |device| attention_at(device, [128, 128], 1)),
    ("rope", rope),
    ("ops that write FP8", outputs::multiplied),
    ("join_heads", join_heads),
    ("experts", experts::mixture),
    ("mxfp8 experts", experts::rounded_rows),
    ("tokens for other ranks", experts::dispatch),
    ("balanced router", experts::balanced_router),
    ("cross_entropy", cross_entropy),
    ("cross_entropy with its head", gemm::head),
    ("split_cross_entropy", split_cross_entropy),
    ("distillation", distill::losses),
    ("adamw", optim::adamw),
    ("fp8 weights", optim::fp8_weights),
    ("muon", optim::muon),
];

/// The length of a sequence. Cases have two sequences, each of two documents that end inside a chunk.
const LENGTH: usize = 150;
const TOKENS: usize = 2 * LENGTH;

fn sequences(device: &Device) -> Result<Sequences> {
    Sequences::new(device, LENGTH, &[0..100, 0..50, 0..3, 0..147].into_iter().flatten().collect::<Vec<_>>())
}

fn ids(vocab: usize) -> Vec<i32> {
    (0..TOKENS).map(|token| (token * token % vocab) as i32).collect()
}

fn gradient_of(parameter: &Tensor) -> Result<Tensor> {
    Tensor::zeros(parameter.device(), DType::F32, parameter.height(), parameter.width())
}

fn bias(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let y = random.bf16(TOKENS, 80)?;
    let bias = random.f32(1, 80, |x| x)?;
    let dbias = gradient_of(&bias)?;
    ops::add_bias(&bias, &y)?;
    ops::add_column_sums(&y, &dbias)?;
    Ok(vec![y, dbias])
}

fn scale_rows(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let x = random.bf16(TOKENS, 80)?;
    let factors = random.f32(TOKENS, 1, |x| x)?;
    let dx = x.empty_like()?;
    let dfactors = factors.empty_like()?;
    ops::scale_rows_backward(&x, &factors, &random.bf16(TOKENS, 80)?, &dx, &dfactors)?;
    Ok(vec![ops::scale_rows(&x, &factors)?, dx, dfactors])
}

fn transfer(device: &Device) -> Result<Vec<Tensor>> {
    let sent = [Random::new(device).bf16(TOKENS / 3, 80)?];
    let received = [Tensor::empty(device, DType::Bf16, TOKENS, 80)?, Tensor::empty(device, DType::Bf16, TOKENS, 48)?];
    ops::Transfer::new(&sent, &received[..1])?.run(std::time::Duration::from_micros(10), ops::COLLECTIVE_SMS, None)?;
    ops::Transfer::new(&sent, &received[1..])?.fill()?;
    Ok(received.into())
}

fn embedding(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let table = random.bf16(64, 48)?;
    let dy = random.bf16(TOKENS, 48)?;
    let dtable = gradient_of(&table)?;
    let ids: Vec<i32> = ids(65).iter().map(|id| id - 1).collect();
    ops::embed_backward(&dy, &ids, 1.5, None, &dtable)?;
    Ok(vec![ops::embed(&table, &ids, 1.5)?, dtable])
}

fn norm(
    device: &Device,
    heads: usize,
    width: usize,
    centered: bool,
    gate_before_norm: Option<bool>,
) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let cols = heads * padded(width);
    let x = random.bf16(TOKENS, cols)?;
    let other = random.bf16(TOKENS, cols)?;
    let dy = random.bf16(TOKENS, cols)?;
    let weight = random.f32(1, padded(width), |x| x)?;
    let gate = gate_before_norm.map(|before_norm| ops::Gate { z: &other, activation: Activation::Silu, before_norm });
    let bias = centered.then_some(&weight);
    let dbias = centered.then(|| gradient_of(&weight)).transpose()?;
    let norm = ops::Norm {
        weight: &weight,
        weight_offset: 0.0,
        factor: 1.0,
        stored: padded(width),
        bias,
        width,
        eps: 1e-6,
        gate,
    };
    let (x, y) = if gate.is_some() { (x.clone(), norm.forward(&x)?) } else { norm.add_forward(&x, &other)? };
    let dx = x.empty_like()?;
    let dz = gate.map(|_| x.empty_like()).transpose()?;
    let dweight = gradient_of(&weight)?;
    let bypass = gate.is_none().then_some(&other);
    norm.backward(
        &x,
        &ops::NormGrads {
            dy: &dy,
            bypass,
            dx: &Output::of(&dx),
            dz: dz.as_ref().map(Output::of).as_ref(),
            dweight: &dweight,
            dbias: dbias.as_ref(),
        },
    )?;
    let onto = gate.is_none().then(|| norm.forward_onto(&x, &other)).transpose()?;
    Ok([y, dx, dweight].into_iter().chain(onto).chain(dz).chain(dbias).collect())
}

fn split_norm(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let x = random.bf16(TOKENS, 96)?;
    let dy = random.bf16(TOKENS, 96)?;
    let weight = random.f32(1, 96, |x| x)?;
    let norm = ops::SplitNorm { weight: &weight, weight_offset: 1.0, width: 96, stored: 48, eps: 1e-6 };
    let squares = norm.squares(&x)?;
    let products = norm.products(&x, &dy)?;
    let dx = x.empty_like()?;
    let dweight = gradient_of(&weight)?;
    norm.backward(&x, &dy, [&squares, &products], &dx, &dweight)?;
    Ok(vec![norm.forward(&x, &squares)?, squares, products, dx, dweight])
}

fn swiglu(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let gate = random.bf16(TOKENS, 48)?;
    let up = random.bf16(TOKENS, 48)?;
    let dy = random.bf16(TOKENS, 48)?;
    let op = ops::Activate { activation: Activation::Silu, z: &gate, factor: Some(&up) };
    let dgate = dy.empty_like()?;
    let dup = dy.empty_like()?;
    op.backward(&dy, &dgate, Some(&dup))?;
    Ok(vec![op.forward()?, dgate, dup])
}

fn causal_conv(device: &Device, gated: bool) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let x = random.bf16(TOKENS, if gated { 96 } else { 48 })?;
    let gate = gated.then(|| random.bf16(TOKENS, 48)).transpose()?;
    let dgate = gate.as_ref().map(Tensor::empty_like).transpose()?;
    let dy = random.bf16(TOKENS, 48)?;
    let weight = random.f32(48, 4, |x| x)?;
    let dx = x.empty_like()?;
    let dweight = gradient_of(&weight)?;
    let history = random.bf16(6, x.width())?;
    let dhistory = history.empty_like()?;
    let positions: Vec<_> = [7..107, 0..50, 1..4, 0..147].into_iter().flatten().collect();
    let sequences = &Sequences::continuing(device, LENGTH, &positions)?;
    let conv =
        ops::CausalConv { weight: Some(&weight), bias: None, sequences, history: Some(&history), gate: gate.as_ref() };
    let dgate_output = dgate.as_ref().map(Output::of);
    let grads = ops::ConvGrads {
        dx: &Output::of(&dx),
        dhistory: Some(&dhistory),
        dweight: Some(&dweight),
        dbias: None,
        dgate: dgate_output.as_ref(),
    };
    conv.backward(&x, &dy, &grads)?;
    Ok([conv.forward(&x)?, dx, dhistory, dweight].into_iter().chain(dgate).collect())
}

fn gates(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let heads = 6;
    let x = random.bf16(TOKENS, padded(heads))?;
    let upstream = random.f32(TOKENS, heads, |x| x)?;
    let a_log = random.f32(1, heads, |x| x)?;
    let dt_bias = random.f32(1, heads, |x| x)?;
    let da = x.empty_like()?;
    let db = x.empty_like()?;
    let da_log = gradient_of(&a_log)?;
    let ddt_bias = gradient_of(&dt_bias)?;
    let decay = ops::Decay { a_log: &a_log, dt_bias: &dt_bias, lower_bound: None };
    let beta = ops::Beta { heads, max: 2.0 };
    decay.backward(&x, &upstream, &ops::DecayGrads { da: &da, da_log: &da_log, ddt_bias: &ddt_bias })?;
    beta.backward(&x, &upstream, &db)?;
    Ok(vec![decay.forward(&x)?, beta.forward(&x)?, da, db, da_log, ddt_bias])
}

fn delta_rule(device: &Device, dims: [usize; 2], per_channel: bool, recurrence: Recurrence) -> Result<Vec<Tensor>> {
    let rule = DeltaRule { key_heads: 1, value_heads: 2, key_dim: dims[0], value_dim: dims[1], recurrence };
    let mut random = Random::new(device);
    let sequences = sequences(device)?;
    let inputs = random.delta_inputs(&rule, TOKENS, per_channel)?;
    let (o, saved) = rule.forward(&inputs, &sequences)?;
    let grads = inputs.empty_like()?;
    rule.backward(&inputs, &sequences, &saved, &random.bf16(TOKENS, o.width())?, &grads)?;
    let DeltaInputs { q, k, v, g, beta, skip } = grads;
    Ok([o, q, k, v, g, beta].into_iter().chain(skip).collect())
}

/// The delta rule under context parallelism: a run in the middle of a document, long enough for a GPU to cut it into
/// segments. The run stands in for its neighbours too.
fn delta_runs(device: &Device, per_channel: bool) -> Result<Vec<Tensor>> {
    let rule = DeltaRule { key_heads: 1, value_heads: 2, key_dim: 64, value_dim: 64, recurrence: Recurrence::Delta };
    let mut random = Random::new(device);
    let tokens = 800;
    let sequences = Sequences::continuing(device, tokens, &(1..).take(tokens).collect::<Vec<_>>())?;
    let inputs = random.delta_inputs(&rule, tokens, per_channel)?;
    let d_o = random.bf16(tokens, 128)?;
    // The state after three such runs: two composed, and one more.
    let state_after = |summary: &Tensor| {
        let steps = Tensor::zeros(device, DType::F32, 3, summary.width())?;
        ops::add_bias(summary, &steps)?;
        ops::copy(&rule.compose(&steps.rows(0..2)?)?, &steps.rows(0..1)?)?;
        rule.spread(&steps, &rule.zero_state(device, 1)?)?.rows(2..3)
    };
    let grads = inputs.empty_like()?;
    let (summaries, prepared) = rule.summarize(&inputs, &sequences)?;
    let states = state_after(&summaries)?;
    let (o, saved) = rule.forward_from(&inputs, &sequences, prepared, &states)?;
    let d_states = state_after(&rule.summarize_backward(&inputs, &sequences, &saved, &d_o)?)?;
    rule.backward_from(&inputs, &sequences, &saved, &d_o, &d_states, &grads)?;
    let DeltaInputs { q, k, v, g, beta, .. } = grads;
    Ok(vec![summaries, states, d_states, o, q, k, v, g, beta])
}

fn time_step(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let heads = 6;
    let a = random.bf16(TOKENS, padded(heads))?;
    let upstream = random.f32(TOKENS, heads, |x| x)?;
    let parameter = random.f32(1, heads, |x| x)?;
    let da = a.empty_like()?;
    let da_log = gradient_of(&parameter)?;
    let ddt_bias = gradient_of(&parameter)?;
    let op = ops::TimeStep { a_log: &parameter, dt_bias: &parameter, limits: [0.0, f32::INFINITY] };
    op.backward(&a, [&upstream; 2], &ops::DecayGrads { da: &da, da_log: &da_log, ddt_bias: &ddt_bias })?;
    Ok(op.forward(&a)?.into_iter().chain([da, da_log, ddt_bias]).collect())
}

pub(crate) fn attention(device: &Device, key_dim: usize, value_dim: usize) -> Result<Vec<Tensor>> {
    attention_at(device, [key_dim, value_dim], 0)
}

/// Attention whose queries start `offset` tokens after its keys. With an offset, Hopper recomputes dS for any head size.
pub(crate) fn attention_at(device: &Device, [key_dim, value_dim]: [usize; 2], offset: usize) -> Result<Vec<Tensor>> {
    let op = ops::Attention { heads: 4, kv_heads: 2, key_dim, value_dim, scale: 0.125, window: Some(130) };
    let mut random = Random::new(device);
    let span = ops::Span { queries: &sequences(device)?, offset };
    let inputs = random.attention_inputs(&op, TOKENS)?;
    let out = op.forward(&inputs, span)?;
    let grads = inputs.empty_like()?;
    op.backward(&inputs, span, &out, &random.bf16(TOKENS, out.o.width())?, &grads)?;
    Ok(vec![out.o, out.lse, grads.q, grads.k, grads.v])
}

fn rope(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let x = random.bf16(TOKENS, 128)?;
    let frequencies = &random.f32(1, 16, f32::abs)?;
    let sequences = &sequences(device)?;
    let rope = ops::Rope { frequencies, stored: 64, first: 16, interleaved: false, scale: 1.0, sequences };
    let dx = x.empty_like()?;
    rope.backward(&x, &Output::of(&dx))?;
    let weight = &random.f32(1, 64, |x| x)?;
    let norm =
        ops::Norm { weight, weight_offset: 0.0, factor: 1.0, width: 64, stored: 64, eps: 1e-6, bias: None, gate: None };
    let dnormed = x.empty_like()?;
    let dweight = gradient_of(weight)?;
    let grads =
        ops::NormGrads { dy: &dx, bypass: None, dx: &Output::of(&dnormed), dz: None, dweight: &dweight, dbias: None };
    norm.backward_rotated(&x, &rope, &grads)?;
    Ok(vec![rope.forward(&x)?, norm.forward_rotated(&x, &rope)?, dx, dnormed, dweight])
}

fn join_heads(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let op = ops::JoinHeads { heads: 3 };
    let own = random.bf16(TOKENS, 96)?;
    let shared = random.bf16(TOKENS, 16)?;
    let y = op.forward(&own, &shared)?;
    let down = own.empty_like()?;
    let dshared = shared.empty_like()?;
    op.backward(&random.bf16(TOKENS, y.width())?, &down, &dshared)?;
    Ok(vec![y, down, dshared])
}

fn cross_entropy(device: &Device) -> Result<Vec<Tensor>> {
    let vocab = 1000;
    let logits = Random::new(device).bf16(TOKENS, padded(vocab))?;
    let total = Tensor::zeros(device, DType::F32, 1, 1)?;
    let targets = Tensor::from_i32(device, &ids(vocab))?;
    ops::CrossEntropy::new(vocab, Some(0.5)).run(&logits, &targets, &total)?;
    Ok(vec![logits, total])
}

fn split_cross_entropy(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let op = ops::CrossEntropy::new(500, Some(0.5));
    let logits = random.bf16(TOKENS, padded(op.vocab))?;
    let lse = random.f32(2, TOKENS, |x| x + 6.0)?;
    let total = Tensor::zeros(device, DType::F32, 1, 1)?;
    op.lse(&logits, &lse.rows(1..2)?)?;
    op.run_part(&logits, op.vocab, &lse, &Tensor::from_i32(device, &ids(2 * op.vocab))?, &total)?;
    Ok(vec![logits, lse, total])
}
