//! Merged exports, and adapters for PEFT.

use std::fs;

use serde_json::{Value, json};

use crate::compare::{check_all, largest_gap};
use crate::export::python::python;
use crate::fixtures::Fixture;
use crate::support::{Launch, RUN, Scratch, finish, read_safetensors, repository};

/// All of Nemotron-H's modules that PEFT takes.
const NEMOTRON_TARGETS: [&str; 9] =
    ["in_proj", "q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "fc1_latent_proj", "fc2_latent_proj"];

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
fn an_adapter_targets_the_modules_that_transformers_renames_by_both_names() {
    let scratch = super::scratch("kimi-linear");
    let targets = "lora.targets=['layers.0.self_attn.f_a_proj','layers.1.block_sparse_moe.shared_experts.up_proj']";
    scratch.train(Launch::Alone, &["train.steps=1", targets]).succeeds();
    scratch.run(&["export", RUN, "--adapter", "--out", "adapter"]).succeeds();
    let config: Value = serde_json::from_str(&scratch.read("adapter/adapter_config.json")).unwrap();
    let want = [
        "layers.0.self_attn.f_a_proj",
        "layers.0.self_attn.forget_gate.f_a_proj",
        "layers.1.block_sparse_moe.shared_experts.up_proj",
        "layers.1.mlp.shared_experts.up_proj",
    ];
    assert_eq!(config["target_modules"], json!(want));
    scratch.run(&["generate", "adapter", "--prompt", "a"]).refuses(&["a LoRA adapter without its base"]);
}

#[test]
fn an_adapter_that_peft_cannot_load_is_named_before_the_first_step_and_by_its_export() {
    let scratch = super::scratch("mamba2");
    let warning = ["PEFT refuses an adapter on out_proj", "lora.targets = [\"in_proj\"]"];
    scratch.train(Launch::Alone, &["train.steps=1"]).succeeds().says(&warning);
    scratch.run(&["export", RUN, "--adapter", "--out", "refused"]).succeeds().says(&warning);

    let on_that_run = ["train.steps=1", "lora.targets=['in_proj']", "output.dir=next", &format!("model.from={RUN}")];
    assert!(!scratch.train(Launch::Alone, &on_that_run).succeeds().stderr.contains("PEFT"));
    scratch.run(&["export", "next", "--adapter", "--out", "next-adapter"]).succeeds().says(&["names no base", RUN]);
}

#[test]
#[ignore = "needs Python with transformers and PEFT"]
fn peft_loads_each_adapter_and_gives_the_merged_exports_logits() {
    let models = "llama llama-odd gpt2 qwen3-5-odd olmo-hybrid-odd mamba2-odd qwen3-5-moe qwen3-next-odd deepseek-v3-odd \
        kimi-linear mistral-odd qwen2-odd qwen3-odd qwen3-moe-odd smollm3-odd olmo3-odd glm4-moe-odd gemma3-odd \
        nemotron-h-odd granite-odd lfm2-odd";
    let cases = Vec::from_iter(models.split(' ').map(|model| (model, super::scratch(model))));
    check_all(&Vec::from_iter(0..cases.len()), 2, |&index| {
        let (model, scratch) = &cases[index];
        let config = scratch.read("run.toml");
        let without_targets = config.split("targets =").next().unwrap();
        match *model {
            // The default targets of these include the shared experts.
            "deepseek-v3-odd" | "qwen3-next-odd" => scratch.write("run.toml", without_targets),
            "nemotron-h-odd" => scratch.write("run.toml", format!("{without_targets}targets = {NEMOTRON_TARGETS:?}")),
            _ => scratch.write("run.toml", &config),
        };
        scratch.train(Launch::Alone, &["train.steps=2"]).succeeds();
        scratch.run(&["export", RUN, "--out", "merged"]).succeeds();
        scratch.run(&["export", RUN, "--adapter", "--out", "adapter"]).succeeds();
        assert!(!fs::exists(scratch.path("adapter/config.json")).unwrap());
    });
    let mut command = python();
    command.arg(repository("tests/e2e/load_adapters.py")).args(cases.iter().map(|(_, scratch)| scratch.path("")));
    let found = finish(command.env("HF_HUB_OFFLINE", "1")).succeeds().json();
    for ((model, _), found) in cases.iter().zip(found.as_array().unwrap()) {
        let [merged, base] = ["from_merged", "from_base"].map(|field| found[field].as_f64().unwrap());
        assert!(merged < 2e-4 && base > 0.01, "{model}: {found}");
    }
}
