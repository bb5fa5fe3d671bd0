//! Every op on small, seeded inputs: what `self_check` runs on each device, and what shows that every kernel compiles.

use crate::ops::{self, Activation, DeltaInputs, DeltaRule, Sequences};
use crate::random::Random;
use crate::{DType, Device, Result, Tensor, padded};

/// Runs an op forward and backward in bf16, and returns every result.
pub(crate) type Case = fn(&Device) -> Result<Vec<Tensor>>;

pub(crate) const ALL: [(&str, Case); 12] = [
    ("linear", linear),
    ("embedding", embedding),
    ("rms_norm", |device| rms_norm(device, 1, 1000, None)),
    ("gated_rms_norm", |device| rms_norm(device, 3, 64, Some(Activation::Silu))),
    ("swiglu", swiglu),
    ("causal_conv", causal_conv),
    ("gates", gates),
    ("gdn", |device| delta_rule(device, false, false)),
    ("kda", |device| delta_rule(device, true, false)),
    ("kda, beta up to 2", |device| delta_rule(device, true, true)),
    ("cross_entropy", cross_entropy),
    ("adamw", adamw),
];

/// Two sequences, each of two documents that end inside a chunk.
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

fn linear(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let (x, weight, dy) = (random.bf16(TOKENS, 48)?, random.bf16(80, 48)?, random.bf16(TOKENS, 80)?);
    let (y, bias) = (ops::linear(&x, &weight)?, random.f32(1, 80, |x| x)?);
    let (dx, dweight, dbias) = (x.empty_like()?, gradient_of(&weight)?, gradient_of(&bias)?);
    ops::add_bias(&bias, &y)?;
    ops::linear_input_grad(&dy, &weight, &dx)?;
    ops::linear_weight_grad(&dy, &x, &dweight)?;
    ops::add_column_sums(&dy, &dbias)?;
    Ok(vec![y, dx, dweight, dbias])
}

fn embedding(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let (table, dy) = (random.bf16(64, 48)?, random.bf16(TOKENS, 48)?);
    let dtable = gradient_of(&table)?;
    ops::embed_backward(&dy, &ids(64), None, &dtable)?;
    Ok(vec![ops::embed(&table, &ids(64))?, dtable])
}

fn rms_norm(device: &Device, heads: usize, width: usize, activation: Option<Activation>) -> Result<Vec<Tensor>> {
    let (mut random, cols) = (Random::new(device), heads * padded(width));
    let (x, other, dy) = (random.bf16(TOKENS, cols)?, random.bf16(TOKENS, cols)?, random.bf16(TOKENS, cols)?);
    let weight = random.f32(1, padded(width), |x| x)?;
    let gate = activation.map(|activation| ops::Gate { z: &other, activation });
    let norm = ops::RmsNorm { weight: &weight, width, eps: 1e-6, gate };
    let (x, y) = if gate.is_some() { (x.clone(), norm.forward(&x)?) } else { norm.add_forward(&x, &other)? };
    let (dx, dz, dweight) = (x.empty_like()?, gate.map(|_| x.empty_like()).transpose()?, gradient_of(&weight)?);
    let bypass = gate.is_none().then_some(&other);
    norm.backward(&x, &ops::NormGrads { dy: &dy, bypass, dx: &dx, dz: dz.as_ref(), dweight: &dweight })?;
    Ok([y, dx, dweight].into_iter().chain(dz).collect())
}

fn swiglu(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let (gate, up, dy) = (random.bf16(TOKENS, 48)?, random.bf16(TOKENS, 48)?, random.bf16(TOKENS, 48)?);
    let (op, dgate, dup) = (ops::SwiGlu { gate: &gate, up: &up }, dy.empty_like()?, dy.empty_like()?);
    op.backward(&dy, &dgate, &dup)?;
    Ok(vec![op.forward()?, dgate, dup])
}

fn causal_conv(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let (x, dy, weight) = (random.bf16(TOKENS, 48)?, random.bf16(TOKENS, 48)?, random.f32(48, 4, |x| x)?);
    let (dx, dweight) = (x.empty_like()?, gradient_of(&weight)?);
    let conv = ops::CausalConv { weight: Some(&weight), sequences: &sequences(device)? };
    conv.backward(&x, &dy, &dx, Some(&dweight))?;
    Ok(vec![conv.forward(&x)?, dx, dweight])
}

fn gates(device: &Device) -> Result<Vec<Tensor>> {
    let (mut random, heads) = (Random::new(device), 6);
    let (x, upstream) = (random.bf16(TOKENS, padded(heads))?, random.f32(TOKENS, heads, |x| x)?);
    let (a_log, dt_bias) = (random.f32(1, heads, |x| x)?, random.f32(1, heads, |x| x)?);
    let (da, db, da_log, ddt_bias) = (x.empty_like()?, x.empty_like()?, gradient_of(&a_log)?, gradient_of(&dt_bias)?);
    let decay = ops::Decay { a_log: &a_log, dt_bias: &dt_bias, lower_bound: None };
    let beta = ops::Beta { heads, max: 2.0 };
    decay.backward(&x, &upstream, &ops::DecayGrads { da: &da, da_log: &da_log, ddt_bias: &ddt_bias })?;
    beta.backward(&x, &upstream, &db)?;
    Ok(vec![decay.forward(&x)?, beta.forward(&x)?, da, db, da_log, ddt_bias])
}

fn delta_rule(device: &Device, per_channel: bool, beta_above_one: bool) -> Result<Vec<Tensor>> {
    let rule = DeltaRule { key_heads: 1, value_heads: 2, key_dim: 32, value_dim: 64, beta_above_one };
    let (mut random, sequences) = (Random::new(device), sequences(device)?);
    let inputs = random.delta_inputs(&rule, TOKENS, per_channel)?;
    let (o, saved) = rule.forward(&inputs, &sequences)?;
    let grads = inputs.empty_like()?;
    rule.backward(&inputs, &sequences, &saved, &random.bf16(TOKENS, o.width())?, &grads)?;
    let DeltaInputs { q, k, v, g, beta } = grads;
    Ok(vec![o, q, k, v, g, beta])
}

fn cross_entropy(device: &Device) -> Result<Vec<Tensor>> {
    let vocab = 1000;
    let (logits, total) = (Random::new(device).bf16(TOKENS, padded(vocab))?, Tensor::zeros(device, DType::F32, 1, 1)?);
    let targets = Tensor::from_i32(device, &ids(vocab))?;
    ops::CrossEntropy { vocab, gradient_scale: Some(0.5) }.run(&logits, &targets, &total)?;
    Ok(vec![logits, total])
}

fn adamw(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let (grad, master) = (random.f32(1, 4096, |x| x)?, random.f32(1, 4096, |x| x)?);
    let (first, second, weights) = (gradient_of(&grad)?, gradient_of(&grad)?, random.bf16(1, 4096)?);
    let norm_squared = Tensor::zeros(device, DType::F32, 1, 1)?;
    ops::add_sum_of_squares(&grad, &norm_squared)?;
    let adamw = ops::AdamW { lr: 0.5, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1, clip: 1.0, step: 1 };
    let state = ops::Moments { master: &master, first: &first, second: &second };
    adamw.update(&grad, &norm_squared, &state, Some(&weights))?;
    Ok(vec![norm_squared, master, first, second, weights])
}
