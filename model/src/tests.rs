//! Whole steps through the public API. Parity with the models' own libraries is tested through the binary.

mod autograd;
mod costs;
mod expert_parallel;
mod experts;
mod groups;
mod layouts;
mod memory;
mod muon;
mod precision;
mod rank;
mod rounded_experts;
mod sublayers;
mod tensor_overlap;

use primus_rt_collectives::{Mesh, run_threads, run_threads_strict};
use primus_rt_kernels::{DType, Device, Tensor};
use serde_json::{Value, json};

use self::rank::*;
use crate::*;

const STATES: [State; 3] = [State::Weights, AdamW::STATES[0], AdamW::STATES[1]];

fn model(sizes: Value) -> Model {
    Model::new(&serde_json::from_value::<Sizes>(sizes).unwrap().spec(19).unwrap()).unwrap()
}

/// Every mixer, with padding in every dimension and with options that no fixture has.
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

#[test]
fn every_gradient_is_the_slope_of_the_loss() -> Result<()> {
    check_slopes(&hybrid())
}

/// Compares each parameter's gradient with a finite difference of the loss.
fn check_slopes(model: &Model) -> Result<()> {
    let mut rank = Rank::on_cpu(model, &Mesh::single(), DType::F32)?;
    rank.pass(0..1, true)?;
    let weights = assemble(rank.state(State::Weights)?);
    let gradients = assemble(rank.gradients()?);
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
    assert_close(&assemble(whole.gradients()?), &assemble(halves.gradients()?), 1e-3);
    assert!((whole.loss.to_f32()?[0] / halves.loss.to_f32()?[0] - 1.0).abs() < 1e-5);
    Ok(())
}

#[test]
fn ranks_start_alike_and_sum_their_gradients_even_if_one_makes_none() -> Result<()> {
    let model = hybrid();
    let mut alone = Rank::on_cpu(&model, &Mesh::single(), DType::F32)?;
    alone.pass(0..4, true)?;
    let ranks = run_threads(5, |mesh| {
        let mut rank = Rank::on_cpu(&model, &mesh, DType::F32)?;
        let index = mesh.world().rank();
        if index < 4 {
            rank.pass(index..index + 1, true)?;
        } else {
            rank.evaluate(0..1)?;
        }
        Ok((rank.gradients()?, rank.state(State::Weights)?))
    });
    let (gradients, weights): (Vec<_>, Vec<_>) = ranks.unwrap().into_iter().unzip();
    assert_eq!(assemble(weights.concat()), assemble(alone.state(State::Weights)?));
    assert_close(&assemble(gradients.concat()), &assemble(alone.gradients()?), 1e-4);
    Ok(())
}

#[test]
fn parameters_that_get_no_gradient_stall_nothing() {
    let model = hybrid();
    let gradients = |skipping: &[usize], overlap: bool| {
        let pieces = run_threads_strict(2, |mesh| {
            let mesh = if overlap { mesh.clone() } else { mesh.without_overlap() };
            let index = mesh.world().rank();
            let mut rank = Rank::on_cpu(&model, &mesh, DType::F32)?;
            let stage = &mut rank.stage;
            let goal = || Goal::Train { loss: &rank.loss, step_targets: 1 };
            with_batch(&[10], index..index + 1, |batch| {
                let (middle, early) = stage.forward(0..3, batch, None, goal())?;
                let (_, late) = stage.forward(3..7, batch, middle, goal())?;
                let d_middle = stage.backward(late, None, true)?;
                if skipping.contains(&index) { Ok(None) } else { stage.backward(early, d_middle, true) }
            })?;
            Ok(rank.gradients()?)
        });
        assemble(pieces.unwrap().concat())
    };
    for skipping in [&[0, 1][..], &[1]] {
        let got = gradients(skipping, true);
        assert!(got == gradients(skipping, false), "{skipping:?}");
        assert_eq!(norm(got["model.layers.0.mlp.up_proj.weight"].clone()) == 0.0, skipping.len() == 2);
    }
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
                assert!(pieces.iter().map(|(region, _)| region).eq(&rank.stage.shards.regions()));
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
        let mut evaluating =
            Rank::new(&model, &Device::cpu(), &Mesh::single(), StageOptions::new(precision, Purpose::Evaluate))?;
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
    let stage = &mut Rank::on_cpu(&model, &Mesh::single(), DType::F32)?.stage;
    let (tokens, positions): (Vec<i32>, Vec<i32>) = (0..30).map(|i| (i * i % 19, i)).unzip();
    let batch = MicroBatch { seq_len: 30, tokens: &tokens, targets: &tokens, positions: &positions };
    let mut activations = Vec::new();
    let _ = stage.forward(0..model.units(), &batch, None, Goal::Observe(&mut activations))?;
    let names: Vec<_> = activations.iter().map(|(region, _)| &*region.name).collect();
    assert_eq!(names, ["embedding", "block.0", "block.1", "block.2", "block.3", "block.4", "logits"]);
    assert!(activations.iter().all(|(region, values)| region.elements() == values.len()));

    let mut decoder = Decoder::new(30);
    for piece in [0..2, 2..3, 3..4, 4..23, 23..24, 24..30] {
        let want = &activations[6].1[19 * (piece.end - 1)..19 * piece.end];
        let got = decoder.feed(stage, &tokens[piece.clone()])?;
        assert!(got.len() == 19 && norm(got.iter().zip(want).map(|(a, b)| a - b)) < 1e-4, "{piece:?}");
    }
    assert!(matches!(decoder.feed(stage, &[1]), Err(Error::Misuse(_))));
    Ok(())
}
