//! The command `convert`.

use std::collections::BTreeMap;

use crate::fixtures::Fixture;
use crate::support::{Finished, Launch, RUN, Scratch, Stored, assert_close, read_safetensors, relative_error};

/// Four query heads of 8 channels, which share two key-value heads.
const TRANSFORMER: &str = r#"
model = { hidden_size = 24, layers = 4, mlp_size = 40, pattern = ["attention"], attention = { heads = 4, kv_heads = 2, head_dim = 8 } }
"#;
const RUN_KEYS: &str = r#"
data = { train = "text.jsonl", seq_len = 32, split = [9, 1, 0] }
train = { steps = 60, global_batch = 4, device = "cpu" }
optimizer = { lr = 0.01 }
"#;

/// A folder with a trained transformer in `teacher`, and a `run.toml` that starts from `hybrid`.
fn with_transformer(changes: &[&str]) -> Scratch {
    let scratch = Scratch::with_tiny_run();
    scratch.write("run.toml", [TRANSFORMER, RUN_KEYS].concat());
    scratch.train(Launch::Alone, &[&["output.dir=teacher"], changes].concat()).succeeds();
    scratch.write("run.toml", ["model.from = \"hybrid\"", RUN_KEYS].concat());
    scratch
}

fn convert(scratch: &Scratch, source: &str, words: &str) -> Finished {
    scratch.run(&[&["convert", source][..], &Vec::from_iter(words.split_whitespace())].concat())
}

/// The tensors of the teacher after `convert` with these `words`, which writes to `out`.
fn converted(scratch: &Scratch, out: &str, words: &str) -> BTreeMap<String, Stored> {
    convert(scratch, "teacher", &format!("--out {out} {words}")).succeeds();
    read_safetensors(&scratch.path(&format!("{out}/model.safetensors")))
}

/// The tensors of the teacher under the names that `convert` gives them, from an export to `same`.
fn unconverted(scratch: &Scratch) -> BTreeMap<String, Stored> {
    scratch.run(&["export", "teacher", "--out", "same", "--family", "primus_rt"]).succeeds();
    read_safetensors(&scratch.path("same/model.safetensors"))
}

fn loss(scratch: &Scratch, folder: &str) -> f64 {
    scratch.eval(Launch::Alone, &[&format!("model.from={folder}")])["valid_loss"].as_f64().unwrap()
}

#[test]
fn mixers_start_from_the_attention_and_all_else_is_kept() {
    let scratch = with_transformer(&[]);
    let before = unconverted(&scratch);
    assert_close("kept", &[loss(&scratch, "same")], &scratch.series("teacher", "valid_loss"), 1e-6);
    let after = converted(&scratch, "hybrid", "--pattern gdn,kda,mamba2,attention");
    for (name, tensor) in &before {
        let is_replaced = (0..3).any(|layer| name.starts_with(&format!("model.layers.{layer}.attn.")));
        assert!(is_replaced && !name.contains("o_proj") || after[name] == *tensor, "{name}");
    }
    for (layer, modules) in [["q", "k", "v"], ["q", "k", "v"], ["c", "b", "x"]].into_iter().enumerate() {
        for (old, new) in ["q", "k", "v"].into_iter().zip(modules) {
            let name = |module| format!("model.layers.{layer}.attn.{module}_proj.weight");
            let heads = before[&name(old)].values.chunks(8 * 24);
            let repeated = heads.flat_map(|head| head.repeat(if old == "q" { 1 } else { 2 }));
            assert!(after[&name(new)].values == Vec::from_iter(repeated), "{}", name(new));
        }
    }
    for mixer in ["gdn", "kda", "mamba2", "mla"] {
        converted(&scratch, mixer, &format!("--pattern {mixer}"));
        converted(&scratch, &format!("random-{mixer}"), &format!("--pattern {mixer} --random-mixers"));
        let losses = [loss(&scratch, mixer), loss(&scratch, &format!("random-{mixer}"))];
        println!("{mixer}: {losses:?}");
        assert!(losses[0] < losses[1], "{mixer}: {losses:?}");
    }
}

/// With one key head, latents as wide as the model and norms without gains in front, nothing is lost.
#[test]
fn mla_of_full_rank_has_the_loss_of_the_attention() {
    let sizes = ["model.attention.kv_heads=1", "model.attention.head_dim=24", "model.init_std=0.2", "optimizer.lr=0"];
    let ropes = [
        ("model.attention.rope_dim=8", "--set mla.q_rank=24 --set mla.rope_interleaved=true"),
        ("model.attention.rope_interleaved=true", "--set model.mla.rope_dim=24"),
        ("model.attention.rope_dim=0", ""),
    ];
    for (rope, words) in ropes {
        let scratch = with_transformer(&[&sizes[..], &[rope, "model.attention.scale=0.3", "train.steps=1"]].concat());
        converted(&scratch, "hybrid", &format!("--pattern mla {words}"));
        assert_close(rope, &[loss(&scratch, "hybrid")], &scratch.series("teacher", "valid_loss"), 1e-4);
    }
}

#[test]
fn a_narrow_latent_keeps_the_largest_singular_values() {
    let scratch = with_transformer(&[]);
    let tensor = |tensors: &BTreeMap<String, Stored>, module: &str| {
        tensors[&format!("model.layers.0.attn.{module}_proj.weight")].values.clone()
    };
    let values = tensor(&unconverted(&scratch), "v");
    let values = Vec::from_iter(values.chunks(8 * 24).flat_map(|head| head.repeat(2)));
    let errors = [4, 12, 24].map(|rank| {
        let mla = converted(&scratch, &rank.to_string(), &format!("--pattern mla --set mla.kv_rank={rank}"));
        let [up, down] = ["v_b", "kv_a"].map(|module| tensor(&mla, module));
        let entry = |at: usize| (0..rank).map(|inner| up[at / 24 * rank + inner] * down[inner * 24 + at % 24]).sum();
        relative_error(&Vec::from_iter((0..values.len()).map(entry)), &values)
    });
    // Random directions would leave 0.91 and 0.71.
    assert!(errors[0] < 0.8 && errors[1] < 0.4 && errors[2] < 1e-5, "{errors:?}");
}

#[test]
fn other_families_and_sizes_convert_and_distill() {
    let cases = [
        ("llama-odd", "mamba2,mla --set mamba2.heads=6 --set mamba2.groups=2 --set mla.kv_rank=40 --set mla.heads=2"),
        ("gpt2-odd", "mla,gdn --set gdn.value_heads=4 --set gdn.key_dim=17 --set gdn.value_dim=5"),
        ("qwen3-next-odd", "gdn --set gdn.output_gate=silu --set gdn.conv_size=0 --set gdn.key_heads=1"),
        ("qwen3-5-odd", "mla --set mla.rope_dim=16 --set mla.q_rank=7 --set mla.value_dim=23"),
        ("olmo-hybrid-odd", "kda --set kda.lower_bound=-5"),
    ];
    for (model, words) in cases {
        let fixture = Fixture { model, packed: true };
        let scratch = fixture.scratch();
        let source = fixture.folder().display().to_string();
        convert(&scratch, &source, &format!("--out hybrid --pattern {words}")).succeeds();
        let teacher = format!("distill.teacher={source}");
        let [untrained, trained] = ["optimizer.lr=0", "optimizer.lr=3e-4"].map(|lr| {
            let args = ["--fresh", "model.from=hybrid", &teacher, "distill.layerwise=true", "train.steps=2", lr];
            scratch.train(Launch::Alone, &args).succeeds();
            scratch.series(RUN, "distill_loss")[1]
        });
        assert!(trained < untrained, "{model}: {trained} against {untrained}");
    }
}

#[test]
fn bad_arguments_are_refused_and_write_nothing() {
    let scratch = with_transformer(&["train.steps=1"]);
    let recurrent = Fixture { model: "mamba2-odd", packed: false }.folder().display().to_string();
    let cases = [
        ("teacher", "gdn,lstm", "--pattern has \"lstm\": use gdn"),
        ("teacher", "mlp", "use gdn, kda, mamba2, mla or attention"),
        ("teacher", "attention,attention", "it would convert no layer"),
        ("teacher", "gdn --set gdn.heads=7", "did you mean model.gdn.key_heads or model.gdn.value_heads?"),
        ("teacher", "gdn,gdn,gdn,gdn,gdn", "no more than the source's 4 attention layers"),
        ("teacher", "gdn --set mla.kv_rank=8", "model.mla = { ... }: --pattern does not have this mixer"),
        ("teacher", "gdn --set gdn.key_dims=8", "model.gdn.key_dims = 8: unknown key"),
        ("teacher", "gdn --set model.hidden_size=8", "--set takes the keys of the new mixers"),
        ("teacher", "gdn --set gdn.key_heads=0", "model.gdn.key_heads = 0"),
        ("teacher", "mla --set mla.rope_dim=3", "model.mla.rope_dim = 3"),
        ("teacher", "mamba2 --set mamba2.groups=3", "model.mamba2."),
        ("./nowhere", "gdn", "no such folder"),
        (&recurrent, "gdn", "the source has no attention layer"),
    ];
    for (source, words, message) in cases {
        convert(&scratch, source, &format!("--out hybrid --pattern {words}")).refuses(&[message]);
        assert!(!scratch.path("hybrid").exists(), "{words}");
    }
    convert(&scratch, "teacher", "--out teacher --pattern gdn").refuses(&["--out teacher: it is not empty"]);
}
