//! Layouts in bf16, over NCCL. The same checks run on CPU threads, to show that their bounds can be met.

use crate::compare::{Setup, check_all};
use crate::fixtures::Fixture;

/// Each kind alone and some mixes, on two or four ranks, with every mixer under each of tp, ulysses and ring.
const CASES: [(&str, &str); 14] = [
    ("qwen3-5", "tp=2"),
    ("qwen3-5", "ulysses=2"),
    ("qwen3-5", "ring=4"),
    ("qwen3-5", "pp=2"),
    ("qwen3-5", "pp=4 schedule=zero-bubble"),
    ("qwen3-5", "pp=2 schedule=interleaved virtual_stages=2"),
    ("qwen3-5", "dp=2 zero=2"),
    ("qwen3-5", "dp=4 zero=3 replicas=2"),
    ("gpt2", "tp=2 pp=2 recompute=selective"),
    ("fla-kda", "tp=2 ring=2 zero=2"),
    ("mamba2", "tp=2 ulysses=2 recompute=full"),
    ("mamba2", "pp=2 ring=2 schedule=zero-bubble zero=3"),
    ("olmo-hybrid", "ulysses=2 ring=2 zero=3 replicas=2"),
    ("olmo-hybrid", "dp=2 tp=2 zero=3"),
];
/// Layouts that between them use every process group.
const TIMED: [&str; 3] = [
    "tp=2 pp=2 schedule=interleaved virtual_stages=2",
    "ulysses=2 ring=2 zero=3 replicas=2",
    "dp=2 pp=2 schedule=zero-bubble zero=2",
];
const IN_BF16: &str = "precision=bf16 micro_batch=1 steps=2";

fn assert_about_as_exact_as_one_rank(device: &str) {
    let alone = Setup::new(device).and(IN_BF16);
    check_all(&Vec::from_iter(CASES.chunk_by(|a, b| a.0 == b.0)), 2, |cases| {
        let fixture = Fixture { model: cases[0].0, packed: true };
        let one_rank = fixture.train(&alone);
        let exact = fixture.expected();
        check_all(cases, 2, |(model, words)| {
            fixture.train(&alone.and(words)).assert_about_as_exact(&one_rank, &exact, &format!("{model}, {words}"));
        });
    });
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_layouts_are_about_as_exact_as_one_rank() {
    assert_about_as_exact_as_one_rank("gpu");
}

#[test]
fn bf16_layouts_on_the_cpu_are_about_as_exact_as_one_rank() {
    assert_about_as_exact_as_one_rank("");
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_bits_do_not_depend_on_overlap_or_on_a_delayed_stream() {
    let fixture = Fixture { model: "qwen3-5", packed: true };
    check_all(&TIMED, TIMED.len(), |words| {
        let setup = Setup::new(words).and(IN_BF16).and("gpu");
        let want = fixture.train(&setup);
        let changes = ["overlap=false", "PRIMUS_RT_DELAY=communication", "PRIMUS_RT_DELAY=compute"];
        check_all(&changes, 1, |change| assert!(fixture.train(&setup.and(change)) == want, "{setup} {change}"));
    });
}

/// An interleaved pipeline then transfers in rounds.
#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_bits_do_not_depend_on_whether_groups_share_one_queue() {
    let fixture = Fixture { model: "qwen3-5", packed: true };
    let setup = Setup::new(TIMED[0]).and(IN_BF16).and("gpu");
    assert!(fixture.train(&setup.and("NCCL_LAUNCH_ORDER_IMPLICIT=0")) == fixture.train(&setup));
}

/// It runs a recurrence's forward again, from the states that other ranks sent if there are any.
fn assert_selective_recompute_changes_no_bit(device: &str) {
    let cases = [("qwen3-5", ""), ("fla-kda", "tp=2 ring=2 zero=2"), ("mamba2", "schedule=zero-bubble pp=2 zero=3")];
    check_all(&cases, cases.len(), |&(model, words)| {
        let fixture = Fixture { model, packed: true };
        let setup = Setup::new(device).and(IN_BF16).and(words);
        assert!(fixture.train(&setup.and("recompute=selective")) == fixture.train(&setup), "{model}, {setup}");
    });
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_selective_recompute_changes_no_bit() {
    assert_selective_recompute_changes_no_bit("gpu");
}

#[test]
fn selective_recompute_on_the_cpu_changes_no_bit() {
    assert_selective_recompute_changes_no_bit("");
}
