//! Exports loaded by their own libraries, in the interpreter `PRIMUS_RT_PYTHON`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::sublayers::train_unusual_layers;
use super::{HYBRID, from_fixture, from_folder, train_and_export, with_model, write_chat_model};
use crate::support::{Launch, RUN, Scratch, assert_close, finish, repository};

/// An export, the class that must load it, and our loss.
struct Case(Scratch, &'static str, f64);

impl Case {
    fn of_fixture(name: &str, class: &'static str) -> Self {
        let scratch = with_model("");
        let loss = train_and_export(&scratch, &from_fixture(name), &[]);
        Self(scratch, class, loss)
    }

    /// A fixture as the text model of a `family`, such as `Qwen3_5`, that is published with a vision tower.
    fn of_vision_base(name: &str, family: &str, class: &'static str) -> Self {
        let make = "import json, sys, transformers as t
vision = dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=2, out_hidden_size=16)
vision |= dict(num_hidden_layers=1, num_attention_heads=2)
text = json.load(open(sys.argv[1]))
tied = text['tie_word_embeddings']
config = getattr(t, sys.argv[3] + 'Config')(text_config=text, vision_config=vision, tie_word_embeddings=tied)
getattr(t, sys.argv[3] + 'ForConditionalGeneration')(config).save_pretrained(sys.argv[2])";
        let scratch = with_model("");
        let config = repository(&format!("tests/fixtures/models/{name}/config.json"));
        finish(python().args(["-c", make]).arg(config).arg(scratch.path("base")).arg(family)).succeeds();
        let loss = train_and_export(&scratch, &from_folder("base"), &[]);
        Self(scratch, class, loss)
    }

    /// A fixture, exported as `primus_rt`.
    fn as_ours(name: &str) -> Self {
        let scratch = with_model("");
        let loss = train_and_export(&scratch, &from_fixture(name), &["--family", "primus_rt"]);
        Self(scratch, "PrimusRtForCausalLM", loss)
    }

    /// A Llama with a mixer of each kind, after both kinds of distillation.
    fn of_distilled_hybrid() -> Self {
        let scratch = with_model("");
        let llama = repository("tests/fixtures/models/llama").display().to_string();
        scratch.run(&["convert", &llama, "--pattern", "gdn,mla,kda,mamba2", "--out", "hybrid"]).succeeds();
        let taught = |student| [from_folder(student), vec![format!("distill.teacher={llama}")]].concat();
        let layerwise =
            [taught("hybrid"), vec!["distill.layerwise=true".into(), "output.dir=layerwise".into()]].concat();
        scratch.train(Launch::Alone, &Vec::from_iter(layerwise.iter().map(String::as_str))).succeeds();
        let loss = train_and_export(&scratch, &taught("layerwise"), &[]);
        Self(scratch, "PrimusRtForCausalLM", loss)
    }

    fn of_sizes(sizes: &str, class: &'static str) -> Self {
        // Weights this large make every sublayer matter to the loss.
        let scratch = with_model(&format!("hidden_size = 40, init_std = 0.2, {sizes}"));
        let loss = train_and_export(&scratch, &[], &["--shard-size", "50000"]);
        Self(scratch, class, loss)
    }
}

pub fn python() -> Command {
    Command::new(std::env::var_os("PRIMUS_RT_PYTHON").unwrap_or("python3".into()))
}

/// Returns what `load_exports.py` found.
fn assert_loaded(cases: &[Case]) -> Value {
    let first = &cases[0].0;
    let mut command = python();
    command.arg(repository("tests/e2e/load_exports.py")).arg(first.path("held.txt"));
    command.args(cases.iter().map(|Case(scratch, ..)| scratch.path("out"))).env("HF_HOME", first.path("cache"));
    let found = finish(command.env("HF_HUB_OFFLINE", "1")).succeeds().json();
    for (number, Case(scratch, class, loss)) in cases.iter().enumerate() {
        let what = format!("case {number}, {class}");
        let theirs = &found[number];
        assert_eq!((&theirs["class"], &theirs["faults"]), (&json!(class), &json!([])), "{what}");
        assert_eq!(theirs["targets"].as_f64(), Some(scratch.series(RUN, "valid_targets")[0]), "{what}");
        assert_close(&what, &[theirs["loss"].as_f64().unwrap()], &[*loss], 3e-5);
        println!("{what}: our loss {loss}, theirs {}", theirs["loss"]);
    }
    found
}

#[test]
#[ignore = "needs Python with transformers"]
fn loads_each_family_of_transformers() {
    assert_loaded(&[
        Case::of_fixture("llama", "LlamaForCausalLM"),
        Case::of_fixture("gpt2", "GPT2LMHeadModel"),
        Case::of_fixture("qwen3-5", "Qwen3_5ForCausalLM"),
        Case::of_vision_base("qwen3-5", "Qwen3_5", "Qwen3_5ForConditionalGeneration"),
        Case::of_fixture("llama-odd", "LlamaForCausalLM"),
        Case::of_fixture("gpt2-odd", "GPT2LMHeadModel"),
        Case::of_fixture("qwen3-5-odd", "Qwen3_5ForCausalLM"),
        Case::of_fixture("olmo-hybrid-odd", "OlmoHybridForCausalLM"),
        Case::of_fixture("mamba2-odd", "Mamba2ForCausalLM"),
        Case::of_fixture("olmo-hybrid", "OlmoHybridForCausalLM"),
        Case::of_fixture("mamba2", "Mamba2ForCausalLM"),
        Case::of_sizes(
            "layers = 2, pattern = ['attention'], attention = { heads = 4, kv_heads = 2, head_dim = 14 }, \
             family = 'llama', rope_scaling = { kind = 'yarn', factor = 4, original_length = 32 }",
            "LlamaForCausalLM",
        ),
        Case::of_sizes(
            "layers = 2, pattern = ['attention'], attention = { heads = 4, bias = true }, norm = 'layer', \
             mlp = 'gelu', mlp_bias = true, learned_positions = 130, tie_embeddings = false",
            "GPT2LMHeadModel",
        ),
        Case::of_sizes(
            "layers = 3, pattern = ['gdn', 'attention'], norm = 'rms_plus_one', gdn = { key_heads = 1, \
             value_heads = 3, key_dim = 8 }, attention = { heads = 2, qk_norm = 'head', output_gate = true, rope_dim = 6 }",
            "Qwen3_5ForCausalLM",
        ),
        Case::of_sizes("layers = 2, pattern = ['mamba2'], mlp = 'none', mamba2.head_dim = 10", "Mamba2ForCausalLM"),
    ]);
}

#[test]
#[ignore = "needs Python with transformers"]
fn loads_each_moe_family_and_any_mix_with_experts() {
    assert_loaded(&[
        Case::of_fixture("deepseek-v3", "DeepseekV3ForCausalLM"),
        Case::of_fixture("deepseek-v3-odd", "DeepseekV3ForCausalLM"),
        Case::of_fixture("qwen3-next", "Qwen3NextForCausalLM"),
        Case::of_fixture("qwen3-next-odd", "Qwen3NextForCausalLM"),
        Case::of_fixture("kimi-linear", "KimiLinearForCausalLM"),
        Case::of_fixture("qwen3-5-moe", "Qwen3_5MoeForCausalLM"),
        Case::of_sizes("layers = 2, pattern = ['mla'], mla.heads = 3", "DeepseekV3ForCausalLM"),
        Case::of_sizes("layers = 2, gdn.key_dim = 8, mlp = 'moe', moe.experts = 3", "PrimusRtForCausalLM"),
        Case::as_ours("deepseek-v3-odd"),
        Case::as_ours("qwen3-next-odd"),
        Case::as_ours("kimi-linear"),
    ]);
}

#[test]
#[ignore = "needs Python with transformers"]
fn loads_the_other_families_and_continues_a_prompt_alike() {
    let attention = "attention = { heads = 4, kv_heads = 2, rope_dim = 0 }";
    let cases = [
        Case::of_fixture("qwen2-odd", "Qwen2ForCausalLM"),
        Case::of_fixture("qwen3-odd", "Qwen3ForCausalLM"),
        Case::of_fixture("qwen3-moe-odd", "Qwen3MoeForCausalLM"),
        Case::of_fixture("mistral-odd", "MistralForCausalLM"),
        Case::of_fixture("olmo3-odd", "Olmo3ForCausalLM"),
        Case::of_fixture("smollm3-odd", "SmolLM3ForCausalLM"),
        Case::of_fixture("glm4-moe-odd", "Glm4MoeForCausalLM"),
        Case::of_fixture("gemma3-odd", "Gemma3ForCausalLM"),
        Case::of_vision_base("gemma3-odd", "Gemma3", "Gemma3ForConditionalGeneration"),
        Case::of_fixture("nemotron-h-odd", "NemotronHForCausalLM"),
        Case::of_fixture("granite-odd", "GraniteMoeHybridForCausalLM"),
        Case::of_fixture("lfm2-odd", "Lfm2ForCausalLM"),
        Case::as_ours("gemma3-odd"),
        Case::as_ours("nemotron-h-odd"),
        Case::as_ours("granite-odd"),
        Case::as_ours("lfm2-odd"),
        Case::of_sizes(
            "layers = 2, pattern = ['attention'], attention = { heads = 2, windows = [9, 0] }, family = 'mistral'",
            "MinistralForCausalLM",
        ),
        Case::of_sizes(
            &format!(
                "layers = 3, pattern = ['mamba2', 'attention', 'mlp'], mlp = 'relu2', tie_embeddings = false, \
                 mamba2.head_dim = 10, {attention}"
            ),
            "NemotronHForCausalLM",
        ),
        Case::of_sizes(
            &format!("layers = 2, pattern = ['mamba2', 'attention'], mamba2.head_dim = 10, moe.size = 8, {attention}"),
            "GraniteMoeHybridForCausalLM",
        ),
        Case::of_sizes(
            &format!("layers = 1, pattern = ['attention'], logit_scale = 0.3, {attention}"),
            "GraniteMoeHybridForCausalLM",
        ),
    ];
    let found = assert_loaded(&cases);
    for (number, Case(scratch, class, _)) in cases.iter().enumerate() {
        let [prompt, greedy] = ["prompt", "greedy"].map(|key| found[number][key].as_str().unwrap());
        let args = ["generate", "out", "--prompt", prompt, "--tokens", "8", "--temperature", "0", "--device", "cpu"];
        assert_eq!(scratch.run(&args).succeeds().stdout.trim_end(), greedy.trim_end(), "case {number}, {class}");
    }
}

#[test]
#[ignore = "needs Python with transformers, 5 or 4.57"]
fn loads_the_families_that_transformers_4_has_too() {
    let yarn = "rope_theta = 500, rope_scaling = { kind = 'yarn', factor = 4, original_length = 32 }";
    let experts = "moe = { router = 'sigmoid', size = 8, shared_size = 8 }";
    assert_loaded(&[
        Case::of_fixture("llama-odd", "LlamaForCausalLM"),
        Case::of_fixture("gpt2", "GPT2LMHeadModel"),
        Case::of_fixture("mamba2", "Mamba2ForCausalLM"),
        Case::of_fixture("mamba2-odd", "Mamba2ForCausalLM"),
        Case::of_fixture("qwen3-next", "Qwen3NextForCausalLM"),
        Case::of_fixture("deepseek-v3", "DeepseekV3ForCausalLM"),
        Case::of_sizes(
            &format!("layers = 1, pattern = ['attention'], attention.heads = 2, {yarn}"),
            "LlamaForCausalLM",
        ),
        Case::of_sizes(&format!("layers = 2, pattern = ['mla'], {experts}, {yarn}"), "DeepseekV3ForCausalLM"),
        Case::of_sizes("layers = 1, gdn.key_dim = 8, norm = 'rms_plus_one'", "PrimusRtForCausalLM"),
        Case::of_sizes(&format!("layers = 1, gdn.key_dim = 8, {experts}"), "PrimusRtForCausalLM"),
    ]);
}

#[test]
#[ignore = "needs Python with flash-linear-attention"]
fn loads_each_family_of_fla() {
    assert_loaded(&[
        Case::of_fixture("fla-gdn", "GatedDeltaNetForCausalLM"),
        Case::of_fixture("fla-gdn-attn", "GatedDeltaNetForCausalLM"),
        Case::of_fixture("fla-gdn-bare", "GatedDeltaNetForCausalLM"),
        Case::of_fixture("fla-kda", "KDAForCausalLM"),
        Case::of_fixture("fla-kda-odd", "KDAForCausalLM"),
        Case::of_fixture("fla-kda-attn-odd", "KDAForCausalLM"),
        Case::of_sizes("layers = 2, gdn = { key_dim = 12, value_dim = 20 }", "GatedDeltaNetForCausalLM"),
        Case::of_sizes("layers = 2, pattern = ['kda'], kda.key_dim = 12", "KDAForCausalLM"),
    ]);
}

/// The recipe's layers and options, at a fraction of its widths.
fn shrunk_zebra_llama() -> Case {
    let scratch = with_model("");
    scratch.write("run.toml", fs::read(repository("configs/zebra-llama-1b.toml")).unwrap());
    let settings = "model.vocab_size=257 model.hidden_size=64 model.mlp_size=96 model.init_std=0.1 \
        model.mamba2.heads=16 model.mamba2.head_dim=4 model.mamba2.state_size=8 model.mla.heads=4 model.mla.q_rank=42 \
        model.mla.kv_rank=12 model.mla.plain_dim=8 model.mla.rope_dim=8 model.mla.value_dim=16 data.train=text.jsonl \
        data.valid=held.txt data.tokenizer=bytes data.seq_len=128 train.steps=3 train.global_batch=2 train.device=cpu \
        train.micro_batch=1 train.precision=f32 optimizer.warmup_steps=0 output.dir=runs/run";
    let loss = train_and_export(&scratch, &settings.split_whitespace().map(Into::into).collect::<Vec<_>>(), &[]);
    Case(scratch, "PrimusRtForCausalLM", loss)
}

#[test]
#[ignore = "needs Python with transformers"]
fn loads_any_mix_with_the_code_that_comes_with_it() {
    let chat = with_model(HYBRID);
    write_chat_model(&chat);
    let loss = train_and_export(&chat, &["data.bos=^".into()], &[]);
    let (unusual, unusual_loss) = train_unusual_layers();
    let mix = |sizes: &str| Case::of_sizes(sizes, "PrimusRtForCausalLM");
    let found = assert_loaded(&[
        Case(chat, "PrimusRtForCausalLM", loss),
        shrunk_zebra_llama(),
        Case::of_distilled_hybrid(),
        Case(unusual, "PrimusRtForCausalLM", unusual_loss),
        mix("layers = 5, pattern = ['gdn', 'kda', 'mamba2', 'attention', 'mla'], tie_embeddings = false, \
             gdn = { key_heads = 1, value_heads = 3, key_dim = 12, value_dim = 7, negative_eigenvalues = true }, \
             kda = { key_dim = 10, conv_size = 2 }, mamba2 = { heads = 6, head_dim = 5, state_size = 9, groups = 3 }, \
             attention = { heads = 4, kv_heads = 2, window = 9, qk_norm = 'all', norm_after = true }, \
             mla = { heads = 3, q_rank = 11, rope_interleaved = true }, \
             rope_scaling = { kind = 'yarn', factor = 4, original_length = 32 }"),
        mix("layers = 3, pattern = ['kda', 'attention', 'gdn'], norm = 'rms_plus_one', mlp = 'none', \
             kda = { key_dim = 8, lower_bound = -3 }, gdn = { key_dim = 8, conv_size = 0, output_gate = 'none' }, \
             attention = { heads = 2, qk_norm = 'head', output_gate = true, bias = true, rope_dim = 12 }, \
             rope_scaling = { kind = 'llama3', factor = 8, original_length = 64 }"),
        mix("layers = 2, pattern = ['mamba2', 'attention'], norm = 'layer', mlp = 'gelu', mlp_bias = true, \
             learned_positions = 130, mamba2 = { head_dim = 16, conv_size = 1 }"),
    ]);
    assert_eq!(found[0]["chat"], "<user>hi");
}
