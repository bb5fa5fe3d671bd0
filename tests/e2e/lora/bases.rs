//! A checkpoint holds what trains and the identity of its base.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::fixtures::Fixture;
use crate::support::{Launch, RUN, Scratch, read_safetensors};

/// The names of the tensors in a run's checkpoint of `step`.
pub fn stored_tensors(scratch: &Scratch, step: u64) -> Vec<String> {
    let manifest = scratch.read(&format!("{RUN}/checkpoints/step-{step:06}/manifest.json"));
    let manifest: Value = serde_json::from_str(&manifest).unwrap();
    manifest["contents"]["tensors"].as_object().unwrap().keys().cloned().collect()
}

/// PEFT's run, from a copy of its model in `base`.
fn with_own_base() -> Scratch {
    let scratch = super::scratch("llama-odd");
    let folder = Fixture { model: "llama-odd", packed: true }.folder();
    for name in ["config.json", "model.safetensors"] {
        scratch.write(&format!("base/{name}"), fs::read(folder.join(name)).unwrap());
    }
    scratch.write("run.toml", scratch.read("run.toml").replace(&format!("{folder:?}"), "\"base\""));
    scratch
}

#[test]
fn a_run_follows_a_base_that_moves_and_refuses_one_that_changes() {
    let whole = with_own_base();
    whole.train(Launch::Alone, &[]).succeeds();
    let scratch = with_own_base();
    scratch.train(Launch::Alone, &["--stop-after", "2"]).succeeds().says(&["parameters train, in adapters of rank 3"]);
    assert!(stored_tensors(&scratch, 2).iter().all(|name| name.contains(".lora_")));

    // One bit of one weight is enough.
    let weights = fs::read(scratch.path("base/model.safetensors")).unwrap();
    let mut changed = weights.clone();
    changed[weights.len() - 4] ^= 1;
    scratch.write("base/model.safetensors", changed);
    let export = ["export", RUN, "--out", "out"];
    scratch.train(Launch::Ranks(2), &[]).refuses(&["has other weights than its base"]);
    scratch.run(&export).refuses(&["has other weights than its base"]);

    scratch.write("base/model.safetensors", weights);
    fs::rename(scratch.path("base"), scratch.path("moved")).unwrap();
    scratch.run(&export).refuses(&["is gone", "--base"]);
    scratch.run(&[&export[..], &["--base", "moved"]].concat()).succeeds();
    scratch.train(Launch::Alone, &["model.from=moved"]).succeeds();
    assert_eq!(scratch.series(RUN, "loss"), whole.series(RUN, "loss"));
    scratch.run(&["export", RUN, "--out", "later"]).succeeds();
}

#[test]
fn a_run_follows_a_base_run_that_another_has_replaced() {
    let scratch = Scratch::with_tiny_run();
    scratch.write("first.toml", scratch.read("run.toml").replace("steps = 6", "steps = 1"));
    scratch.run(&["--config", "first.toml"]).succeeds();
    let config = scratch.read("run.toml");
    let (_, rest) = config.trim_start().split_once('\n').unwrap();
    scratch.write("run.toml", format!("model.from = 'runs/first'\nlora.rank = 2\n{rest}"));
    scratch.train(Launch::Alone, &["output.dir=whole"]).succeeds();
    scratch.train(Launch::Alone, &["--stop-after", "2"]).succeeds();
    let export = |out, more: &[&str]| scratch.run(&[&["export", RUN, "--out", out], more].concat());
    let weights = |out: &str| read_safetensors(&scratch.path(&format!("{out}/model.safetensors")));
    export("before", &[]).succeeds();

    scratch.run(&["--config", "first.toml", "--fresh", "--set", "optimizer.lr=0.1"]).succeeds();
    export("refused", &[]).refuses(&["has other weights than its base", "--base"]);
    for (out, base) in [("by-run", "runs/first.old-1"), ("by-step", "runs/first.old-1/checkpoints/step-000001")] {
        export(out, &["--base", base]).succeeds();
        assert!(weights(out) == weights("before"), "{base}");
    }
    scratch.run(&["export", "runs/first", "--out", "refused", "--base", RUN]).refuses(&["reads no tensors from one"]);
    scratch.train(Launch::Alone, &["model.from=whole"]).refuses(&["model.from changed"]);
    scratch.train(Launch::Alone, &["model.from=runs/first.old-1"]).succeeds();
    assert_eq!(scratch.series(RUN, "loss"), scratch.series("whole", "loss"));
}

#[test]
fn bases_that_move_with_their_runs_are_found() {
    let old = with_own_base();
    let on_top = ["output.dir=runs/top", "model.from=runs/run"];
    old.train(Launch::Alone, &["train.steps=1"]).succeeds();
    old.train(Launch::Alone, &[&on_top[..], &["--stop-after", "1"]].concat()).succeeds();
    old.run(&["export", "runs/top", "--out", "before"]).succeeds();
    let new = Scratch::new();
    for entry in fs::read_dir(old.path("")).unwrap().flatten() {
        fs::rename(entry.path(), new.path("").join(entry.file_name())).unwrap();
    }
    let adapters_base = |out: &str, more: &[&str]| {
        new.run(&[&["export", RUN, "--adapter", "--out", out], more].concat()).succeeds();
        let config: Value = serde_json::from_str(&new.read(&format!("{out}/adapter_config.json"))).unwrap();
        PathBuf::from(config["base_model_name_or_path"].as_str().unwrap())
    };
    let base = new.path("base").canonicalize().unwrap();
    assert_eq!([adapters_base("found", &[]), adapters_base("named", &["--base", "base"])], [base.clone(), base]);

    // Another project has taken the old place.
    let mut changed = fs::read(new.path("base/model.safetensors")).unwrap();
    *changed.last_mut().unwrap() ^= 1;
    old.write("base/model.safetensors", changed);
    old.write("base/config.json", new.read("base/config.json"));
    new.run(&["export", "runs/top", "--out", "after"]).succeeds();
    let [before, after] =
        ["before", "after"].map(|out| read_safetensors(&new.path(&format!("{out}/model.safetensors"))));
    assert!(before == after);
    new.train(Launch::Ranks(2), &[&on_top[..], &["--stop-after", "2"]].concat()).succeeds();
    assert_eq!(new.series("runs/top", "loss").len(), 2);
}

#[test]
fn resuming_refuses_to_train_other_tensors() {
    let scratch = super::scratch("llama");
    scratch.train(Launch::Alone, &["--stop-after", "1"]).succeeds();
    for key in ["lora.rank=4", "lora.alpha=6", "lora.targets=['q_proj']", "train.freeze=['*.0.*']"] {
        let name = key.split('=').next().unwrap();
        scratch.train(Launch::Alone, &[key]).refuses(&["the tensors that train are not those of", name]);
    }
}

#[test]
fn random_weights_and_other_runs_serve_as_bases_one_on_another() {
    let scratch = Scratch::with_tiny_run();
    let loss = |keys: &[&str]| {
        scratch.eval(Launch::Alone, &[keys, &["data.valid=text.jsonl"]].concat())["valid_loss"].as_f64().unwrap()
    };
    let first = ["output.dir=first", "train.freeze=['*.mlp.*']", "checkpoint.keep=1", "checkpoint.every=2"];
    scratch.train(Launch::Alone, &[&first[..], &["--stop-after", "2"]].concat()).succeeds();
    let first_config = scratch.read("run.toml");
    let (_, rest) = first_config.trim_start().split_once('\n').unwrap();
    let second_config = format!("model.from = 'first'\nlora = {{ targets = ['o_proj', 'lm_head'] }}\n{rest}");
    scratch.write("run.toml", &second_config);
    scratch.train(Launch::Alone, &["--stop-after", "3"]).succeeds();

    // The first run goes on, and would remove the checkpoint that the second started from.
    scratch.write("run.toml", &first_config);
    scratch.train(Launch::Alone, &first).succeeds();
    scratch.write("run.toml", &second_config);
    scratch.train(Launch::Ranks(2), &[]).succeeds();
    let trained = loss(&[]);

    scratch.run(&["export", RUN, "--out", "out"]).succeeds();
    assert!(read_safetensors(&scratch.path("out/model.safetensors")).contains_key("lm_head.weight"));
    for source in ["out", RUN] {
        scratch.write("run.toml", format!("model.from = '{source}'\n{rest}"));
        assert!((loss(&["output.dir=other"]) - trained).abs() < 3e-5, "{source}");
    }
    let sample =
        |source| scratch.run(&["generate", source, "--prompt", "The", "--tokens", "8"]).succeeds().stdout.clone();
    assert_eq!(sample(RUN), sample("out"));
}
