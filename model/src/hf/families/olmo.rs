//! `olmo_hybrid`: GDN, and attention layers that normalize their sublayers' outputs.

use serde_json::{Value, json};

use super::llama::{self, Defaults, Shared};
use crate::error::Result;
use crate::hf::config::{Config, merged};
use crate::hf::family::Family;
use crate::hf::file_tensor::FileTensor;
use crate::hf::names::{Names, Rule, StoredRows, Untrained};
use crate::spec::{AttentionSpec, DeltaRuleSpec, LayerSpec, MixerSpec, MlpSpec, ModelSpec, QkNorm};

/// The epsilon of GDN's output norm, whatever the config says.
const OUTPUT_NORM_EPS: f64 = 1e-5;

pub(super) const FAMILY: Family = Family {
    names: Names {
        layer: rules,
        usual,
        untrained: &[Untrained { prefix: "mtp.", key: "mtp_num_hidden_layers" }],
        recut: follow_filter_cuts,
        ..llama::NAMES
    },
    keys: &[llama::HYBRID_KEYS],
    dropout: llama::DROPOUT,
    ..Family::new("olmo_hybrid", "OlmoHybridForCausalLM", read, write)
};

fn read(config: &Config) -> Result<ModelSpec> {
    let defaults = Defaults {
        vocab_size: 100_352,
        hidden_size: 3840,
        heads: 30,
        context_length: 65536,
        pad_token: Some(100_277),
        activation: None,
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
    let layer = |is_attention| {
        let mixer = if is_attention { MixerSpec::Attention(attention) } else { MixerSpec::Gdn(gdn) };
        LayerSpec::new(mixer, Some(MlpSpec::Dense(mlp))).with_norm_after(is_attention)
    };
    Ok(ModelSpec { layers: types.into_iter().map(layer).collect(), ..model })
}

fn write(spec: &ModelSpec) -> Option<Value> {
    // The library wants both kinds of layer.
    spec.mixers().find_map(MixerSpec::attention)?;
    let gdn = spec.mixers().find_map(MixerSpec::delta_rule)?;
    Some(merged(llama::write_hybrid(spec)?, json!({"linear_allow_neg_eigval": gdn.negative_eigenvalues})))
}

pub(super) fn rules(layer: &LayerSpec) -> Vec<Rule> {
    if layer.sublayers.iter().any(|sublayer| sublayer.pre_norm) {
        return [&llama::NORMS[..], &[Rule::new("linear_attn", &["attn"])]].concat();
    }
    vec![
        Rule::new("post_attention_layernorm", &["attn_norm"]),
        Rule::new("post_feedforward_layernorm", &["mlp_norm"]),
        llama::SELF_ATTN,
    ]
}

/// Maps the names under which transformers 5.17 saves two norms to the names that it loads.
fn usual(name: String) -> String {
    let name = name.replace(".attention_layer_norm.", ".input_layernorm.");
    name.replace(".feedforward_layer_norm.", ".post_attention_layernorm.")
}

/// Adapts the expected q, k and v filters to transformers 5.17, which saves equal thirds whatever their true sizes.
fn follow_filter_cuts(wanted: &mut [FileTensor], stored_rows: StoredRows) {
    let is_filter = |tensor: &FileTensor| tensor.name.ends_with("_conv1d.weight");
    for filters in wanted.chunk_by_mut(|a, b| is_filter(a) && is_filter(b)).filter(|set| set.len() > 1) {
        let total: usize = filters.iter().map(|filter| filter.shape[0]).sum();
        let third = total.div_ceil(3);
        let thirds = [third, third, total.saturating_sub(2 * third)];
        if filters.iter().map(|filter| stored_rows(&filter.name)).eq(thirds.map(Some)) {
            FileTensor::recut(filters, &thirds);
        }
    }
}
