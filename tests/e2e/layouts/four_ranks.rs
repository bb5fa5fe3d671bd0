//! Every fixture, and tensor parallelism's chunks, on four NCCL ranks. The same checks run on CPU threads in strict
//! mode, to show that their bounds can be met.

use super::Dice;
use crate::compare::{BF16_LOSS_BOUND, Setup, check_all, median};
use crate::fixtures::{Fixture, MORE, MORE_MOE, ODD, ODD_MOE, USUAL, USUAL_MOE};
use crate::support::{Scratch, assert_close};

const IN_BF16: &str = "precision=bf16 steps=2";

/// A micro-batch has the 4,096 tokens from which a GPU cuts chunks. Under `dp`, only a step's second micro-batch finds
/// the next layer's weights gathered, and so pipelines that layer's norm.
const CHUNKED: &str = r#"
data = { train = "mock", seq_len = 128 }
train = { steps = 2, global_batch = 128, micro_batch = 32 }

[model]
vocab_size = 64
hidden_size = 32
layers = 2
pattern = ["attention"]
mlp_size = 48
mlp_bias = true
init_std = 0.1
attention = { heads = 2, kv_heads = 1, head_dim = 16 }
"#;

/// Runs each of the `models` in a random layout of four ranks. Experts are spread over two nodes, if four ranks can
/// share them.
fn check(models: &[&'static str], device: &str) {
    let mut dice = Dice::new();
    let cases = models.iter().map(|&model| {
        let fixture = Fixture { model, packed: true };
        let ep = if USUAL_MOE.contains(&model) { 4 } else { 1 };
        let nodes = format!("ranks_per_node={}", dice.pick(&[2, 3]));
        (fixture, dice.setup_of(4..=4, fixture, ep).and(&nodes).and(IN_BF16).and(device))
    });
    // A few at a time, since starting and compiling take most of a run.
    check_all(&Vec::from_iter(cases), 3, |(fixture, setup)| {
        let what = format!("{}, {setup}", fixture.model);
        let got = fixture.train(setup);
        let exact = fixture.expected();
        if ![&USUAL_MOE[..], &ODD_MOE, &MORE_MOE].concat().contains(&fixture.model) {
            let one_rank = fixture.train(&Setup::new(IN_BF16).and(device));
            return got.assert_about_as_exact(&one_rank, &exact, &what);
        }
        // Rounding sends some tokens to other experts, so these are the bounds that one rank is held to.
        let error = median(&got.gradient_errors(&exact));
        let library = fixture.figure("bf16_distance").as_f64().unwrap();
        println!("{what}: the median gradient is off by {error:.1e}, and the library's by {library:.1e}");
        assert!(error < 3.0 * library, "{what}: {error}, against {library}");
        assert_close(&what, &got.losses, &exact.losses[..2], 2.0 * BF16_LOSS_BOUND);
    });
}

#[test]
fn all_fixtures_on_cpu_threads() {
    for models in [&USUAL[..], &ODD, &MORE, &USUAL_MOE, &[&ODD_MOE[..], &MORE_MOE].concat()] {
        check(models, Setup::STRICT);
    }
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_usual_fixtures() {
    check(&USUAL, "gpu");
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_odd_fixtures() {
    check(&ODD, "gpu");
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_other_families() {
    check(&MORE, "gpu");
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_usual_moe_fixtures_across_nodes() {
    check(&USUAL_MOE, "gpu");
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_odd_moe_fixtures() {
    check(&[&ODD_MOE[..], &MORE_MOE].concat(), "gpu");
}

fn check_chunks(device: &str, changes: &[&str]) {
    let train = |setup: &Setup| setup.train(&Scratch::with_config(CHUNKED));
    let chunked = Setup::new("dp=2 tp=2").and(IN_BF16).and(device);
    let got = train(&chunked);
    got.assert_about_as_exact(&train(&Setup::new(IN_BF16)), &train(&Setup::new("")), "in chunks");
    check_all(changes, 2, |change| assert!(train(&chunked.and(change)) == got, "{change}"));
}

/// Full recompute pipelines no norm between layers. In the second step the others gather their chunks in FP8.
#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_tensor_parallel_chunks_in_fp8_do_not_depend_on_pipelined_norms() {
    let train = |words| Setup::new("gpu tp=2 precision=fp8").and(words).train(&Scratch::with_config(CHUNKED));
    assert!(train("PRIMUS_RT_DELAY=communication") == train("recompute=full"));
}

#[test]
fn tensor_parallel_chunks_on_cpu_threads() {
    check_chunks(Setup::STRICT, &["recompute=full"]);
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_tensor_parallel_chunks_match_one_rank_and_no_delay_changes_a_bit() {
    let changes = ["overlap=false", "PRIMUS_RT_DELAY=communication", "PRIMUS_RT_DELAY=compute", "recompute=full"];
    check_chunks("gpu", &changes);
}
