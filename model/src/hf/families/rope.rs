//! RoPE's keys in transformers: `rope_parameters`, or in older files `rope_theta` and `rope_scaling`.

use serde_json::{Value, json};

use crate::error::Result;
use crate::hf::config::{Config, merged, ratio};
use crate::spec::{AttentionSpec, MixerSpec, ModelSpec, RopeScaling, RopeSpec, yarn_scale};

const ORIGINAL: &str = "original_max_position_embeddings";

/// The object of RoPE's parameters, completed with the keys that may also stand at the config's top level.
pub(super) fn parameters(config: &Config) -> Result<Config> {
    let older = config.object("rope_scaling")?.filter(|scaling| !scaling.keys.is_empty());
    let own = older.or(config.object("rope_parameters")?);
    let mut parameters = own.unwrap_or(Config::new(&config.path, Default::default()));
    for key in ["rope_theta", "partial_rotary_factor"] {
        if let Some(value) = config.get::<Option<f64>>(key)? {
            parameters.keys.entry(key).or_insert(json!(value));
        }
    }
    Ok(parameters)
}

/// Refuses a null `rope_theta`, in a family that cannot do without RoPE.
pub(super) fn require_base(config: &Config) -> Result<()> {
    let rope = parameters(config)?;
    let is_null = rope.keys.get("rope_theta") == Some(&Value::Null);
    if is_null { Err(rope.refuse("rope_theta", "use a number, such as 10000")) } else { Ok(()) }
}

/// Reads RoPE on `dim` channels. There is none if `rope_theta` is null.
pub(super) fn read(config: &Config, dim: usize, context_length: usize, default_theta: f64) -> Result<Option<RopeSpec>> {
    let mut rope = parameters(config)?;
    rope.keys.extend(config.get::<usize>(ORIGINAL)?.map(|length| (ORIGINAL.to_owned(), json!(length))));
    read_parameters(&rope, dim, context_length, default_theta)
}

/// As [`read`], from one complete object of parameters.
pub(super) fn read_parameters(
    rope: &Config,
    dim: usize,
    context_length: usize,
    default_theta: f64,
) -> Result<Option<RopeSpec>> {
    let Some(theta) = rope.get_or("rope_theta", Some(default_theta))?.filter(|_| dim > 0) else {
        return Ok(None);
    };
    let original_length = rope.get_or(ORIGINAL, context_length)?;
    let key = if rope.keys.contains_key("rope_type") { "rope_type" } else { "type" };
    let scaling = match rope.get_or(key, "default".to_owned())?.as_str() {
        "default" => RopeScaling::None,
        "linear" => RopeScaling::Linear { factor: rope.needed("factor")? },
        "dynamic" => RopeScaling::Dynamic { factor: rope.needed("factor")? },
        "llama3" => RopeScaling::Llama3 {
            factor: rope.needed("factor")?,
            original_length,
            low_freq_factor: rope.needed("low_freq_factor")?,
            high_freq_factor: rope.needed("high_freq_factor")?,
        },
        "yarn" => yarn(rope, original_length, context_length)?,
        _ => {
            return Err(rope.refuse(key, "not implemented; the kinds are default, linear, dynamic, llama3 and yarn"));
        }
    };
    Ok(Some(RopeSpec { theta, scaling, ..RopeSpec::new(dim) }))
}

fn yarn(rope: &Config, original_length: usize, context_length: usize) -> Result<RopeScaling> {
    // The library takes a zero for an absent value.
    let nonzero = |key| rope.get_or::<Option<f64>>(key, None).map(|value| value.filter(|&value| value != 0.0));
    let factor = rope.get_or("factor", None)?.unwrap_or(context_length as f64 / original_length as f64);
    let strengths = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?);
    let from_strengths = strengths.map(|(turned, all)| yarn_scale(factor, turned) / yarn_scale(factor, all));
    Ok(RopeScaling::Yarn {
        factor,
        original_length,
        beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
        beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
        truncate: rope.get_or("truncate", true)?,
        attention_factor: rope.get_or("attention_factor", None)?.or(from_strengths),
    })
}

/// The RoPE of the first attention layer that has one.
pub(super) fn first(spec: &ModelSpec) -> Option<RopeSpec> {
    spec.mixers().filter_map(MixerSpec::attention).find_map(|attention| attention.rope)
}

/// States in both of its places which share of a head RoPE rotates, unless transformers cannot run that.
pub(super) fn write_share(keys: &mut Value, attention: AttentionSpec) -> Option<()> {
    // Its YaRN fails on an odd number of channels.
    let rope = attention.rope.filter(|rope| rope.dim % 2 == 0 || !matches!(rope.scaling, RopeScaling::Yarn { .. }))?;
    keys["partial_rotary_factor"] = json!(ratio(rope.dim, attention.head_dim));
    keys["rope_parameters"]["partial_rotary_factor"] = keys["partial_rotary_factor"].clone();
    Some(())
}

/// The value of `rope_parameters`.
pub(super) fn write(rope: Option<RopeSpec>) -> Value {
    let scaling = write_scaling(rope.map_or(RopeScaling::None, |rope| rope.scaling));
    merged(scaling, json!({"rope_theta": rope.map(|rope| rope.theta)}))
}

/// Writes `rope_theta` and `rope_scaling`. A library that knows only these would otherwise silently take its defaults.
pub(super) fn write_older(rope: Option<RopeSpec>) -> Value {
    json!(rope.map(|RopeSpec { theta, scaling, .. }| {
        json!({"rope_theta": theta, "rope_scaling": (scaling != RopeScaling::None).then(|| write_scaling(scaling))})
    }))
}

fn write_scaling(scaling: RopeScaling) -> Value {
    match scaling {
        RopeScaling::None => json!({"rope_type": "default"}),
        RopeScaling::Linear { factor } => json!({"rope_type": "linear", "factor": factor}),
        RopeScaling::Dynamic { factor } => json!({"rope_type": "dynamic", "factor": factor}),
        RopeScaling::Llama3 { factor, original_length, low_freq_factor, high_freq_factor } => json!({
            "rope_type": "llama3", "factor": factor, "original_max_position_embeddings": original_length,
            "low_freq_factor": low_freq_factor, "high_freq_factor": high_freq_factor,
        }),
        RopeScaling::Yarn { factor, original_length, beta_slow, beta_fast, truncate, attention_factor } => json!({
            "rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length,
            "beta_slow": beta_slow, "beta_fast": beta_fast, "truncate": truncate, "attention_factor": attention_factor,
        }),
    }
}
