//! Tests of what must hold for every op that works token by token or sequence by sequence.

use super::report::Report;
use super::{Grid, Random, Tolerance, positions};
use crate::check::head::Head;
use crate::gemm::Gemm;
use crate::ops::{
    self, Activation, CausalConv, CrossEntropy, Decay, DecayGrads, DeltaInputs, DeltaRule, MlpActivation,
};
use crate::ops::{
    Activate, Attention, AttentionInputs, ConvGrads, Gate, Norm, NormGrads, Recurrence, Rope, Sequences, Span,
};
use crate::quantize::Output;
use crate::{DType, Device, Result, Tensor};

const HEAD_DIM: usize = 128;

#[test]
fn a_sequence_does_not_depend_on_the_others() -> Result<()> {
    last_sequence_equals_it_alone(&Device::cpu(), 3, 70, 2)
}

/// The last sequence starts at element 2³¹.
#[test]
#[ignore = "needs a GPU with 80 GB"]
fn gpu_huge_tensors_have_64_bit_offsets() -> Result<()> {
    last_sequence_equals_it_alone(&Device::gpu(0)?, 257, 1024, 64)
}

#[test]
fn nan_is_passed_on() -> Result<()> {
    nan_reaches_every_result(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_nan_is_passed_on() -> Result<()> {
    nan_reaches_every_result(&Device::gpu(0)?)
}

super::waves::on_wide_waves!(nan_reaches_every_result);

fn last_sequence_equals_it_alone(device: &Device, count: usize, length: usize, heads: usize) -> Result<()> {
    let mut random = Random::default();
    let mut sequence = || random_tensor(&mut random, device, DType::Bf16, [length, heads * HEAD_DIM]);
    let other = sequence()?;
    let last = sequence()?;
    let batch = Tensor::empty(device, DType::Bf16, count * length, last.width())?;
    for index in 0..count {
        ops::copy(if index + 1 < count { &other } else { &last }, &batch.rows(index * length..(index + 1) * length)?)?;
    }
    let mut report = Report::default();
    for ((name, got), (_, want)) in Run::all(&batch, length)?.iter().zip(&Run::all(&last, length)?) {
        report.compare(name, got, want, Tolerance::relative(5e-3));
    }
    println!("{}", report.errors.join(", "));
    assert!(report.failures.is_empty(), "{}", report.failures.join("\n"));
    Ok(())
}

fn nan_reaches_every_result(device: &Device) -> Result<()> {
    let x = random_tensor(&mut Random::default(), device, DType::Bf16, [70, 2 * HEAD_DIM])?;
    x.rows(3..4)?.columns(1..2)?.write_f32(&[f32::NAN])?;
    let mut finite = Run::all(&x, x.height())?;
    finite.retain(|(_, values)| !values.iter().flatten().any(|value| value.is_nan()));
    assert!(finite.is_empty(), "no NaN in {:?}", finite.iter().map(|(name, _)| name).collect::<Vec<_>>());
    Ok(())
}

fn random_tensor(random: &mut Random, device: &Device, dtype: DType, [rows, cols]: [usize; 2]) -> Result<Tensor> {
    let values: Vec<f32> = (0..rows * cols).map(|_| random.uniform(&(-1.0..1.0)) as f32).collect();
    Tensor::from_f32(device, dtype, rows, cols, &values)
}

/// Runs ops with one tensor for all their inputs, which saves memory, and keeps the last sequence of each result.
struct Run<'a> {
    x: &'a Tensor,
    sequences: Sequences,
    results: Vec<(String, Grid)>,
}

impl<'a> Run<'a> {
    fn all(x: &'a Tensor, length: usize) -> Result<Vec<(String, Grid)>> {
        let sequences = Sequences::new(x.device(), length, &positions(&vec![length; x.height() / length]))?;
        let mut run = Self { x, sequences, results: Vec::new() };
        let grads = [x.empty_like()?, x.empty_like()?, x.empty_like()?];
        run.mlp(&grads)?;
        run.conv_and_norm(&grads)?;
        run.attention(&grads)?;
        run.around_mixers()?;
        run.loss(&grads[0])?;
        run.delta_rule("GDN", x.width() / HEAD_DIM, &grads)?;
        run.delta_rule("KDA", x.width(), &grads)?;
        Ok(run.results)
    }

    fn mlp(&mut self, [first, second, _]: &[Tensor; 3]) -> Result<()> {
        let x = self.x;
        let weight = self.random(DType::Bf16, [self.x.width(); 2])?;
        self.keep("linear", &[("y", &Gemm::forward(x, &weight).compute(DType::Bf16)?)])?;
        Gemm::input_grad(x, &weight).store(first)?;
        self.keep("linear", &[("dx", first)])?;
        let swiglu = Activate { activation: Activation::Silu, z: x, factor: Some(x) };
        swiglu.backward(x, first, Some(second))?;
        self.keep("swiglu", &[("y", &swiglu.forward()?), ("dgate", first), ("dup", second)])?;
        let (z, y) = Gemm::forward(x, &weight).activate(None, MlpActivation::SWIGLU, None)?;
        let y = y.into_plain()?;
        self.keep("linear_swiglu", &[("z", &z), ("y", &y)])?;
        drop((z, y));
        let down = weight.columns(0..x.width() / 2)?;
        let dz = Gemm::input_grad(x, &down).activation_grad(MlpActivation::SWIGLU, x.clone(), None)?;
        self.keep("swiglu_input_grad", &[("dz", &dz.into_plain()?)])
    }

    fn conv_and_norm(&mut self, [dx, dz, _]: &[Tensor; 3]) -> Result<()> {
        let x = self.x;
        let weight = self.random(DType::F32, [self.x.width(), 4])?;
        let conv = CausalConv {
            weight: Some(&weight),
            bias: None,
            sequences: &self.sequences.clone(),
            history: None,
            gate: None,
        };
        conv.backward(
            x,
            x,
            &ConvGrads {
                dx: &Output::of(dx),
                dhistory: None,
                dweight: Some(&weight.empty_like()?),
                dbias: None,
                dgate: None,
            },
        )?;
        self.keep("conv", &[("y", &conv.forward(x)?), ("dx", dx)])?;

        let weight = self.random(DType::F32, [1, HEAD_DIM])?;
        let gate = Gate { z: x, activation: Activation::Silu, before_norm: false };
        let norm = Norm {
            factor: 1.0,
            weight: &weight,
            weight_offset: 0.0,
            bias: None,
            stored: HEAD_DIM,
            width: HEAD_DIM,
            eps: 1e-6,
            gate: Some(gate),
        };
        norm.backward(
            x,
            &NormGrads {
                dy: x,
                bypass: None,
                dx: &Output::of(dx),
                dz: Some(&Output::of(dz)),
                dweight: &weight.empty_like()?,
                dbias: None,
            },
        )?;
        self.keep("norm", &[("y", &norm.forward(x)?), ("dx", dx), ("dz", dz)])
    }

    fn attention(&mut self, [dq, dk, dv]: &[Tensor; 3]) -> Result<()> {
        let x = self.x;
        let heads = self.x.width() / HEAD_DIM;
        let op =
            Attention { heads, kv_heads: heads, key_dim: HEAD_DIM, value_dim: HEAD_DIM, scale: 0.05, window: None };
        let inputs = AttentionInputs { q: x.clone(), k: x.clone(), v: x.clone() };
        let span = Span { queries: &self.sequences, offset: 0 };
        let out = op.forward(&inputs, span)?;
        op.backward(&inputs, span, &out, x, &AttentionInputs { q: dq.clone(), k: dk.clone(), v: dv.clone() })?;
        self.keep("attention", &[("o", &out.o), ("lse", &out.lse), ("dq", dq), ("dk", dk), ("dv", dv)])
    }

    fn around_mixers(&mut self) -> Result<()> {
        let x = self.x;
        let heads = self.x.width() / HEAD_DIM;
        let frequencies = &self.random(DType::F32, [1, HEAD_DIM / 2])?;
        let sequences = &self.sequences.clone();
        let rope = Rope { frequencies, stored: HEAD_DIM, first: 0, interleaved: false, scale: 1.0, sequences };
        self.keep("rope", &[("y", &rope.forward(x)?)])?;
        let own = x.columns(0..x.width() / 2)?;
        let shared = x.columns(0..HEAD_DIM / 2)?;
        self.keep("join_heads", &[("y", &ops::JoinHeads { heads }.forward(&own, &shared)?)])
    }

    fn loss(&mut self, logits: &Tensor) -> Result<()> {
        ops::copy(self.x, logits)?;
        let loss = CrossEntropy::new(logits.width(), Some(1.0));
        let total = self.random(DType::F32, [1, 1])?;
        let targets = Tensor::from_i32(logits.device(), &vec![5; logits.height()])?;
        loss.run(logits, &targets, &total)?;
        self.keep("cross_entropy", &[("dlogits", logits)])?;
        let [weight, dweight] = [DType::Bf16, DType::F32].map(|dtype| self.random(dtype, [logits.width(); 2]));
        Head { x: self.x, weight: &weight?, dx: logits, dweight: &dweight? }.cross_entropy(loss, &targets, &total)?;
        self.keep("head", &[("dx", logits)])
    }

    fn delta_rule(&mut self, op: &str, gates: usize, [dq, dk, dv]: &[Tensor; 3]) -> Result<()> {
        let x = self.x;
        let heads = self.x.width() / HEAD_DIM;
        let a = x.columns(0..crate::padded(gates))?;
        let da = dq.columns(0..crate::padded(gates))?;
        let a_log = Tensor::from_f32(x.device(), DType::F32, 1, heads, &vec![-3.0; heads])?;
        let decay = Decay { a_log: &a_log, dt_bias: &self.random(DType::F32, [1, gates])?, lower_bound: None };
        let beta = ops::Beta { heads, max: 1.0 }.forward(&x.columns(0..crate::padded(heads))?)?;
        let inputs = DeltaInputs { q: x.clone(), k: x.clone(), v: x.clone(), g: decay.forward(&a)?, beta, skip: None };

        let rule = DeltaRule {
            key_heads: heads,
            value_heads: heads,
            key_dim: HEAD_DIM,
            value_dim: HEAD_DIM,
            recurrence: Recurrence::Delta,
        };
        let (o, saved) = rule.forward(&inputs, &self.sequences)?;
        self.keep(op, &[("g", &inputs.g), ("beta", &inputs.beta), ("o", &o)])?;
        drop(o);
        let g = inputs.g.empty_like()?;
        let beta = inputs.beta.empty_like()?;
        let grads = DeltaInputs { q: dq.clone(), k: dk.clone(), v: dv.clone(), g, beta, skip: None };
        rule.backward(&inputs, &self.sequences, &saved, x, &grads)?;
        self.keep(op, &[("dq", dq), ("dk", dk), ("dv", dv), ("dg", &grads.g), ("dbeta", &grads.beta)])?;

        let da_log = &a_log.empty_like()?;
        let ddt_bias = &decay.dt_bias.empty_like()?;
        decay.backward(&a, &grads.g, &DecayGrads { da: &da, da_log, ddt_bias })?;
        self.keep(op, &[("da", &da)])
    }

    fn random(&self, dtype: DType, shape: [usize; 2]) -> Result<Tensor> {
        random_tensor(&mut Random::default(), self.x.device(), dtype, shape)
    }

    fn keep(&mut self, op: &str, results: &[(&str, &Tensor)]) -> Result<()> {
        for (name, tensor) in results {
            let last = tensor.rows(tensor.height() - self.sequences.length()..tensor.height())?.to_f32()?;
            let rows = last.chunks(tensor.width()).map(|row| row.iter().map(|&value| value.into()).collect());
            self.results.push((format!("{op} {name}"), rows.collect()));
        }
        Ok(())
    }
}
