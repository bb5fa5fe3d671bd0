//! The families with experts: their switches, and the spellings of their published checkpoints.

use super::both_ways::{assert_holds, contents, example, sizes, write};
use super::*;
use crate::{Export, Overrides};

fn read(config: Value) -> Result<ModelSpec> {
    read_spec(with_config(&config.to_string()).path())
}

#[test]
fn absent_keys_give_the_published_models() -> Result<()> {
    let lists = json!({"full_attn_layers": [4, 8, 12, 16, 20, 24, 27],
                       "kda_layers": Vec::from_iter((1..27).filter(|number| number % 4 > 0))});
    let cases = [
        (json!({"model_type": "deepseek_v3"}), 671_026_419_200),
        (json!({"model_type": "qwen3_next"}), 79_674_391_296),
        (json!({"model_type": "qwen3_5_moe", "text_config": {}}), 34_660_610_688),
        (json!({"model_type": "kimi_linear", "linear_attn_config": lists}), 49_122_681_728),
    ];
    for (config, parameters) in cases {
        let model = Model::new(&read(config.clone())?)?;
        assert_eq!(model.tensors().map(|tensor| tensor.elements() as u64).sum::<u64>(), parameters, "{config}");
    }
    Ok(())
}

#[test]
fn the_balancing_coefficient_is_the_models_own_and_is_exported() -> Result<()> {
    let cases = [
        (json!({"model_type": "qwen3_next"}), 0.001),
        (json!({"model_type": "qwen3_5_moe", "router_aux_loss_coef": 0.5}), 0.5),
        (json!({"model_type": "deepseek_v3"}), 0.0),
        (json!({"model_type": "deepseek_v3", "aux_loss_alpha": 0.25}), 0.25),
    ];
    for (config, coefficient) in cases {
        let spec = read(merged(config, json!({"num_hidden_layers": 4})))?;
        assert_eq!(spec.aux_loss, coefficient);
        assert_eq!(read(json!(Export::new(&spec, None)?.config))?, spec);
    }
    Ok(())
}

#[test]
fn switches_that_cannot_be_followed_are_refused_by_name() {
    let fp8 = |keys| json!({"quantization_config": merged(json!({"quant_method": "fp8"}), keys)});
    let lists = |keys| json!({"linear_attn_config": keys});
    let cases = [
        ("deepseek_v3", json!({"scoring_func": "softmax"}), "scoring_func = \"softmax\""),
        ("deepseek_v3", json!({"topk_method": "greedy"}), "topk_method = \"greedy\""),
        ("deepseek_v3", json!({"moe_layer_freq": 2}), "moe_layer_freq = 2"),
        ("deepseek_v3", json!({"num_key_value_heads": 2}), "num_key_value_heads = 2"),
        ("deepseek_v3", json!({"n_routed_experts": 0}), "n_routed_experts = 0"),
        ("deepseek_v3", json!({"n_group": 7}), "n_group = 7"),
        ("deepseek_v3", json!({"topk_group": 9}), "topk_group = 9"),
        ("deepseek_v3", json!({"n_shared_experts": u64::MAX}), "n_shared_experts = "),
        ("deepseek_v3", json!({"kv_lora_rank": 0}), "kv_lora_rank = 0"),
        ("deepseek_v3", json!({"rope_theta": null}), "rope_theta = null"),
        ("deepseek_v3", fp8(json!({"fmt": "e5m2"})), "quantization_config.fmt = \"e5m2\""),
        ("deepseek_v3", fp8(json!({"weight_block_size": [0, 1]})), "weight_block_size = [0,1]"),
        ("qwen3_next", json!({"decoder_sparse_step": 0}), "decoder_sparse_step = 0"),
        ("qwen3_next", json!({"num_experts_per_tok": 513}), "num_experts_per_tok = 513"),
        ("qwen3_next", json!({"router_aux_loss_coef": -1}), "router_aux_loss_coef = -1"),
        ("qwen3_5_moe", json!({"moe_intermediate_size": 0}), "moe_intermediate_size = 0"),
        ("kimi_linear", json!({"mla_use_nope": false}), "mla_use_nope = false"),
        ("kimi_linear", json!({"mlp_layer_types": ["sparse"]}), "mlp_layer_types = [\"sparse\"]"),
        ("kimi_linear", json!({"num_experts_per_token": 0}), "num_experts_per_token = 0"),
        ("kimi_linear", lists(json!({"kda_layers": [0], "full_attn_layers": []})), "kda_layers = [0]"),
        ("kimi_linear", lists(json!({"gate_lower_bound": -5})), "linear_attn_config.gate_lower_bound = -5"),
    ];
    for (family, keys, words) in cases {
        assert_refused(read(merged(json!({"model_type": family}), keys)), &[words]);
    }
}

#[test]
fn deepseeks_yarn_reaches_the_export_and_a_base() -> Result<()> {
    let export = Export::new(&example("deepseek_v3"), None)?;
    let yarn = json!({"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0});
    let base = write(&merged(json!(export.config), json!({"rope_scaling": yarn})).to_string(), &contents(&export));
    for scaling in [json!(null), json!({"kind": "yarn", "factor": 2, "original_length": 9}), json!({"kind": "none"})] {
        let overrides: Overrides = serde_json::from_value(json!({"rope_scaling": scaling})).unwrap();
        let spec = read_spec(base.path())?.with_overrides(&overrides)?;
        for export in [Export::new(&spec, None)?, Export::like(&spec, base.path())?] {
            assert_eq!(export.family, "deepseek_v3", "{scaling}");
            assert!(read(json!(export.config))?.same_function(&spec), "{scaling}");
        }
    }
    Ok(())
}

#[test]
fn stacked_experts_are_read_and_a_base_keeps_them() -> Result<()> {
    let spec = example("qwen3_5_moe");
    let export = Export::new(&spec, None)?;
    let (experts, mut file): (Vec<_>, Vec<_>) =
        contents(&export).into_iter().partition(|(name, ..)| name.contains(".experts."));
    let stacks = [("gate_up_proj", &["gate", "up"][..], [4, 6, 12]), ("down_proj", &["down"], [4, 12, 3])];
    for (layer, (stack, matrices, shape)) in (0..2).flat_map(|layer| stacks.map(|stack| (layer, stack))) {
        let module = &format!("model.layers.{layer}.mlp.experts");
        let names =
            (0..4).flat_map(|e| matrices.iter().map(move |matrix| format!("{module}.{e}.{matrix}_proj.weight")));
        let values = names.flat_map(|name| experts.iter().find(|(other, ..)| *other == name).unwrap().2.clone());
        file.push((format!("{module}.{stack}"), shape.into(), values.collect()));
    }
    let folder = write(&json!(export.config).to_string(), &file);
    assert_holds(&folder, &spec);
    let kept = contents(&Export::like(&spec, folder.path())?);
    assert!(kept.len() == file.len() && kept.iter().all(|tensor| file.contains(tensor)));
    Ok(())
}

#[test]
fn only_the_prediction_layers_that_the_config_names_are_skipped() -> Result<()> {
    let spec = example("deepseek_v3");
    let export = Export::new(&spec, None)?;
    let file = [contents(&export), vec![("model.layers.2.eh_proj.weight".into(), vec![1], vec![0.0])]].concat();
    let config = |layers| merged(json!(export.config), json!({"num_nextn_predict_layers": layers})).to_string();
    assert_holds(&write(&config(1), &file), &spec);
    assert_refused(Pretrained::open(write(&config(0), &file).path(), &Model::new(&spec)?), &["model.layers.2.eh_proj"]);
    Ok(())
}

#[test]
fn a_missing_shared_expert_is_exported_as_empty_matrices() -> Result<()> {
    let families =
        [("deepseek_v3", "n_shared_experts", "mlp"), ("kimi_linear", "num_shared_experts", "block_sparse_moe")];
    for (family, key, module) in families {
        let config = Export::new(&example(family), None)?.config;
        let with = |shared: usize| read(merged(json!(config), json!({key: shared})));
        let spec = with(0)?;
        let with_shared = Export::new(&with(1)?, None)?;
        let export = Export::new(&spec, None)?;
        let empty = Vec::from_iter(export.copied().map(|tensor| (tensor.name.into(), tensor.shape.into(), vec![])));
        let want = [("gate", [0, 12]), ("up", [0, 12]), ("down", [12, 0])].map(|(name, shape)| {
            (format!("model.layers.1.{module}.shared_experts.{name}_proj.weight"), shape.into(), vec![])
        });
        assert_eq!(empty, want);
        assert_holds(&write(&json!(export.config).to_string(), &[contents(&export), empty].concat()), &spec);
        assert_eq!(with_shared.copied().count() + Export::new(&spec, Some("primus_rt"))?.copied().count(), 0);
    }
    Ok(())
}

#[test]
fn experts_that_no_library_has_export_as_ours() -> Result<()> {
    let spec = sizes(json!({"mlp": "moe", "mlp_size": null, "moe": {"experts": 3}}));
    assert_eq!(Export::new(&spec, None)?.family, "primus_rt");
    for family in ["qwen3_next", "deepseek_v3", "gated_deltanet"] {
        assert_refused(Export::new(&spec, Some(family)), &[family, "use \"primus_rt\""]);
    }
    Ok(())
}

/// The example's 12 × 5 matrix in blocks of 8 × 2, of which those at the edges are cut short.
#[test]
fn fp8_weights_are_multiplied_by_their_blocks_scales() -> Result<()> {
    const NAME: &str = "model.layers.0.mlp.down_proj.weight";
    const ELEMENTS: [(u8, f32); 5] = [(0x38, 1.0), (0xc4, -3.0), (0x7e, 448.0), (0x01, 1.0 / 512.0), (0x00, 0.0)];
    let spec = example("deepseek_v3");
    let export = Export::new(&spec, None)?;
    let model = Model::new(&spec)?;
    let fp8 = json!({"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [8, 2]}});
    let element = |index: usize| ELEMENTS[(index + index / 5) % 5];
    let save = |keys: &Value, grid: [usize; 2], bytes: &[u8]| {
        let mut file = contents(&export);
        file.retain(|(name, ..)| name != NAME);
        file.push((format!("{NAME}_scale_inv"), grid.into(), vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
        let folder = write(&merged(json!(export.config), keys.clone()).to_string(), &file);
        fs::rename(folder.path().join("model.safetensors"), folder.path().join("a")).unwrap();
        let view = TensorView::new(Dtype::F8_E4M3, vec![12, 5], bytes).unwrap();
        safetensors::serialize_to_file([(NAME, view)], None, &folder.path().join("b")).unwrap();
        write_index(&folder, &["a", "b"]);
        folder
    };
    let bytes = Vec::from_iter((0..60).map(|index| element(index).0));
    let whole = Region::whole(NAME, &[12, 5]);
    let read = |folder: TempDir| Pretrained::open(folder.path(), &model)?.read(&whole);

    let want = (0..60).map(|index| element(index).1 * (1 + index / 5 / 8 * 3 + index % 5 / 2) as f32);
    assert_eq!(read(save(&fp8, [2, 3], &bytes))?, Vec::from_iter(want));
    assert_refused(read(save(&fp8, [3, 2], &bytes)), &["weight_scale_inv", "[3, 2]", "[2, 3]"]);
    assert_refused(read(save(&json!({}), [2, 3], &bytes)), &[NAME, "quantization_config"]);
    assert_refused(read(save(&fp8, [2, 3], &[0xff; 60])), &[NAME, "NaN"]);
    assert_eq!(Export::like(&spec, save(&fp8, [2, 3], &bytes).path())?.config, export.config);
    Ok(())
}
