//! What an export must state for vLLM, llama.cpp and transformers 4.57, whose defaults differ from transformers 5's.

use super::both_ways::{contents, example, overridden, sizes, write};
use super::*;

fn config_of(spec: &ModelSpec) -> Value {
    json!(Export::new(spec, None).unwrap().config)
}

fn read(config: &Value) -> ModelSpec {
    read_spec(with_config(&config.to_string()).path()).unwrap()
}

#[test]
fn an_export_states_the_keys_that_other_readers_need_even_if_its_base_does_not() -> Result<()> {
    let cases = [
        ("llama", json!({"rope_theta": 1e4})),
        ("gpt2", json!({"n_ctx": 7})),
        ("deepseek_v3", json!({"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1})),
        ("kimi_linear", json!({"moe_router_activation_func": "sigmoid", "use_grouped_topk": true, "n_group": 4})),
        ("qwen3_5", json!({"full_attention_interval": 2})),
        ("qwen3_5_moe", json!({"full_attention_interval": 2, "partial_rotary_factor": 0.5})),
        ("qwen3_next", json!({"full_attention_interval": 2, "partial_rotary_factor": 0.5, "rope_theta": 1e4})),
        ("mamba2", json!({"intermediate_size": 24, "pad_vocab_size_multiple": 1, "norm_eps": 1e-6})),
    ];
    for (family, keys) in cases {
        let spec = example(family);
        let export = Export::new(&spec, None)?;
        assert_eq!(merged(json!(export.config), keys.clone()), json!(export.config), "{family}");

        let mut bare = export.config.clone();
        bare.retain(|key, _| keys.get(key).is_none());
        let base = write(&json!(bare).to_string(), &contents(&export));
        assert_eq!(Export::like(&spec, base.path())?.config, export.config, "{family}");
    }
    Ok(())
}

#[test]
fn qwens_rope_sections_cover_all_pairs() {
    for (head_dim, sections) in [(256, [11, 11, 10]), (32, [2, 1, 1])] {
        let config = config_of(&read(&json!({"model_type": "qwen3_5", "head_dim": head_dim, "num_hidden_layers": 4})));
        assert_eq!(config["rope_parameters"]["mrope_section"], json!(sections));
    }
}

#[test]
fn no_export_spells_infinity() -> Result<()> {
    let export = Export::new(&example("mamba2"), None)?;
    assert!(!export.config.contains_key("time_step_limit"));
    for limit in ["[0.0, Infinity]", "[0.5, Infinity]", r#"[0.5, {"__float__": "Infinity"}]"#] {
        let config = json!(export.config).to_string().replacen('{', &format!(r#"{{"time_step_limit": {limit}, "#), 1);
        let base = write(&config, &contents(&export));
        let spec = read_spec(base.path())?;
        for config in [config_of(&spec), json!(Export::like(&spec, base.path())?.config)] {
            assert!(!config.to_string().contains("Infinity") && read(&config).same_function(&spec), "{config}");
        }
    }
    Ok(())
}

#[test]
fn deepseeks_yarn_is_stated_by_its_strengths() {
    for (mscale, all_dim) in [(1.0, 1.0), (0.707, 0.707), (1.3, 0.4)] {
        let yarn = json!({"type": "yarn", "factor": 40, "mscale": mscale, "mscale_all_dim": all_dim});
        let config = config_of(&read(&merged(config_of(&example("deepseek_v3")), json!({"rope_scaling": yarn}))));
        for keys in [&config["rope_scaling"], &config["rope_parameters"]] {
            assert_eq!([&keys["mscale"], &keys["mscale_all_dim"]], [mscale, all_dim]);
            assert!(keys["attention_factor"].is_null());
        }
    }
}

#[test]
fn a_setting_that_changes_nothing_does_not_change_the_family() -> Result<()> {
    let deepseek = json!({"pattern": ["mla"], "mla": {"norm_eps": 1e-6}});
    let kimi = json!({
        "pattern": ["kda", "mla"], "kda": {"gate_bias": false}, "mla": {"rotate": false, "rope_interleaved": true},
        "tie_embeddings": false,
    });
    assert_eq!(Export::new(&sizes(deepseek), None)?.family, "deepseek_v3");
    assert_eq!(Export::new(&sizes(kimi), None)?.family, "kimi_linear");
    Ok(())
}

#[test]
fn a_hybrid_family_is_not_chosen_for_a_model_without_attention() -> Result<()> {
    let softmax = json!({"shared_size": 4, "shared_gate": true});
    let cases = [
        ("qwen3_5", json!({"norm": "rms_plus_one"})),
        ("qwen3_5_moe", json!({"norm": "rms_plus_one", "moe": softmax})),
        ("qwen3_next", json!({"norm": "rms_plus_one", "moe": softmax})),
        ("kimi_linear", json!({"pattern": ["kda"], "kda": {"gate_bias": false}, "tie_embeddings": false})),
    ];
    for (family, keys) in cases {
        let spec = sizes(keys);
        assert_eq!(Export::new(&spec, None)?.family, "primus_rt");
        assert_refused(Export::new(&spec, Some(family)), &[family, "without an attention layer"]);
    }
    Ok(())
}

#[test]
fn the_context_length_covers_the_training_sequences_unless_the_model_has_one() -> Result<()> {
    let stated = |spec: &ModelSpec, seq_len| -> Result<Value> {
        let mut export = Export::new(spec, None)?;
        export.cover_length(seq_len);
        Ok(export.config["max_position_embeddings"].clone())
    };
    let spec = example("llama");
    assert_eq!([stated(&spec, 16)?, stated(&spec, 8192)?], [2048, 8192]);
    assert_eq!(stated(&overridden(&spec, json!({"max_length": 99})), 8192)?, 99);
    Ok(())
}
