//! The validation loss of each source, and `eval` on any kept step.

use std::fs;

use serde_json::Value;

use crate::support::Launch::{Alone, Ranks};
use crate::support::{RUN, Scratch, assert_close};

fn loss(evaluation: &Value) -> f64 {
    evaluation["valid_loss"].as_f64().unwrap()
}

#[test]
fn each_source_has_the_loss_that_it_has_alone_in_any_layout() {
    let scratch = Scratch::with_tiny_run();
    scratch.write("a.txt", "The square of 12 is 144. ".repeat(7));
    scratch.write("b.txt", "Something else altogether, and shorter.");
    let both = "data.valid=['a.txt', 'b.txt']";
    scratch.train(Alone, &[both, "train.steps=2"]).succeeds().says(&["39 targets", "b.txt"]);
    let alone = ["data.valid=a.txt", "data.valid=b.txt"].map(|source| scratch.eval(Alone, &[source]));
    assert!(alone[0].get("valid_sources").is_none());
    let in_layouts = [(3, "parallel={}"), (4, "parallel.pp=2"), (4, "parallel.ring=2")]
        .map(|(ranks, layout)| scratch.eval(Ranks(ranks), &[both, layout]));
    for evaluation in in_layouts.iter().chain(scratch.metrics(RUN).last()) {
        let sources = evaluation["valid_sources"].as_array().unwrap();
        assert_close("loss", &Vec::from_iter(sources.iter().map(loss)), &alone.each_ref().map(loss), 1e-5);
        assert_eq!([&sources[0]["valid_targets"], &sources[1]["valid_targets"]], [175, 39]);
        assert_eq!(sources[1]["path"], scratch.path("b.txt").to_str().unwrap());
        assert_close("mean", &[loss(evaluation)], &[(175.0 * loss(&alone[0]) + 39.0 * loss(&alone[1])) / 214.0], 1e-5);
    }
}

#[test]
fn eval_takes_a_runs_folder_and_any_kept_step() {
    let scratch = Scratch::with_tiny_run();
    let run = ["data.split=[19, 1]", "eval.every=1", "checkpoint.every=1", "train.steps=3"];
    scratch.train(Ranks(2), &[&run[..], &["parallel.pp=2"]].concat()).succeeds();
    let want = scratch.series(RUN, "valid_loss");
    let by_config = scratch.eval(Alone, &[&run[..], &["--step", "1"]].concat());
    fs::rename(scratch.path(RUN), scratch.path("moved")).unwrap();
    fs::remove_file(scratch.path("run.toml")).unwrap();
    let before = scratch.snapshot("");
    let eval = |args: &[&str]| scratch.run(&[&["eval", "--json"], args].concat());
    let got = [
        by_config,
        eval(&["moved", "--step", "2", "--ranks", "2"]).succeeds().json(),
        eval(&["moved"]).succeeds().json(),
    ];
    assert_close("loss", &got.each_ref().map(loss), &want, 1e-5);
    assert_eq!(eval(&["moved/checkpoints/step-000002"]).succeeds().json()["step"], 2);
    let on_other_data = eval(&["moved", "--set", "data.split=[9, 1]"]).succeeds().json();
    assert_ne!(on_other_data["valid_targets"], got[2]["valid_targets"]);
    eval(&["moved", "--step", "9"]).refuses(&["--step 9", "[1, 2, 3]"]);
    eval(&["nowhere"]).refuses(&["nowhere", "no checkpoint"]);
    eval(&[]).refuses(&["RUN_DIR"]);
    assert!(scratch.snapshot("") == before);
}
