//! Parameter groups and frozen parameters.

use std::collections::BTreeSet;

use super::experts::sigmoid;
use super::layouts::{Setting, check_varied, setting, twelve_heads};
use super::*;

const DOCUMENTS: &[usize] = &[20, 1, 9];
const BALANCING: Balancing = Balancing { sequence_weight: 20.0, bias_update: 0.01 };

/// The model's tensors whose names contain one of `parts`.
fn names(model: &Model, parts: &[&str]) -> BTreeSet<String> {
    model.tensors().map(|tensor| tensor.name).filter(|name| parts.iter().any(|part| name.contains(part))).collect()
}

fn frozen(model: &Model, parts: &[&str]) -> ParamGroups {
    ParamGroups { frozen: names(model, parts), ..ParamGroups::default() }
}

/// Freezes whole units, whole stacks, parts of stacks and vectors. Under `ep=12`, one rank's experts are all frozen.
fn mixed(model: &Model) -> ParamGroups {
    let parts = ["embeddings", "layers.0.", "down_proj", "k_proj", "layers.2.attn_norm", "A_log", "experts.1."];
    let faster = ParamGroup { names: names(model, &["q_proj", "experts.2."]), lr_scale: 3.0, weight_decay: None };
    let decaying = ParamGroup { names: names(model, &["norm", "_proj"]), lr_scale: 0.5, weight_decay: Some(2.0) };
    ParamGroups { groups: vec![faster, decaying], ..frozen(model, &parts) }
}

fn with_mixed_groups(setting: Setting) -> Setting {
    Setting { groups: mixed, documents: DOCUMENTS, balancing: BALANCING, ..setting }
}

#[test]
fn an_update_follows_each_tensors_group_and_leaves_frozen_ones_alone() -> Result<()> {
    for model in [twelve_heads(false), twelve_heads(true), sigmoid()] {
        let groups = mixed(&model);
        let rank = |groups| -> Result<_> {
            let (mut rank, _) = Setting { groups, ..setting("") }.rank(&model, &Device::cpu(), &Mesh::single())?;
            rank.documents = DOCUMENTS;
            rank.pass(0..2, true).map(|()| rank)
        };
        let mut gradients = assemble(rank(|_| ParamGroups::default())?.gradients()?);
        gradients.retain(|name, _| !groups.frozen.contains(name));

        let mut rank = rank(mixed)?;
        let before = assemble(rank.state(State::Weights)?);
        let grad_norm = rank.stage.reduce_gradients()?;
        assert_eq!(assemble(rank.state(State::Gradient)?), gradients);
        let want_norm = norm(gradients.values().flatten().copied());
        assert!((grad_norm.squared().to_f32()?[0].sqrt() / want_norm - 1.0).abs() < 1e-4);
        rank.apply(1, &grad_norm)?;

        let after = assemble(rank.state(State::Weights)?);
        for Region { name, shape, .. } in model.tensors() {
            let Some(gradient) = gradients.get(&name) else {
                assert_eq!(after[&name], before[&name], "{name}");
                continue;
            };
            let group = groups.groups.iter().find(|group| group.names.contains(&name));
            let lr = (LR * group.map_or(1.0, |group| group.lr_scale)) as f32;
            let default_decay = if shape.len() > 1 { OPTIMIZER.weight_decay } else { 0.0 };
            let decay = group.and_then(|group| group.weight_decay).unwrap_or(default_decay) as f32;
            for ((before, after), gradient) in before[&name].iter().zip(&after[&name]).zip(gradient) {
                // In AdamW's first update, the corrected moments are the clipped gradient and its square.
                let clipped = gradient / want_norm.max(1.0);
                let want = before * (1.0 - lr * decay) - lr * clipped / (clipped.abs() + 1e-3);
                assert!((after - want).abs() < 2e-6, "{name}: {after} against {want}");
            }
        }
        for state in AdamW::STATES {
            assert!(assemble(rank.state(state)?).keys().eq(gradients.keys()), "{state:?}");
        }
    }
    Ok(())
}

#[test]
fn groups_and_freezing_give_the_one_rank_result_in_every_layout() {
    let dense = ["dp=2", "dp=2 tp=2 zero=2", "dp=4 replicas=2 zero=3", "pp=2 tp=3 ring=2 zero=3"];
    check_varied(&twelve_heads(false), with_mixed_groups, &dense);
    check_varied(&twelve_heads(true), with_mixed_groups, &["pp=3 dp=2 zero=2"]);
    let sparse = ["dp=2 ep=2 pp=2", "dp=4 ep=2 tp=2 zero=3", "dp=4 ring=3 ep=12 zero=2"];
    check_varied(&sigmoid(), with_mixed_groups, &sparse);
}

#[test]
fn frozen_matrices_in_fp8_give_the_same_bits_however_they_are_gathered() {
    let cases = [
        (twelve_heads(false), "dp=2", Fp8Recipe::Delayed),
        (twelve_heads(true), "dp=2 tp=2 pp=2 zero=3", Fp8Recipe::Mx),
        (sigmoid(), "dp=4 ep=2 zero=3", Fp8Recipe::Delayed),
    ];
    for (model, layout, recipe) in cases {
        let in_fp8 =
            |layout| Setting { precision: DType::Bf16, fp8: Some(recipe), ..with_mixed_groups(setting(layout)) };
        let got = in_fp8(layout).train(&model);
        assert!(got == Setting { gathers_fp8: false, ..in_fp8(layout) }.train(&model), "{layout}");

        let mut unfrozen = Setting { groups: |_| ParamGroups::default(), ..in_fp8(layout) }.train(&model);
        unfrozen.first_gradients.retain(|name, _| got.first_gradients.contains_key(name));
        assert!(got.first_gradients == unfrozen.first_gradients, "{layout}");

        let one_rank = in_fp8("").train(&model);
        for name in names(&model, &["embeddings", "layers.0."]) {
            assert_eq!(got.weights[&name], one_rank.weights[&name], "{layout}: {name}");
        }
        for (got, want) in got.losses.iter().zip(&one_rank.losses) {
            assert!((got / want - 1.0).abs() < 0.02, "{layout}: {got} against {want}");
        }
    }
}

/// Full recompute skips the last GEMM of a layer's MLP, and a frozen one has no weight gradient to read its input.
#[test]
fn full_recompute_changes_no_bit_of_frozen_mlps_in_fp8() {
    let groups = |model: &Model| frozen(model, &["down_proj"]);
    for (model, layout) in [(twelve_heads(false), ""), (sigmoid(), ""), (sigmoid(), "dp=2 ep=2")] {
        let fp8 = Some(Fp8Recipe::Delayed);
        let plain = Setting { precision: DType::Bf16, fp8, groups, ..with_mixed_groups(setting(layout)) };
        assert!(plain.train(&model) == Setting { recompute: Recompute::Full, ..plain }.train(&model), "{plain:?}");
    }
}

#[test]
fn a_frozen_router_bias_does_not_move() {
    let groups = |model: &Model| frozen(model, &["layers.1.mlp.gate.e_score"]);
    let weights = Setting { groups, ..with_mixed_groups(setting("")) }.train(&sigmoid()).weights;
    let moved = |layer| norm(weights[&format!("model.layers.{layer}.mlp.gate.e_score_correction_bias")].clone()) > 0.0;
    assert_eq!([moved(1), moved(2)], [false, true]);
}

#[test]
fn frozen_parameters_take_the_memory_of_their_weights_and_send_no_gradient() -> Result<()> {
    let model = model(json!({"hidden_size": 2048, "layers": 2, "mlp_size": 8192, "pattern": ["attention"]}));
    let mlp = model.tensors().filter(|tensor| tensor.name.contains(".mlp."));
    let count = mlp.map(|tensor| tensor.elements()).sum::<usize>() as f64;
    // The bytes that freezing saves for each parameter on one of four ranks: 4 of gradient, which ZeRO 1 does not
    // shard, 8 of moments and 4 of master weights. Under an FP8 all-gather, a shard in bf16 replaces the master
    // weights.
    let cases = [
        ("", None, 16.0),
        ("dp=4", None, 4.0 + 12.0 / 4.0),
        ("dp=4 zero=2", None, 16.0 / 4.0),
        ("dp=2 tp=2 zero=3", None, 16.0 / 4.0),
        ("dp=4 zero=3", Some(Fp8Recipe::Delayed), 14.0 / 4.0),
    ];
    for (layout, fp8, want) in cases {
        let setting = Setting { precision: DType::Bf16, fp8, ..setting(layout) };
        let bytes = |groups| -> Result<f64> {
            let device = Device::meta();
            let _rank = Setting { groups, ..setting }.rank(&model, &device, &Mesh::meta(setting.ranks(), 0)?)?;
            Ok(device.peak_memory() as f64)
        };
        let saved = (bytes(|_| ParamGroups::default())? - bytes(|model| frozen(model, &[".mlp."]))?) / count;
        assert!((saved / want - 1.0).abs() < 0.02, "{layout}: {saved} bytes against {want}");
    }

    let all_frozen = Setting { groups: |model| frozen(model, &[""]), precision: DType::Bf16, ..setting("dp=4 zero=2") };
    let (mut rank, mesh) = all_frozen.rank(&model, &Device::meta(), &Mesh::meta(4, 0)?)?;
    rank.train(1..2)?;
    let after_first_gather = mesh.shard().traffic().bytes;
    rank.train(2..3)?;
    assert_eq!(mesh.shard().traffic().bytes, after_first_gather);
    Ok(())
}

#[test]
fn a_frozen_projection_saves_its_state_though_it_shares_a_gemm() -> Result<()> {
    let model = model(json!({"hidden_size": 2048, "layers": 2, "mlp_size": 8192, "pattern": ["attention"]}));
    let bytes = |groups| -> Result<f64> {
        let device = Device::meta();
        let _rank = Setting { groups, precision: DType::Bf16, ..setting("") }.rank(&model, &device, &Mesh::single())?;
        Ok(device.peak_memory() as f64)
    };
    let saved = bytes(|_| ParamGroups::default())? - bytes(|model| frozen(model, &["gate_proj"]))?;
    // The frozen stack also has room for `up_proj`, in bf16.
    assert!((saved / (2.0 * 2048.0 * 8192.0) / (16.0 - 2.0) - 1.0).abs() < 0.02, "{saved}");
    Ok(())
}

#[test]
fn the_backward_stops_at_the_first_layer_that_trains() -> Result<()> {
    let model = model(json!({"hidden_size": 256, "layers": 3, "pattern": ["attention"], "tie_embeddings": false}));
    let launches = |groups| -> Result<u64> {
        let meta = primus_rt_kernels::Meta::of(primus_rt_kernels::Card::H100);
        let setting = Setting { groups, precision: DType::Bf16, ..setting("") };
        setting.rank(&model, &Device::Meta(meta.clone()), &Mesh::single())?.0.pass(0..1, true)?;
        Ok(meta.usage().launches)
    };
    let first = launches(|model| frozen(model, &["embeddings", "layers.1.", "layers.2."]))?;
    let middle = launches(|model| frozen(model, &["embeddings", "layers.0.", "layers.2."]))?;
    let last = launches(|model| frozen(model, &["embeddings", "layers.0.", "layers.1."]))?;
    assert!(last < middle && middle - last == first - middle, "{first}, {middle} and {last}");

    let all = model.flops_per_token(9);
    assert_eq!(model.trained_flops_per_token(9, &ParamGroups::default()), all);
    let head = (model.unit_costs(9)[4] * 6.0) as u64;
    assert_eq!(model.trained_flops_per_token(9, &frozen(&model, &["embeddings", "layers."])), (all - head) / 3 + head);
    Ok(())
}

#[test]
fn unknown_names_and_bad_numbers_are_refused() {
    let group = ParamGroup { names: ["lm_hed.weight".into()].into(), lr_scale: f64::NAN, weight_decay: Some(-1.0) };
    let mut options = StageOptions::new(DType::F32, Purpose::Train);
    options.groups = ParamGroups { frozen: ["model.norm".into()].into(), groups: vec![group], adapters: None };
    let Err(Error::Invalid(faults)) = Stage::new(&hybrid(), &Device::cpu(), &Mesh::single(), &options) else {
        panic!("the groups were accepted");
    };
    let named: Vec<_> = faults.iter().map(|fault| format!("{} = {}", fault.key, fault.value)).collect();
    let want = [
        "frozen = model.norm",
        "groups[0].names = lm_hed.weight",
        "groups[0].lr_scale = NaN",
        "groups[0].weight_decay = -1",
    ];
    assert_eq!(named, want);
}
