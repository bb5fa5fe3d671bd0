use serde_json::{Value, json};

use super::*;
use crate::{Error, Model, Result};

fn spec(sizes: Value) -> Result<ModelSpec> {
    serde_json::from_value::<Sizes>(sizes).unwrap().spec(128_256)
}

fn faulty_keys(sizes: Value) -> Vec<String> {
    match spec(sizes) {
        Err(Error::Invalid(faults)) => faults.into_iter().map(|fault| fault.key).collect(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_recipes_have_their_published_sizes() -> Result<()> {
    let cases = [
        (1024, 12, "gdn", json!({"key_heads": 4, "value_heads": 8}), 307_767_232),
        (1024, 12, "kda", json!({"key_heads": 8, "key_dim": 32, "value_dim": 64}), 303_549_280),
        (2048, 16, "gdn", json!({"key_heads": 8, "value_heads": 16}), 1_203_441_152),
        (2048, 16, "kda", json!({"key_heads": 16, "key_dim": 32, "value_dim": 64}), 1_175_153_920),
    ];
    for (hidden_size, layers, kind, table, parameters) in cases {
        let spec = spec(json!({"hidden_size": hidden_size, "layers": layers, "pattern": [kind], kind: table}))?;
        assert_eq!(Model::new(&spec)?.parameter_count(), parameters, "{kind} {hidden_size}");
    }
    Ok(())
}

#[test]
fn flops_count_the_head_once_and_no_padding() -> Result<()> {
    let mixer = 10 * (2 * 3 + 2 * 2 * 5 + 2 * 2) + 2 * 5 * 10 + 3 * 2 * 3 * 5;
    for tied in [true, false] {
        let spec = spec(json!({
            "vocab_size": 7, "hidden_size": 10, "layers": 2, "mlp_size": 11, "tie_embeddings": tied,
            "gdn": {"key_heads": 1, "value_heads": 2, "key_dim": 3, "value_dim": 5},
        }))?;
        assert_eq!(Model::new(&spec)?.flops_per_token(), 6 * (2 * (mixer + 3 * 10 * 11) + 7 * 10));
    }
    Ok(())
}

/// Checkpoints hold this form. Extend the test when it grows, but keep this text readable as it is.
#[test]
fn the_stored_form_stays_as_it_is() -> Result<()> {
    let mixer = |kind, gate, bound: Option<f64>, rate| {
        json!({
            "kind": kind, "key_heads": 2, "value_heads": 2, "key_dim": 64, "value_dim": 64, "conv_size": 4,
            "negative_eigenvalues": false, "output_gate": gate, "lower_bound": bound, "init_decay_rate": rate,
        })
    };
    let block = |mixer| json!({"mixer": mixer, "mlp": {"kind": "swiglu", "size": 400}});
    let (gdn, kda) = (mixer("gdn", "silu", None, [0.0, 16.0]), mixer("kda", "sigmoid", Some(-5.0), [1.0, 1.0]));
    let mut stored = json!({
        "vocab_size": 128_256, "hidden_size": 100, "tie_embeddings": true, "pad_token": null, "norm_eps": 1e-6,
        "init_std": 0.02, "blocks": [block(&gdn), block(&kda), block(&gdn)],
    });
    let spec = spec(json!({"hidden_size": 100, "layers": 3, "pattern": ["gdn", "kda"], "kda": {"lower_bound": -5}}))?;
    assert_eq!(serde_json::to_value(&spec).unwrap(), stored);
    assert_eq!(ModelSpec::deserialize(&stored).unwrap(), spec);

    stored["blocks"][0]["mixer"]["of_a_later_release"] = json!(true);
    assert!(ModelSpec::deserialize(&stored).is_err());
    Ok(())
}

#[test]
fn filled_in_defaults_describe_the_same_model() -> Result<()> {
    let mut sizes = Sizes::new(96, 2);
    let spec = sizes.spec(257)?;
    assert_eq!((sizes.vocab_size, sizes.mlp_size, &sizes.kda), (Some(257), Some(384), &None));
    assert_eq!(sizes.spec(1)?, spec);
    Ok(())
}

#[test]
fn every_fault_is_reported_once_under_its_key() {
    let most = usize::MAX;
    let cases = [
        (json!({"hidden_size": 0, "layers": 4}), "hidden_size"),
        (json!({"hidden_size": most, "layers": most}), "layers hidden_size"),
        (json!({"hidden_size": 8, "layers": 0, "vocab_size": 0, "mlp_size": most}), "layers vocab_size mlp_size"),
        (json!({"hidden_size": 8, "layers": 4, "norm_eps": 0, "init_std": -1}), "norm_eps init_std"),
        (json!({"hidden_size": 8, "layers": 4, "pattern": []}), "pattern"),
        (json!({"hidden_size": 8, "layers": 1, "pattern": ["gdn", "kda"]}), "pattern"),
        (json!({"hidden_size": 8, "layers": 4, "kda": {}}), "kda"),
        (json!({"hidden_size": 8, "layers": 4, "gdn": {"key_heads": 2, "value_heads": 3}}), "gdn.value_heads"),
        (json!({"hidden_size": 8, "layers": 4, "gdn": {"value_heads": 0}}), "gdn.value_heads"),
        (json!({"hidden_size": 8, "layers": 4, "gdn": {"key_heads": 0, "key_dim": 0}}), "gdn.key_heads gdn.key_dim"),
        (json!({"hidden_size": 8, "layers": 4, "gdn": {"value_dim": 257}}), "gdn.value_dim"),
        (json!({"hidden_size": 8, "layers": 4, "gdn": {"conv_size": 17}}), "gdn.conv_size"),
        (json!({"hidden_size": 8, "layers": 4, "gdn": {"lower_bound": -5}}), "gdn.lower_bound"),
        (json!({"hidden_size": 8, "layers": 4, "pattern": ["kda"], "kda": {"lower_bound": 0}}), "kda.lower_bound"),
    ];
    for (sizes, keys) in cases {
        assert_eq!(faulty_keys(sizes.clone()).join(" ").replace("model.", ""), keys, "{sizes}");
    }
}

#[test]
fn the_largest_model_overflows_nothing() -> Result<()> {
    let spec = spec(json!({
        "vocab_size": 1 << 22, "hidden_size": 32768, "layers": 1024, "mlp_size": 1 << 18,
        "gdn": {"key_heads": 1024, "key_dim": 256, "conv_size": 16},
    }))?;
    let model = Model::new(&spec)?;
    assert_eq!((model.parameter_count() >> 46, model.flops_per_token() >> 46), (1, 6));
    Ok(())
}
