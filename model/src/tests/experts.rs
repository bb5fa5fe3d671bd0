//! Mixtures of experts, in strict mode.

use primus_rt_collectives::Axis;

use super::layouts::{Setting, check_balanced, setting};
use super::*;

const DOCUMENTS: &[usize] = &[20, 1, 8];
const BOTH: Balancing = Balancing { sequence_weight: 20.0, bias_update: 0.01 };
pub(super) const BIAS: &str = "model.layers.0.mlp.gate.e_score_correction_bias";

pub(super) fn with_experts(layers: usize, moe: Value) -> Model {
    model(json!({
        "hidden_size": 20, "layers": layers, "mlp_size": 9, "init_std": 0.2, "norm_eps": 0.01, "learned_positions": 70,
        "pattern": ["attention"], "attention": {"heads": 12, "head_dim": 2}, "moe": moe,
    }))
}

/// A model with sigmoid routers and a dense first layer, as DeepSeek-V3 has.
pub(super) fn sigmoid() -> Model {
    let moe = json!({
        "experts": 12, "top_k": 3, "router": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5, "shared_size": 7,
        "dense_layers": 1,
    });
    with_experts(3, moe)
}

fn softmax() -> Model {
    with_experts(2, json!({"experts": 4, "size": 17, "shared_size": 5, "shared_gate": true}))
}

/// Four experts behind a sigmoid router, whose `bias` is given.
fn skewed(setting: Setting, world: &Mesh, bias: [f32; 4]) -> Result<(Rank, Mesh)> {
    let model = with_experts(1, json!({"experts": 4, "top_k": 1, "router": "sigmoid"}));
    let mut start = assemble(Rank::on_cpu(&model, &Mesh::single(), DType::F32)?.state(State::Weights)?);
    start.insert(BIAS.into(), bias.into());
    let (mut rank, mesh) = Setting { documents: DOCUMENTS, ..setting }.rank(&model, &Device::cpu(), world)?;
    rank.load(State::Weights, &start).map(|()| (rank, mesh))
}

#[test]
fn balanced_experts_match_in_every_layout() {
    let layouts = [
        "tp=2",
        "ring=2",
        "tp=3 ulysses=2",
        "dp=2 ep=2",
        "dp=4 ep=4 zero=3",
        "dp=4 ep=2 zero=2",
        "dp=4 ep=2 replicas=2 zero=3",
        "ring=2 ulysses=2 ep=2 tp=2 zero=3",
        "pp=2 tp=2 dp=2 ring=2 ep=4",
        "pp=3 dp=2 zero=3",
        "dp=4 ep=4 ranks_per_node=2",
        "dp=4 ep=4 tp=2 ranks_per_node=3 zero=3",
    ];
    for model in [sigmoid(), softmax()] {
        check_balanced(&model, DOCUMENTS, BOTH, &layouts);
    }
    check_balanced(&sigmoid(), &[3, 1], BOTH, &["ring=3 ep=3 tp=2", "dp=2 ring=3 ep=6 ranks_per_node=4"]);
    check_balanced(&with_experts(2, json!({"every": 2})), DOCUMENTS, Balancing::default(), &["dp=2 ep=2 tp=2"]);
}

/// The fixtures check the second order against transformers, and every other test here runs the first.
#[test]
fn weighing_activations_as_gpus_do_gives_the_gradients_of_weighing_outputs() -> Result<()> {
    for model in [sigmoid(), softmax()] {
        let gradients = |weighs_outputs, recompute| -> Result<_> {
            crate::nn::F32_WEIGHS_OUTPUTS.set(weighs_outputs);
            let (mut rank, _) = Setting { recompute, ..setting("") }.rank(&model, &Device::cpu(), &Mesh::single())?;
            rank.pass(0..2, true)?;
            rank.gradients().map(assemble)
        };
        let got = gradients(false, Recompute::None)?;
        let want = gradients(true, Recompute::None)?;
        assert_close(&got, &want, 1e-5);
        assert!(got != want && gradients(true, Recompute::Full)? == want);
    }
    Ok(())
}

#[test]
fn recompute_overlap_and_late_weight_gradients_change_no_bit_and_no_count() {
    for (model, layout, fp8) in [
        (sigmoid(), "", None),
        (softmax(), "tp=2 dp=2 ep=2 pp=2 zero=3", None),
        (sigmoid(), "dp=4 ep=4 ranks_per_node=3", Some(Fp8Recipe::Delayed)),
        (softmax(), "dp=4 ep=2 zero=3", Some(Fp8Recipe::Mx)),
    ] {
        let plain = Setting { precision: DType::Bf16, fp8, documents: DOCUMENTS, balancing: BOTH, ..setting(layout) };
        let want = plain.train(&model);
        for (recompute, postpones) in [(Recompute::Selective, true), (Recompute::Full, false), (Recompute::Full, true)]
        {
            let changed = Setting { recompute, postpones, overlap: !postpones, ..plain };
            assert!(changed.train(&model) == want, "{changed:?}");
        }
    }
}

#[test]
fn the_balancing_loss_of_even_scores_is_its_weight_and_changes_the_routers_gradient() -> Result<()> {
    let model = softmax();
    let router = "model.layers.1.mlp.gate.weight";
    let step = |sequence_weight| -> Result<_> {
        let balancing = Balancing { sequence_weight, bias_update: 0.0 };
        let (mut rank, _) = Setting { balancing, ..setting("") }.rank(&model, &Device::cpu(), &Mesh::single())?;
        let mut weights = assemble(rank.state(State::Weights)?);
        weights.iter_mut().filter(|(name, _)| name.ends_with("mlp.gate.weight")).for_each(|(_, gate)| gate.fill(0.0));
        rank.load(State::Weights, &weights)?;
        rank.pass(0..3, true)?;
        let grad_norm = rank.stage.reduce_gradients()?;
        let gradients = assemble(rank.state(State::Gradient)?);
        rank.apply(1, &grad_norm)?;
        Ok((rank.end.experts.unwrap(), rank.loss.to_f32()?, gradients[router].clone()))
    };
    let off = step(0.0)?;
    let on = step(0.5)?;
    // Ties go to the first two of four experts, in both layers.
    assert_eq!((off.0.busiest, off.0.idle, off.0.aux_loss), (2.0, 4, None));
    assert!((on.0.aux_loss.unwrap() - 0.5 * 3.0 * 2.0).abs() < 1e-5, "{:?}", on.0);
    assert!(on.1 == off.1 && on.2 != off.2);
    Ok(())
}

#[test]
fn either_kind_of_balancing_evens_out_a_skewed_router() -> Result<()> {
    let loads = |sequence_weight, bias_update| -> Result<_> {
        let balancing = Balancing { sequence_weight, bias_update };
        let (mut rank, _) = skewed(Setting { balancing, ..setting("") }, &Mesh::single(), [0.5, 0.0, 0.0, 0.0])?;
        let step = |step: usize| {
            rank.pass(4 * step..4 * step + 4, true)?;
            rank.update(step as u64 + 1).map(|_| rank.end.experts.unwrap().busiest)
        };
        let loads = (0..80).map(step).collect::<Result<Vec<_>>>()?;
        Ok([loads[0], loads[70..].iter().sum::<f64>() / 10.0])
    };
    let [neither, by_loss, by_bias] = [loads(0.0, 0.0)?, loads(20.0, 0.0)?, loads(0.0, 0.01)?];
    println!("first and last loads: {neither:?} without balancing, {by_loss:?} by the loss, {by_bias:?} by the bias");
    assert!(neither.iter().all(|&load| load > 2.5) && by_loss[1] < 1.5 && by_bias[1] < 1.5);
    Ok(())
}

#[test]
fn only_the_training_passes_of_an_applied_step_move_the_bias() -> Result<()> {
    let balancing = Balancing { sequence_weight: 0.0, bias_update: 0.25 };
    let (mut rank, _) = skewed(Setting { balancing, ..setting("") }, &Mesh::single(), [9.0, 0.0, 0.0, 0.0])?;
    let bias = |rank: &Rank| rank.state(State::Weights).map(|pieces| assemble(pieces)[BIAS].clone());
    rank.pass(0..1, true)?;
    let grad_norm = rank.stage.reduce_gradients()?;
    grad_norm.squared().write_f32(&[f32::NAN])?;
    rank.apply(1, &grad_norm)?;
    rank.evaluate(0..1)?;
    rank.update(1)?;
    assert_eq!((bias(&rank)?, rank.end.experts.unwrap().idle), (vec![9.0, 0.0, 0.0, 0.0], 4));
    rank.train(2..3)?;
    assert_eq!(bias(&rank)?, [8.75, 0.25, 0.25, 0.25]);
    Ok(())
}

#[test]
fn an_expert_or_a_rank_without_tokens_has_zero_gradients_right_after_a_balanced_step() {
    let modes = [None, Some(Fp8Recipe::Delayed), Some(Fp8Recipe::Mx)];
    for (layout, fp8) in ["", "dp=2 ep=2"].map(|layout| modes.map(|fp8| (layout, fp8))).concat() {
        let setting = Setting { precision: DType::Bf16, fp8, ..setting(layout) };
        let pieces = run_threads_strict(setting.ranks(), |world| {
            let (mut rank, _) = skewed(setting, &world, [0.0; 4])?;
            rank.train(1..2)?;
            assert_eq!(rank.end.experts.unwrap().idle, 0);
            let mut weights = assemble(skewed(self::setting(""), &Mesh::single(), [0.0; 4])?.0.state(State::Weights)?);
            weights.insert(BIAS.into(), vec![9.0, 0.0, 0.0, 0.0]);
            rank.load(State::Weights, &weights)?;
            rank.pass(0..2, true)?;
            Ok(rank.gradients()?)
        });
        for (name, gradient) in assemble(pieces.unwrap().concat()).into_iter().filter(|t| t.0.contains(".experts.")) {
            assert_eq!(norm(gradient) > 0.0, name.contains(".experts.0."), "{name} under {setting:?}");
        }
    }
}

#[test]
fn ranks_with_different_experts_add_their_squared_norms() {
    let model = softmax();
    let setting = setting("dp=2 ep=2");
    let ranks = run_threads_strict(2, |world| {
        let (mut rank, mesh) = setting.rank(&model, &Device::cpu(), &world)?;
        let index = mesh.group(Axis::Ep).rank();
        rank.pass(index..index + 1, true)?;
        Ok((rank.stage.reduce_gradients()?.squared().to_f32()?[0].sqrt(), rank.state(State::Gradient)?))
    });
    let (norms, pieces): (Vec<_>, Vec<_>) = ranks.unwrap().into_iter().unzip();
    let holds = |rank: usize, expert: &str| pieces[rank].iter().any(|(region, _)| region.name.contains(expert));
    assert!(holds(0, "experts.1.") && !holds(0, "experts.2.") && holds(1, "experts.2.") && !holds(1, "experts.1."));
    let want = norm(assemble(pieces.concat()).into_values().flatten());
    assert!(norms[0] == norms[1] && (norms[0] / want - 1.0).abs() < 1e-5, "{norms:?} against {want}");
}

#[test]
fn costs_count_only_the_experts_that_a_token_meets() {
    let cost = |experts, top_k| with_experts(1, json!({"experts": experts, "top_k": top_k})).unit_costs(8)[1];
    assert_eq!([cost(8, 3) - cost(8, 2), cost(9, 2) - cost(8, 2)], [3.0 * 9.0 * 20.0, 20.0]);
}

#[test]
fn a_dry_run_holds_a_share_of_the_experts_and_leaves_room_for_a_skew() -> Result<()> {
    let model = model(json!({"hidden_size": 1024, "layers": 2, "moe": {"experts": 64, "top_k": 8, "size": 512}}));
    let bytes = |layout| -> Result<_> {
        let device = Device::meta();
        let setting = Setting { precision: DType::Bf16, documents: &[8192], ..setting(layout) };
        let (mut rank, _) = setting.rank(&model, &device, &Mesh::meta(8, 3)?)?;
        let state = device.peak_memory();
        rank.train(1..2)?;
        Ok([state, device.peak_memory() - state])
    };
    let whole = bytes("dp=8")?;
    let cut = bytes("dp=8 ep=8")?;
    assert!(2 * cut[0] < whole[0] && 4 * cut[1] > 5 * whole[1], "{cut:?} against {whole:?}");
    Ok(())
}
