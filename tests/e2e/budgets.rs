//! `train.tokens` and `train.epochs`.

use crate::runs::results;
use crate::support::Launch::{Alone, Ranks};
use crate::support::{RUN, Scratch, assert_close};

/// The tiny run, whose steps have 120 tokens, on a text of ten samples.
fn with_ten_samples() -> Scratch {
    let scratch = Scratch::with_tiny_run();
    scratch.write("ten.txt", &scratch.read("text.jsonl")[..200]);
    scratch.write("run.toml", scratch.read("run.toml").replace("text.jsonl", "ten.txt"));
    scratch
}

#[test]
fn a_budget_gives_the_run_of_the_steps_that_it_comes_to() {
    let scratch = with_ten_samples();
    scratch.train(Alone, &["train.steps=4", "output.dir=steps"]).succeeds();
    for budget in ["train.tokens=4.8e2", "train.tokens=361", "train.epochs=2"] {
        scratch.train(Alone, &[budget, "--fresh", "--stop-after=1"]).succeeds().says(&["ends at step 4"]);
        scratch.run(&["--config", "runs/run/run.toml"]).succeeds().says(&["finished at step 4"]);
        assert_eq!(results(&scratch, RUN), results(&scratch, "steps"), "{budget}");
        scratch.train(Alone, &[budget]).succeeds().says(&["already finished"]);
    }
    scratch.train(Alone, &["train.epochs=1"]).refuses(&["train.epochs = 1", "raise train.epochs above the passes"]);
    scratch.train(Alone, &["train.tokens=10"]).refuses(&["train.tokens = 10", "raise train.tokens above 480"]);
    scratch.train(Alone, &["train.epochs=3"]).succeeds().says(&["finished at step 5"]);
}

#[test]
fn a_budget_holds_when_the_batch_changes_or_a_branch_takes_other_data() {
    let scratch = with_ten_samples();
    scratch.train(Alone, &["train.tokens=480", "--stop-after=2"]).succeeds();
    scratch.train(Ranks(2), &["train.tokens=480", "train.global_batch=4"]).succeeds();
    assert_eq!(scratch.series(RUN, "tokens"), [120.0, 240.0, 320.0, 400.0, 480.0]);
    scratch.write("twelve.txt", "x".repeat(240));
    let branch = ["model={ from = 'runs/run', init = 'continue' }", "data.train=twelve.txt", "output.dir=branch"];
    scratch.train(Alone, &[&branch[..], &["train.epochs=1"]].concat()).succeeds();
    assert_eq!(scratch.series("branch", "step"), [6.0, 7.0]);
    let used_up = [branch[0], "output.dir=other", "train.tokens=400"];
    scratch.train(Alone, &used_up).refuses(&["train.tokens = 400", "raise train.tokens above 480"]);
}

#[test]
fn the_learning_rate_follows_the_tokens_whatever_the_batch() {
    let scratch = with_ten_samples();
    let linear = ["optimizer.schedule=linear", "optimizer.min_lr=0", "optimizer.warmup_steps=2"];
    // The warm-up has 240 of the 1,200 tokens.
    let rate = |tokens: &f64| 0.01 * (tokens / 240.0).min((1200.0 - tokens) / 960.0);
    for budget in ["train.tokens=1200", "train.epochs=6"] {
        let dir = &format!("runs/{budget}");
        for (batch, last_step) in [(6, 1), (3, 4), (12, 5), (12, 6), (6, 100)] {
            let job = [&format!("output.dir={dir}"), &format!("train.global_batch={batch}"), budget];
            scratch.train(Alone, &[&linear[..], &job, &[&format!("--stop-after={last_step}")]].concat()).succeeds();
        }
        let tokens = scratch.series(dir, "tokens");
        assert_eq!(tokens, [120.0, 180.0, 240.0, 300.0, 540.0, 780.0, 900.0, 1020.0, 1140.0, 1260.0]);
        let rates = scratch.series(dir, "lr");
        assert_close(budget, &rates[..9], &Vec::from_iter(tokens[..9].iter().map(rate)), 1e-9);
        assert_eq!(rates[9], 0.0);
    }
}

#[test]
fn a_decay_that_is_given_in_steps_stays_in_steps() {
    let scratch = with_ten_samples();
    let run = ["train.tokens=480", "optimizer={ lr = 4, min_lr = 0, schedule = 'linear', decay_steps = 4 }"];
    scratch.train(Alone, &[&run[..], &["--stop-after=1"]].concat()).succeeds();
    scratch.train(Alone, &[&run[..], &["train.global_batch=3", "--stop-after=3"]].concat()).succeeds();
    assert_eq!(scratch.series(RUN, "lr"), [3.0, 2.0, 1.0]);
}

#[test]
fn a_run_that_ends_within_its_warm_up_says_so() {
    let scratch = with_ten_samples();
    let run = scratch.train(Alone, &["train.epochs=1", "optimizer.warmup_steps=100"]);
    run.succeeds().says(&["ends within optimizer.warmup_steps = 100"]);
}

#[test]
fn a_budget_that_cannot_be_is_refused() {
    let scratch = with_ten_samples();
    let cases: [(&[&str], &[&str]); 6] = [
        (&["train.steps=2", "train.tokens=9"], &["train.tokens = 9", "train.steps = 2", "keep one"]),
        (&["train.epochs=0"], &["train.epochs = 0", "above 0"]),
        (&["train.tokens=-1"], &["train.tokens = -1"]),
        (&["train.tokens=1e18"], &["train.tokens", "at most"]),
        (&["train.epochs=1", "data.train=mock"], &["train.epochs = 1", "mock"]),
        (&["train.epochs=1", "data.skip=[[1, 2]]"], &["train.epochs = 1", "data.skip"]),
    ];
    for (args, words) in cases {
        scratch.train(Alone, args).refuses(words);
    }
}
