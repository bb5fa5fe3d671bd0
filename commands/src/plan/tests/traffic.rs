//! A plan's traffic against what the groups of real CPU ranks count.

use primus_rt_collectives::{Axis, run_threads};

use super::super::usage::{BytesSent, GROUPS};
use super::*;

const HYBRID: &str = "
    model = { hidden_size = 32, layers = 6, pattern = ['gdn', 'attention', 'mamba2', 'mla'], mlp_size = 40, \
              tie_embeddings = true, gdn = { key_heads = 2, value_heads = 4, key_dim = 8 }, \
              attention = { heads = 4, kv_heads = 2 }, mamba2 = { heads = 4, head_dim = 8, state_size = 8 }, \
              mla = { heads = 4, kv_rank = 16, plain_dim = 8, rope_dim = 8, value_dim = 8 } }
    data = { train = 'mock', seq_len = 22 }
    train = { steps = 2, global_batch = 12, micro_batch = 2, precision = 'bf16' }";
/// With every expert chosen, the routes are even, as a plan takes them to be.
const EXPERTS: &str = "model.mlp=moe model.moe.experts=4 model.moe.top_k=4 model.moe.size=16 model.moe.shared_size=16 \
                       model.moe.dense_layers=1 model.tie_embeddings=false";

/// Ranks, and keys of `[parallel]` or else whole ones.
const DENSE_LAYOUTS: [(usize, &str); 15] = [
    (3, ""),
    (4, "zero=2 replicas=2"),
    (2, "zero=3 train.micro_batch=4"),
    (6, "zero=3 replicas=3 train.recompute=full"),
    (4, "tp=4 train.recompute=selective"),
    (4, "ulysses=2 ring=2 train.recompute=full"),
    (3, "ring=3 train.micro_batch=5"),
    (3, "pp=3"),
    (4, "pp=2 schedule=zero-bubble tp=2"),
    (4, "pp=2 schedule=interleaved virtual_stages=2 zero=3"),
    (8, "tp=2 pp=2 ulysses=2 zero=2"),
    (2, "train.precision=fp8"),
    (2, "train.precision=mxfp8 zero=3"),
    (2, "train.precision=mxfp8 zero=3 train.recompute=full"),
    (4, "train.precision=mxfp8 tp=2"),
];
const EXPERT_LAYOUTS: [(usize, &str); 5] = [
    (4, "ep=4"),
    (4, "ep=2 zero=3 train.recompute=full"),
    (8, "ep=2 tp=2 replicas=2"),
    (4, "ep=2 ring=2 pp=2 schedule=zero-bubble"),
    (4, "ep=2 zero=2 train.precision=mxfp8"),
];

fn config(model: &str, layout: &str) -> Config {
    let whole = |key: String| if key.contains('.') { key } else { format!("parallel.{key}") };
    let settings: Vec<_> = words(model).into_iter().chain(words(layout).into_iter().map(whole)).collect();
    Config::parse(HYBRID, Path::new("run.toml"), &settings).unwrap()
}

/// What each rank sends in the second step.
fn counted(config: &Config, ranks: usize) -> Vec<BytesSent> {
    let of_rank = |mesh: Mesh| {
        let device = Device::cpu();
        let session = Session::open(config, &device, &mesh, Purpose::Train, None, &mut |_: Event| {})?;
        let data = &session.inputs.data;
        let batch = &data.train_batches(&data.start(), session.rows())?.next().unwrap()?.0;
        let mut trainer = Trainer::load(&session, MicroBatchChoice::new(&session, batch)?.micro_batch)?;
        let step = Step::dry(batch);
        trainer.step(&step, |_| Ok(()))?;
        let before = BytesSent::by(&session.mesh);
        trainer.step(&step, |_| Ok(()))?;
        Ok(BytesSent::by(&session.mesh) - before)
    };
    run_threads(ranks, of_rank).unwrap()
}

/// Compares planned with counted traffic, and returns what the planned rank sends.
fn check(model: &str, (ranks, layout): (usize, &str)) -> BytesSent {
    let config = &config(model, layout);
    let real = counted(config, ranks);
    let rows = rows(config, ranks, "h100", "parallel= train=");
    let [row] = &rows[..] else { panic!("{layout}: {rows:?}") };
    let planned = GROUPS.map(|(name, _)| row.traffic_bytes.get(name).map_or(0.0, |&bytes| bytes as f64));
    assert!(row.exact);
    assert_eq!(planned, real[row.rank].groups, "{layout}");

    // A sum of parts misses only what ZeRO 3 keeps or fetches in vain where a pass turns round, and some padding.
    with_sum(config, ranks, |_, _, sum| {
        for ((name, _), (sum, real)) in GROUPS.iter().zip(sum.sent.groups.into_iter().zip(planned)) {
            let [least, most] =
                if layout.contains("zero=3") && name.ends_with("shard") { [0.95, 1.6] } else { [0.999, 1.1] };
            assert!((least * real..=most * real).contains(&sum), "{layout}: {name} sums to {sum}, not {real}");
        }
    });
    real[row.rank]
}

#[test]
fn traffic_equals_the_bytes_that_cpu_ranks_count() {
    let dense = DENSE_LAYOUTS.map(|layout| check("", layout));
    let all = dense
        .into_iter()
        .chain(EXPERT_LAYOUTS.map(|layout| check(EXPERTS, layout)))
        .fold(BytesSent::default(), |a, b| a + b);
    assert!(all.groups.iter().all(|&bytes| bytes > 0.0), "every group is used: {all:?}");
}

#[test]
fn uneven_routes_change_only_the_experts_own_traffic() {
    let config = &config(EXPERTS, "ep=2 model.moe.top_k=2");
    let mut real = counted(config, 4);
    let row = rows(config, 4, "h100", "parallel= train=").remove(0);
    let mean = real.iter_mut().map(|sent| std::mem::take(sent.along(Some(Axis::Ep)))).sum::<f64>() / 4.0;
    assert!((row.traffic_bytes["ep"] as f64 / mean - 1.0).abs() < 0.1, "{mean} for {row:?}");
    for (name, axis) in [("shard", Some(Axis::Shard)), ("expert_shard", None)] {
        assert_eq!(row.traffic_bytes[name] as f64, *real[0].along(axis));
    }
}

#[test]
fn the_parts_add_up_to_the_bytes_that_leave_a_node() {
    for (ranks, case) in [
        (64, "llama3-8b model.layers=2"),
        (32, "llama3-8b model.layers=2 parallel={tp=4,replicas=4}"),
        (16, "llama3-8b model.layers=2 parallel={ring=16} train.global_batch=2"),
        (32, "qwen3-next-80b model.layers=4 model.moe.experts=64 parallel={ep=16} train.global_batch=64"),
    ] {
        with_sum(&recipe(&format!("{case} train.micro_batch=1")), ranks, |input, space, sum| {
            let mut exact = sum;
            exact.make_exact(input, space).unwrap();
            let ratio = sum.network_bytes / exact.network_bytes;
            assert!((ratio - 1.0).abs() < 0.02, "{case}: {ratio}");
        });
    }
}
