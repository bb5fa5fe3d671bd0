//! Folders that a family's own library loads, although they are not as an export would be.

use super::both_ways::{File, assert_holds, contents, example, write};
use super::*;

fn exported(family: &str) -> (ModelSpec, Value, File) {
    let spec = example(family);
    let export = Export::new(&spec, None).unwrap();
    (spec, json!(export.config), contents(&export))
}

fn plus(file: &File, names: &[&str]) -> File {
    file.iter().cloned().chain(names.iter().map(|&name| (name.into(), vec![1], vec![0.0]))).collect()
}

#[test]
fn tensors_that_the_library_never_reads_are_passed_over() {
    let cases = [
        ("gated_deltanet", "model.layers.0.attn.D"),
        ("gated_deltanet", "model.layers.1.attn.rotary.inv_freq"),
        ("olmo_hybrid", "model.layers.1.self_attn.rotary_emb.inv_freq"),
        ("qwen3_next", "model.rotary_emb.inv_freq"),
    ];
    for (family, name) in cases {
        let (spec, config, file) = exported(family);
        let folder = write(&config.to_string(), &plus(&file, &[name]));
        assert_holds(&folder, &spec);
        assert!(read_spec(folder.path()).unwrap().untrained().is_empty());
    }
}

#[test]
fn dynamic_rope_is_unscaled_up_to_the_context_length_and_limited_to_it() -> Result<()> {
    let keys = json!({"model_type": "llama", "max_position_embeddings": 16});
    let read =
        |scaling| read_spec(with_config(&merged(keys.clone(), json!({"rope_scaling": scaling})).to_string()).path());
    let frequencies = |spec: &ModelSpec| Vec::from_iter(spec.mixers().next().unwrap().rope().unwrap().frequencies());
    let dynamic = read(json!({"type": "dynamic", "factor": 4.0}))?;
    assert_eq!(frequencies(&dynamic), frequencies(&read(Value::Null)?));
    assert_eq!(Export::new(&dynamic, None)?.config["rope_scaling"], json!({"rope_type": "dynamic", "factor": 4.0}));
    assert_eq!(dynamic.max_length(), Some(16));
    assert_eq!(dynamic.length_refusal(16), None);
    // 10,000 × (4 × 32 / 16 − 3)^(128 / 126)
    assert!(dynamic.length_refusal(32).unwrap().contains("model.rope_theta = 51293.7"));
    Ok(())
}

#[test]
fn a_tied_base_model_is_read_without_its_prefix() {
    for family in ["llama", "mamba2", "qwen3_5", "deepseek_v3", "kda"] {
        let (spec, config, mut file) = exported(family);
        file.iter_mut().for_each(|(name, ..)| *name = name.split_once('.').unwrap().1.into());
        assert_holds(&write(&config.to_string(), &file), &spec);
    }
}

#[test]
fn the_stored_tensors_settle_whether_the_head_is_tied() -> Result<()> {
    for family in ["llama", "gpt2", "mamba2", "gated_deltanet"] {
        let (tied, config, mut file) = exported(family);
        file[0].0 = HEAD.into();
        assert_holds(&write(&config.to_string(), &file), &tied);

        let untied = ModelSpec { tie_embeddings: false, ..tied };
        let folder = write(&config.to_string(), &contents(&Export::new(&untied, None)?));
        assert_holds(&folder, &untied);
        assert_eq!(Export::like(&untied, folder.path())?.config["tie_word_embeddings"], false);
    }
    Ok(())
}

#[test]
fn either_level_of_a_multimodal_config_ties_the_head() -> Result<()> {
    let (spec, text, file) = exported("qwen3_5");
    for [outer, inner] in [[true, false], [false, true]] {
        let text = merged(text.clone(), json!({"tie_word_embeddings": inner}));
        let config = json!({"model_type": "qwen3_5", "tie_word_embeddings": outer, "text_config": text});
        let folder = write(&config.to_string(), &file);
        assert_holds(&folder, &spec);
        let config = Export::like(&spec, folder.path())?.config;
        assert_eq!([&config["tie_word_embeddings"], &config["text_config"]["tie_word_embeddings"]], [true, true]);
    }
    Ok(())
}

#[test]
fn flas_mamba2_config_is_read_by_its_own_keys_and_defaults() -> Result<()> {
    let read = |keys| read_spec(with_config(&merged(json!({"model_type": "mamba2"}), keys).to_string()).path());
    let fla = json!({"hidden_size": 32, "head_dim": 16, "norm_eps": 1e-3, "dt_limit": [0.5, 2], "fuse_norm": true});
    let transformers = json!({
        "hidden_size": 32, "head_dim": 16, "layer_norm_epsilon": 1e-3, "time_step_limit": [0.5, 2], "num_heads": 4,
        "n_groups": 1, "num_hidden_layers": 48, "vocab_size": 32000, "initializer_range": 0.02,
        // Codestral's config has the second key, which transformers ignores.
        "rescale_prenorm_residual": true, "norm_before_gate": true,
    });
    assert_eq!(read(fla.clone())?, read(transformers)?);
    for (key, value) in [("rmsnorm", false), ("D_has_hdim", true), ("norm_before_gate", true), ("use_l2warp", true)] {
        assert_refused(read(merged(fla.clone(), json!({key: value}))), &[key, "not implemented"]);
    }
    Ok(())
}

#[test]
fn a_config_that_another_file_overrules_is_refused() {
    for name in ["hybrid_config.json", "mamba_config.json"] {
        let folder = with_config(r#"{"model_type": "llama"}"#);
        fs::write(folder.path().join(name), "{}").unwrap();
        assert_refused(read_spec(folder.path()), &[name, "not implemented"]);
    }
}

#[test]
fn untrained_modules_are_named_by_the_weights_or_by_the_config() -> Result<()> {
    let (_, text, file) = exported("qwen3_5");
    let config = json!({"model_type": "qwen3_5", "text_config": text, "vision_config": {}});
    let folder = write(&config.to_string(), &plus(&file, &["model.visual.a", "model.visual.b", "mtp.fc.weight"]));
    assert_eq!(read_spec(folder.path())?.untrained(), ["model.visual.*", "mtp.*"]);
    assert_eq!(untrained_by_config(&folder.path().join("config.json"))?, ["model.visual.*"]);

    let folder = with_config(r#"{"model_type": "deepseek_v3"}"#);
    assert_eq!(untrained_by_config(&folder.path().join("config.json"))?, ["model.layers.61.*"]);
    Ok(())
}

#[test]
fn an_fp8_prediction_layer_is_exported_dequantized() -> Result<()> {
    const NAME: &str = "model.layers.2.eh_proj.weight";
    let (spec, config, mut file) = exported("deepseek_v3");
    let fp8 = json!({"num_nextn_predict_layers": 1, "quantization_config": {"quant_method": "fp8"}});
    file.push((format!("{NAME}_scale_inv"), vec![1, 1], vec![0.5]));
    let folder = write(&merged(config, fp8).to_string(), &file);
    fs::rename(folder.path().join("model.safetensors"), folder.path().join("a")).unwrap();
    let one_and_minus_three = TensorView::new(Dtype::F8_E4M3, vec![1, 2], &[0x38, 0xc4]).unwrap();
    safetensors::serialize_to_file([(NAME, one_and_minus_three)], None, &folder.path().join("b")).unwrap();
    write_index(&folder, &["a", "b"]);

    let export = Export::like(&spec, folder.path())?;
    assert!(!export.config.contains_key("quantization_config") && export.config["num_nextn_predict_layers"] == 1);
    let copied = Vec::from_iter(export.copied());
    let [CopiedTensor { name: NAME, contents: Contents::Values(values), .. }] = &copied[..] else { panic!() };
    assert_eq!(values(), [0.5, -1.5]);
    Ok(())
}
