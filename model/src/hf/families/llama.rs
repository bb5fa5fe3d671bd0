//! `llama`, and the keys and tensor names that other families of transformers share with it.

use serde_json::{Value, json};

use super::{activation, rope};
use crate::error::Result;
use crate::hf::config::{Config, merged, without};
use crate::hf::family::Family;
use crate::hf::names::{Names, Rule};
use crate::spec::{AttentionSpec, DEFAULT_THETA, DenseSpec, LayerSpec, MixerSpec, MlpActivation, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family = Family { refusal, ..like("llama", "LlamaForCausalLM", read, write_llama) };

/// A family with Llama's names for its tensors and keys.
pub(super) const fn like(
    name: &'static str,
    class: &'static str,
    read: fn(&Config) -> Result<ModelSpec>,
    write: fn(&ModelSpec) -> Option<Value>,
) -> Family {
    Family { names: NAMES, keys: &[KEYS], dropout: DROPOUT, ..Family::new(name, class, read, write) }
}

pub(super) const KEYS: &[(&str, &str)] = &[("norm_eps", "rms_norm_eps"), ("rope_dim", "head_dim")];
pub(super) const NAMES: Names = Names {
    outer: &[Rule::new("model.embed_tokens", &["model.embeddings"])],
    layer: |_| [&NORMS[..], &[SELF_ATTN]].concat(),
    ..Names::OURS
};
pub(super) const DROPOUT: (&[&str], f64) = (&["attention_dropout"], 0.0);
pub(super) const NORMS: [Rule; 2] =
    [Rule::new("input_layernorm", &["attn_norm"]), Rule::new("post_attention_layernorm", &["mlp_norm"])];
pub(super) const SELF_ATTN: Rule = Rule::new("self_attn", &["attn"]);

/// The library's defaults for absent keys.
pub(super) struct Defaults {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub layers: usize,
    pub mlp_size: usize,
    /// The key of the norms' epsilon, and its default.
    pub norm_eps: (&'static str, f64),
    /// The key of the MLPs' activation, and its default. Without one, `hidden_act` must be SiLU.
    pub activation: Option<(&'static str, MlpActivation)>,
    pub tied: bool,
    pub theta: f64,
    pub heads: usize,
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub context_length: usize,
    pub pad_token: Option<isize>,
    /// The default of `partial_rotary_factor`, the fraction of a head that RoPE rotates, in a family that has that key.
    pub rotary_share: Option<f64>,
}

/// The parts of a model that the keys shared with Llama describe.
pub(super) struct Shared {
    /// The model, with no layers yet.
    pub model: ModelSpec,
    pub layers: usize,
    pub attention: AttentionSpec,
    pub mlp: DenseSpec,
}

impl Shared {
    /// The model whose layers each have one of these `mixers`, and then the MLP.
    pub fn with_mixers(self, mixers: impl IntoIterator<Item = MixerSpec>) -> ModelSpec {
        let layer = |mixer| LayerSpec::new(mixer, Some(MlpSpec::Dense(self.mlp)));
        ModelSpec { layers: mixers.into_iter().map(layer).collect(), ..self.model }
    }

    /// The model whose layers each have the attention under one of these `windows`, and then the MLP.
    pub fn with_windows(self, windows: Vec<Option<usize>>) -> ModelSpec {
        let attention = self.attention;
        self.with_mixers(windows.into_iter().map(|window| MixerSpec::Attention(AttentionSpec { window, ..attention })))
    }

    /// Sets the attention's biases, in a family that ignores `attention_bias` or follows it only in part.
    pub fn set_biases(&mut self, input: bool, output: bool) {
        self.attention.input_bias = input;
        self.attention.output_bias = output;
    }
}

pub(super) const DEFAULTS: Defaults = Defaults {
    vocab_size: 32000,
    hidden_size: 4096,
    layers: 32,
    mlp_size: 11008,
    norm_eps: ("rms_norm_eps", 1e-6),
    activation: Some(("hidden_act", MlpActivation::Silu)),
    tied: false,
    theta: DEFAULT_THETA,
    heads: 32,
    kv_heads: None,
    head_dim: None,
    context_length: 2048,
    pad_token: None,
    rotary_share: None,
};

fn read(config: &Config) -> Result<ModelSpec> {
    let mut shared = read_with_rope(config, &DEFAULTS)?;
    shared.mlp.bias = config.get_or("mlp_bias", false)?;
    let windows = vec![None; shared.layers];
    Ok(shared.with_windows(windows))
}

pub(super) fn write_llama(spec: &ModelSpec) -> Option<Value> {
    Some(merged(write_with_rope(spec)?, json!({"mlp_bias": spec.dense_mlps().next()?.bias})))
}

/// Why the library would not load this model, even though `head_dim` is given.
pub(super) fn refusal(spec: &ModelSpec) -> Option<String> {
    let heads = spec.mixers().find_map(MixerSpec::attention)?.heads;
    let hidden_size = spec.hidden_size;
    let problem = format!("transformers needs the {heads} attention heads to divide hidden_size = {hidden_size}");
    (!hidden_size.is_multiple_of(heads)).then_some(problem)
}

/// Why the library would not run this hybrid: its KV cache asks an attention layer for the sequence's length.
pub(super) fn hybrid_refusal(spec: &ModelSpec) -> Option<String> {
    let has_attention = spec.mixers().any(|mixer| matches!(mixer, MixerSpec::Attention(_) | MixerSpec::Mla(_)));
    (!has_attention).then(|| "transformers cannot run that family without an attention layer".into())
}

/// As [`read_shared`], in a family that cannot do without RoPE.
pub(super) fn read_with_rope(config: &Config, default: &Defaults) -> Result<Shared> {
    rope::require_base(config)?;
    read_shared(config, default)
}

pub(super) fn read_shared(config: &Config, default: &Defaults) -> Result<Shared> {
    let activation = match default.activation {
        Some((key, default)) => activation::read(config, key, default)?,
        None => activation::require_silu(config, "hidden_act").map(|()| MlpActivation::Silu)?,
    };
    let mlp_size = config.get_or("intermediate_size", default.mlp_size)?;
    let vocab_size = config.get_or("vocab_size", default.vocab_size)?;
    let hidden_size = config.get_or("hidden_size", default.hidden_size)?;
    let context_length = config.get_or("max_position_embeddings", default.context_length)?;
    let heads = config.get_or("num_attention_heads", default.heads)?;
    let head_dim = config.get_or("head_dim", default.head_dim)?.unwrap_or(hidden_size / heads.max(1));
    let rope_dim = match default.rotary_share {
        Some(share) => (head_dim as f64 * rope::parameters(config)?.get_or("partial_rotary_factor", share)?) as usize,
        None => head_dim,
    };
    let bias = config.get_or("attention_bias", false)?;
    Ok(Shared {
        model: ModelSpec {
            vocab_size,
            hidden_size,
            tie_embeddings: config.get_or("tie_word_embeddings", default.tied)?,
            pad_token: config.pad_token(default.pad_token, vocab_size)?,
            norm_eps: config.get_or(default.norm_eps.0, default.norm_eps.1)?,
            init_std: config.get_or("initializer_range", 0.02)?,
            context_length: Some(context_length),
            ..ModelSpec::default()
        },
        layers: config.layers("num_hidden_layers", default.layers)?,
        attention: AttentionSpec {
            heads,
            kv_heads: config.get_or("num_key_value_heads", default.kv_heads)?.unwrap_or(heads),
            head_dim,
            input_bias: bias,
            output_bias: bias,
            rope: rope::read(config, rope_dim, context_length, default.theta)?,
            ..AttentionSpec::default()
        },
        mlp: DenseSpec { activation, ..DenseSpec::swiglu(mlp_size, false) },
    })
}

/// Writes the keys that families share with Llama. Those of a kind of layer that the model lacks keep their defaults.
pub(super) fn write(spec: &ModelSpec) -> Option<Value> {
    spec.mixers().next()?;
    // Converters want this key even if every layer has experts.
    let size = spec.dense_mlps().map(|mlp| mlp.size).chain(spec.moes().map(|moe| moe.size)).next();
    let dense = size.map(|size| json!({"intermediate_size": size}));
    let mut keys = merged(json!({"hidden_act": activation::write(spec), "rms_norm_eps": spec.norm_eps}), json!(dense));
    // The library's default, a grouped GEMM, fails on rows that are no multiple of 16 bytes.
    if spec.moes().any(|moe| !(moe.size.is_multiple_of(8) && moe.latent.unwrap_or(spec.hidden_size).is_multiple_of(8)))
    {
        keys["experts_implementation"] = json!("eager");
    }
    let attention = spec.mixers().find_map(MixerSpec::attention).map(|attention| {
        json!({
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "attention_bias": attention.input_bias,
            "rope_parameters": rope::write(attention.rope),
        })
    });
    Some(merged(merged(common_keys(spec), keys), json!(attention)))
}

/// As [`write`], with RoPE in its older spelling too. Its keys are left out if no layer has it.
pub(super) fn write_with_rope(spec: &ModelSpec) -> Option<Value> {
    let keys = without(write(spec)?, &["rope_parameters"]);
    let rope = rope::first(spec);
    let newer = rope.map(|_| json!({"rope_parameters": rope::write(rope)}));
    Some([json!(newer), rope::write_older(rope)].into_iter().fold(keys, merged))
}

/// The keys that nearly every family spells alike.
pub(super) fn common_keys(spec: &ModelSpec) -> Value {
    let keys = json!({
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "num_hidden_layers": spec.layers(),
        "tie_word_embeddings": spec.tie_embeddings,
        "pad_token_id": spec.pad_token,
        "initializer_range": spec.init_std,
    });
    merged(keys, json!(spec.context_length.map(|length| json!({"max_position_embeddings": length}))))
}

/// The names in `layer_types` of a recurrent layer, and those of an attention layer.
pub(super) const LAYER_TYPES: [&[&str]; 2] = [&["linear_attention", "mamba"], &["full_attention", "attention"]];

/// For each layer, whether `layer_types` makes it attention rather than recurrent.
pub(super) fn read_layer_types(config: &Config, layers: usize) -> Result<Option<Vec<bool>>> {
    config.per_layer("layer_types", layers, LAYER_TYPES)
}

/// The shared keys, `layer_types` and the sizes of GDN.
pub(super) fn write_hybrid(spec: &ModelSpec) -> Option<Value> {
    let types = spec.mixers().map(|mixer| mixer.attention().map_or("linear_attention", |_| "full_attention"));
    let gdn = spec.mixers().find_map(MixerSpec::delta_rule).map(|gdn| {
        json!({
            "linear_num_key_heads": gdn.key_heads,
            "linear_num_value_heads": gdn.value_heads,
            "linear_key_head_dim": gdn.key_dim,
            "linear_value_head_dim": gdn.value_dim,
            "linear_conv_kernel_dim": gdn.conv_size.unwrap_or(1),
        })
    });
    Some(merged(merged(write(spec)?, json!({"layer_types": types.collect::<Vec<_>>()})), json!(gdn)))
}

/// Keys of `run.toml`, each with its name in a hybrid family's `config.json`. Only error messages use these pairs.
pub(super) const HYBRID_KEYS: &[(&str, &str)] = &[
    ("norm_eps", "rms_norm_eps"),
    ("rope_dim", "head_dim * partial_rotary_factor"),
    ("key_heads", "linear_num_key_heads"),
    ("value_heads", "linear_num_value_heads"),
    ("key_dim", "linear_key_head_dim"),
    ("value_dim", "linear_value_head_dim"),
    ("conv_size", "linear_conv_kernel_dim"),
];
