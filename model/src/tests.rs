//! Whole steps through the public API. Parity with FLA is tested through the binary.

mod memory;

use std::collections::BTreeMap;
use std::ops::Range;

use primus_rt_collectives::{Mesh, run_threads};
use primus_rt_kernels::ops::AdamW;
use primus_rt_kernels::{DType, Device, Tensor};
use serde_json::{Value, json};

use crate::*;

type Pieces = Vec<(Region, Vec<f32>)>;
type Tensors = BTreeMap<String, Vec<f32>>;

const SEQ_LEN: usize = 10;
const STATES: [State; 3] = [State::Weights, State::FirstMoment, State::SecondMoment];

fn model(sizes: Value) -> Model {
    Model::new(&serde_json::from_value::<Sizes>(sizes).unwrap().spec(19).unwrap()).unwrap()
}

/// Every mixer, with padding on every axis and with options that no fixture has.
fn hybrid() -> Model {
    model(json!({
        "hidden_size": 10, "layers": 5, "mlp_size": 7, "init_std": 0.3, "norm_eps": 0.01,
        "pattern": ["gdn", "mla", "kda", "mamba2", "attention"], "learned_positions": 30,
        "gdn": {"key_heads": 1, "value_heads": 3, "key_dim": 5, "value_dim": 3, "conv_size": 1},
        "kda": {"key_heads": 2, "key_dim": 3, "value_dim": 4, "output_gate": "none"},
        "mla": {"heads": 3, "q_rank": 6, "kv_rank": 5, "plain_dim": 3, "rope_dim": 4, "value_dim": 5},
        "mamba2": {"heads": 4, "head_dim": 3, "state_size": 5, "groups": 2},
        "attention": {
            "heads": 2, "kv_heads": 1, "head_dim": 7, "window": 4, "rope_dim": 4, "rope_interleaved": true,
            "qk_norm": "head", "output_gate": true, "norm_after": true,
        },
    }))
}

struct Rank<'a> {
    model: &'a Model,
    shards: Shards,
    loss: Tensor,
}

impl<'a> Rank<'a> {
    fn new(model: &'a Model, device: &Device, mesh: &Mesh, precision: DType, purpose: Purpose) -> Result<Self> {
        let mut shards = Shards::new(model, device, mesh, precision, purpose)?;
        shards.initialize(1)?;
        Ok(Self { model, shards, loss: Tensor::zeros(device, DType::F32, 1, 1)? })
    }

    fn on_cpu(model: &'a Model, mesh: &Mesh, precision: DType) -> Result<Self> {
        Self::new(model, &Device::cpu(), mesh, precision, Purpose::Train)
    }

    /// Runs these sequences of an endless made-up corpus, forward and backward.
    fn pass(&mut self, sequences: Range<usize>, last: bool) -> Result<()> {
        with_batch(sequences, |batch| self.model.forward(&mut self.shards, batch, &self.loss, 1))?
            .backward(&mut self.shards, last)
    }

    fn evaluate(&mut self, sequences: Range<usize>) -> Result<f32> {
        self.loss.zero()?;
        with_batch(sequences, |batch| self.model.evaluate(&mut self.shards, batch, &self.loss))?;
        Ok(self.loss.to_f32()?[0])
    }

    fn update(&mut self, step: u64) -> Result<()> {
        let norm_squared = self.shards.finish_gradients()?;
        let adamw = AdamW { lr: 0.01, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1, clip: 1.0, step };
        self.shards.update(&adamw, &norm_squared)
    }

    fn train(&mut self, steps: Range<u64>) -> Result<()> {
        steps.into_iter().try_for_each(|step| self.pass(0..2, true).and_then(|()| self.update(step)))
    }

    fn gradients(&mut self) -> Result<Tensors> {
        self.shards.finish_gradients()?;
        Ok(assemble(self.by_block(Shards::whole_gradients)?))
    }

    fn state(&mut self, state: State) -> Result<Pieces> {
        self.by_block(|shards, block| shards.read(block, state))
    }

    fn by_block(&mut self, pieces: impl Fn(&mut Shards, usize) -> Result<Pieces>) -> Result<Pieces> {
        Ok((0..self.shards.blocks()).map(|block| pieces(&mut self.shards, block)).collect::<Result<Vec<_>>>()?.concat())
    }

    fn load(&mut self, state: State, tensors: &Tensors) -> Result<()> {
        self.shards.load(state, |region| Ok(indices(region).map(|index| tensors[&region.name][index]).collect()))
    }
}

/// Each sequence holds documents of 7 and 3 tokens.
fn with_batch<T>(sequences: Range<usize>, run: impl FnOnce(&MicroBatch) -> T) -> T {
    let per_token = |value: fn(usize) -> i32| (sequences.start * SEQ_LEN..sequences.end * SEQ_LEN).map(value).collect();
    let [tokens, targets, positions]: [Vec<i32>; 3] = [
        per_token(|i| (i * i % 19) as i32),
        per_token(|i| if i % SEQ_LEN == 6 { -1 } else { ((i + 1).pow(2) % 19) as i32 }),
        per_token(|i| (i % SEQ_LEN % 7) as i32),
    ];
    run(&MicroBatch { seq_len: SEQ_LEN, tokens: &tokens, targets: &targets, positions: &positions })
}

fn indices(region: &Region) -> impl Iterator<Item = usize> {
    let width = region.shape[region.shape.len() - 1];
    region.rows.clone().flat_map(move |row| region.columns.clone().map(move |column| row * width + column))
}

/// Whole tensors, of which every element must be in exactly one piece.
fn assemble(pieces: Pieces) -> Tensors {
    let mut tensors = Tensors::new();
    for (region, values) in pieces {
        let tensor = tensors.entry(region.name.clone()).or_insert(vec![f32::NAN; region.shape.iter().product()]);
        for (index, value) in indices(&region).zip(values) {
            assert!(std::mem::replace(&mut tensor[index], value).is_nan(), "{region:?} overlaps another");
        }
    }
    assert!(tensors.values().flatten().all(|value| value.is_finite()));
    tensors
}

fn norm(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().map(|x| x * x).sum::<f32>().sqrt()
}

#[track_caller]
fn assert_close(got: &Tensors, want: &Tensors, bound: f32) {
    assert!(got.keys().eq(want.keys()));
    for (name, want) in want {
        let error = norm(got[name].iter().zip(want).map(|(a, b)| a - b)) / norm(want.iter().copied());
        assert!(error <= bound, "{name} is off by {error}");
    }
}

#[test]
fn every_gradient_is_the_slope_of_the_loss() -> Result<()> {
    let model = hybrid();
    let mut rank = Rank::on_cpu(&model, &Mesh::single(), DType::F32)?;
    rank.pass(0..1, true)?;
    let (weights, gradients) = (assemble(rank.state(State::Weights)?), rank.gradients()?);
    for (name, gradient) in &gradients {
        let slope = norm(gradient.iter().copied());
        let step = (0.005 / slope).min(0.05);
        let mut loss_at = |distance: f32| {
            let moved = weights[name].iter().zip(gradient).map(|(w, g)| w + distance * g / slope).collect();
            rank.load(State::Weights, &weights.clone().into_iter().chain([(name.clone(), moved)]).collect())?;
            rank.evaluate(0..1)
        };
        let measured = (loss_at(step)? - loss_at(-step)?) / (2.0 * step);
        assert!((measured - slope).abs() < 0.01 * slope + 1e-4, "{name}: {slope}, but the loss rises by {measured}");
    }
    Ok(())
}

#[test]
fn the_head_gives_the_same_across_its_chunks() -> Result<()> {
    let model = model(json!({"hidden_size": 8, "layers": 1, "gdn": {"key_dim": 4, "key_heads": 1}, "init_std": 0.3}));
    let [mut whole, mut halves] = [(); 2].map(|()| Rank::on_cpu(&model, &Mesh::single(), DType::F32).unwrap());
    whole.pass(0..822, true)?;
    halves.pass(0..411, false)?;
    halves.pass(411..822, true)?;
    assert_close(&whole.gradients()?, &halves.gradients()?, 1e-3);
    assert!((whole.loss.to_f32()?[0] / halves.loss.to_f32()?[0] - 1.0).abs() < 1e-5);
    Ok(())
}

#[test]
fn ranks_start_alike_and_sum_their_gradients_even_if_one_has_no_work() -> Result<()> {
    let model = hybrid();
    let mut alone = Rank::on_cpu(&model, &Mesh::single(), DType::F32)?;
    alone.pass(0..4, true)?;
    let ranks = run_threads(5, |mesh| {
        let (mut rank, index) = (Rank::on_cpu(&model, &mesh, DType::F32)?, mesh.world().rank());
        if index < 4 {
            rank.pass(index..index + 1, true)?;
        }
        Ok((rank.gradients()?, rank.state(State::Weights)?))
    });
    let (gradients, weights): (Vec<_>, Vec<_>) = ranks.unwrap().into_iter().unzip();
    assert_eq!(assemble(weights.concat()), assemble(alone.state(State::Weights)?));
    assert_close(&gradients[4], &alone.gradients()?, 1e-4);
    Ok(())
}

/// Loading zeroes the padding, so equal bits also show that training has left it zero.
#[test]
fn state_passed_through_another_layout_continues_with_the_same_bits() -> Result<()> {
    let model = hybrid();
    for precision in [DType::F32, DType::Bf16] {
        let [mut first, mut second] = [(); 2].map(|()| Rank::on_cpu(&model, &Mesh::single(), precision).unwrap());
        first.train(1..4)?;
        for state in STATES {
            let saved = assemble(first.state(state)?);
            let pieces = run_threads(3, |mesh| {
                let mut rank = Rank::on_cpu(&model, &mesh, precision)?;
                rank.load(state, &saved)?;
                let pieces = rank.state(state)?;
                assert!(pieces.iter().map(|(region, _)| region).eq(&rank.shards.regions()));
                Ok(pieces)
            });
            second.load(state, &assemble(pieces.unwrap().concat()))?;
        }
        first.train(4..6)?;
        second.train(4..6)?;
        assert_eq!(first.state(State::Weights)?, second.state(State::Weights)?, "{precision:?}");
    }
    Ok(())
}

#[test]
fn evaluation_gives_the_loss_of_training_and_needs_only_weights() -> Result<()> {
    let model = hybrid();
    for precision in [DType::F32, DType::Bf16] {
        let mut training = Rank::on_cpu(&model, &Mesh::single(), precision)?;
        training.pass(0..2, true)?;
        let mut evaluating = Rank::new(&model, &Device::cpu(), &Mesh::single(), precision, Purpose::Evaluate)?;
        assert_eq!(evaluating.evaluate(0..2)?, training.loss.to_f32()?[0]);
        assert!(matches!(evaluating.pass(0..2, true), Err(Error::Misuse(_))));
    }
    Ok(())
}

#[test]
fn a_step_out_of_order_is_an_error() -> Result<()> {
    let model = hybrid();
    let mut rank = Rank::on_cpu(&model, &Mesh::single(), DType::F32)?;
    rank.pass(0..1, true)?;
    assert!(matches!(rank.pass(1..2, true), Err(Error::Misuse(_))), "it would add to gradients that are summed");
    Ok(())
}

#[test]
fn decoding_in_pieces_gives_the_logits_of_the_whole_sequence() -> Result<()> {
    let model = hybrid();
    let shards = &mut Rank::on_cpu(&model, &Mesh::single(), DType::F32)?.shards;
    let (tokens, positions): (Vec<i32>, Vec<i32>) = (0..30).map(|i| (i * i % 19, i)).unzip();
    let batch = MicroBatch { seq_len: 30, tokens: &tokens, targets: &tokens, positions: &positions };
    let activations = model.activations(shards, &batch)?;
    let names: Vec<_> = activations.iter().map(|(region, _)| &*region.name).collect();
    assert_eq!(names, ["embedding", "block.0", "block.1", "block.2", "block.3", "block.4", "logits"]);
    assert!(activations.iter().all(|(region, values)| region.elements() == values.len()));

    let mut decoder = Decoder::new(30);
    for piece in [0..2, 2..3, 3..4, 4..23, 23..24, 24..30] {
        let want = &activations[6].1[19 * (piece.end - 1)..19 * piece.end];
        let got = decoder.feed(&model, shards, &tokens[piece.clone()])?;
        assert!(got.len() == 19 && norm(got.iter().zip(want).map(|(a, b)| a - b)) < 1e-4, "{piece:?}");
    }
    assert!(matches!(decoder.feed(&model, shards, &[1]), Err(Error::Misuse(_))));
    Ok(())
}
