//! Merged exports, and adapters for PEFT.

use std::fs;

use serde_json::{Value, json};

use super::MODELS;
use crate::compare::{check_all, largest_gap};
use crate::export::python::python;
use crate::fixtures::Fixture;
use crate::support::{Launch, RUN, Scratch, finish, read_safetensors, repository};

/// The logits of the run's first sample, from the weights that these `keys` lead to.
fn logits(scratch: &Scratch, keys: &[&str]) -> Vec<f64> {
    let dump = ["--fresh", "train.steps=1", "output.dir=probe", "output.dump_activations=dump.safetensors"];
    scratch.train(Launch::Alone, &[keys, &dump].concat()).succeeds();
    crate::parity::read_logits(&scratch.path("dump.safetensors")).1
}

#[test]
fn a_merged_export_has_the_runs_logits_though_its_head_was_tied() {
    let model = "gpt2";
    let base = Fixture { model, packed: true }.folder();
    let scratch = super::scratch(model);
    // With this rate the fifth step changes nothing, and dumps the logits of the adapters as they are saved.
    scratch.train(Launch::Alone, &[]).succeeds();
    let fifth = ["train.steps=5", "optimizer.lr=0", "output.dump_activations=dump.safetensors"];
    scratch.train(Launch::Alone, &fifth).succeeds();
    let want = crate::parity::read_logits(&scratch.path("dump.safetensors")).1;

    let config = scratch.read("run.toml");
    scratch.write("run.toml", config.split("[lora]").next().unwrap());
    for (out, options) in [("plain", vec![]), ("like", vec!["--base", base.to_str().unwrap()])] {
        scratch.run(&[&["export", RUN, "--out", out], &options[..]].concat()).succeeds();
        let config: Value = serde_json::from_str(&scratch.read(&format!("{out}/config.json"))).unwrap();
        assert_eq!(config["tie_word_embeddings"], json!(false));
        let [before, after] = [&base, &scratch.path(out)].map(|it| read_safetensors(&it.join("model.safetensors")));
        assert!(before["transformer.wte.weight"] == after["transformer.wte.weight"]);
        let got = logits(&scratch, &[&format!("model.from={out}"), "data.skip=[[1, 4]]"]);
        assert!(largest_gap(&got, &want) < 2e-4, "{out}: {}", largest_gap(&got, &want));
    }
}

#[test]
#[ignore = "needs Python with transformers and PEFT"]
fn peft_loads_each_adapter_and_gives_the_merged_exports_logits() {
    let scratches = MODELS.map(super::scratch);
    check_all(&Vec::from_iter(0..MODELS.len()), 2, |&index| {
        let scratch = &scratches[index];
        // The default targets of these include the shared experts.
        let config = scratch.read("run.toml");
        let has_default = ["deepseek-v3-odd", "qwen3-next-odd"].contains(&MODELS[index]);
        scratch.write("run.toml", if has_default { config.split("targets =").next().unwrap() } else { &config });
        scratch.train(Launch::Alone, &["train.steps=2"]).succeeds();
        scratch.run(&["export", RUN, "--out", "merged"]).succeeds();
        scratch.run(&["export", RUN, "--adapter", "--out", "adapter"]).succeeds();
        assert!(!fs::exists(scratch.path("adapter/config.json")).unwrap());
    });
    let mut command = python();
    command.arg(repository("tests/e2e/load_adapters.py")).args(scratches.iter().map(|scratch| scratch.path("")));
    let found = finish(command.env("HF_HUB_OFFLINE", "1")).succeeds().json();
    for (model, found) in MODELS.iter().zip(found.as_array().unwrap()) {
        let [merged, base] = ["from_merged", "from_base"].map(|field| found[field].as_f64().unwrap());
        assert!(merged < 2e-4 && base > 0.01, "{model}: {found}");
    }
}
