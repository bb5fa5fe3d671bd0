//! Tensor parallelism in chunks of tokens, and its all-gathers in FP8.

use primus_rt_collectives::{Axis, Links};
use primus_rt_kernels::{Card, Meta};

use super::layouts::{Setting, check_varied, setting};
use super::*;

/// One sequence gives each of two ranks three chunks, and three sequences give each of three ranks uneven ones.
const LONG: &[usize] = &[100, 1, 27, 128];

fn llama_3_70b(layers: usize) -> Model {
    let attention = json!({"heads": 64, "kv_heads": 8});
    model(
        json!({"hidden_size": 8192, "layers": layers, "mlp_size": 28672, "pattern": ["attention"], "attention": attention}),
    )
}

/// A model with biases, whose layers are all in FP8 but for GDN's gates.
fn small() -> Model {
    model(json!({
        "hidden_size": 20, "layers": 3, "mlp_size": 37, "mlp_bias": true, "init_std": 0.2, "pattern": ["attention", "gdn"],
        "attention": {"heads": 6, "kv_heads": 2, "head_dim": 4, "bias": true},
        "gdn": {"key_heads": 6, "key_dim": 4},
    }))
}

#[test]
fn chunks_give_the_one_rank_result() {
    let long = |setting| Setting { documents: LONG, ..setting };
    check_varied(&small(), long, &["tp=2", "tp=3", "tp=2 pp=2 dp=2 zero=3"]);
}

#[test]
fn overlap_recompute_and_late_weight_gradients_change_no_bit_of_chunks() {
    for fp8 in [None, Some(Fp8Recipe::Delayed), Some(Fp8Recipe::Mx)] {
        let plain = Setting { precision: DType::Bf16, fp8, documents: LONG, ..setting("tp=2") };
        let want = plain.train(&small());
        for (recompute, postpones) in [(Recompute::Selective, true), (Recompute::Full, false)] {
            let changed = Setting { recompute, postpones, overlap: !postpones, ..plain };
            assert!(changed.train(&small()) == want, "{changed:?}");
        }
        // Sharding must add little to the error of the precision itself.
        let [one_rank, exact] = [plain.precision, DType::F32].map(|precision| {
            let fp8 = fp8.filter(|_| precision == DType::Bf16);
            Setting { precision, fp8, documents: LONG, ..setting("") }.train(&small()).first_gradients
        });
        let error = |got: &Tensors| norm(got.values().flatten().zip(exact.values().flatten()).map(|(a, b)| a - b));
        assert!(error(&want.first_gradients) < 1.5 * error(&one_rank), "{fp8:?}");
    }
}

/// The seconds that rank 0 of 8 computes and waits for in one pass of 8,192 tokens, and the bytes that it sends.
fn dry_run(model: &Model, varied: Setting) -> Result<[f64; 3]> {
    let links = Links { node_size: 8, nodes: 1, inside: 450e9, is_switched: true, between: 50e9, has_one_queue: false };
    let meta = Meta::of(Card::H100);
    let setting = Setting { precision: DType::Bf16, documents: &[8192], ..varied };
    let (mut rank, mesh) =
        setting.rank(model, &Device::Meta(meta.clone()), &Mesh::meta_timed(8, 0, links, Axis::ALL)?)?;
    // After its first step, `fp8` has a scale for each tensor.
    let history = rank.stage.running_stats().snapshot().into_keys().map(|name| (name, vec![1.0])).collect();
    rank.stage.running_stats_mut().restore(&history)?;
    let before = meta.usage();
    rank.pass(0..1, false)?;
    let after = meta.usage();
    Ok([after.busy_s - before.busy_s, after.waiting_s - before.waiting_s, mesh.group(Axis::Tp).traffic().bytes as f64])
}

/// [`dry_run`]'s figures for one more layer.
fn of_a_layer(setting: Setting) -> Result<[f64; 3]> {
    let one = dry_run(&llama_3_70b(1), setting)?;
    let two = dry_run(&llama_3_70b(2), setting)?;
    Ok(std::array::from_fn(|figure| two[figure] - one[figure]))
}

#[test]
fn a_layer_of_llama_3_70b_hides_its_collectives_in_split_passes_too() -> Result<()> {
    for (postpones, overlap, shares) in [(false, true, 0.0..0.04), (true, true, 0.0..0.08), (false, false, 0.2..1.0)] {
        let [busy, waiting, _] = of_a_layer(Setting { postpones, overlap, ..setting("tp=8") })?;
        println!("postpones {postpones}, overlap {overlap}: busy for {busy} s, waiting for {waiting} s");
        assert!(shares.contains(&(waiting / (busy + waiting))), "{busy} and {waiting}");
    }
    Ok(())
}

#[test]
fn fp8_halves_the_six_all_gathers_of_a_layers_ten_collectives_and_hides_most() -> Result<()> {
    let [.., bf16] = of_a_layer(setting("tp=8"))?;
    let [busy, waiting, fp8] = of_a_layer(Setting { fp8: Some(Fp8Recipe::Delayed), ..setting("tp=8") })?;
    assert!((fp8 / bf16 - 0.7).abs() < 1e-3, "{fp8} against {bf16}");
    println!("busy for {busy} s, waiting for {waiting} s");
    assert!(waiting < 0.08 * (busy + waiting), "{busy} and {waiting}");
    Ok(())
}
