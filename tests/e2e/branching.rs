//! `model.init = "continue"`.

use crate::runs::{results, shards};
use crate::support::Launch::{Alone, Ranks};
use crate::support::{RUN, Scratch, assert_close, repository};

const FROM_STEP_2: &str = "model={ from = 'parent/checkpoints/step-000002', init = 'continue' }";

fn with_parent() -> Scratch {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Ranks(2), &["output.dir=parent", "checkpoint.every=2"]).succeeds();
    scratch
}

#[test]
fn an_unchanged_branch_has_its_parents_bits_and_then_needs_it_no_more() {
    let scratch = with_parent();
    let before = scratch.snapshot("parent");
    let want = results(&scratch, "parent");
    assert_eq!(scratch.eval(Alone, &[FROM_STEP_2, "data.valid=text.jsonl", "eval.batches=1"])["step"], 2);
    scratch.train(Ranks(2), &[FROM_STEP_2, "--stop-after", "4"]).succeeds().says(&["branching from"]);
    assert!(scratch.snapshot("parent") == before);
    std::fs::rename(scratch.path("parent"), scratch.path("moved")).unwrap();
    scratch.train(Ranks(2), &[FROM_STEP_2]).succeeds().says(&["resuming from"]);
    assert_eq!(results(&scratch, RUN), want[2..]);
    assert!(shards(&scratch, RUN, 6) == shards(&scratch, "moved", 6));
}

#[test]
fn a_branch_passes_over_the_batches_of_a_spike() {
    let scratch = with_parent();
    scratch.train(Alone, &["output.dir=skipped", "data.skip=[[3, 4]]"]).succeeds();
    let branch = scratch.train(Ranks(3), &[FROM_STEP_2, "data.skip=[[3, 4]]"]);
    assert!(!branch.succeeds().says(&["data.skip changed"]).stderr.contains("already past"));
    assert_close("loss", &scratch.series(RUN, "loss"), &scratch.series("skipped", "loss")[2..], 1e-4);
    assert_ne!(scratch.series(RUN, "loss")[0], scratch.series("parent", "loss")[2]);
    scratch.train(Alone, &[FROM_STEP_2, "output.dir=late", "data.skip=[[2, 4]]"]).succeeds().says(&["already past"]);
}

#[test]
fn a_branch_may_have_a_longer_context_other_data_and_another_seed() {
    let scratch = with_parent();
    scratch.write("long.txt", "The square of 12 is 144. ".repeat(99));
    let from_the_end = "model={ from = 'parent', init = 'continue' }";
    let branch = scratch
        .train(Alone, &[from_the_end, "train.steps=8", "data.seq_len=50", "data.train=long.txt", "train.seed=1"]);
    branch.succeeds().says(&["data.seq_len changed from 20 to 50", "starts at its beginning", "train.seed changed"]);
    assert_eq!(scratch.series(RUN, "tokens"), [720.0 + 300.0, 720.0 + 600.0]);
    let cosine_at_7_of_8 = 0.001 + 0.009 * (1.0 + (std::f64::consts::PI * 7.0 / 8.0).cos()) / 2.0;
    assert_close("lr", &scratch.series(RUN, "lr"), &[cosine_at_7_of_8, 0.001], 1e-15);
}

#[test]
fn a_shorter_wsd_branch_cools_down_by_its_own_end() {
    let scratch = Scratch::with_tiny_run();
    let wsd = "optimizer={ lr = 0.01, min_lr = 0, schedule = 'wsd', cooldown_steps = 2 }";
    scratch.train(Alone, &[wsd, "train.steps=40", "output.dir=parent", "--stop-after", "2"]).succeeds();
    scratch.train(Alone, &[wsd, "train.steps=5", FROM_STEP_2]).succeeds();
    assert_eq!(scratch.series(RUN, "lr"), [0.01, 0.005, 0.0]);
}

#[test]
fn a_branch_that_cannot_be_is_refused() {
    let scratch = with_parent();
    let before = scratch.snapshot("");
    let published = format!("model={{ from = {:?}, init = 'continue' }}", repository("tests/fixtures/models/fla-gdn"));
    let cases: [(&[&str], &[&str]); 5] = [
        (&[FROM_STEP_2, "output.dir=parent"], &["model.init", "an output.dir of its own"]),
        (&[FROM_STEP_2, "train.steps=2"], &["train.steps = 2", "from step 2"]),
        (&[FROM_STEP_2, "data.eos=false"], &["data.eos"]),
        (&[&published], &["model.from", "no optimizer state"]),
        (&["model.init=continue"], &["model.init", "model.from"]),
    ];
    for (args, words) in cases {
        scratch.train(Ranks(2), args).refuses(words);
    }
    assert!(scratch.snapshot("") == before);
}

#[test]
fn a_resumed_run_may_find_its_starting_weights_elsewhere_but_not_ask_for_others() {
    let scratch = with_parent();
    scratch.train(Alone, &["output.dir=other", "checkpoint.every=2", "train.seed=1"]).succeeds();
    for (run, out) in [("parent", "base"), ("parent", "copy"), ("other", "tuned")] {
        scratch.run(&["export", run, "--out", out]).succeeds();
    }
    let from = |model: &str| scratch.train(Alone, &[&format!("model={{ from = {model} }}"), "--stop-after", "2"]);
    from("'base'").succeeds();
    from("'tuned'").refuses(&["model.from changed", "another output.dir"]);
    from("'base', init = 'random'").refuses(&["model.init changed"]);
    from("'copy'").succeeds().says(&["resuming"]);
    std::fs::rename(scratch.path("base"), scratch.path("moved")).unwrap();
    from("'moved'").succeeds().says(&["resuming"]);

    let branch = |model: &str| scratch.train(Alone, &[model, "output.dir=branch", "--stop-after", "3"]);
    branch(FROM_STEP_2).succeeds();
    branch(&FROM_STEP_2.replace("parent", "other")).refuses(&["model.from changed"]);
    scratch.train(Alone, &["model={ from = 'other' }", "output.dir=parent"]).refuses(&["model.init changed"]);
}
