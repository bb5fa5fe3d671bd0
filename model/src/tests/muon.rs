//! Muon gives the one-rank update in every layout. Parity with PyTorch is tested through the binary.

use super::experts::sigmoid;
use super::layouts::{Setting, check_varied, setting, twelve_heads};
use super::*;

const MUON: OptimizerOptions = OptimizerOptions {
    algorithm: Algorithm::Muon(Muon { momentum: 0.9, adamw: AdamW { betas: [0.9, 0.95], eps: 1e-3 } }),
    ..OPTIMIZER
};

fn with_muon(setting: Setting) -> Setting {
    Setting { optimizer: MUON, ..setting }
}

fn one_rank(model: &Model) -> Result<Rank> {
    let setting = Setting { documents: &[7, 3], ..with_muon(setting("")) };
    Ok(setting.rank(model, &Device::cpu(), &Mesh::single())?.0)
}

/// Three ranks cut these buffers inside rows, and twelve replicate the pieces of the shared heads.
#[test]
fn matrices_that_shards_and_tensor_parallelism_cut_get_the_one_rank_update() {
    let layouts = ["ring=3 zero=2", "tp=12", "dp=4 tp=3 replicas=2 zero=3", "dp=2 pp=2 tp=2"];
    check_varied(&twelve_heads(true), with_muon, &layouts);
}

#[test]
fn experts_get_the_one_rank_update() {
    let layouts = ["dp=2 ep=2", "dp=4 ep=2 replicas=2 zero=3", "dp=2 ring=3 tp=2 ep=3 zero=2", "dp=2 pp=2 ep=2"];
    check_varied(&sigmoid(), with_muon, &layouts);
}

#[test]
fn only_projections_have_momentum_and_they_have_no_other_state() -> Result<()> {
    for model in [hybrid(), sigmoid()] {
        let rank = one_rank(&model)?;
        let names = |state| rank.state(state).map(|pieces| Vec::from_iter(assemble(pieces).into_keys()));
        let is_projection = |name: &String| name.ends_with(".weight") && name.contains("_proj");
        let (projections, others): (Vec<_>, Vec<_>) = names(State::Weights)?.into_iter().partition(is_projection);
        assert_eq!(names(Muon::STATE)?, projections);
        assert_eq!(AdamW::STATES.map(|state| names(state).unwrap()), [others.clone(), others]);
    }
    Ok(())
}

/// If the gradient is `u vᵀ`, the update is a known multiple of that, but only if the matrix is taken alone.
#[test]
fn each_logical_matrix_is_orthogonalized_apart_and_scaled_by_its_unpadded_size() -> Result<()> {
    let singular_value = (0..5).fold(1.0, |x: f32, _| 3.4445 * x - 4.7750 * x.powi(3) + 2.0315 * x.powi(5));
    for model in [hybrid(), sigmoid()] {
        let mut rank = one_rank(&model)?;
        let filled = |value: fn(usize) -> f32| {
            Tensors::from_iter(model.tensors().zip(1..).map(|(t, n)| (t.name.clone(), vec![value(n); t.elements()])))
        };
        rank.load(State::Weights, &filled(|_| 0.0))?;
        let grad_norm = rank.stage.reduce_gradients()?;
        rank.load(State::Gradient, &filled(|n| n as f32))?;
        rank.apply(1, &grad_norm)?;
        let weights = assemble(rank.state(State::Weights)?);
        for tensor in model.tensors().filter(|tensor| tensor.name.contains("_proj") && tensor.shape.len() == 2) {
            let want = -0.2 * LR as f32 * singular_value / (tensor.shape[0].min(tensor.shape[1]) as f32).sqrt();
            assert!(weights[&tensor.name].iter().all(|got| (got / want - 1.0).abs() < 1e-3), "{}", tensor.name);
        }
    }
    Ok(())
}

#[test]
fn a_step_that_is_not_finite_changes_neither_weights_nor_momentum() -> Result<()> {
    let mut rank = one_rank(&hybrid())?;
    rank.train(1..2)?;
    let before = [rank.state(State::Weights)?, rank.state(Muon::STATE)?];
    let mut gradients = assemble(rank.gradients()?);
    gradients.values_mut().for_each(|values| values[0] = f32::NAN);
    rank.load(State::Gradient, &gradients)?;
    rank.update(2)?;
    assert!([rank.state(State::Weights)?, rank.state(Muon::STATE)?] == before);
    Ok(())
}

/// The ranks' simulated times are as long as their GEMMs.
#[test]
fn the_ranks_share_the_iterations_evenly_and_none_is_repeated() -> Result<()> {
    let model = model(json!({
        "hidden_size": 4096, "layers": 8, "mlp_size": 8192, "pattern": ["attention"], "attention": {"heads": 32},
    }));
    let seconds = |words: &str, rank: usize| -> Result<f64> {
        let setting = Setting { precision: DType::Bf16, ..with_muon(setting(words)) };
        let meta = primus_rt_kernels::Meta::of(primus_rt_kernels::Card::H100);
        let (mut rank, _) = setting.rank(&model, &Device::Meta(meta.clone()), &Mesh::meta(setting.ranks(), rank)?)?;
        let grad_norm = rank.stage.reduce_gradients()?;
        let before = meta.usage().busy_s;
        rank.apply(1, &grad_norm)?;
        Ok(meta.usage().busy_s - before)
    };
    let even = seconds("", 0)? / 8.0;
    for (words, rank) in ["dp=8", "dp=4 tp=2 replicas=2"].into_iter().flat_map(|words| [0, 3, 7].map(|r| (words, r))) {
        let share = seconds(words, rank)? / even;
        assert!((0.8..1.25).contains(&share), "{words}: rank {rank} has {share} of an even share");
    }
    Ok(())
}
