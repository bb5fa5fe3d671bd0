//! Checkpoints as they are published: their configs, and their other spellings of tensors.

use super::both_ways::{File, assert_holds, contents, example, overridden, write};
use super::*;
use crate::Export;

#[test]
fn published_configs_have_transformers_parameter_counts_and_export_as_they_are() -> Result<()> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/published.json");
    let models: serde_json::Map<_, _> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    for (name, model) in models {
        let spec = read_spec(with_config(&model["config"].to_string()).path())?;
        assert_eq!(Model::new(&spec)?.parameter_count(), model["parameters"], "{name}");
        let family = families::named(spec.family.as_deref().unwrap()).unwrap();
        // transformers' default Granite has no attention layer, without which it cannot generate.
        assert!(family.config(&spec).is_ok() || name == "defaults of granitemoehybrid", "{name}");
    }
    Ok(())
}

#[test]
fn nemotron_takes_a_huge_limit_on_the_time_step_for_none() -> Result<()> {
    let read = |config: Value| read_spec(with_config(&config.to_string()).path());
    let limited = read(json!({"model_type": "nemotron_h", "time_step_limit": [0.0, 1e308]}))?;
    assert!(limited.same_function(&read(json!({"model_type": "nemotron_h"}))?));
    Ok(())
}

/// Asserts that `file` is read as `spec`, and that an export on that base has the same tensors.
fn assert_kept(config: &Value, file: &File, spec: &ModelSpec) -> Result<Export> {
    let folder = write(&config.to_string(), file);
    assert_holds(&folder, spec);
    let like = Export::like(spec, folder.path())?;
    let mut trained = file.clone();
    trained.retain(|(name, ..)| like.copied().all(|copied| copied.name != name));
    assert_eq!(contents(&like), trained);
    Ok(like)
}

fn renamed(export: &Export, rename: impl Fn(&str) -> String) -> File {
    contents(export).into_iter().map(|(name, shape, values)| (rename(&name), shape, values)).collect()
}

#[test]
fn gemma_is_read_beside_its_vision_tower_under_each_prefix() -> Result<()> {
    let spec = ModelSpec { tie_embeddings: false, ..example("gemma3") };
    let export = Export::new(&spec, None)?;
    let config = json!({"model_type": "gemma3", "text_config": export.config, "vision_config": {}});
    for [model, head, tower] in [
        ["language_model.model.", "language_model.lm_head.", "vision_tower.x"],
        ["model.language_model.", "lm_head.", "model.vision_tower.x"],
    ] {
        let mut file = renamed(&export, |name| name.replacen("model.", model, 1).replace("lm_head.", head));
        file.push((tower.into(), vec![1], vec![0.0]));
        assert!(assert_kept(&config, &file, &spec)?.copied().map(|tensor| tensor.name).eq([tower]));
    }
    Ok(())
}

#[test]
fn a_rope_for_each_type_of_layer_is_stated_in_both_spellings_and_overridden_in_a_base() -> Result<()> {
    let spec = example("gemma3");
    let export = Export::new(&spec, None)?;
    for dropped in [&["rope_parameters"][..], &["rope_theta", "rope_scaling", "rope_local_base_freq"]] {
        let base = write(&config::without(json!(export.config), dropped).to_string(), &contents(&export));
        assert_holds(&base, &spec);
        let longer = overridden(&spec, json!({"rope_theta": 77, "rope_scaling": {"kind": "linear", "factor": 3}}));
        let config = json!(Export::like(&longer, base.path())?.config);
        assert!(read_spec(with_config(&config.to_string()).path())?.same_function(&longer));
    }
    Ok(())
}

#[test]
fn an_override_leaves_sliding_attention_its_own_rope() -> Result<()> {
    for family in ["gemma3", "olmo3"] {
        let before = json!(Export::new(&example(family), Some(family))?.config);
        let spec = read_spec(with_config(&before.to_string()).path())?;
        let longer = overridden(&spec, json!({"rope_theta": 77, "rope_scaling": {"kind": "linear", "factor": 3}}));
        let mut want = before["rope_parameters"].clone();
        want["full_attention"] = json!({"rope_type": "linear", "factor": 3.0, "rope_theta": 77.0});
        assert_eq!(Export::new(&longer, None)?.config["rope_parameters"], want, "{family}");
    }
    Ok(())
}

#[test]
fn yarn_without_truncation_is_neither_read_nor_written_where_transformers_ignores_the_key() -> Result<()> {
    for family in ["gemma3", "olmo3"] {
        let config = json!(Export::new(&example(family), Some(family))?.config);
        let spec = read_spec(with_config(&config.to_string()).path())?;
        let yarn = |truncate| {
            let scaling = json!({"kind": "yarn", "factor": 4, "original_length": 20, "truncate": truncate});
            overridden(&spec, json!({"rope_scaling": scaling}))
        };
        assert_eq!(Export::new(&yarn(false), None)?.family, "primus_rt");
        let mut config = json!(Export::new(&yarn(true), Some(family))?.config);
        config["rope_scaling"]["truncate"] = json!(false);
        assert_refused(read_spec(with_config(&config.to_string()).path()), &["truncate = false", "ignores it"]);
    }
    Ok(())
}

#[test]
fn hybrids_are_read_under_the_names_that_transformers_has_in_memory() -> Result<()> {
    let spec = example("granitemoehybrid");
    let export = Export::new(&spec, None)?;
    let file = renamed(&export, |name| {
        let name = name.replace("moe.input_linear.weight", "moe.experts.gate_up_proj");
        name.replace("moe.output_linear.weight", "moe.experts.down_proj").replace("router.layer", "router")
    });
    assert_kept(&json!(export.config), &file, &spec)?;

    let spec = example("nemotron_h");
    let export = Export::new(&spec, None)?;
    let mut file = File::new();
    for (name, shape, values) in renamed(&export, |name| name.replace("backbone.", "model.")) {
        let Some((module, matrix)) = name.split_once(".experts.") else {
            file.push((name, shape, values));
            continue;
        };
        let stack = format!("{module}.experts.{}", matrix.split('.').nth(1).unwrap());
        match file.iter_mut().find(|(name, ..)| *name == stack) {
            Some((_, shape, stacked)) => {
                shape[0] += 1;
                stacked.extend(values);
            }
            None => file.push((stack, [vec![1], shape].concat(), values)),
        }
    }
    let mut config = config::without(json!(export.config), &["hybrid_override_pattern"]);
    config["layers_block_type"] = json!(["mamba", "moe", "attention", "mlp"]);
    // Beside a pattern, transformers would refuse those names.
    assert!(!assert_kept(&config, &file, &spec)?.config.contains_key("hybrid_override_pattern"));
    Ok(())
}
