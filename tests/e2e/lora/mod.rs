//! LoRA against the figures that PEFT computed in float64: see `tests/fixtures/README.md`.

mod bases;
mod exports;
mod freezing;

use std::fs;

use serde_json::Value;

use crate::compare::{Run, Setup, check_all, median};
use crate::fixtures::Fixture;
use crate::layouts::{Dice, expert_degrees};
use crate::support::{RUN, Scratch, assert_close, read_safetensors, relative_error, repository, with_config};

const MODELS: [&str; 7] =
    ["llama", "llama-odd", "gpt2", "qwen3-5-odd", "mamba2-odd", "deepseek-v3-odd", "qwen3-next-odd"];

fn figures(model: &str) -> Value {
    let all: Value =
        serde_json::from_slice(&fs::read(repository("tests/fixtures/lora/expected.json")).unwrap()).unwrap();
    all[model].clone()
}

/// A folder whose `run.toml` is PEFT's run.
fn scratch(model: &'static str) -> Scratch {
    let scratch = Fixture { model, packed: true }.scratch();
    let config = scratch.read("run.toml").replace("steps = 6", "steps = 4").replace("lr = 1e-3", "lr = 1e-2");
    let targets = figures(model)["targets"].as_array().map(|names| format!("targets = {}", Value::from(&names[..])));
    scratch.write("run.toml", format!("{config}\n[lora]\nrank = 3\nalpha = 5\n{}", targets.unwrap_or_default()));
    scratch
}

fn expected(model: &str) -> Run {
    let [losses, norms, targets] = ["loss", "grad_norm", "counted_targets"]
        .map(|field| serde_json::from_value(figures(model)[field].clone()).unwrap());
    let gradients = read_safetensors(&repository(&format!("tests/fixtures/lora/{model}.safetensors")));
    Run { losses, norms, targets, gradients }
}

/// Trains in two jobs, to dump the gradients of the third step. In the first, A has none.
fn train(scratch: &Scratch, setup: &Setup) -> Run {
    setup.run(scratch, &["--fresh", "--stop-after", "2"]).succeeds();
    setup.and("output.dump=gradients.safetensors").run(scratch, &[]).succeeds();
    let [losses, norms, targets] = ["loss", "grad_norm", "targets"].map(|field| scratch.series(RUN, field));
    Run { losses, norms, targets, gradients: read_safetensors(&scratch.path("gradients.safetensors")) }
}

fn check(cases: &[(&'static str, Setup)]) {
    check_all(cases, 2, |(model, setup)| {
        train(&scratch(model), setup).assert_matches(&expected(model), &format!("{model}, {setup}"));
    });
}

#[test]
fn one_rank_matches_peft() {
    check(&MODELS.map(|model| (model, Setup::new(""))));
}

#[test]
fn a_random_sample_of_layouts_matches_peft() {
    let mut dice = Dice::new();
    check(&MODELS.map(|model| {
        let fixture = Fixture { model, packed: true };
        let has_experts = ["deepseek", "qwen3-next"].iter().any(|family| model.starts_with(family));
        let ep = if has_experts { expert_degrees(fixture)[0] } else { 1 };
        (model, dice.setup(fixture, ep).and(Setup::STRICT))
    }));
}

/// A column-parallel layer replicates A, a row-parallel one B, and shared key-value heads both.
#[test]
fn replicated_factors_are_summed_over_tensor_parallel_ranks() {
    let cases = [("llama", "tp=2"), ("qwen3-5-odd", "tp=3"), ("gpt2", "tp=2 pp=2 schedule=zero-bubble zero=3 dp=2")];
    check_all(&cases, 2, |&(model, words)| {
        let [alone, sharded] = ["", words].map(|words| {
            let scratch = scratch(model);
            train(&scratch, &Setup::new(words)).assert_matches(&expected(model), words);
            scratch.run(&["export", RUN, "--adapter", "--out", "adapter"]).succeeds();
            read_safetensors(&scratch.path("adapter/adapter_model.safetensors"))
        });
        for (name, want) in alone {
            let error = relative_error(&sharded[&name].values, &want.values);
            assert!(error < 1e-3, "{words}: {name} is off by {error}");
        }
    });
}

#[test]
fn muon_and_groups_train_the_factors_alike_in_any_layout() {
    let muon = Setup::new("optimizer.name=muon optimizer.groups=[{match='*.lora_B.*',lr_scale=4}]");
    for (model, layout) in [("llama-odd", "tp=3"), ("qwen3-5-odd", "dp=2 ring=3 zero=2")] {
        let want = train(&scratch(model), &muon);
        assert!((want.losses[3] - expected(model).losses[3]).abs() > 1e-3, "it trains as AdamW does");
        train(&scratch(model), &muon.and(layout)).assert_matches(&want, layout);
    }
}

/// Asserts that each precision follows PEFT as closely as its rounding allows, and that recompute changes no bit.
fn check_precisions(words: &str) {
    let precisions = [("bf16", 0.1), ("fp8", 0.5), ("mxfp8", 0.5)];
    let cases = ["llama", "qwen3-5-odd"].map(|model| precisions.map(|precision| (model, precision)));
    check_all(cases.as_flattened(), 2, |&(model, (precision, bound))| {
        let setup = Setup::new(words).and(&format!("precision={precision}"));
        let got = train(&scratch(model), &setup);
        let want = expected(model);
        let error = median(&got.gradient_errors(&want));
        println!("{model}, {setup}: the median gradient is off by {error:.1e}");
        assert!(error < bound, "{model}, {setup}: {error}");
        assert_close(precision, &got.losses, &want.losses, bound / 5.0);
        assert!(model != "llama" || got == train(&scratch(model), &setup.and("recompute=full")), "{setup}");
    });
}

#[test]
fn every_precision_follows_peft() {
    check_precisions("");
}

#[test]
#[ignore = "needs a GPU"]
fn every_precision_follows_peft_on_a_gpu() {
    check_precisions("gpu");
}

#[test]
fn llama_3_8b_takes_an_adapter_at_8192_tokens_in_24_gib() {
    let scratch = Scratch::with_config(&fs::read_to_string(repository("configs/llama3-8b-lora.toml")).unwrap());
    let rows = scratch.run(&with_config(&["plan", "--json", "--ranks", "1", "--gpu", "h100"], &[])).succeeds().json();
    let row = rows.as_array().unwrap().iter().find(|row| row["configured"] == true).unwrap();
    assert!(row["exact"] == true && row["memory_bytes"].as_u64().unwrap() < 24 << 30, "{row}");
}

#[test]
fn bad_settings_are_refused_by_name() {
    let cases: [(&str, &[&str]); 7] = [
        ("lora.rank=0", &["lora.rank = 0", "from 1 to"]),
        ("lora.alpha=-1", &["lora.alpha = -1"]),
        ("lora.targets=[]", &["lora.targets = []", "one or more"]),
        ("lora.targets=['proj']", &["lora.targets", "\"proj\" is no linear layer", "\"q_proj\"", "\"lm_head\""]),
        ("lora.targets=['embed_tokens']", &["\"embed_tokens\" is no linear layer"]),
        ("train.freeze=['embed_tokens']", &["train.freeze", "matches no tensor", "model.embed_tokens.weight"]),
        ("train.freeze=['model.layers.*']", &["train.freeze", "nothing is left to train"]),
    ];
    let scratch = scratch("llama");
    for (key, words) in cases {
        Setup::new(key).run(&scratch, &[]).refuses(words);
    }
}
