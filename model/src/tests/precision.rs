//! FP8 GEMMs: the options that must change no bit, and the bytes that an FP8 all-gather sends.

use primus_rt_collectives::Axis;

use super::layouts::{Setting, setting, twelve_heads};
use super::*;

const RECIPES: [Fp8Recipe; 2] = [Fp8Recipe::Delayed, Fp8Recipe::Mx];

fn quantized(recipe: Fp8Recipe, layout: &str) -> Setting {
    Setting { precision: DType::Bf16, fp8: Some(recipe), documents: &[20, 1, 9], ..setting(layout) }
}

#[test]
fn gathering_bytes_gives_the_bits_of_gathering_bf16() {
    let model = twelve_heads(false);
    for layout in ["dp=2", "dp=2 ring=3 zero=2", "dp=4 zero=3", "dp=4 tp=2 pp=2 replicas=2 zero=3"] {
        for packed in RECIPES.map(|recipe| quantized(recipe, layout)) {
            assert!(packed.train(&model) == Setting { gathers_fp8: false, ..packed }.train(&model), "{packed:?}");
        }
    }
}

#[test]
fn a_rehearsals_noise_reaches_the_gathered_bytes() {
    let model = twelve_heads(false);
    let losses = |setting: Setting| {
        let loss = |world: Mesh| {
            let (mut rank, _) = setting.rank(&model, &Device::cpu(), &world)?;
            rank.stage.fill_with_noise()?;
            Ok(rank.evaluate(0..2)?)
        };
        run_threads(setting.ranks(), loss).unwrap()
    };
    let packed = quantized(Fp8Recipe::Delayed, "dp=2");
    assert_eq!(losses(packed), losses(Setting { gathers_fp8: false, ..packed }));
}

#[test]
fn recompute_and_late_weight_gradients_change_no_bit() {
    let model = twelve_heads(true);
    for plain in
        RECIPES.into_iter().flat_map(|recipe| ["", "tp=2 dp=2 pp=2 zero=3"].map(|words| quantized(recipe, words)))
    {
        let want = plain.train(&model);
        for (recompute, postpones) in [(Recompute::Selective, true), (Recompute::Full, false), (Recompute::Full, true)]
        {
            let changed = Setting { recompute, postpones, ..plain };
            assert!(changed.train(&model) == want, "{changed:?}");
        }
    }
}

/// With a multiple of 16 tokens, kernels write the FP8 operands. Under selective recompute the forward's do not, and
/// under full recompute those between two layers do not.
#[test]
fn ops_that_write_fp8_change_no_bit() {
    let model = twelve_heads(false);
    let fused = Setting { documents: &[20, 1, 11], ..quantized(Fp8Recipe::Delayed, "") };
    let want = fused.train(&model);
    for (recompute, postpones) in [(Recompute::None, true), (Recompute::Selective, false), (Recompute::Full, false)] {
        let changed = Setting { recompute, postpones, ..fused };
        assert!(changed.train(&model) == want, "{changed:?}");
    }
}

#[test]
fn evaluation_and_steps_that_are_not_applied_leave_the_histories_alone() -> Result<()> {
    let histories = |disturbs: bool| {
        let (mut rank, _) =
            quantized(Fp8Recipe::Delayed, "").rank(&twelve_heads(true), &Device::cpu(), &Mesh::single())?;
        if disturbs {
            rank.pass(2..4, true)?;
            let grad_norm = rank.stage.reduce_gradients()?;
            grad_norm.squared().write_f32(&[f32::NAN])?;
            rank.apply(1, &grad_norm)?;
            rank.evaluate(4..9)?;
        }
        rank.train(1..3).map(|()| rank.stage.running_stats().snapshot())
    };
    let want = histories(false)?;
    assert!(want.values().all(|steps| steps.len() == 2 && steps[0] > 0.0) && want == histories(true)?);
    assert!(want.contains_key("model.layers.0.mlp.down_proj.output_gradient_amax"), "{want:?}");
    Ok(())
}

#[test]
fn gates_are_not_quantized() {
    let transformer = transformer::Transformer::new(
        &twelve_heads(true).spec,
        [partition::Partition::WHOLE; 2],
        Some(RECIPES[0]),
        KeptInBf16::default(),
        &ParamGroups::default(),
    )
    .unwrap();
    let kept = transformer.layout.units[1..]
        .iter()
        .filter_map(|unit| unit.get(&params::BufferKey { kind: params::Kind::Matrix, frozen: false }));
    let names: Vec<_> =
        kept.flat_map(|buffer| &buffer.parameters).map(|matrix| &matrix.name["model.layers.".len()..]).collect();
    let want = [
        "0.attn.a_proj",
        "0.attn.b_proj",
        "2.attn.f_proj.1",
        "2.attn.g_proj.1",
        "2.attn.q_proj",
        "2.attn.k_proj",
        "2.attn.v_proj",
        "2.attn.g_proj.0",
        "2.attn.f_proj.0",
        "2.attn.b_proj",
        "3.attn.z_proj",
        "3.attn.dt_proj",
    ];
    assert_eq!(names, want.map(|name| format!("{name}.weight")));
}

#[test]
fn a_gather_moves_little_more_than_half_the_bytes() {
    // What two more layers add to a step, less their gradients: seven eighths of four bytes for each parameter.
    let gathered = |setting: Setting| {
        let [shallow, deep] = [2, 4].map(|layers| {
            let model = model(json!({"hidden_size": 1024, "layers": layers, "pattern": ["attention"]}));
            let (mut rank, mesh) = setting.rank(&model, &Device::meta(), &Mesh::meta(8, 0).unwrap()).unwrap();
            let mut sent = |step| rank.train(step..step + 1).map(|()| mesh.group(Axis::Shard).traffic().bytes as f64);
            let first = sent(1).unwrap();
            let second = sent(2).unwrap();
            second - first - 3.5 * model.parameter_count() as f64
        });
        deep - shallow
    };
    for (recipe, zero) in RECIPES.into_iter().flat_map(|recipe| (1..=3).map(move |zero| (recipe, zero))) {
        let packed = quantized(recipe, &format!("dp=8 zero={zero}"));
        // Below ZeRO 3 one gather of bf16 serves both passes, which need a copy each in MXFP8.
        let gathers = if recipe == Fp8Recipe::Mx && zero < 3 { 2.0 } else { 1.0 };
        let share = gathered(packed) / gathers / gathered(Setting { fp8: None, ..packed });
        println!("{recipe:?}, ZeRO {zero}: {share:.4}");
        assert!((0.5..0.55).contains(&share), "{recipe:?}, ZeRO {zero}: {share}");
    }
}
