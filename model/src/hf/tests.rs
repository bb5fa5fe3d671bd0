mod both_ways;
mod experts;
mod published;
mod readers;
mod sources;
mod torch_files;

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::config::merged;
use super::*;
use crate::{Model, ModelSpec, Region, Result, Sizes};

const EMBEDDING: &str = "model.embeddings.weight";
const HEAD: &str = "lm_head.weight";

/// A folder whose `config.json` is that of a tiny GDN model, with `changes`.
fn folder(changes: Value) -> TempDir {
    let mut config = json!({
        "model_type": "gated_deltanet", "vocab_size": 9, "hidden_size": 6, "num_hidden_layers": 1, "num_heads": 2,
        "head_dim": 4, "intermediate_size": 5, "tie_word_embeddings": true,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    with_config(&config.to_string())
}

fn with_config(text: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), text).unwrap();
    folder
}

fn model(folder: &TempDir) -> Model {
    Model::new(&read_spec(folder.path()).unwrap()).unwrap()
}

/// Saves `tensors`, each element being `value` of its index.
fn save(folder: &TempDir, file: &str, tensors: &[Region], dtype: Dtype, value: fn(usize) -> f32) {
    let encode = |x: f32| match dtype {
        Dtype::F16 => f16::from_f32(x).to_le_bytes().to_vec(),
        Dtype::BF16 => bf16::from_f32(x).to_le_bytes().to_vec(),
        _ => x.to_le_bytes().to_vec(),
    };
    let bytes: Vec<Vec<u8>> = tensors.iter().map(|t| (0..t.elements()).map(value).flat_map(encode).collect()).collect();
    let views = tensors.iter().zip(&bytes).map(|(t, b)| (&t.name, TensorView::new(dtype, t.shape.clone(), b).unwrap()));
    safetensors::serialize_to_file(views, None, &folder.path().join(file)).unwrap();
}

fn write_index(folder: &TempDir, files: &[&str]) {
    let map: serde_json::Map<_, _> = files.iter().map(|&file| (format!("a tensor of {file}"), json!(file))).collect();
    fs::write(folder.path().join("model.safetensors.index.json"), json!({"weight_map": map}).to_string()).unwrap();
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &[&str]) {
    let error = result.unwrap_err();
    assert!(error.is_refusal() && words.iter().all(|word| error.to_string().contains(word)), "{words:?}: {error}");
}

#[test]
fn absent_keys_take_the_librarys_defaults() -> Result<()> {
    let cases = [
        ("gated_deltanet", 21, "gdn", json!({"key_heads": 6, "key_dim": 256, "value_dim": 128})),
        ("kda", 24, "kda", json!({"key_heads": 16, "key_dim": 128, "value_dim": 64})),
    ];
    for (family, layers, kind, table) in cases {
        let config = with_config(&format!("\u{feff}{{\r\n\"model_type\": \"{family}\", \"expand_v\": 0.5}}"));
        let sizes = json!({
            "hidden_size": 2048, "layers": layers, "mlp_size": 5632, "tie_embeddings": false, "pattern": [kind],
            kind: table,
        });
        let want = serde_json::from_value::<Sizes>(sizes).unwrap().spec(32000)?;
        assert_eq!(read_spec(config.path())?, ModelSpec { family: Some(family.into()), ..want });
    }
    Ok(())
}

#[test]
fn gpt2s_aliases_beat_its_own_keys() -> Result<()> {
    let read = |keys| read_spec(with_config(&merged(json!({"model_type": "gpt2"}), keys).to_string()).path());
    let aliased = json!({
        "hidden_size": 6, "num_attention_heads": 2, "num_hidden_layers": 3, "max_position_embeddings": 5,
        "n_embd": 8, "n_head": 1, "n_layer": 1, "n_positions": 9, "is_causal": true,
    });
    assert_eq!(read(aliased)?, read(json!({"n_embd": 6, "n_head": 2, "n_layer": 3, "n_positions": 5}))?);
    Ok(())
}

#[test]
fn a_negative_pad_token_counts_from_the_end() -> Result<()> {
    assert_eq!(read_spec(folder(json!({"pad_token_id": -1})).path())?.pad_token, Some(8));
    Ok(())
}

#[test]
fn a_config_that_cannot_be_followed_is_refused_by_key_and_value() {
    let cases = [
        (json!({"model_type": "bert"}), "model_type = \"bert\""),
        (json!({"quantization_config": {"bits": 4}}), "quantization_config = {"),
        (json!({"model_type": "llama", "num_attention_heads": 0}), "num_attention_heads = 0"),
        (json!({"model_type": "llama", "num_key_value_heads": 5}), "num_attention_heads = 32"),
        (json!({"model_type": "llama", "hidden_act": "mish"}), "hidden_act = \"mish\""),
        (json!({"model_type": "llama", "rope_theta": null}), "rope_theta = null"),
        (json!({"model_type": "llama", "rope_scaling": {"type": "longrope"}}), "rope_scaling.type = \"longrope\""),
        (json!({"model_type": "llama", "rope_scaling": {"type": "linear"}}), "rope_scaling.factor is not set"),
        (json!({"model_type": "llama", "is_causal": false}), "is_causal = false"),
        (json!({"model_type": "gpt2", "is_causal": null}), "is_causal = null"),
        (json!({"model_type": "qwen3_5", "text_config": {"is_causal": false}}), "text_config.is_causal = false"),
        (json!({"model_type": "qwen3_5", "text_config": {}, "is_causal": false}), "is_causal = false"),
        (json!({"model_type": "gpt2", "n_head": 2, "num_attention_heads": 4}), "num_attention_heads = 4"),
        (json!({"model_type": "gpt2", "n_head": 2, "max_position_embeddings": 0}), "max_position_embeddings = 0"),
        (json!({"model_type": "gpt2", "n_head": 7}), "n_head = 7"),
        (json!({"model_type": "gpt2", "activation_function": "mish"}), "activation_function = \"mish\""),
        (json!({"model_type": "qwen3_5", "text_config": {"layer_types": ["x"]}}), "text_config.layer_types = ["),
        (json!({"model_type": "qwen3_5", "linear_num_value_heads": 3}), "linear_num_value_heads = 3"),
        (json!({"model_type": "olmo_hybrid"}), "pad_token_id = 100277"),
        (json!({"model_type": "bert"}), "docs/models.md lists the families"),
        (json!({"model_type": "qwen3_5", "hidden_act": "gelu"}), "hidden_act = \"gelu\""),
        (json!({"model_type": "qwen3", "per_layer_config": {"0": {}}}), "per_layer_config = {"),
        (json!({"model_type": "qwen2", "layer_types": ["sliding_attention"]}), "sliding_window is not set"),
        (json!({"model_type": "mistral", "sliding_window": 0}), "sliding_window = 0"),
        (json!({"model_type": "smollm3", "no_rope_layers": []}), "no_rope_layers = []"),
        (json!({"model_type": "olmo3", "rope_theta": 100}), "rope_theta = 100"),
        (json!({"model_type": "olmo3", "rope_parameters": {"rope_theta": 100}}), "rope_parameters = {"),
        (json!({"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 2}}), "rope_type is not set"),
        (json!({"model_type": "gemma3_text", "final_logit_softcapping": 30}), "final_logit_softcapping = 30"),
        (json!({"model_type": "gemma3_text", "attn_logit_softcapping": 50}), "attn_logit_softcapping = 50"),
        (json!({"model_type": "gemma3_text", "use_bidirectional_attention": true}), "use_bidirectional_attention"),
        (json!({"model_type": "gemma3_text", "query_pre_attn_scalar": 0}), "query_pre_attn_scalar^-0.5 = inf"),
        (json!({"model_type": "nemotron_h", "hybrid_override_pattern": "MX"}), "hybrid_override_pattern = \"MX\""),
        (json!({"model_type": "nemotron_h", "hybrid_override_pattern": ""}), "the number of layers = 0"),
        (json!({"model_type": "nemotron_h", "mamba_hidden_act": "relu"}), "mamba_hidden_act = \"relu\""),
        (json!({"model_type": "nemotron_h", "time_step_limit": [0, 1]}), "time_step_limit = [0,1]"),
        (json!({"model_type": "nemotron_h", "n_groups": 0}), "n_groups = 0"),
        (json!({"model_type": "granitemoehybrid", "mamba_n_heads": 0}), "mamba_n_heads = 0"),
        (json!({"model_type": "granitemoehybrid", "mamba_n_heads": 3, "mamba_d_head": 5}), "mamba_d_head = 5"),
        (json!({"model_type": "granitemoehybrid", "mamba_n_heads": 3, "logits_scaling": 0}), "logits_scaling = inf"),
        (json!({"model_type": "lfm2", "block_multiple_of": 0}), "block_multiple_of = 0"),
        (json!({"model_type": "lfm2", "full_attn_idxs": [], "conv_L_cache": 17}), "conv_L_cache = 17"),
        (json!({"model_type": "mamba2"}), "expand is not set"),
        (json!({"model_type": "mamba2", "time_step_limit": [1]}), "time_step_limit = [1]"),
        (json!({"model_type": "primus_rt", "spec": {"later": 1}}), "unknown field `later`"),
        (json!({"expand_v": -1}), "expand_v = -1"),
        (json!({"attn": {"layers": [1], "num_heads": 3}}), "attn.layers = [1]"),
        (json!({"attn": [{"layers": [0], "num_heads": 4}]}), "attn.num_heads = 4"),
        (json!({"attnres_block_size": 2}), "attnres_block_size = 2"),
        (json!({"use_l2warp": true}), "use_l2warp = true"),
        (json!({"hidden_act": "powlu"}), "hidden_act = \"powlu\""),
        (json!({"output_gate_activation": "relu"}), "output_gate_activation = \"relu\""),
        (json!({"model_type": "kda", "safe_gate": true}), "safe_gate = true"),
        (json!({"model_type": "kda", "lower_bound": 1}), "lower_bound = 1"),
        (json!({"expand_v": 0.3}), "expand_v = 0.3"),
        (json!({"expand_v": 200}), "head_dim * expand_v = 800"),
        (json!({"head_dim": 257}), "head_dim = 257"),
        (json!({"num_v_heads": 3}), "num_v_heads = 3"),
        (json!({"num_heads": 0}), "num_heads = 0"),
        (json!({"conv_size": 0}), "conv_size = 0"),
        (json!({"pad_token_id": 9}), "pad_token_id = 9"),
        (json!({"pad_token_id": -10}), "pad_token_id = -10"),
        (json!({"hidden_size": "6"}), "hidden_size = \"6\""),
        (json!({"hidden_size": u64::MAX, "intermediate_size": null}), "hidden_size = 18446744073709551615"),
        (json!({"use_gate": null}), "use_gate = null: use true or false"),
        (json!({"num_hidden_layers": u64::MAX}), "num_hidden_layers = 18446744073709551615"),
        (json!({"num_hidden_layers": 0}), "num_hidden_layers = 0"),
    ];
    for (changes, words) in cases {
        assert_refused(read_spec(folder(changes).path()), &["config.json", words]);
    }
    assert_refused(read_spec(with_config("{\"model_type\":").path()), &["config.json", "not a JSON object"]);
    assert_refused(read_spec(with_config("{}").path()), &["model_type is not set"]);
    assert_refused(read_spec(Path::new("no/such/folder")), &["no/such/folder"]);
}

#[test]
fn weights_are_read_from_shards_of_any_float_type() -> Result<()> {
    let folder = folder(json!({}));
    let model = model(&folder);
    let tensors: Vec<_> = model.tensors().collect();
    let files = ["a.safetensors", "b.safetensors", "c.safetensors"];
    let parts = tensors.chunks(tensors.len().div_ceil(3));
    for ((file, part), dtype) in files.iter().zip(parts).zip([Dtype::F16, Dtype::BF16, Dtype::F32]) {
        save(&folder, file, part, dtype, |index| index as f32);
    }
    write_index(&folder, &files);

    let pretrained = Pretrained::open(folder.path(), &model)?;
    for tensor in &tensors {
        assert!(pretrained.read(tensor)?.into_iter().eq((0..tensor.elements()).map(|index| index as f32)));
    }
    let part = Region { rows: 1..3, columns: 4..6, ..Region::whole(EMBEDDING, &[9, 6]) };
    assert_eq!(pretrained.read(&part)?, [10.0, 11.0, 16.0, 17.0]);
    Ok(())
}

#[test]
fn tensors_that_do_not_match_the_config_are_refused_by_name() {
    let folder = folder(json!({}));
    let model = model(&folder);
    let all: Vec<_> = model.tensors().collect();
    let open = |tensors: &[Region], dtype, value| {
        save(&folder, "model.safetensors", tensors, dtype, value);
        Pretrained::open(folder.path(), &model)
    };
    let plus = |tensors: &[Region], name, shape| [tensors, &[Region::whole(name, shape)]].concat();

    assert_refused(open(&all[1..], Dtype::F32, |_| 0.0), &["no tensor", EMBEDDING]);
    assert_refused(open(&plus(&all[1..], EMBEDDING, &[6, 9]), Dtype::F32, |_| 0.0), &[EMBEDDING, "[6, 9]", "[9, 6]"]);
    assert_refused(open(&plus(&all, "model.extra", &[1]), Dtype::F32, |_| 0.0), &["does not explain model.extra"]);
    assert_refused(open(&plus(&all, HEAD, &[9, 5]), Dtype::F32, |_| 0.0), &[HEAD, "tie_word_embeddings"]);
    assert_refused(open(&all, Dtype::I32, |_| 0.0), &[EMBEDDING, "I32"]);
    assert_refused(open(&all, Dtype::F32, |_| f32::NAN).unwrap().read(&all[0]), &[EMBEDDING, "NaN"]);
    assert!(open(&plus(&all, HEAD, &[9, 6]), Dtype::F32, |_| 1.0).is_ok(), "a copy of a tied embedding is explained");
}

#[test]
fn missing_and_damaged_files_are_refused_by_name() {
    let folder = folder(json!({}));
    let model = model(&folder);
    let open = || Pretrained::open(folder.path(), &model);
    assert_refused(open(), &["model.safetensors", "model.init"]);

    let tensors: Vec<_> = model.tensors().collect();
    save(&folder, "a.safetensors", &tensors, Dtype::F32, |_| 0.0);
    write_index(&folder, &["a.safetensors", "b.safetensors"]);
    assert_refused(open(), &["b.safetensors"]);
    save(&folder, "b.safetensors", &tensors[..1], Dtype::F32, |_| 0.0);
    assert_refused(open(), &["b.safetensors", EMBEDDING, "another shard"]);
    write_index(&folder, &["../a.safetensors"]);
    assert_refused(open(), &["index.json", "inside this folder"]);

    let bytes = fs::read(folder.path().join("a.safetensors")).unwrap();
    for kept in [0, 7, 100, bytes.len() - 1] {
        fs::write(folder.path().join("model.safetensors"), &bytes[..kept]).unwrap();
        assert_refused(open(), &["model.safetensors", "truncated"]);
    }
}
