//! What a family consists of, and how its `config.json` becomes a spec and back.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::compare::difference;
use super::config::{Config, merged};
use super::file_tensor::FileTensor;
use super::names::Names;
use super::stored;
use crate::error::{Error, Fault, Result};
use crate::spec::ModelSpec;

/// The name and shape of a matrix without elements.
pub(super) type EmptyMatrix = (String, [usize; 2]);

pub(super) struct Family {
    /// The family's name, as in `model.family`.
    pub name: &'static str,
    /// The `model_type` that is written. `name` is read as well.
    pub model_type: &'static str,
    /// The Python class that `architectures` names.
    pub class: &'static str,
    /// Reads the text model's config. It need not check ranges.
    pub read: fn(&Config) -> Result<ModelSpec>,
    /// Writes a spec's config keys, as nearly as the family can express it. Reading them back shows whether that was
    /// exact.
    pub write: fn(&ModelSpec) -> Option<Value>,
    pub names: Names,
    /// Tables from the keys of `run.toml` to those of `config.json`, for messages.
    pub keys: &'static [&'static [(&'static str, &'static str)]],
    /// The key of `config.json` to name in an error, given the config, the key of `run.toml` and its translation by
    /// `keys`.
    pub key_in_file: fn(&Config, &str, &str) -> String,
    /// The config keys of the family's dropout rates, and their default.
    pub dropout: (&'static [&'static str], f64),
    /// How many multi-token prediction (MTP) layers follow the last layer if the config does not say.
    pub default_mtp_layers: usize,
    /// Why the family's library cannot run a model that the keys can state, if that is so.
    pub refusal: fn(&ModelSpec) -> Option<String>,
    /// A warning if the libraries that load the family disagree on a model. The family is then used only if asked for.
    pub caveat: fn(&ModelSpec) -> Option<&'static str>,
    /// Whether inference servers always interleave this family's MLA RoPE. An export permutes the rows to suit them.
    pub interleaves_mla_rope: bool,
    /// The empty matrices that the family's library expects beside the given tensors.
    pub empty_matrices: fn(&ModelSpec, &[FileTensor]) -> Vec<EmptyMatrix>,
    /// The written keys that are not added to a base's config, since they would contradict another spelling there.
    pub left_to_base: &'static [&'static str],
    /// Parts of modules' names in the files, each with what transformers renames it to as it loads them.
    pub renamed_modules: &'static [(&'static str, &'static str)],
    /// The module on which PEFT refuses an adapter, if there is one.
    pub refused_by_peft: Option<&'static str>,
    /// The name and text of the Python file that an export needs, if no library has the model.
    pub code: Option<(&'static str, &'static str)>,
    /// What a user must do to load an export, beyond `from_pretrained`.
    pub how_to_load: Option<&'static str>,
}

/// The names that most families have for the keys of `run.toml`.
const COMMON_KEYS: &[(&str, &str)] = &[
    ("layers", "num_hidden_layers"),
    ("mlp_size", "intermediate_size"),
    ("init_std", "initializer_range"),
    ("pad_token", "pad_token_id"),
    ("max_length", "max_position_embeddings"),
    ("attention.heads", "num_attention_heads"),
    ("attention.kv_heads", "num_key_value_heads"),
    ("attention.window", "sliding_window"),
    ("moe.experts", "num_experts"),
    ("moe.top_k", "num_experts_per_tok"),
    ("moe.size", "moe_intermediate_size"),
    ("moe.top_groups", "topk_group"),
    ("moe.scale", "routed_scaling_factor"),
    ("moe.shared_size", "moe_intermediate_size * n_shared_experts"),
];

impl Family {
    /// A family with our own tensor names and no special cases.
    pub const fn new(
        name: &'static str,
        class: &'static str,
        read: fn(&Config) -> Result<ModelSpec>,
        write: fn(&ModelSpec) -> Option<Value>,
    ) -> Self {
        Self {
            name,
            model_type: name,
            class,
            read,
            write,
            names: Names::OURS,
            keys: &[],
            key_in_file: |_, _, theirs| theirs.to_owned(),
            dropout: (&[], 0.0),
            default_mtp_layers: 0,
            refusal: |_| None,
            caveat: |_| None,
            interleaves_mla_rope: false,
            empty_matrices: |_, _| vec![],
            left_to_base: &[],
            renamed_modules: &[],
            refused_by_peft: None,
            code: None,
            how_to_load: None,
        }
    }

    /// The checked architecture that a whole `config.json` describes.
    pub fn spec(&self, config: &Config) -> Result<ModelSpec> {
        stored::read_scale_block(config)?;
        let text_model = config.text_model()?;
        // transformers takes a null for false.
        [config, &text_model].iter().try_for_each(|level| level.require("is_causal", &[Value::Bool(true)]))?;
        text_model.require("per_layer_config", &[Value::Null, json!({})])?;
        let spec = ModelSpec { family: Some(self.name.to_owned()), ..(self.read)(&text_model)? };
        let faults: Vec<_> =
            spec.faults().into_iter().map(|fault| self.respell(fault, &text_model).to_string()).collect();
        if faults.is_empty() { Ok(spec) } else { Err(Error::file(&config.path, faults.join("; "))) }
    }

    /// `config.json` for `spec`, and the spec that is read back from it; or why the family cannot express the model.
    pub fn config(&self, spec: &ModelSpec) -> Result<(Map<String, Value>, ModelSpec), String> {
        let heading = json!({"model_type": self.model_type, "architectures": [self.class]});
        let Some(Value::Object(keys)) = (self.write)(spec).map(|keys| merged(heading, keys)) else {
            return Err("that family has other kinds of layer".into());
        };
        let config = Config::new(Path::new("its config.json"), keys);
        let read_back = self.spec(&config).map_err(|cause| cause.to_string())?;
        difference(spec, &read_back).or_else(|| (self.refusal)(spec)).map_or(Ok((config.keys, read_back)), Err)
    }

    /// Renames a fault's key from that of `run.toml` to that of `config.json`.
    fn respell(&self, fault: Fault, config: &Config) -> Fault {
        let ours = fault.key.trim_start_matches("model.");
        let last_part = fault.key.rsplit('.').next().unwrap_or_default();
        let mut entries = self.keys.iter().copied().flatten().chain(COMMON_KEYS);
        let theirs = entries.find(|(key, _)| [ours, last_part].contains(key)).map_or(last_part, |(_, theirs)| theirs);
        Fault { key: (self.key_in_file)(config, ours, theirs), ..fault }
    }
}
