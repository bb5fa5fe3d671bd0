//! Experts in bf16 and FP8: their errors, the options that must change no bit, and their memory.

use std::collections::BTreeMap;

use primus_rt_collectives::Axis;

use super::layouts::{Setting, setting};
use super::*;

const RECIPES: [Fp8Recipe; 2] = [Fp8Recipe::Delayed, Fp8Recipe::Mx];

/// A hidden size of 40 is stored as 48, so a block of 32 rows would span two experts' `down_proj`.
fn mixture() -> Model {
    model(json!({
        "hidden_size": 40, "layers": 2, "init_std": 0.1, "pattern": ["attention"], "attention": {"heads": 2},
        "moe": {"experts": 8, "top_k": 2, "size": 20, "shared_size": 9, "shared_gate": true},
    }))
}

fn rounded(fp8: Option<Fp8Recipe>, layout: &str) -> Setting {
    Setting { precision: DType::Bf16, fp8, ..setting(layout) }
}

/// The gradients of the first step, from four sequences.
fn gradients(setting: Setting, pinned: bool) -> Tensors {
    let pieces = run_threads_strict(setting.ranks(), |world| {
        let (mut rank, mesh) = setting.rank(&mixture(), &Device::cpu(), &world)?;
        if pinned {
            rank.stage.running_stats_mut().pin_routes();
        }
        let index = mesh.group(Axis::Dp).rank();
        let share = 4 / setting.dp;
        rank.pass(index * share..(index + 1) * share, true)?;
        Ok(rank.gradients()?)
    });
    assemble(pieces.unwrap().concat())
}

/// The median and the largest relative error of the routed experts' gradients.
fn errors(got: &Tensors, want: &Tensors) -> [f32; 2] {
    let routed: BTreeMap<_, _> = want.iter().filter(|(name, _)| name.contains(".experts.")).collect();
    let error = |(name, want): (&String, &Vec<f32>)| {
        norm(got[name].iter().zip(want).map(|(a, b)| a - b)) / norm(want.iter().copied())
    };
    let mut errors: Vec<_> = routed.into_iter().map(error).collect();
    errors.sort_by(f32::total_cmp);
    [errors[errors.len() / 2], errors[errors.len() - 1]]
}

#[test]
fn changed_choices_explain_the_large_errors_of_bf16() {
    let [free, pinned] =
        [false, true].map(|pinned| errors(&gradients(rounded(None, ""), pinned), &gradients(setting(""), pinned)));
    println!("median and worst: {free:?} with free routes, and {pinned:?} with pinned ones");
    assert!(pinned[1] < 0.03 && free[1] > 3.0 * pinned[1]);
}

#[test]
fn fp8_is_about_as_exact_in_every_layout() {
    let want = gradients(setting(""), true);
    for layout in ["", "dp=2 ep=2 zero=3", "tp=2 ring=2 ep=2", "dp=4 ep=2 pp=2 zero=2"] {
        for recipe in RECIPES {
            let [median, worst] = errors(&gradients(rounded(Some(recipe), layout), true), &want);
            println!("{recipe:?} {layout}: median {median:.3}, worst {worst:.3}");
            assert!(median > 0.04 && worst < 0.25, "{recipe:?} {layout}");
        }
    }
}

/// This shows that all three of an expert's GEMMs are quantized, and in the same way as a dense MLP's.
#[test]
fn a_lone_expert_has_the_gradients_of_a_dense_mlp() -> Result<()> {
    let sizes = json!({"hidden_size": 40, "layers": 1, "init_std": 0.1, "pattern": ["attention"], "mlp_size": 20});
    let mut with_expert = sizes.clone();
    with_expert["moe"] = json!({"experts": 1, "top_k": 1});
    let dense = model(sizes);
    let mixture = model(with_expert);
    let as_dense = |tensors: Tensors| -> Tensors {
        let others = tensors.into_iter().filter(|(name, _)| !name.ends_with("mlp.gate.weight"));
        others.map(|(name, values)| (name.replace("experts.0.", ""), values)).collect()
    };
    for recipe in RECIPES {
        let rank = |model| rounded(Some(recipe), "").rank(model, &Device::cpu(), &Mesh::single()).map(|(rank, _)| rank);
        let mut dense = rank(&dense)?;
        let mut mixture = rank(&mixture)?;
        dense.load(State::Weights, &as_dense(assemble(mixture.state(State::Weights)?)))?;
        dense.pass(0..2, true).and(mixture.pass(0..2, true))?;
        assert_close(&as_dense(assemble(mixture.gradients()?)), &assemble(dense.gradients()?), 1e-3);
    }
    Ok(())
}

#[test]
fn mxfp8_scales_do_not_depend_on_who_holds_an_expert() {
    let layouts = ["dp=4", "dp=4 ep=2", "dp=4 ep=4 ranks_per_node=3"];
    let [whole, cut, relayed] = layouts.map(|layout| gradients(rounded(Some(Fp8Recipe::Mx), layout), false));
    // These gradients have passed through the experts. The experts' own differ, since they sum over other tokens.
    for name in whole.keys().filter(|name| !name.contains(".experts.")) {
        assert!(whole[name] == cut[name] && whole[name] == relayed[name], "{name}");
    }
}

#[test]
fn gathering_experts_as_bytes_gives_the_bits_of_gathering_bf16() {
    for layout in ["tp=2", "dp=4 ep=2 zero=3", "dp=2 ring=3 ep=2 zero=2"] {
        for packed in RECIPES.map(|recipe| Setting { documents: &[20, 1, 9], ..rounded(Some(recipe), layout) }) {
            let plain = Setting { gathers_fp8: false, ..packed };
            assert!(packed.train(&mixture()) == plain.train(&mixture()), "{packed:?}");
        }
    }
}

/// The model has the depth of Kimi Linear, the shallowest recipe with experts.
#[test]
fn fp8_needs_at_most_a_twentieth_more_memory() -> Result<()> {
    let model = model(json!({"hidden_size": 2048, "layers": 27, "moe": {"experts": 64, "top_k": 8, "size": 1024}}));
    for layout in ["", "dp=8", "dp=8 zero=3", "dp=8 ep=8", "dp=8 ep=4 tp=2 zero=3"] {
        for recompute in [Recompute::None, Recompute::Selective, Recompute::Full] {
            let bytes = |fp8| -> Result<_> {
                let device = Device::meta();
                let setting = Setting { recompute, documents: &[8192], ..rounded(fp8, layout) };
                let (mut rank, _) = setting.rank(&model, &device, &Mesh::meta(setting.ranks(), 0)?)?;
                rank.train(1..3).map(|()| device.peak_memory() as f64)
            };
            let plain = bytes(None)?;
            for recipe in RECIPES {
                let ratio = bytes(Some(recipe))? / plain;
                println!("{recipe:?} {layout} {recompute:?}: {ratio:.3} of {plain:.2e} bytes");
                assert!(ratio <= 1.05, "{recipe:?} {layout} {recompute:?}: {ratio}");
            }
        }
    }
    Ok(())
}
