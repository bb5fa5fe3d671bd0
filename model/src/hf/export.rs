//! The way out: a model's `config.json` and tensors in one family.

use std::path::Path;

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::{Config, FAMILIES, Family, FileTensor, Pretrained, deepseek, llama, mamba2, merged, own, stored};
use crate::error::{Error, Fault, Result};
use crate::model::Model;
use crate::params::Region;
use crate::spec::{DEFAULT_THETA, MixerSpec, ModelSpec, Overrides, RopeScaling};

/// What a Hugging Face folder of a model holds, but for the values.
#[derive(Debug)]
pub struct Export {
    /// The family's name, as in `model.family`.
    pub family: &'static str,
    /// `config.json`.
    pub config: Map<String, Value>,
    /// The trained tensors, block by block.
    pub tensors: Vec<FileTensor>,
    /// What a user would not expect of this export, to be shown once.
    pub notes: Vec<String>,
    base: Option<Pretrained>,
    /// The names and shapes of tensors without elements.
    empty: Vec<(String, [usize; 2])>,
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
        let fallback = family.is_none().then(|| fallback_note(spec, chosen)).flatten();
        let notes = fallback.into_iter().chain(chosen.note(spec)).collect();
        let tensors = chosen.names.tensors(&model, |_| false);
        let empty = if chosen.name == own::FAMILY.name { vec![] } else { deepseek::absent_shared(spec, &tensors) };
        Ok(Self { family: chosen.name, config, tensors, notes, base: None, empty })
    }

    /// The model with the config and tensor names of the checkpoint in `base`, and its own RoPE and length.
    pub fn like(spec: &ModelSpec, base: &Path) -> Result<Self> {
        let (family, mut config) = Family::open(base)?;
        let before = family.spec(&config)?;
        if stored::read_block(&config)?.is_some() {
            let problem = "an export is not quantized; give a base in BF16, or export without a base";
            return Err(config.refuse("quantization_config", problem));
        }
        if !before.same_function(spec)
            || spec.context_length.is_some_and(|length| before.context_length != Some(length))
        {
            carry_overrides(&mut config.keys, (family.write)(spec).unwrap_or_default());
        }
        if let Some(cause) = difference(spec, &family.spec(&config)?) {
            let problem = if same_but_for_rope(spec, &before) {
                let name = family.name;
                format!("the {name} family cannot state the run's RoPE override ({cause}); export without a base")
            } else {
                format!("{cause}; give the checkpoint that the run started from")
            };
            return Err(Error::file(&config.path, problem));
        }
        let base = Pretrained::open(base, &Model::new(spec)?)?;
        let notes = Vec::from_iter(family.note(spec));
        let tensors = base.tensors();
        Ok(Self { family: family.name, config: config.keys, tensors, notes, base: Some(base), empty: vec![] })
    }

    /// The tensors that training skips, which are the base's or empty: name, type, shape and bytes.
    pub fn copied(&self) -> impl Iterator<Item = (&str, Dtype, &[usize], &[u8])> {
        let empty = self.empty.iter().map(|(name, shape)| (&**name, Dtype::F32, &shape[..], &[][..]));
        self.base.iter().flat_map(Pretrained::skipped).chain(empty)
    }

    /// The file's tensors that have a gradient in the family's library.
    pub fn with_gradients(&self) -> impl Iterator<Item = &FileTensor> {
        self.tensors.iter().filter(|tensor| !tensor.is_selection_bias())
    }

    /// Those of them that can be made from `ours`, which are whole gradients, such as a block's.
    pub fn convert(&self, ours: &[(Region, Vec<f32>)]) -> Vec<(&FileTensor, Vec<f32>)> {
        let find = |whole: &Region| ours.iter().find(|(region, _)| region == whole).map(|(_, values)| values).ok_or(());
        self.with_gradients().filter_map(|tensor| Some((tensor, tensor.assemble(find).ok()?))).collect()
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
        let refusal = || (self.name == llama::FAMILY.name).then(|| llama::refusal(spec)).flatten();
        difference(spec, &written).or_else(refusal).map_or(Ok(config.keys), Err)
    }

    /// A warning if the family's library may compute something else than `spec`.
    fn note(&self, spec: &ModelSpec) -> Option<String> {
        self.is_ambiguous(spec).then(|| mamba2::GROUPS_NOTE.to_owned())
    }

    fn is_ambiguous(&self, spec: &ModelSpec) -> bool {
        self.name == mamba2::FAMILY.name && !mamba2::is_unambiguous(spec)
    }
}

fn default_family(spec: &ModelSpec) -> &'static Family {
    let safe = |family: &&Family| !family.is_ambiguous(spec);
    let mut families =
        spec.family.as_deref().and_then(Family::named).into_iter().chain(FAMILIES.into_iter().filter(safe));
    families.find(|family| family.config(spec).is_ok()).unwrap_or(&own::FAMILY)
}

/// Why the model does not export as the family that it was read from, if that is so.
fn fallback_note(spec: &ModelSpec, chosen: &Family) -> Option<String> {
    let source = Family::named(spec.family.as_deref()?)?;
    let cause = source.config(spec).err()?;
    Some(format!(
        "the model was read as {} but exports as {}, since the former cannot state it: {cause}",
        source.name, chosen.name
    ))
}

/// Whether the two differ at most in what `rope_theta` and `rope_scaling` set.
fn same_but_for_rope(a: &ModelSpec, b: &ModelSpec) -> bool {
    let plain = Overrides { rope_theta: Some(DEFAULT_THETA), rope_scaling: Some(RopeScaling::None), max_length: None };
    matches!((a.with_overrides(&plain), b.with_overrides(&plain)), (Ok(a), Ok(b)) if a.same_function(&b))
}

/// Puts the keys that overrides can change from `written` into a base's config.
fn carry_overrides(config: &mut Map<String, Value>, written: Value) {
    if let Some(Value::Object(text_model)) = config.get_mut("text_config") {
        return carry_overrides(text_model, written);
    }
    let mut kept = Map::new();
    if let Some(rope) = written.get("rope_parameters") {
        // A family that has no such factor ignores it only until RoPE is scaled.
        if rope.get("partial_rotary_factor").is_none() && rope["rope_type"] != "default" {
            config.remove("partial_rotary_factor");
        }
        config.remove("rope_theta");
        config.remove("original_max_position_embeddings");
        let before = ["rope_parameters", "rope_scaling"].map(|key| config.remove(key)).into_iter().flatten();
        // They do nothing to text, and images need them.
        kept.extend(
            before.filter_map(|rope| rope.as_object().cloned()).flatten().filter(|(key, _)| key.starts_with("mrope")),
        );
    }
    let rope = ["rope_parameters", "rope_theta", "rope_scaling", "partial_rotary_factor", "attn", "spec"];
    for key in rope.into_iter().chain(["max_position_embeddings", "model_max_length"]) {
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
