//! Hugging Face folders. A family is only a mapping between its `config.json` and tensor names and ours.

mod config;
mod deepseek;
mod export;
mod fla;
mod gpt2;
mod kimi;
mod llama;
mod mamba2;
mod names;
mod olmo;
mod own;
mod pretrained;
mod qwen;
mod qwen_moe;
mod rope;
mod stored;
#[cfg(test)]
mod tests;

use std::path::Path;

use serde_json::Value;

use self::config::Config;
pub use self::export::Export;
pub use self::names::FileTensor;
use self::names::{Names, Rule};
pub use self::pretrained::Pretrained;
use crate::error::{Error, Fault, Result};
use crate::spec::{BlockSpec, DenseSpec, MixerSpec, MlpSpec, ModelSpec};

/// In the order in which they are tried for a model that was given by its sizes.
const FAMILIES: [&Family; 12] = [
    &llama::FAMILY,
    &gpt2::FAMILY,
    &qwen::FAMILY,
    &olmo::FAMILY,
    &mamba2::FAMILY,
    &fla::GDN,
    &fla::KDA,
    &qwen_moe::QWEN3_5,
    &qwen_moe::NEXT,
    &deepseek::FAMILY,
    &kimi::FAMILY,
    &own::FAMILY,
];

struct Family {
    /// What `model.family` calls it.
    name: &'static str,
    /// The `model_type` that is written. `name` is read as well.
    model_type: &'static str,
    class: &'static str,
    /// Need not check ranges.
    read: fn(&Config) -> Result<ModelSpec>,
    /// The keys for a spec, as nearly as the family can say it. Reading them back shows whether that was exact.
    write: fn(&ModelSpec) -> Option<Value>,
    /// What `config.json` calls the keys of `run.toml`, for messages.
    keys: &'static [&'static [(&'static str, &'static str)]],
    /// Its dropout rates, and their default.
    dropout: (&'static [&'static str], f64),
    names: Names,
}

/// The architecture that `config.json` in `folder` describes.
pub fn read_spec(folder: &Path) -> Result<ModelSpec> {
    let (family, config) = Family::open(folder)?;
    family.spec(&config)
}

/// What that file asks for and training leaves out on purpose, to be shown once.
pub fn read_notes(folder: &Path) -> Result<Vec<String>> {
    let (family, config) = Family::open(folder)?;
    let (config, (keys, default)) = (config.text_model()?, family.dropout);
    let mut rates = Vec::new();
    for key in keys {
        let rate = config.get_or(key, Some(default))?.filter(|&rate| rate > 0.0);
        rates.extend(rate.map(|rate| format!("{key} = {rate}")));
    }
    let note = format!("{}: dropout is ignored ({})", config.path.display(), rates.join(", "));
    Ok(if rates.is_empty() { vec![] } else { vec![note] })
}

impl Family {
    fn named(name: &str) -> Option<&'static Self> {
        FAMILIES.into_iter().find(|family| family.name == name || family.model_type == name)
    }

    fn all_names() -> String {
        FAMILIES.map(|family| family.name).join(", ")
    }

    fn open(folder: &Path) -> Result<(&'static Self, Config)> {
        let config = Config::read(&folder.join("config.json"))?;
        let family = config.get::<String>("model_type")?.and_then(|name| Self::named(&name));
        let unknown =
            || config.refuse("model_type", format!("the families that can be read are {}", Self::all_names()));
        Ok((family.ok_or_else(unknown)?, config))
    }

    fn spec(&self, config: &Config) -> Result<ModelSpec> {
        stored::read_block(config)?;
        let text_model = config.text_model()?;
        // transformers takes a null for false.
        [config, &text_model].iter().try_for_each(|level| level.require("is_causal", &[Value::Bool(true)]))?;
        let spec = ModelSpec { family: Some(self.name.to_owned()), ..(self.read)(&text_model)? };
        let faults: Vec<_> =
            spec.faults().into_iter().map(|fault| self.respell(fault, &text_model).to_string()).collect();
        if faults.is_empty() { Ok(spec) } else { Err(Error::file(&config.path, faults.join("; "))) }
    }

    /// Puts a fault under the key that `config.json` has for it.
    fn respell(&self, fault: Fault, config: &Config) -> Fault {
        const COMMON: &[(&str, &str)] = &[
            ("layers", "num_hidden_layers"),
            ("mlp_size", "intermediate_size"),
            ("init_std", "initializer_range"),
            ("pad_token", "pad_token_id"),
            ("max_length", "max_position_embeddings"),
            ("attention.heads", "num_attention_heads"),
            ("attention.kv_heads", "num_key_value_heads"),
            ("moe.experts", "num_experts"),
            ("moe.top_k", "num_experts_per_tok"),
            ("moe.size", "moe_intermediate_size"),
            ("moe.top_groups", "topk_group"),
            ("moe.scale", "routed_scaling_factor"),
            ("moe.shared_size", "moe_intermediate_size * n_shared_experts"),
        ];
        let (ours, last) = (fault.key.trim_start_matches("model."), fault.key.rsplit('.').next().unwrap_or_default());
        if self.name == own::FAMILY.name {
            return Fault { key: own::key_in_spec(ours), ..fault };
        }
        let theirs = self.keys.iter().copied().flatten().chain(COMMON).find(|(key, _)| [ours, last].contains(key));
        Fault { key: theirs.map_or(last, |(_, theirs)| gpt2::key_in_force(config, theirs)).to_owned(), ..fault }
    }
}

/// What `pick` gives for the first mixer for which it gives anything.
fn first<T>(spec: &ModelSpec, pick: impl Fn(&MixerSpec) -> Option<T>) -> Option<T> {
    spec.mixers().find_map(pick)
}

fn has_experts(block: &BlockSpec) -> bool {
    matches!(block.mlp, Some(MlpSpec::Moe(_)))
}

/// The first that is dense.
fn first_mlp(spec: &ModelSpec) -> Option<DenseSpec> {
    spec.blocks.iter().find_map(|block| match block.mlp? {
        MlpSpec::SwiGlu(mlp) | MlpSpec::Gelu(mlp) => Some(mlp),
        MlpSpec::Moe(_) | MlpSpec::Custom { .. } => None,
    })
}

/// `part / whole`, such that Python's `int(whole * ratio)` is `part` again.
fn ratio(part: usize, whole: usize) -> f64 {
    let ratio = part as f64 / whole as f64;
    if ((whole as f64 * ratio) as usize) < part { ratio.next_up() } else { ratio }
}

/// The keys of an object, and those of `more` unless that is null.
fn merged(mut base: Value, more: Value) -> Value {
    if let (Some(base), Value::Object(more)) = (base.as_object_mut(), more) {
        base.extend(more);
    }
    base
}
