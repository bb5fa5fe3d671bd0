//! Muon and parameter groups: against PyTorch, and through checkpoints, branches and `verify`.

use crate::compare::{Setup, check_all};
use crate::fixtures::Fixture;
use crate::layouts::Dice;
use crate::layouts::generated::exported;
use crate::runs::{results, shards};
use crate::support::Launch::{Alone, Ranks};
use crate::support::{RUN, Scratch, assert_close, finish, read_safetensors, relative_error, with_config};

const MUON: &str = "optimizer.name=muon";
/// A dense model, a hybrid with gated attention, and a hybrid with experts, each with its `ep`.
const MODELS: [(&str, usize); 3] = [("llama-odd", 1), ("qwen3-5-odd", 1), ("qwen3-next-odd", 3)];
/// The rest of `[optimizer]`, as in `tests/fixtures/muon.py`.
const SETTINGS: &str = r#"name = "muon"
momentum = 0.9
clip = 0.1

[[optimizer.groups]]
match = "model.embed_tokens.*"
lr_scale = 3
weight_decay = 0

[[optimizer.groups]]
match = "*.down_proj*"
lr_scale = 0.5
weight_decay = 2

[[optimizer.groups]]
match = "*norm.weight"
weight_decay = 1

[[optimizer.groups]]
match = "model.layers.1.*"
lr_scale = 2
"#;

/// Each tensor's relative error in its change over three steps, against PyTorch's.
fn update_errors(model: &'static str, setup: &Setup) -> Vec<(f64, String)> {
    let fixture = Fixture { model, packed: false };
    let scratch = fixture.scratch();
    scratch.write("run.toml", scratch.read("run.toml") + SETTINGS);
    setup.and("steps=3").run(&scratch, &[]).succeeds();
    let after = exported(&scratch);
    let before = read_safetensors(&fixture.folder().join("model.safetensors"));
    let want = read_safetensors(&fixture.folder().join("expected-muon.safetensors"));
    assert!(after.keys().eq(want.keys()));
    let error = |name: String| {
        let got = Vec::from_iter(after[&name].values.iter().zip(&before[&name].values).map(|(a, b)| a - b));
        (relative_error(&got, &want[&name].values), name)
    };
    let mut errors = Vec::from_iter(want.keys().cloned().map(error));
    errors.sort_by(|a, b| a.0.total_cmp(&b.0));
    println!("{model} {setup}: median {:?}, worst {:?}", errors[errors.len() / 2].0, errors.last());
    errors
}

#[test]
fn three_steps_with_groups_give_pytorchs_updates_on_one_rank_and_in_a_random_sample_of_layouts() {
    let mut dice = Dice::new();
    let mut cases = Vec::new();
    for (model, ep) in MODELS {
        cases.push((model, Setup::new("")));
        for (ep, strictness) in [(1, ""), (ep, ""), (ep, Setup::STRICT)] {
            cases.push((model, dice.setup(Fixture { model, packed: false }, ep).and(strictness)));
        }
    }
    cases.push(("qwen3-5-odd", Setup::new("ring=3 zero=2")));
    check_all(&cases, 2, |(model, setup)| assert!(update_errors(model, setup).iter().all(|(error, _)| *error < 0.01)));
}

/// The iteration magnifies the gradient's rounding, so only the typical tensor says much.
fn check_in_bf16(words: &str) {
    check_all(&MODELS[..2], 2, |(model, _)| {
        let errors = update_errors(model, &Setup::new(words));
        assert!(errors[errors.len() / 2].0 < 0.1 && errors.iter().all(|(error, _)| error.is_finite()));
    });
}

#[test]
fn bf16_stays_near_pytorchs_updates() {
    check_in_bf16("precision=bf16 dp=2");
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_ranks_stay_near_pytorchs_updates() {
    ["gpu", "gpu dp=2 zero=3"].into_iter().for_each(check_in_bf16);
}

#[test]
fn resuming_is_exact_and_another_layout_reads_the_same_state() {
    for precision in ["train.precision=f32", "train.precision=fp8"] {
        let scratch = Scratch::with_tiny_run();
        scratch.train(Ranks(2), &[MUON, precision, "output.dir=whole"]).succeeds();
        scratch.train(Ranks(2), &[MUON, precision, "--stop-after", "3"]).succeeds();
        scratch.train(Ranks(2), &[MUON, precision]).succeeds().says(&["resuming"]);
        assert_eq!(results(&scratch, RUN), results(&scratch, "whole"));
        assert!(shards(&scratch, RUN, 6) == shards(&scratch, "whole", 6));
    }
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &[MUON, "output.dir=whole"]).succeeds();
    scratch.train(Ranks(3), &[MUON, "parallel.zero=3", "--stop-after", "2"]).succeeds();
    scratch.train(Ranks(4), &[MUON, "parallel.pp=2", "parallel.ring=2"]).succeeds();
    assert_close("loss", &scratch.series(RUN, "loss"), &scratch.series("whole", "loss"), 1e-4);
}

#[test]
fn a_resume_may_not_change_the_optimizer_and_a_branch_starts_a_new_one() {
    for (first, second) in [("optimizer.name=adamw", MUON), (MUON, "optimizer.name=adamw")] {
        let scratch = Scratch::with_tiny_run();
        let same_batches = ["optimizer.schedule=constant", "data.shuffle=false"];
        let train = |args: &[&str]| scratch.train(Alone, &[&same_batches, args].concat());
        train(&[first, "--stop-after", "2"]).succeeds();
        let before = scratch.snapshot(RUN);
        train(&[second]).refuses(&["optimizer.name", "another optimizer", "init = \"continue\""]);
        assert!(scratch.snapshot(RUN) == before);

        // A new optimizer is what a run from the same weights has.
        train(&[second, "model={ from = 'runs/run', init = 'continue' }", "output.dir=branch"]).succeeds();
        train(&[second, "model={ from = 'runs/run' }", "data.skip=[[1, 2]]", "train.steps=4", "output.dir=new"])
            .succeeds();
        assert_eq!(scratch.series("branch", "loss"), scratch.series("new", "loss"));
    }
}

#[test]
fn adapters_and_partly_frozen_projections_get_the_one_rank_update() {
    for tuning in ["lora.rank=5", "train.freeze=['*.k_proj.*','*.gate_proj.*']"] {
        let scratch = Fixture { model: "qwen3-next-odd", packed: false }.scratch();
        let setup = Setup::new(MUON).and(tuning).and("steps=3 optimizer.lr=0.01");
        setup.and("dp=2 tp=3 zero=3").train(&scratch).assert_matches(&setup.train(&scratch), tuning);
    }
}

#[test]
fn verify_compares_the_update() {
    let scratch = Scratch::with_tiny_run();
    for precision in ["train.precision=f32", "train.precision=bf16"] {
        let args = with_config(&["verify", "--json"], &[MUON, precision, "parallel.ring=2", "parallel.zero=2"]);
        let found = finish(&mut scratch.command(Ranks(2), &args)).succeeds().json();
        assert!(found["update"]["error"].as_f64().unwrap() < 0.01, "{found}");
    }
}

#[test]
fn bad_settings_are_refused() {
    let scratch = Scratch::with_tiny_run();
    let cases: [(&str, &[&str]); 7] = [
        ("optimizer.name=sgd", &["optimizer.name = \"sgd\"", "\"adamw\" or \"muon\""]),
        ("optimizer.momentum=1", &["optimizer.momentum = 1", "below 1"]),
        ("optimizer.groups=[{ match = 'q_proj' }]", &["optimizer.groups", "\"q_proj\"", "no tensor", ".q_proj.weight"]),
        ("optimizer.groups=[{ match = 'model.[' }]", &["optimizer.groups", "\"model.[\"", "no glob"]),
        ("optimizer.groups=[{ match = '*', lr_scale = -1 }]", &["optimizer.groups", "numbers from 0"]),
        ("optimizer.groups=[{ match = '*', lr = 1 }]", &["optimizer.groups", "lr_scale"]),
        ("optimizer.groups={ match = '*' }", &["[[optimizer.groups]]"]),
    ];
    for (setting, words) in cases {
        scratch.train(Alone, &[setting]).refuses(words);
    }
}

#[test]
fn a_group_that_applies_to_nothing_is_named_with_the_cause() {
    let scratch = Scratch::with_tiny_run();
    let frozen = ["train.freeze=['*mlp*']", "optimizer.groups=[{ match = '*.mlp.*' }]"];
    scratch.train(Alone, &frozen).refuses(&["\"*.mlp.*\"", "no tensor that it matches trains"]);
    let shadowed = ["train.steps=1", "optimizer.groups=[{ match = '*' }, { match = '*.mlp.*' }]"];
    scratch.train(Alone, &shadowed).succeeds().says(&["\"*.mlp.*\", but earlier groups take all its tensors"]);
}

#[test]
fn another_family_is_another_setting_where_groups_match_its_names() {
    let scratch = Scratch::with_tiny_run();
    let group = "optimizer.groups=[{ match = '*attn*', lr_scale = 0 }]";
    scratch.train(Alone, &[group, "--stop-after=1"]).succeeds();
    scratch
        .train(Alone, &[group, "model.family=primus_rt"])
        .succeeds()
        .says(&["of the earlier settings, so it is kept"]);
}

#[test]
fn a_group_never_decays_a_routers_selection_bias() {
    let scratch = Fixture { model: "deepseek-v3-odd", packed: false }.scratch();
    scratch.train(Alone, &["train.steps=1", "optimizer.groups=[{ match = '*', weight_decay = 100 }]"]).succeeds();
    let mut before =
        read_safetensors(&Fixture { model: "deepseek-v3-odd", packed: false }.folder().join("model.safetensors"));
    let after = exported(&scratch);
    before.retain(|name, tensor| after[name] == *tensor);
    assert!(!before.is_empty() && before.keys().all(|name| name.ends_with("e_score_correction_bias")));
}
