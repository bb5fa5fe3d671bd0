//! Layouts that cannot run.

use crate::compare::Setup;
use crate::fixtures::Fixture;
use crate::support::Launch::{Alone, Ranks};
use crate::support::Scratch;

#[test]
fn a_layout_is_refused_whole_and_the_nearest_ones_run() {
    let cases: [(usize, &[&str], &[&str]); 5] = [
        (1, &["parallel.tp=2"], &["parallel.tp = 2: the job has 1 rank", "--set parallel.tp=1 (dp 1, ZeRO 1)"]),
        (6, &["parallel.tp=3", "parallel.replicas=4"], &["parallel.tp = 3", "heads", "parallel.replicas = 4"]),
        (8, &["parallel.tp=2", "parallel.ulysses=4"], &["parallel.ulysses = 4", "parallel.ring=2"]),
        (8, &["parallel.pp=8"], &["parallel.pp = 8", "4 layers", "at most 6 stages", "--set parallel.pp=4"]),
        (6, &["parallel.pp=2"], &["train.global_batch = 4: 3 data-parallel ranks", "3 or 6"]),
    ];
    for (ranks, settings, words) in cases {
        let scratch = Fixture { model: "qwen3-5", packed: false }.scratch();
        let before = scratch.snapshot("");
        let settings = [settings, &["train.device=cpu", "train.steps=1"]].concat();
        let refusal = scratch.train(Ranks(ranks), &settings);
        refusal.refuses(words);
        assert!(scratch.snapshot("") == before && refusal.stderr.matches("error:").count() == 1, "{}", refusal.stderr);

        let nearest = refusal.stderr.lines().find(|line| line.trim().starts_with("--set")).unwrap();
        let changes: Vec<_> = nearest.split_whitespace().filter(|word| word.contains('=')).collect();
        scratch.train(Ranks(ranks), &[settings, changes].concat()).succeeds();
    }
}

#[test]
fn keys_out_of_range_are_refused() {
    let faults = [
        "parallel.tp=0",
        "parallel.zero=4",
        "parallel.schedule=gpipe",
        "parallel.virtual_stages=2",
        "train.recompute=true",
    ];
    Scratch::with_tiny_run().train(Alone, &faults).refuses(&[
        "parallel.tp = 0: use a whole number from 1",
        "parallel.zero = 4: use a whole number from 1 to 3",
        "parallel.schedule = \"gpipe\": use \"1f1b\", \"interleaved\" or \"zero-bubble\"",
        "parallel.virtual_stages = 2: it needs parallel.schedule = \"interleaved\"",
        "train.recompute = true: use \"none\", \"selective\" or \"full\"",
    ]);
    let largest = ["tp", "pp", "ulysses", "ring", "replicas"].map(|key| format!("parallel.{key}=1048576"));
    Scratch::with_tiny_run().train(Alone, &largest.each_ref().map(String::as_str)).refuses(&["the job has 1 rank"]);
}

#[test]
fn a_model_from_a_run_is_checked_once_it_is_open() {
    let scratch = Scratch::with_tiny_run();
    Setup::new("steps=1 output.dir=first").run(&scratch, &[]).succeeds();
    scratch.train(Ranks(5), &["model={ from = 'first' }", "parallel.tp=5"]).refuses(&[
        "parallel.tp = 5",
        "heads",
        "nearest",
    ]);
}
