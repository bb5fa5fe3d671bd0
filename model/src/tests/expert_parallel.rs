//! Expert parallelism with enough tokens for several chunks: its results, its traffic, and its memory under a skew.

use std::ops::Range;

use primus_rt_collectives::{Axis, Links, Traffic};
use primus_rt_kernels::{Card, Meta};

use super::experts::{BIAS, with_experts};
use super::layouts::{Setting, check_balanced, setting};
use super::*;

/// A sequence of 704 tokens. With three choices each, that makes two chunks within a node and four across nodes.
const DOCUMENTS: &[usize] = &[11; 64];

fn four_experts(top_k: usize) -> Model {
    model(json!({
        "hidden_size": 16, "layers": 1, "init_std": 0.2, "pattern": ["attention"], "attention": {"heads": 2},
        "moe": {"experts": 4, "top_k": top_k, "size": 48, "router": "sigmoid", "shared_size": 5},
    }))
}

/// The results of one rank's pass.
struct Passed {
    gradients: Pieces,
    traffic: Traffic,
    /// The pass's peak memory, beyond the weights and their state.
    bytes: u64,
}

/// Runs the `sequences` that each rank is given through a `model`, whose first router has this `bias`.
fn pass(model: &Model, setting: Setting, bias: &[f32], sequences: fn(usize) -> Range<usize>) -> Vec<Passed> {
    let mut start = assemble(Rank::on_cpu(model, &Mesh::single(), DType::F32).unwrap().state(State::Weights).unwrap());
    start.insert(BIAS.into(), bias.into());
    let ranks = run_threads_strict(setting.ranks(), |world| {
        let device = Device::cpu();
        let (mut rank, mesh) = setting.rank(model, &device, &world)?;
        rank.load(State::Weights, &start)?;
        let state = device.peak_memory();
        rank.pass(sequences(world.world().rank()), true)?;
        let bytes = device.peak_memory() - state;
        Ok(Passed { gradients: rank.gradients()?, traffic: mesh.group(Axis::Ep).traffic(), bytes })
    });
    ranks.unwrap()
}

fn one_each(rank: usize) -> Range<usize> {
    rank..rank + 1
}

fn gradients(ranks: &[Passed]) -> Tensors {
    assemble(ranks.iter().flat_map(|rank| rank.gradients.clone()).collect())
}

fn long(layout: &str) -> Setting {
    Setting { documents: DOCUMENTS, ..setting(layout) }
}

#[test]
fn chunks_give_the_one_rank_result() {
    let layouts = ["dp=4 ep=4", "dp=4 ep=4 ranks_per_node=3 zero=3", "dp=4 ep=4 ranks_per_node=1"];
    check_balanced(&four_experts(3), DOCUMENTS, Balancing::default(), &layouts);
}

#[test]
fn ranks_may_have_different_numbers_of_tokens_and_so_of_chunks() {
    let model = four_experts(3);
    let want = gradients(&pass(&model, long(""), &[0.0; 4], |_| 0..4));
    let uneven = |rank| if rank == 0 { 0..1 } else { 1..4 };
    assert_close(&gradients(&pass(&model, long("dp=2 ep=2"), &[0.0; 4], uneven)), &want, 1e-4);
}

/// Every token takes all 8 experts, so that its messages are known.
#[test]
fn a_token_is_sent_once_to_each_node_and_rank_and_a_replay_returns_nothing() {
    let model = with_experts(1, json!({"experts": 8, "top_k": 8, "router": "sigmoid"}));
    // The bytes of a token of 32 channels, in bf16 and in FP8 with its scale, and of its choices or their weights.
    let [plain, encoded, routes] = [64, 48, 32];
    for (layout, messages) in [("dp=4 ep=4", 3), ("dp=4 ep=4 ranks_per_node=2", 1 + 2)] {
        let bytes_per_message = |recompute, fp8| {
            let bytes = |documents| {
                let setting = Setting { precision: DType::Bf16, recompute, fp8, documents, ..setting(layout) };
                pass(&model, setting, &[0.0; 8], one_each)[0].traffic.bytes
            };
            // The difference leaves out the table of counts.
            (bytes(&[9]) - bytes(&[8])) / messages
        };
        for (fp8, outward) in [(None, plain), (Some(Fp8Recipe::Delayed), encoded), (Some(Fp8Recipe::Mx), encoded)] {
            let dispatch = outward + 2 * routes;
            let others = plain + outward + (plain + routes);
            assert_eq!(bytes_per_message(Recompute::None, fp8), dispatch + others, "{layout} {fp8:?}");
            assert_eq!(bytes_per_message(Recompute::Full, fp8), 2 * dispatch + others, "{layout} {fp8:?}");
        }
    }
}

#[test]
fn a_skew_changes_no_result() {
    let model = four_experts(1);
    let bias = [0.0, 0.0, 9.0, 0.0];
    let want = gradients(&pass(&model, long(""), &bias, |_| 0..4));
    for layout in ["dp=4 ep=4", "dp=4 ep=4 ranks_per_node=3 zero=3"] {
        assert_close(&gradients(&pass(&model, long(layout), &bias, one_each)), &want, 1e-4);
    }
    // The backward must have the forward's weights, which MXFP8 gathers apart.
    let rounded = Setting { precision: DType::Bf16, fp8: Some(Fp8Recipe::Mx), ..long("dp=4 ep=4 zero=3") };
    let [plain, changed] = [rounded, Setting { recompute: Recompute::Full, postpones: true, ..rounded }]
        .map(|setting| gradients(&pass(&model, setting, &bias, one_each)));
    assert!(plain == changed);
}

/// One rank's experts get all tokens of eight ranks, in layers whose memory is mostly the experts' activations.
#[test]
fn no_skew_takes_more_memory_than_dry_runs_allow_for() {
    let model = model(json!({
        "hidden_size": 16, "layers": 1, "init_std": 0.2, "pattern": ["attention"], "attention": {"heads": 1},
        "moe": {"experts": 16, "top_k": 2, "size": 128, "router": "sigmoid"},
    }));
    let setting = Setting { documents: &[8; 256], ..setting("dp=8 ep=8") };
    let mut bias = [0.0; 16];
    bias[..2].fill(9.0);
    let skewed = pass(&model, setting, &bias, one_each)[0].bytes;
    // Every token takes experts 0 and 1 here too, but each rank holds them.
    let alone = pass(&model, Setting { documents: &[8; 256], ..self::setting("") }, &bias, one_each)[0].bytes;
    assert!(skewed < 2 * alone, "{skewed} bytes against {alone} at an even load");
}

/// The router's bias drives ever more tokens to the first rank's experts, and then swings them between the ranks.
#[test]
fn three_thousand_skewed_steps_keep_the_caching_allocator_near_the_largest_steps_needs() {
    const STEPS: u64 = 3000;
    let model = four_experts(1);
    let setting = Setting { documents: &[8; 12], ..setting("dp=2 ep=2") };
    let skew = |step: u64| if step < STEPS / 2 { step as f32 / 1200.0 } else { (step as f32 / 37.0).sin() };
    let ranks = run_threads_strict(2, |world| {
        let gpu = Meta::of(Card::H100);
        let device = Device::cpu_mirrored_on(gpu.clone());
        let (mut rank, _) = setting.rank(&model, &device, &world)?;
        let bias = rank.stage.transformer.layout.routers[0].bias.unwrap();
        let mut loads = Vec::new();
        for step in 1..=STEPS {
            let mut change = vec![0.0; bias.shape()[1]];
            change[..2].fill(skew(step) - skew(step - 1));
            rank.stage.shards.add_to_vector(bias, &Tensor::from_f32(&device, DType::F32, 1, change.len(), &change)?)?;
            rank.pass(one_each(2 * step as usize + world.world().rank()), true)?;
            rank.update(step)?;
            loads.extend(rank.end.experts.as_ref().map(|experts| experts.busiest));
        }
        Ok((Device::Meta(gpu).peak_memory(), device.peak_memory(), loads))
    });
    for (held, needed, loads) in ranks.unwrap() {
        let largest = loads.into_iter().fold(0.0, f64::max);
        println!("{held} bytes held and {needed} needed, at loads up to {largest}");
        assert!(largest >= 2.0 && held < needed * 3 / 2, "{held} bytes against {needed}, at loads up to {largest}");
    }
}

#[test]
fn deepseek_v3_in_fp8_sends_at_most_230_kb_of_a_token_out_of_its_node() -> Result<()> {
    let model = model(json!({
        "hidden_size": 7168, "layers": 1, "pattern": ["attention"], "attention": {"heads": 56},
        "moe": {"experts": 256, "top_k": 8, "size": 2048, "router": "sigmoid", "groups": 8, "top_groups": 4},
    }));
    let links = Links { node_size: 8, nodes: 8, inside: 450e9, is_switched: true, between: 50e9, has_one_queue: false };
    let device = Device::Meta(Meta::of(Card::H100).routing_evenly());
    let setting = setting("dp=64 ep=64 ranks_per_node=8");
    let fp8 = Some(Fp8Recipe::Delayed);
    let setting = Setting { precision: DType::Bf16, fp8, recompute: Recompute::Full, documents: &[4096], ..setting };
    let (mut rank, mesh) = setting.rank(&model, &device, &Mesh::meta_timed(64, 11, links, Axis::ALL)?)?;
    rank.pass(0..1, true)?;
    // A token reaches 3.2 other nodes. It goes there three times as 7 KB, and returns twice as 14 KB.
    let bytes = mesh.group(Axis::Ep).traffic().network_bytes / 4096;
    assert!((155_000..=165_000).contains(&bytes), "{bytes}");
    Ok(())
}
