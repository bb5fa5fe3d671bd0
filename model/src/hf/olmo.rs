//! `olmo_hybrid`: GDN, and attention blocks that normalize their sublayers' outputs.

use serde_json::{Value, json};

use super::llama::{self, Defaults, Shared};
use super::{Config, Family, Names, Rule, first, merged};
use crate::error::Result;
use crate::spec::{AttentionSpec, BlockSpec, DeltaRuleSpec, MixerSpec, MlpSpec, ModelSpec, QkNorm};

/// That of GDN's output norm, whatever the config says.
const OUTPUT_NORM_EPS: f64 = 1e-5;

pub(super) const FAMILY: Family = Family {
    name: "olmo_hybrid",
    model_type: "olmo_hybrid",
    class: "OlmoHybridForCausalLM",
    read,
    write,
    keys: &[llama::HYBRID_KEYS],
    names: Names { block: rules, usual, ..llama::FAMILY.names },
    ..llama::FAMILY
};

fn read(config: &Config) -> Result<ModelSpec> {
    let defaults = Defaults {
        vocab_size: 100_352,
        hidden_size: 3840,
        heads: 30,
        context_length: 65536,
        pad_token: Some(100_277),
        ..llama::DEFAULTS
    };
    let Shared { model, layers, attention, mlp } = llama::read_shared(config, &defaults)?;
    let size = |key, default| config.get_or(key, None).map(|size: Option<usize>| size.unwrap_or(default));
    let heads = [size("linear_num_key_heads", attention.heads)?, size("linear_num_value_heads", attention.heads)?];
    let key_dim = size("linear_key_head_dim", (0.75 * model.hidden_size as f64 / heads[0].max(1) as f64) as usize)?;
    let gdn = DeltaRuleSpec {
        conv_size: Some(config.get_or("linear_conv_kernel_dim", 4)?),
        negative_eigenvalues: config.get_or("linear_allow_neg_eigval", true)?,
        norm_eps: Some(OUTPUT_NORM_EPS).filter(|&eps| eps != model.norm_eps),
        ..DeltaRuleSpec::gdn(heads, [key_dim, size("linear_value_head_dim", key_dim.saturating_mul(2))?])
    };
    let attention = AttentionSpec { qk_norm: QkNorm::All, ..attention };

    let every_fourth = || (1..=layers).map(|number| number.is_multiple_of(layers.min(4))).collect();
    let types = llama::read_layer_types(config, layers)?.unwrap_or_else(every_fourth);
    let block = |is_attention| BlockSpec {
        mixer: if is_attention { MixerSpec::Attention(attention) } else { MixerSpec::Gdn(gdn) },
        mlp: Some(MlpSpec::SwiGlu(mlp)),
        norm_after: is_attention,
    };
    Ok(ModelSpec { blocks: types.into_iter().map(block).collect(), ..model })
}

fn write(spec: &ModelSpec) -> Option<Value> {
    // The library wants both kinds of layer.
    let (gdn, _) = (first(spec, MixerSpec::delta_rule)?, first(spec, MixerSpec::attention)?);
    Some(merged(llama::write_hybrid(spec)?, json!({"linear_allow_neg_eigval": gdn.negative_eigenvalues})))
}

fn rules(block: &BlockSpec) -> Vec<Rule> {
    if !block.norm_after {
        return [&llama::NORMS[..], &[Rule::new("linear_attn", &["attn"])]].concat();
    }
    vec![
        Rule::new("post_attention_layernorm", &["attn_norm"]),
        Rule::new("post_feedforward_layernorm", &["mlp_norm"]),
        llama::SELF_ATTN,
    ]
}

/// transformers 5.17 saves two norms under other names than it loads.
fn usual(name: &str) -> Option<String> {
    let renamed = name.replace(".attention_layer_norm.", ".input_layernorm.");
    (!name.starts_with("mtp.")).then(|| renamed.replace(".feedforward_layer_norm.", ".post_attention_layernorm."))
}
