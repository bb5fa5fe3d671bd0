use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::{Error, Model, Result};

fn spec(sizes: Value) -> Result<ModelSpec> {
    serde_json::from_value::<Sizes>(sizes).unwrap().spec(128_256)
}

fn only(kind: &str, table: Value) -> Value {
    json!({"hidden_size": 8, "layers": 1, "pattern": [kind], kind: table})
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
        assert_eq!(Model::new(&spec)?.flops_per_token(9), 6 * (2 * (mixer + 3 * 10 * 11) + 7 * 10));
    }
    Ok(())
}

/// Checkpoints of format 1 hold this text, which must stay readable as it is.
#[test]
fn format_1_is_read() -> Result<()> {
    let mixer = |kind, gate, bound: Option<f64>, rate| {
        json!({
            "kind": kind, "key_heads": 2, "value_heads": 2, "key_dim": 64, "value_dim": 64, "conv_size": 4,
            "negative_eigenvalues": false, "output_gate": gate, "lower_bound": bound, "init_decay_rate": rate,
        })
    };
    let layer = |mixer| json!({"mixer": mixer, "mlp": {"kind": "swiglu", "size": 400}});
    let gdn = mixer("gdn", "silu", None, [0.0, 16.0]);
    let kda = mixer("kda", "sigmoid", Some(-5.0), [1.0, 1.0]);
    let mut stored = json!({
        "vocab_size": 128_256, "hidden_size": 100, "tie_embeddings": true, "pad_token": null, "norm_eps": 1e-6,
        "init_std": 0.02, "blocks": [layer(&gdn), layer(&kda), layer(&gdn)],
    });
    let spec = spec(json!({"hidden_size": 100, "layers": 3, "pattern": ["gdn", "kda"], "kda": {"lower_bound": -5}}))?;
    assert_eq!(ModelSpec::deserialize(&stored).unwrap(), spec);

    stored["blocks"][0]["mixer"]["of_a_later_release"] = json!(true);
    assert!(ModelSpec::deserialize(&stored).is_err());
    Ok(())
}

/// Format 2 is what is written. Extend the test when it grows, but keep both texts readable as they are.
#[test]
fn every_kind_of_format_1_layer_becomes_its_sublayers() {
    let mixer = json!({"kind": "custom", "index": 0});
    let moe = json!({
        "kind": "moe", "experts": 4, "top_k": 2, "size": 3, "router": "softmax", "groups": 1, "top_groups": 1,
        "normalize": true, "scale": 1.0, "shared": null,
    });
    let custom = json!({"kind": "custom", "index": 1});
    let dense =
        |activation, gated| json!({"kind": "dense", "size": 5, "bias": true, "activation": activation, "gated": gated});
    let cases = [
        (json!({"kind": "swiglu", "size": 5, "bias": true}), Some(dense("silu", true))),
        (json!({"kind": "gelu", "size": 5, "bias": true}), Some(dense("gelu_tanh", false))),
        (moe.clone(), Some(moe)),
        (custom.clone(), Some(custom)),
        (json!(null), None),
    ];
    for ((old, new), after) in cases.iter().flat_map(|case| [(case, false), (case, true)]) {
        let stored = json!({
            "vocab_size": 9, "hidden_size": 8, "tie_embeddings": true, "norm_eps": 1e-6, "init_std": 0.02,
            "blocks": [{"mixer": mixer, "mlp": old, "norm_after": after}],
        });
        let spec = ModelSpec::deserialize(stored).unwrap();
        let ops = [json!({"mixer": mixer})].into_iter().chain(new.iter().map(|mlp| json!({"mlp": mlp})));
        let sublayers = ops.map(|op| json!({"op": op, "pre_norm": !after, "post_norm": after, "residual_scale": 1.0}));
        assert_eq!(json!(spec)["layers"], json!([{"sublayers": Vec::from_iter(sublayers)}]));
        assert_eq!(ModelSpec::deserialize(json!(spec)).unwrap(), spec);
    }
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
    let attention = |table| json!({"hidden_size": 8, "layers": 2, "pattern": ["attention"], "attention": table});
    let most = usize::MAX;
    let cases = [
        (json!({"hidden_size": 0, "layers": 4}), "hidden_size"),
        (json!({"hidden_size": most, "layers": most}), "layers hidden_size"),
        (json!({"hidden_size": 8, "layers": 0, "vocab_size": 0, "mlp_size": most}), "layers vocab_size mlp_size"),
        (json!({"hidden_size": 8, "layers": 4, "norm_eps": 0, "init_std": -1}), "norm_eps init_std"),
        (json!({"hidden_size": 8, "layers": 4, "pattern": []}), "pattern"),
        (json!({"hidden_size": 8, "layers": 1, "pattern": ["gdn", "kda"]}), "pattern"),
        (json!({"hidden_size": 8, "layers": 4, "kda": {}}), "kda"),
        (json!({"hidden_size": 8, "layers": 4, "mlp": "none", "mlp_size": 3}), "mlp"),
        (json!({"hidden_size": 8, "layers": 4, "learned_positions": 0}), "learned_positions"),
        (only("attention", json!({"heads": 0})), "attention.heads"),
        (only("attention", json!({"heads": 4, "kv_heads": 3, "window": 0})), "attention.heads attention.window"),
        (only("attention", json!({"head_dim": most})), "attention.head_dim"),
        (only("attention", json!({"head_dim": 7, "rope_dim": 7})), "attention.rope_dim"),
        (only("attention", json!({"heads": 1024, "head_dim": 64, "qk_norm": "all"})), "attention.heads"),
        (only("mla", json!({"plain_dim": 200, "rope_dim": 50, "kv_rank": 0})), "mla.kv_rank mla.rope_dim"),
        (only("mla", json!({"plain_dim": most, "rope_dim": 3})), "mla.plain_dim mla.rope_dim"),
        (only("mamba2", json!({"heads": 4, "groups": 3, "conv_size": 0})), "mamba2.heads mamba2.conv_size"),
        (only("mamba2", json!({"groups": 0, "head_dim": most})), "mamba2.groups mamba2.head_dim"),
        (json!({"hidden_size": 8, "layers": 4, "gdn": {"key_heads": 2, "value_heads": 3}}), "gdn.value_heads"),
        (json!({"hidden_size": 8, "layers": 4, "gdn": {"value_heads": 0}}), "gdn.value_heads"),
        (json!({"hidden_size": 8, "layers": 4, "gdn": {"key_heads": 0, "key_dim": 0}}), "gdn.key_heads gdn.key_dim"),
        (json!({"hidden_size": 8, "layers": 4, "gdn": {"value_dim": 513}}), "gdn.value_dim"),
        (attention(json!({"windows": []})), "attention.windows"),
        (attention(json!({"windows": [3], "window": 3})), "attention.windows"),
        (attention(json!({"rope_thetas": [5, 5, 5]})), "attention.rope_thetas"),
        (attention(json!({"rope_thetas": [-1]})), "attention.rope_thetas[]"),
        (json!({"hidden_size": 8, "layers": 2, "pattern": ["conv", "mlp"], "mlp": "none"}), "mlp"),
        (json!({"hidden_size": 8, "layers": 2, "pattern": ["conv"], "conv": {"size": 17}}), "conv.size"),
        (json!({"hidden_size": 8, "layers": 2, "moe": {"mlp": "moe", "latent_size": 0}}), "moe.mlp moe.latent_size"),
        (json!({"hidden_size": 8, "layers": 2, "logit_scale": 0, "residual_scale": -1}), "logit_scale residual_scale"),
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
    assert_eq!((model.parameter_count() >> 46, model.flops_per_token(9) >> 46), (1, 6));
    Ok(())
}

#[test]
fn attention_costs_what_its_queries_see() -> Result<()> {
    let flops = |window: Option<usize>, seq_len| -> Result<u64> {
        let table = json!({"heads": 2, "head_dim": 4, "window": window});
        Ok(Model::new(&spec(only("attention", table))?)?.flops_per_token(seq_len))
    };
    // A key costs 6 × 2 heads × (4 + 4). Four queries see 1, 2, 3 and 4 keys, or through the window 1, 2, 2 and 2.
    assert_eq!(flops(None, 4)? - flops(None, 1)?, 96 * 6 / 4);
    assert_eq!(flops(Some(2), 4)? - flops(None, 1)?, 96 * 3 / 4);
    Ok(())
}

#[test]
fn overrides_reach_every_rope_or_are_refused() -> Result<()> {
    let apply = |sizes, overrides| spec(sizes)?.with_overrides(&serde_json::from_value(overrides).unwrap());
    let hybrid = json!({"hidden_size": 8, "layers": 3, "pattern": ["attention", "gdn", "mla"]});
    let stretched = json!({"rope_theta": 100, "rope_scaling": {"kind": "linear", "factor": 2}, "max_length": 9});
    let mut changed = apply(hybrid.clone(), stretched)?;
    assert_eq!((changed.context_length, changed.max_length()), (Some(9), None));
    let ropes = changed.mixers_mut().filter_map(|mixer| mixer.rope_mut().copied());
    let halfway: Vec<_> = ropes.map(|rope| rope.frequencies().nth(rope.dim / 4).unwrap() as f32).collect();
    assert_eq!(halfway, [0.05, 0.05]);

    let cases = [
        (only("gdn", json!({})), json!({"rope_theta": 100}), "model.rope_theta = 100: no layer"),
        (hybrid.clone(), json!({"rope_theta": 1}), "model.rope_theta = 1.0"),
        (hybrid, json!({"rope_scaling": {"kind": "yarn", "factor": 0, "original_length": 8}}), "model.rope_scaling"),
        (json!({"hidden_size": 8, "layers": 1, "learned_positions": 4}), json!({"max_length": 9}), "model.max_length"),
    ];
    for (sizes, overrides, words) in cases {
        let error = apply(sizes, overrides).unwrap_err().to_string();
        assert!(error.starts_with(words) && error.lines().count() == 1, "{error}");
    }
    Ok(())
}
