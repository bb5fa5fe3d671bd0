//! The command `export`.

mod derived;
pub mod python;
mod sublayers;
mod untrained;

use std::fs;

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::fixtures::{MORE, MORE_MOE, USUAL_MOE};
use crate::support::{Launch, RUN, Scratch, assert_close, read_safetensors, repository};

/// The validation data: one document, shorter than a sample.
const HELD: &str =
    "The square of 151 is 22801, the square of 152 is 23104, and the square of 153 is 23409. So it goes.";
const TRAINING: &str = r#"
data = { train = "text.jsonl", valid = "held.txt", seq_len = 128 }
train = { steps = 3, global_batch = 2, device = "cpu" }
optimizer = { lr = 0.01 }
checkpoint = { every = 1 }
"#;
const HYBRID: &str = "hidden_size = 24, layers = 2, pattern = ['gdn', 'mla'], gdn.key_dim = 12, mla.kv_rank = 10";

/// A folder whose `run.toml` has `model` as the contents of its `[model]`.
fn with_model(model: &str) -> Scratch {
    let scratch = Scratch::with_tiny_run();
    scratch.write("run.toml", format!("model = {{ {model} }}{TRAINING}"));
    scratch.write("held.txt", HELD);
    scratch
}

/// The arguments that start a run from a fixture, whose first 128 ids are taken for ASCII.
fn from_fixture(name: &str) -> Vec<String> {
    from_folder(&repository(&format!("tests/fixtures/models/{name}")).display().to_string())
}

fn from_folder(folder: &str) -> Vec<String> {
    vec![format!("model.from={folder}"), "data.tokenizer=bytes".into(), r#"data.eos="\n""#.into()]
}

/// Trains, exports to `out`, and returns the validation loss.
fn train_and_export(scratch: &Scratch, settings: &[String], options: &[&str]) -> f64 {
    scratch.train(Launch::Ranks(2), &settings.iter().map(String::as_str).collect::<Vec<_>>()).succeeds();
    scratch.run(&[&["export", RUN, "--out", "out"], options].concat()).succeeds();
    scratch.series(RUN, "valid_loss")[0]
}

/// The validation loss of a folder as `model.from`, with its own tokenizer.
fn loss_of(scratch: &Scratch, folder: &str) -> f64 {
    scratch.write("from.toml", format!("model = {{ from = '{folder}' }}{TRAINING}"));
    scratch.run(&["eval", "--json", "--config", "from.toml"]).succeeds().json()["valid_loss"].as_f64().unwrap()
}

fn json_of(scratch: &Scratch, name: &str) -> Value {
    serde_json::from_str(&scratch.read(name)).unwrap()
}

#[test]
fn an_export_has_its_familys_tensors_and_reads_back() {
    let dense = ["fla-gdn-attn", "fla-kda-odd", "llama", "gpt2", "qwen3-5", "olmo-hybrid", "mamba2"];
    for name in dense.into_iter().chain(USUAL_MOE).chain(MORE).chain(MORE_MOE) {
        let scratch = with_model("");
        let mut settings = from_fixture(name);
        settings.push("optimizer.lr=0".into());
        let loss = train_and_export(&scratch, &settings, &[]);
        let original = read_safetensors(&repository(&format!("tests/fixtures/models/{name}/model.safetensors")));
        assert!(read_safetensors(&scratch.path("out/model.safetensors")) == original, "{name}");
        assert_close(name, &[loss_of(&scratch, "out")], &[loss], 1e-6);
    }
}

#[test]
fn any_step_exports_in_shards_or_in_bf16() {
    let scratch = with_model(HYBRID);
    train_and_export(&scratch, &["eval.every=1".into()], &["--step", "1", "--shard-size", "20000"]);
    let losses = scratch.series(RUN, "valid_loss");
    assert_close("shards", &[loss_of(&scratch, "out")], &losses[..1], 1e-6);
    let index = json_of(&scratch, "out/model.safetensors.index.json");
    for (tensor, file) in index["weight_map"].as_object().unwrap() {
        let shard = read_safetensors(&scratch.path("out").join(file.as_str().unwrap()));
        let bytes: usize = shard.values().map(|tensor| 4 * tensor.values.len()).sum();
        assert!(shard.contains_key(tensor) && (bytes <= 20_000 || shard.len() == 1), "{tensor} in {file}");
    }

    fs::create_dir(scratch.path("half")).unwrap();
    scratch.run(&["export", "runs/run/checkpoints/step-000003", "--out", "half", "--dtype", "bf16"]).succeeds();
    let file = fs::read(scratch.path("half/model.safetensors")).unwrap();
    assert!(SafeTensors::deserialize(&file).unwrap().iter().all(|(_, tensor)| tensor.dtype() == Dtype::BF16));
    assert_eq!(json_of(&scratch, "half/config.json")["dtype"], "bfloat16");
    assert_close("bf16", &[loss_of(&scratch, "half")], &losses[2..], 5e-3);
}

#[test]
fn a_bf16_export_of_moe_keeps_the_routers_biases_exact() {
    let scratch = with_model("");
    train_and_export(&scratch, &from_fixture("deepseek-v3-odd"), &["--dtype", "bf16"]);
    let file = fs::read(scratch.path("out/model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    let exact = tensors.iter().filter(|(_, tensor)| tensor.dtype() == Dtype::F32).map(|(name, _)| name);
    assert_eq!(Vec::from_iter(exact), ["model.layers.1.mlp.gate.e_score_correction_bias"]);
}

const OTHER_TEMPLATES: [&str; 3] =
    ["chat_template.json", "additional_chat_templates/tool_use.jinja", "additional_chat_templates/mine.jinja"];

/// A model folder `chat`, with a chat template and a second token that ends a generation.
fn write_chat_model(scratch: &Scratch) {
    scratch.train(Launch::Alone, &["output.dir=first"]).succeeds();
    scratch.run(&["export", "first", "--out", "chat"]).succeeds();
    scratch.write("chat/chat_template.jinja", "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}");
    scratch.write("chat/generation_config.json", json!({"eos_token_id": [0], "max_new_tokens": 9}).to_string());
    scratch.write("run.toml", format!("model = {{ from = 'chat' }}{TRAINING}"));
}

#[test]
fn the_tokenizer_and_chat_template_outlast_a_resume_without_their_folder() {
    let scratch = with_model(HYBRID);
    write_chat_model(&scratch);
    OTHER_TEMPLATES.iter().for_each(|name| drop(scratch.write(&format!("chat/{name}"), name)));
    scratch.train(Launch::Alone, &["data.bos=^", "--stop-after", "1"]).succeeds();
    fs::rename(scratch.path("chat"), scratch.path("moved")).unwrap();
    let loss = train_and_export(&scratch, &["data.bos=^".into()], &[]);

    assert_eq!(scratch.read("out/chat_template.jinja"), scratch.read("moved/chat_template.jinja"));
    OTHER_TEMPLATES.iter().for_each(|name| assert_eq!(scratch.read(&format!("out/{name}")), *name));
    assert_eq!(json_of(&scratch, "out/tokenizer_config.json")["split_special_tokens"], true);
    let generation = json!({"bos_token_id": b'^', "eos_token_id": [256, 0], "max_new_tokens": 9});
    assert_eq!(json_of(&scratch, "out/generation_config.json"), generation);
    let config = json_of(&scratch, "out/config.json");
    assert_eq!([&config["bos_token_id"], &config["eos_token_id"]], [94, 256]);
    assert_close("with its start token", &[loss_of(&scratch, "out")], &[loss], 1e-6);
}

#[test]
fn mla_exports_with_the_interleaved_rope_that_servers_assume() {
    for q_rank in [0, 6] {
        let mla = format!("mla = {{ heads = 2, q_rank = {q_rank}, plain_dim = 3, rope_dim = 6, value_dim = 4 }}");
        let scratch = with_model(&format!("hidden_size = 16, layers = 1, init_std = 0.5, pattern = ['mla'], {mla}"));
        let loss = train_and_export(&scratch, &[], &[]);
        assert_eq!(json_of(&scratch, "out/config.json")["rope_interleave"], true);
        assert_close("interleaved", &[loss_of(&scratch, "out")], &[loss], 1e-6);
        scratch.run(&["export", RUN, "--out", "again", "--base", "out"]).succeeds();
        assert_close("as its own base", &[loss_of(&scratch, "again")], &[loss], 1e-6);
    }
}

#[test]
fn a_base_gives_its_tokenizer_only_if_that_is_the_runs() {
    let scratch = with_model(&format!("{HYBRID}, vocab_size = 8"));
    let tokenizer = |the: u8, square: u8| {
        let vocab = json!({"?": 0, "The": the, "square": square, "<|endoftext|>": 3});
        let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "?"});
        json!({"pre_tokenizer": {"type": "Whitespace"}, "model": model}).to_string()
    };
    let export = |out| scratch.run(&["export", RUN, "--out", out, "--base", "base"]);
    let id_in = |out| json_of(&scratch, &format!("{out}/tokenizer.json"))["model"]["vocab"]["The"].clone();
    let gone = scratch.write("words/tokenizer.json", tokenizer(1, 2));
    scratch.run(&["prepare", "text.jsonl", "--out", "tokens", "--tokenizer", "./words"]).succeeds();
    scratch.train(Launch::Alone, &["data.train=tokens", "data.valid=tokens"]).succeeds();
    scratch.run(&["export", RUN, "--out", "base"]).succeeds();
    let extras = ["LICENSE", "tokenizer.model", OTHER_TEMPLATES[2]];
    extras.iter().for_each(|name| drop(scratch.write(&format!("base/{name}"), name)));
    let extras_in = |out| extras.map(|name| scratch.path(out).join(name).exists());

    scratch.write("base/tokenizer.json", tokenizer(2, 1));
    export("own").succeeds().says(&["is not the run's"]);
    assert_eq!((id_in("own"), extras_in("own")), (json!(1), [true, false, false]));

    fs::remove_file(gone).unwrap();
    export("none").succeeds().says(&["is not the run's", "no tokenizer"]);
    assert!(!scratch.path("none/tokenizer.json").exists());

    scratch.write("base/tokenizer.json", tokenizer(1, 2));
    assert!(!export("same").succeeds().stderr.contains("tokenizer"));
    assert_eq!((id_in("same"), extras_in("same")), (json!(1), [true; 3]));
}

#[test]
fn a_finished_run_exports_as_another_family() {
    let scratch = with_model("hidden_size = 24, layers = 1, gdn.key_dim = 12");
    let loss = train_and_export(&scratch, &[], &["--family", "primus_rt"]);
    assert_eq!(json_of(&scratch, "out/config.json")["model_type"], "primus_rt");
    assert_close("family", &[loss_of(&scratch, "out")], &[loss], 1e-6);
    scratch.train(Launch::Alone, &["model.family=primus_rt"]).succeeds().says(&["export --family primus_rt"]);
    let as_its_own = scratch.run(&["export", RUN, "--out", "own"]);
    as_its_own.succeeds().says(&["as gated_deltanet", "`import fla`", "--family primus_rt"]);
}

#[test]
fn a_family_that_may_compute_otherwise_is_warned_of() {
    let sizes =
        "hidden_size = 24, layers = 1, pattern = ['mamba2'], mlp = 'none', mamba2 = { head_dim = 12, groups = 2 }";
    let scratch = with_model(sizes);
    scratch.train(Launch::Alone, &["model.family=mamba2"]).succeeds().says(&["group"]);
    scratch.run(&["export", RUN, "--out", "out"]).succeeds().says(&["group"]);
}

#[test]
fn an_export_keeps_the_padding_id() {
    for name in ["gpt2", "mamba2"] {
        let scratch = with_model("");
        let fixture = repository("tests/fixtures/models").join(name);
        for file in ["config.json", "model.safetensors"] {
            scratch.write(&format!("source/{file}"), fs::read(fixture.join(file)).unwrap());
        }
        let mut config = json_of(&scratch, "source/config.json");
        config["pad_token_id"] = json!(5);
        scratch.write("source/config.json", config.to_string());
        train_and_export(&scratch, &from_folder("source"), &[]);
        assert_eq!(json_of(&scratch, "out/config.json")["pad_token_id"], 5, "{name}");
    }
}

#[test]
fn special_ids_survive_a_bare_infinity_and_a_byte_order_mark() {
    let fixture = repository("tests/fixtures/models/mamba2");
    let mut config: Value = serde_json::from_slice(&fs::read(fixture.join("config.json")).unwrap()).unwrap();
    config["bos_token_id"] = json!(1);
    config["eos_token_id"] = json!([b'\n', 11]);
    config["time_step_limit"] = json!([0.0, "Infinity"]);
    for (start, infinity) in [("", "Infinity"), ("\u{feff}", "1e308")] {
        let scratch = with_model("");
        scratch.write("source/model.safetensors", fs::read(fixture.join("model.safetensors")).unwrap());
        scratch.write("source/config.json", start.to_owned() + &config.to_string().replace("\"Infinity\"", infinity));
        train_and_export(&scratch, &from_folder("source"), &[]);
        let exported = json_of(&scratch, "out/config.json");
        for key in ["bos_token_id", "eos_token_id"] {
            assert_eq!(exported[key], config[key], "{key}, with {infinity}");
        }
    }
}

#[test]
fn a_sample_ends_at_every_end_that_the_model_lists() {
    let scratch = with_model(HYBRID);
    write_chat_model(&scratch);
    let added = |model| scratch.run(&["generate", model, "--prompt", "The"]).succeeds().stdout != "The\n";
    assert!(added("chat"));
    let every_byte = json!((0..256).collect::<Vec<_>>());
    scratch.write("chat/generation_config.json", json!({"eos_token_id": every_byte}).to_string());
    scratch.train(Launch::Alone, &[]).succeeds();
    assert!(!added("chat") && !added(RUN));

    let mut config = json_of(&scratch, "chat/config.json");
    config["eos_token_id"] = every_byte;
    scratch.write("chat/config.json", config.to_string());
    fs::remove_file(scratch.path("chat/generation_config.json")).unwrap();
    assert!(!added("chat"));
}

#[test]
fn a_refused_export_changes_nothing() {
    let scratch = with_model(HYBRID);
    let llama = repository("tests/fixtures/models/llama");
    train_and_export(&scratch, &[], &[]);
    scratch.write("killed/export.partial/model.safetensors", "");
    scratch.write("runs/run/checkpoints/step-000002/shard-00001.safetensors", "cut");
    let before = scratch.snapshot("");
    let cases: [(&[&str], &[&str]); 12] = [
        (&[RUN, "--out", "out"], &["--out out", "not empty"]),
        (&[RUN, "--out", "held.txt/out"], &["held.txt is not a folder"]),
        (&[RUN, "--out", "killed"], &["remove its export.partial"]),
        (&["nowhere", "--out", "new"], &["nowhere holds no checkpoint"]),
        (&[RUN, "--out", "new", "--step", "9"], &["--step 9", "[1, 2, 3]"]),
        (&["runs/run/checkpoints/step-000001", "--out", "new", "--step", "3"], &["--step 3", "[1]"]),
        (&[RUN, "--out", "new", "--step", "2"], &["shard-00001.safetensors", "3 bytes"]),
        (&[RUN, "--out", "new", "--family", "llama"], &["--family", "llama", "primus_rt"]),
        (&[RUN, "--out", "new", "--family", "llama", "--base", "out"], &["--family", "--base"]),
        (&[RUN, "--out", "new", "--dtype", "f16"], &["f32", "bf16"]),
        (&[RUN, "--out", "new", "--base", "./nowhere"], &["--base", "nowhere"]),
        (&[RUN, "--out", "new", "--base", llama.to_str().unwrap()], &["--base", "llama"]),
    ];
    for (args, words) in cases {
        scratch.run(&[&["export"], args].concat()).refuses(words);
        assert!(scratch.snapshot("") == before, "{args:?}");
    }
}

#[test]
fn a_run_without_a_tokenizer_exports_with_a_warning() {
    let scratch = with_model(HYBRID);
    scratch.train(Launch::Alone, &["data.train=mock", "data.valid=mock", "model.vocab_size=127"]).succeeds();
    scratch.run(&["export", RUN, "--out", "out"]).succeeds().says(&["no tokenizer"]);
    assert!(!scratch.path("out/tokenizer.json").exists());
    assert_eq!(read_safetensors(&scratch.path("out/model.safetensors"))["model.embeddings.weight"].shape, [127, 24]);
}

#[test]
fn shrunk_moe_recipes_train_and_export_as_their_families() {
    const SHRUNK: &str = "model.vocab_size=257 model.hidden_size=32 model.moe.experts=16 model.moe.size=8 \
        model.moe.shared_size=8 data.seq_len=32 train.steps=2 train.global_batch=4 train.device=cpu parallel.pp=1 \
        parallel.ep=2 optimizer.warmup_steps=0 optimizer.schedule=constant output.dir=runs/run";
    const MLA: &str = "model.mlp_size=16 model.mla.heads=2 model.mla.kv_rank=8";
    let cases = [
        ("deepseek-v3", "deepseek_v3", format!("{MLA} model.layers=4 model.mla.q_rank=8")),
        ("qwen3-next-80b", "qwen3_next", "model.layers=4 model.gdn.key_dim=4 model.attention.heads=2".into()),
        ("kimi-linear-48b", "kimi_linear", format!("{MLA} model.kda.key_heads=2 model.kda.key_dim=8")),
    ];
    for (recipe, family, sizes) in cases {
        let scratch = Scratch::with_config(&fs::read_to_string(repository(&format!("configs/{recipe}.toml"))).unwrap());
        scratch.train(Launch::Ranks(2), &Vec::from_iter(SHRUNK.split_whitespace().chain(sizes.split(' ')))).succeeds();
        scratch.run(&["export", RUN, "--out", "out"]).succeeds();
        assert_eq!(json_of(&scratch, "out/config.json")["model_type"], family);
    }
}
