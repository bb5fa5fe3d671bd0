//! A model's `config.json` and tensors in one family, for an export.

use std::collections::BTreeSet;
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::family::{EmptyMatrix, Family};
use super::file_tensor::FileTensor;
use super::pretrained::{Contents, CopiedTensor, Pretrained};
use super::weight_files::HEAD;
use super::{base, families, source};
use crate::error::{Error, Fault, Result};
use crate::model::Model;
use crate::params::Region;
use crate::spec::{MixerSpec, ModelSpec};

/// The description of a model's Hugging Face folder: its config and its tensors, without their values.
#[derive(Debug)]
pub struct Export {
    /// The family's name, as in `model.family`.
    pub family: &'static str,
    /// The contents of `config.json`.
    pub config: Map<String, Value>,
    /// The trained tensors, layer by layer.
    pub tensors: Vec<FileTensor>,
    /// What a user would not expect of this export, to be shown once.
    pub notes: Vec<String>,
    /// The name and text of the Python file that goes with the export, if no library has the model.
    pub code: Option<(&'static str, &'static str)>,
    /// What a user must do to load the export, beyond `from_pretrained`.
    pub how_to_load: Option<&'static str>,
    /// The context length that the family's library assumes, if the model has none of its own.
    default_length: Option<usize>,
    base: Option<Pretrained>,
    empty: Vec<EmptyMatrix>,
    /// Our names of the tensors that a run freezes.
    pub(super) frozen: BTreeSet<String>,
    /// The factors of a run's LoRA adapters, which are no part of the folder.
    pub(super) factors: Vec<FileTensor>,
}

impl Export {
    /// Describes the model in `family`, or returns [`Error::Invalid`] if that family cannot express it.
    ///
    /// The default is the family that the model was read from, or else the first that can express it. `primus_rt`
    /// always can.
    pub fn new(spec: &ModelSpec, family: Option<&str>) -> Result<Self> {
        let model = Model::new(spec)?;
        let refuse = |problem| Error::Invalid(vec![Fault::new("model.family", json!(family), problem)]);
        let chosen = match family {
            Some(name) => families::named(name).ok_or_else(|| refuse(format!("use one of {}", families::names())))?,
            None => default_family(spec),
        };
        let way_out = |cause| refuse(format!("{cause}; change the model, or use {:?}", default_family(spec).name));
        let stated = stated_form(chosen, spec);
        let (config, read_back) = chosen.config(&stated).map_err(way_out)?;
        let mut tensors = chosen.names.tensors(&model, |_| false);
        interleave_rope_rows(&mut tensors, spec, &stated);

        let mut export = Self::of(chosen, &stated, config, tensors);
        export.notes.extend(fallback_note(spec, chosen).filter(|_| family.is_none()));
        export.default_length = read_back.context_length.filter(|_| spec.context_length.is_none());
        export.empty = (chosen.empty_matrices)(spec, &export.tensors);
        Ok(export)
    }

    /// The model with the config, tensor names and untrained tensors of the checkpoint in `base`, and its own RoPE and
    /// context length.
    pub fn like(spec: &ModelSpec, base: &Path) -> Result<Self> {
        let (family, config) = source::open(base)?;
        let base_spec = source::read_spec(base)?;
        let reordered = stated_form(family, spec);
        let stated = if base_spec.same_function(&reordered) { &reordered } else { spec };
        let config = base::config(family, config, &base_spec, stated)?;
        // Merging an adapter gives a tied head a weight of its own.
        let unties = base_spec.tie_embeddings && !spec.tie_embeddings;
        let model = Model::new(&ModelSpec { tie_embeddings: spec.tie_embeddings || unties, ..spec.clone() })?;
        let base = Pretrained::open(base, &model)?;
        base.check_skipped()?;
        let mut tensors = base.tensors();
        if unties {
            tensors.retain(|tensor| tensor.name != HEAD);
            tensors.push(FileTensor::head(&model));
        }
        interleave_rope_rows(&mut tensors, spec, stated);
        Ok(Self { base: Some(base), ..Self::of(family, stated, config, tensors) })
    }

    /// Sets the context length of a model that has none to at least `seq_len`, since inference servers refuse longer
    /// sequences.
    pub fn cover_length(&mut self, seq_len: usize) {
        if let Some(default) = self.default_length {
            self.config.insert("max_position_embeddings".into(), json!(default.max(seq_len)));
        }
    }

    /// The tensors that training skips, which are the base's or empty.
    pub fn copied(&self) -> impl Iterator<Item = CopiedTensor<'_>> {
        let empty = self.empty.iter();
        let empty = empty.map(|(name, shape)| CopiedTensor { name, shape, contents: Contents::Bytes(Dtype::F32, &[]) });
        self.base.iter().flat_map(Pretrained::skipped).chain(empty)
    }

    /// The tensors that have a gradient in the family's library, under PEFT if there are adapters.
    pub fn with_gradients(&self) -> impl Iterator<Item = &FileTensor> {
        self.tensors
            .iter()
            .filter(|tensor| !tensor.is_selection_bias() && !tensor.has_any(&self.frozen))
            .chain(&self.factors)
    }

    /// Converts whole gradients from our tensors to the file's. It skips file tensors that `ours` does not cover.
    pub fn convert(&self, ours: &[(Region, Vec<f32>)]) -> Vec<(&FileTensor, Vec<f32>)> {
        let find = |whole: &Region| ours.iter().find(|(region, _)| region == whole).map(|(_, values)| values).ok_or(());
        self.with_gradients().filter_map(|tensor| Some((tensor, tensor.assemble(find).ok()?))).collect()
    }

    fn of(family: &Family, spec: &ModelSpec, config: Map<String, Value>, tensors: Vec<FileTensor>) -> Self {
        Self {
            family: family.name,
            config,
            tensors,
            notes: Vec::from_iter((family.caveat)(spec).map(String::from)),
            code: family.code,
            how_to_load: family.how_to_load,
            default_length: None,
            base: None,
            empty: vec![],
            frozen: BTreeSet::new(),
            factors: vec![],
        }
    }
}

fn default_family(spec: &ModelSpec) -> &'static Family {
    let source = spec.family.as_deref().and_then(families::named);
    let undisputed = families::ALL.into_iter().filter(|family| (family.caveat)(&stated_form(family, spec)).is_none());
    let mut candidates = source.into_iter().chain(undisputed);
    candidates.find(|family| family.config(&stated_form(family, spec)).is_ok()).unwrap_or(families::UNIVERSAL)
}

/// Why the model does not export as the family that it was read from, if that is so.
fn fallback_note(spec: &ModelSpec, chosen: &Family) -> Option<String> {
    let source = families::named(spec.family.as_deref()?)?;
    let cause = source.config(spec).err()?;
    Some(format!(
        "the model was read as {} but exports as {}, since the former cannot state it: {cause}",
        source.name, chosen.name
    ))
}

/// `spec` with MLA's rotary channels paired as the family's servers pair them. A model that was read from this very
/// family keeps the layout of its source.
fn stated_form(family: &Family, spec: &ModelSpec) -> ModelSpec {
    let mut stated = spec.clone();
    if family.interleaves_mla_rope && spec.family.as_deref() != Some(family.name) {
        for mixer in stated.mixers_mut() {
            if let MixerSpec::Mla(mla) = mixer {
                mla.rope.interleaved = true;
            }
        }
    }
    stated
}

/// Permutes the rotary rows of q and k, where `stated` has interleaved RoPE and `spec` pairs the two halves. No
/// attention score changes.
fn interleave_rope_rows(tensors: &mut [FileTensor], spec: &ModelSpec, stated: &ModelSpec) {
    // A family has one MLA for all its layers.
    let first_mla = |spec: &ModelSpec| spec.mixers().find_map(MixerSpec::mla);
    let Some(mla) = first_mla(spec).filter(|&mla| Some(mla) != first_mla(stated)) else { return };
    let head_order = |plain: usize| {
        let pairs = (plain..plain + mla.rope.pairs()).flat_map(|row| [row, row + mla.rope.pairs()]);
        Vec::from_iter((0..plain).chain(pairs))
    };
    let query_order = head_order(mla.plain_dim);
    let key_order = head_order(0);
    for tensor in tensors {
        tensor.reorder_rows(&[".attn.q_proj.", ".attn.q_b_proj."], &query_order);
        tensor.reorder_rows(&[".attn.k_rope_proj."], &key_order);
    }
}
