//! The way out: a model's `config.json` and tensors in one family.

use std::path::Path;

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::{Config, FAMILIES, Family, FileTensor, Pretrained, mamba2, merged, own};
use crate::error::{Error, Fault, Result};
use crate::model::Model;
use crate::params::Region;
use crate::spec::{MixerSpec, ModelSpec};

/// What a Hugging Face folder of a model holds, but for the values.
#[derive(Debug)]
pub struct Export {
    /// The family's name, as in `model.family`.
    pub family: &'static str,
    /// `config.json`.
    pub config: Map<String, Value>,
    /// The trained tensors, block by block.
    pub tensors: Vec<FileTensor>,
    base: Option<Pretrained>,
}

impl Export {
    /// The model in `family`, or [`Error::Invalid`] if that cannot express it.
    ///
    /// The default is the family that it was read from, or else the first that can express it. Ours always can.
    pub fn new(spec: &ModelSpec, family: Option<&str>) -> Result<Self> {
        let model = Model::new(spec)?;
        let refuse = |problem| Error::Invalid(vec![Fault::new("model.family", json!(family), problem)]);
        let chosen = match family {
            Some(name) => Family::named(name).ok_or_else(|| refuse(format!("use one of {}", Family::all_names())))?,
            None => default_family(spec),
        };
        let way_out = |cause| refuse(format!("{cause}; change the model, or use {:?}", default_family(spec).name));
        let config = chosen.config(spec).map_err(way_out)?;
        Ok(Self { family: chosen.name, config, tensors: chosen.names.tensors(&model), base: None })
    }

    /// The model with the config and tensor names of the checkpoint in `base`, and its own RoPE and length.
    pub fn like(spec: &ModelSpec, base: &Path) -> Result<Self> {
        let (family, mut config) = Family::open(base)?;
        let before = family.spec(&config)?;
        if !before.same_function(spec)
            || spec.context_length.is_some_and(|length| before.context_length != Some(length))
        {
            carry_overrides(&mut config.keys, (family.write)(spec).unwrap_or_default());
        }
        if let Some(cause) = difference(spec, &family.spec(&config)?) {
            return Err(Error::file(&config.path, format!("{cause}; give the checkpoint that the run started from")));
        }
        let base = Pretrained::open(base, &Model::new(spec)?)?;
        Ok(Self { family: family.name, config: config.keys, tensors: base.tensors(), base: Some(base) })
    }

    /// The base's tensors that training skips: name, type, shape and bytes.
    pub fn copied(&self) -> impl Iterator<Item = (&str, Dtype, &[usize], &[u8])> {
        self.base.iter().flat_map(Pretrained::skipped)
    }

    /// The file's tensors that can be made from `ours`, which are whole tensors, such as a block's gradients.
    pub fn convert(&self, ours: &[(Region, Vec<f32>)]) -> Vec<(&FileTensor, Vec<f32>)> {
        let find = |whole: &Region| ours.iter().find(|(region, _)| region == whole).map(|(_, values)| values).ok_or(());
        self.tensors.iter().filter_map(|tensor| Some((tensor, tensor.assemble(find).ok()?))).collect()
    }
}

impl Family {
    /// `config.json` for `spec`, or why the family cannot express it.
    fn config(&self, spec: &ModelSpec) -> Result<Map<String, Value>, String> {
        let heading = json!({"model_type": self.model_type, "architectures": [self.class]});
        let Some(Value::Object(keys)) = (self.write)(spec).map(|keys| merged(heading, keys)) else {
            return Err("that family has other kinds of block".into());
        };
        let config = Config::new(Path::new("its config.json"), keys);
        let written = self.spec(&config).map_err(|cause| cause.to_string())?;
        difference(spec, &written).map_or(Ok(config.keys), Err)
    }
}

fn default_family(spec: &ModelSpec) -> &'static Family {
    let safe = |family: &&Family| family.name != mamba2::FAMILY.name || mamba2::is_unambiguous(spec);
    let mut families =
        spec.family.as_deref().and_then(Family::named).into_iter().chain(FAMILIES.into_iter().filter(safe));
    families.find(|family| family.config(spec).is_ok()).unwrap_or(&own::FAMILY)
}

/// Puts the keys that overrides can change from `written` into a base's config.
fn carry_overrides(config: &mut Map<String, Value>, written: Value) {
    if let Some(Value::Object(text_model)) = config.get_mut("text_config") {
        return carry_overrides(text_model, written);
    }
    let mut kept = Map::new();
    if written.get("rope_parameters").is_some() {
        config.remove("rope_theta");
        config.remove("original_max_position_embeddings");
        let before = ["rope_parameters", "rope_scaling"].map(|key| config.remove(key)).into_iter().flatten();
        // They do nothing to text, and images need them.
        kept.extend(
            before.filter_map(|rope| rope.as_object().cloned()).flatten().filter(|(key, _)| key.starts_with("mrope")),
        );
    }
    for key in ["rope_parameters", "max_position_embeddings", "attn", "spec"] {
        if let Some(value) = written.get(key) {
            let kept = (key == "rope_parameters").then_some(&kept);
            config.insert(key.into(), merged(value.clone(), json!(kept)));
        }
    }
}

/// The first thing in which `theirs` computes another function than `ours`.
fn difference(ours: &ModelSpec, theirs: &ModelSpec) -> Option<String> {
    let kinds = |spec: &ModelSpec| spec.mixers().map(std::mem::discriminant::<MixerSpec>).collect::<Vec<_>>();
    if kinds(ours) != kinds(theirs) {
        return Some("it has other layers than the model".into());
    }
    let (path, ours, theirs) = first_difference(&json!(ours.function()), &json!(theirs.function()))?;
    Some(format!("it has {} = {theirs:.100} where the model has {ours:.100}", path.trim_start_matches('.')))
}

/// The path to a value that differs, and both values.
fn first_difference(a: &Value, b: &Value) -> Option<(String, String, String)> {
    let under = |key: String, a, b| first_difference(a, b).map(|(path, a, b)| (format!(".{key}{path}"), a, b));
    match (a, b) {
        _ if a == b => None,
        (Value::Object(a), Value::Object(b)) if a.keys().eq(b.keys()) => {
            a.iter().find_map(|(key, a)| under(key.clone(), a, &b[key]))
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            a.iter().zip(b).enumerate().find_map(|(index, (a, b))| under(index.to_string(), a, b))
        }
        _ => Some((String::new(), a.to_string(), b.to_string())),
    }
}
