//! Models written in each family and read back, in the usual spelling and in the published ones.

use std::convert::Infallible;

use super::*;
use crate::{Export, Overrides};

pub(super) type File = Vec<(String, Vec<usize>, Vec<f32>)>;

pub(super) fn sizes(more: Value) -> ModelSpec {
    let sizes = merged(json!({"hidden_size": 12, "layers": 2, "mlp_size": 5}), more);
    serde_json::from_value::<Sizes>(sizes).unwrap().spec(9).unwrap()
}

/// A model for each family that is that family's by default.
pub(super) fn example(family: &str) -> ModelSpec {
    let gdn = json!({"key_heads": 1, "value_heads": 2, "key_dim": 3, "value_dim": 5});
    let qwen = json!({
        "pattern": ["gdn", "attention"], "gdn": merged(gdn.clone(), json!({"key_heads": 2, "value_heads": 4})),
        "norm": "rms_plus_one", "attention": {"heads": 3, "rope_dim": 2, "qk_norm": "head", "output_gate": true},
        "mlp": "moe",
    });
    let softmax = json!({"experts": 4, "size": 3, "shared_size": 7, "shared_gate": true});
    let sigmoid =
        json!({"router": "sigmoid", "size": 3, "groups": 4, "top_groups": 2, "scale": 1.5, "dense_layers": 1});
    let attention = |options| json!({"pattern": ["attention"], "attention": merged(json!({"heads": 2}), options)});
    sizes(match family {
        "qwen3_5_moe" => merged(qwen, json!({"moe": softmax, "mlp_size": null})),
        "qwen3_next" => merged(qwen, json!({"moe": merged(softmax, json!({"every": 2, "normalize": false}))})),
        "deepseek_v3" => json!({
            "pattern": ["mla"], "mla": {"heads": 3, "q_rank": 5, "kv_rank": 7, "plain_dim": 3, "rope_dim": 4, "value_dim": 2,
                                       "rope_interleaved": true},
            "mlp": "moe", "moe": merged(sigmoid, json!({"shared_size": 6})),
        }),
        "kimi_linear" => json!({
            "pattern": ["kda", "mla"], "kda": {"key_dim": 5, "gate_bias": false}, "mla": {"heads": 2, "rotate": false},
            "mlp": "moe", "moe": sigmoid, "tie_embeddings": false,
        }),
        "llama" => {
            json!({"pattern": ["attention"], "attention": {"heads": 2, "kv_heads": 1}, "mlp_bias": true})
        }
        "gpt2" => json!({
            "pattern": ["attention"], "attention": {"heads": 2, "bias": true}, "mlp": "gelu", "mlp_bias": true,
            "norm": "layer", "learned_positions": 7,
        }),
        "qwen3_5" => json!({
            "pattern": ["gdn", "attention"], "gdn": gdn, "norm": "rms_plus_one",
            "attention": {"heads": 3, "head_dim": 49, "rope_dim": 2, "qk_norm": "head", "output_gate": true, "bias": true},
        }),
        "olmo_hybrid" => json!({
            "pattern": ["gdn", "attention"], "gdn": gdn, "norm_eps": 1e-5, "tie_embeddings": false,
            "attention": {"heads": 2, "rope_dim": 0, "qk_norm": "all", "norm_after": true},
        }),
        "mamba2" => {
            json!({"pattern": ["mamba2"], "mamba2": {"head_dim": 4}, "mlp": "none", "mlp_size": null})
        }
        "gated_deltanet" => {
            json!({"pattern": ["gdn", "attention"], "gdn": gdn, "attention": {"heads": 2, "window": 3}})
        }
        "kda" => {
            json!({"pattern": ["kda"], "kda": {"key_dim": 49, "value_dim": 1, "lower_bound": -3}})
        }
        "mistral" => attention(json!({"window": 3})),
        "qwen2" => attention(json!({"bias": true, "output_bias": false, "windows": [0, 3]})),
        "qwen3" => attention(json!({"qk_norm": "head", "head_dim": 4})),
        "qwen3_moe" => merged(attention(json!({"qk_norm": "head"})), json!({"moe": {"size": 3, "every": 2}})),
        "smollm3" => attention(json!({"rope_thetas": [0, 50]})),
        "olmo3" => attention(json!({"qk_norm": "all", "norm_after": true, "windows": [3, 0], "rope_thetas": [9, 50]})),
        "glm4_moe" => merged(attention(json!({"rope_dim": 2})), json!({"moe": sigmoid})),
        "gemma3" => merged(
            attention(json!({
                "qk_norm": "head", "scale": 0.25, "windows": [3, 0], "rope_thetas": [9, 50],
                "rope_scalings": [{"kind": "none"}, {"kind": "linear", "factor": 8}],
            })),
            json!({"mlp": "geglu", "norm": "rms_plus_one", "norm_position": "both", "embedding_scale": 3.4641016}),
        ),
        "nemotron_h" => json!({
            "layers": 4, "pattern": ["mamba2", "moe", "attention", "mlp"], "mlp": "relu2", "tie_embeddings": false,
            "mamba2": {"head_dim": 4, "groups": 2}, "attention": {"heads": 2, "rope_dim": 0},
            "moe": {"router": "sigmoid", "size": 3, "shared_size": 7, "latent_size": 6},
        }),
        "granitemoehybrid" => json!({
            "pattern": ["mamba2", "attention"], "mamba2": {"head_dim": 4}, "attention": {"heads": 2, "scale": 0.1},
            "moe": {"shared_size": 7}, "embedding_scale": 12, "residual_scale": 0.22, "logit_scale": 0.3,
        }),
        "lfm2" => json!({"pattern": ["conv", "attention"], "attention": {"heads": 2, "qk_norm": "head"}}),
        _ => json!({"pattern": ["mla", "mamba2"]}),
    })
}

/// Values that tell each tensor and element from every other.
fn values(ours: &Region) -> Vec<f32> {
    let tag = xxhash_rust::xxh3::xxh3_64(ours.name.as_bytes()) % 1000;
    (0..ours.elements()).map(|index| (index as u64 * 1000 + tag) as f32).collect()
}

pub(super) fn contents(export: &Export) -> File {
    let filled = |tensor: &FileTensor| tensor.assemble(|ours| Ok::<_, Infallible>(values(ours))).unwrap();
    export.tensors.iter().map(|tensor| (tensor.name.clone(), tensor.shape.clone(), filled(tensor))).collect()
}

pub(super) fn write(config: &str, file: &File) -> TempDir {
    let folder = with_config(config);
    let bytes: Vec<Vec<u8>> =
        file.iter().map(|(.., values)| values.iter().flat_map(|x| x.to_le_bytes()).collect()).collect();
    let views = file
        .iter()
        .zip(&bytes)
        .map(|((name, shape, _), bytes)| (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    folder
}

#[track_caller]
pub(super) fn assert_holds(folder: &TempDir, spec: &ModelSpec) {
    assert_eq!(read_spec(folder.path()).unwrap().function(), spec.function());
    let model = model(folder);
    let pretrained = Pretrained::open(folder.path(), &model).unwrap();
    for whole in model.tensors() {
        assert_eq!(pretrained.read(&whole).unwrap(), values(&whole), "{}", whole.name);
        let last = Region { rows: whole.rows.end - 1..whole.rows.end, columns: 1..whole.columns.end, ..whole.clone() };
        assert!(values(&whole).ends_with(&pretrained.read(&last).unwrap()), "{}", whole.name);
    }
}

#[test]
fn what_a_family_writes_it_reads() -> Result<()> {
    for family in families::ALL {
        let spec = example(family.name);
        let export = Export::new(&spec, None)?;
        assert!(export.notes.is_empty());
        assert_eq!(export.family, family.name, "{:?}", Export::new(&spec, Some(family.name)).err());
        assert_holds(&write(&json!(export.config).to_string(), &contents(&export)), &spec);

        let ours = Export::new(&spec, Some("primus_rt"))?;
        assert_holds(&write(&json!(ours.config).to_string(), &contents(&ours)), &spec);
    }
    Ok(())
}

#[test]
fn a_family_that_cannot_express_a_model_says_why() -> Result<()> {
    let refused = |spec, family, why| assert_refused(Export::new(&spec, Some(family)), &["model.family", family, why]);
    refused(example("gated_deltanet"), "qwen3_5", "where the model has");
    refused(example("kda"), "gated_deltanet", "use \"kda\"");
    refused(example("llama"), "mamba2", "other kinds of layer");
    let five_heads = sizes(json!({"pattern": ["attention"], "attention": {"heads": 5, "head_dim": 4}}));
    refused(five_heads, "llama", "5 attention heads to divide hidden_size = 12");
    refused(example("llama"), "bert", "use one of llama, gpt2");

    let odd_yarn = sizes(json!({
        "pattern": ["gdn", "attention"], "norm": "rms_plus_one",
        "attention": {"heads": 2, "head_dim": 20, "rope_dim": 5, "qk_norm": "head", "output_gate": true},
    }));
    assert_eq!(Export::new(&odd_yarn, None)?.family, "qwen3_5");
    let yarn = json!({"rope_scaling": {"kind": "yarn", "factor": 4, "original_length": 16}});
    assert_eq!(Export::new(&overridden(&odd_yarn, yarn), None)?.family, "primus_rt");

    let grouped =
        sizes(json!({"pattern": ["mamba2"], "mamba2": {"head_dim": 4, "groups": 2}, "mlp": "none", "mlp_size": null}));
    assert_eq!(Export::new(&grouped, None)?.family, "primus_rt");
    assert!(Export::new(&grouped, None)?.notes.is_empty());
    let export = Export::new(&grouped, Some("mamba2"))?;
    assert_eq!(export.family, "mamba2");
    assert!(matches!(&export.notes[..], [note] if note.contains("normalizes all groups at once")));
    let base = write(&json!(export.config).to_string(), &contents(&export));
    assert_eq!(Export::like(&grouped, base.path())?.notes, export.notes);
    Ok(())
}

pub(super) fn overridden(spec: &ModelSpec, overrides: Value) -> ModelSpec {
    spec.with_overrides(&serde_json::from_value::<Overrides>(overrides).unwrap()).unwrap()
}

#[test]
fn an_override_that_the_source_family_cannot_state_is_named() -> Result<()> {
    let export = Export::new(&example("gated_deltanet"), None)?;
    let base = write(&json!(export.config).to_string(), &contents(&export));
    let read = read_spec(base.path())?;
    assert!(Export::new(&overridden(&read, json!({"rope_theta": 7})), None)?.notes.is_empty());

    let scaled = overridden(&read, json!({"rope_scaling": {"kind": "linear", "factor": 2}}));
    let notes = Export::new(&scaled, None)?.notes;
    let words = ["read as gated_deltanet", "exports as primus_rt", "rope.scaling"];
    assert!(matches!(&notes[..], [note] if words.iter().all(|word| note.contains(word))), "{notes:?}");
    assert!(Export::new(&scaled, Some("primus_rt"))?.notes.is_empty());
    assert_refused(Export::like(&scaled, base.path()), &["RoPE override", "without a base"]);
    assert_refused(Export::like(&ModelSpec { vocab_size: 10, ..scaled }, base.path()), &["the run started from"]);
    Ok(())
}

#[test]
fn a_llama_states_rope_in_both_spellings() -> Result<()> {
    let plain = Export::new(&example("llama"), None)?;
    let base = write(&json!(plain.config).to_string(), &contents(&plain));
    for scaling in [json!({"kind": "none"}), json!({"kind": "llama3", "factor": 8, "original_length": 33})] {
        let spec = overridden(&example("llama"), json!({"rope_theta": 5e5, "rope_scaling": scaling}));
        for export in [Export::new(&spec, None)?, Export::like(&spec, base.path())?] {
            for dropped in [&["rope_parameters"][..], &["rope_theta", "rope_scaling"]] {
                let mut config = export.config.clone();
                config.retain(|key, _| !dropped.contains(&key.as_str()));
                assert!(read_spec(with_config(&json!(config).to_string()).path())?.same_function(&spec), "{config:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn our_own_config_is_refused_by_the_keys_that_it_has() -> Result<()> {
    let config = json!(Export::new(&example("llama"), Some("primus_rt"))?.config);
    let cases = [
        ("/spec/layers/1/sublayers/0/op/mixer/kv_heads", json!(0), "spec.layers[].sublayers[].op.mixer.kv_heads = 0"),
        (
            "/spec/layers/0/sublayers/0/op/mixer/rope/theta",
            json!(0),
            "spec.layers[].sublayers[].op.mixer.rope.theta = 0",
        ),
        ("/spec/layers/0/sublayers/1/op/mlp/size", json!(0), "spec.layers[].sublayers[].op.mlp.size = 0"),
        ("/spec/layers", json!([]), "the length of spec.layers = 0"),
        ("/spec/layers/0/sublayers", json!([]), "the length of spec.layers[].sublayers = 0"),
        ("/spec/layers/0/sublayers/0/residual_scale", json!(0), "spec.layers[].sublayers[].residual_scale = 0"),
        ("/format", json!(3), "format = 3: this release reads formats 1 to 2"),
        ("/spec/init_std", json!(2), "spec.init_std = 2"),
        ("/tie_word_embeddings", json!(false), "tie_word_embeddings = false: make it agree with spec.tie_embeddings"),
    ];
    for (pointer, value, words) in cases {
        let mut config = config.clone();
        *config.pointer_mut(pointer).unwrap() = value;
        assert_refused(read_spec(with_config(&config.to_string()).path()), &[words]);
    }
    Ok(())
}

#[test]
fn published_spellings_are_read_and_a_base_keeps_them() -> Result<()> {
    type Respell = fn(&str) -> String;
    let cases: [(&str, Respell, &[&str]); 6] = [
        ("kimi_linear", |name| name.replace(".mlp.", ".block_sparse_moe."), &[]),
        ("gpt2", |name| name.replace("transformer.", ""), &["h.0.attn.bias", "h.0.attn.masked_bias"]),
        ("llama", str::to_owned, &["model.layers.0.self_attn.rotary_emb.inv_freq"]),
        ("qwen3_5", |name| name.replace("model.", "model.language_model."), &["model.visual.x", "mtp.x"]),
        ("mamba2", |name| name.replace(".embeddings.", ".embedding."), &[]),
        (
            "olmo_hybrid",
            |name| {
                let name = name.replace("input_layernorm", "attention_layer_norm");
                name.replace("post_attention_layernorm", "feedforward_layer_norm")
            },
            &[],
        ),
    ];
    for (family, respell, extras) in cases {
        let spec = example(family);
        let export = Export::new(&spec, None)?;
        let mut file = contents(&export);
        file.iter_mut().for_each(|(name, ..)| *name = respell(name));
        let mut config = json!(export.config).to_string();
        match family {
            "qwen3_5" => {
                config = format!(r#"{{"model_type": "qwen3_5", "text_config": {config}, "vision_config": {{}}}}"#)
            }
            "mamba2" => config = config.replacen('{', r#"{"time_step_limit": [0.0, Infinity], "#, 1),
            "olmo_hybrid" => cut_filters_into_thirds(&mut file),
            _ => {}
        }
        let skipped = extras.iter().map(|&name| (name.to_owned(), vec![1], vec![0.0]));
        let folder = write(&config, &file.iter().cloned().chain(skipped).collect());
        assert_holds(&folder, &spec);

        let like = Export::like(&spec, folder.path())?;
        assert_eq!(contents(&like), file, "{family}");
        assert!(like.copied().map(|tensor| tensor.name).eq(extras.iter().copied()), "{family}");
    }
    Ok(())
}

/// The example has 3 + 3 + 10 channels, and 4 taps.
fn cut_filters_into_thirds(file: &mut File) {
    let mut filters: Vec<_> = file.iter_mut().filter(|(name, ..)| name.contains("conv1d")).collect();
    let stacked: Vec<_> = filters.iter().flat_map(|(.., values)| values.clone()).collect();
    for ((_, shape, values), third) in filters.iter_mut().zip(stacked.chunks(6 * 4)) {
        (shape[0], *values) = (third.len() / 4, third.to_vec());
    }
}

#[test]
fn a_base_takes_the_overrides_but_no_other_change() -> Result<()> {
    let export = Export::new(&example("llama"), None)?;
    let mut config = export.config.clone();
    config.remove("rope_parameters");
    config.extend([("rope_theta".into(), json!(5e5)), ("rope_scaling".into(), json!(null)), ("kept".into(), json!(1))]);
    config.insert("partial_rotary_factor".into(), json!(0.5));
    let base = write(&json!(config).to_string(), &contents(&export));
    assert_eq!(Export::like(&read_spec(base.path())?, base.path())?.config, config);

    let longer = json!({"max_length": 99, "rope_scaling": {"kind": "yarn", "factor": 3, "original_length": 33}});
    let spec = overridden(&read_spec(base.path())?, longer);
    let config = Export::like(&spec, base.path())?.config;
    assert_eq!((&config["kept"], &config["rope_parameters"]["rope_theta"]), (&json!(1), &json!(5e5)));
    assert!(!config.contains_key("partial_rotary_factor"));
    assert_eq!(read_spec(with_config(&json!(config).to_string()).path())?, spec);

    let wider = ModelSpec { vocab_size: 10, ..spec };
    assert_refused(Export::like(&wider, base.path()), &["config.json", "vocab_size = 9", "10"]);
    Ok(())
}

#[test]
fn dropout_is_noted_once() -> Result<()> {
    let notes = read_notes(with_config(r#"{"model_type": "gpt2", "attn_pdrop": 0, "resid_pdrop": 0.2}"#).path())?;
    assert!(
        matches!(&notes[..], [note] if note.ends_with("ignored (embd_pdrop = 0.1, resid_pdrop = 0.2)")),
        "{notes:?}"
    );
    assert!(read_notes(with_config(r#"{"model_type": "llama", "attention_dropout": 0.0}"#).path())?.is_empty());
    Ok(())
}
