//! LoRA adapters under the family's names: choosing their modules as PEFT does, and writing PEFT's folder.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::file_tensor::Arrangement;
use super::names::top_module;
use super::weight_files::HEAD;
use super::{Export, FileTensor, families};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::params::{Adapters, ParamGroups, Region, WEIGHT};

/// What PEFT puts in front of a module's name in an adapter's file.
const PEFT_PREFIX: &str = "base_model.model.";

/// The weight of a module that has an adapter, with its A and B.
type Adapted = (FileTensor, [FileTensor; 2]);

/// The description of a folder that PEFT loads as an adapter: its config and its tensors, without their values.
#[derive(Debug)]
pub struct PeftExport {
    /// The contents of `adapter_config.json`.
    pub config: Value,
    /// The factors.
    pub tensors: Vec<FileTensor>,
    /// Why PEFT will not load the folder, if that is so.
    pub refusal: Option<String>,
}

impl Export {
    /// The [`Adapters::modules`] for `targets`, each of which is the end of some modules' names in the family. Without
    /// any, they are all linear layers but the head, routers and routed experts. A `frozen` weight gets no adapter.
    ///
    /// If a target names no such layer, the error says so and lists those that there are.
    pub fn adapted_modules(
        &self,
        model: &Model,
        targets: Option<&[String]>,
        frozen: &BTreeSet<String>,
    ) -> Result<BTreeMap<String, String>, String> {
        let layers = self.linear_layers(model);
        let names = |layer: &FileTensor, target: &str| {
            module(&layer.name).strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        if let Some(target) = targets.into_iter().flatten().find(|&it| !layers.iter().any(|layer| names(layer, it))) {
            let known = BTreeSet::from_iter(layers.iter().map(|layer| last_name(module(&layer.name))));
            let known = Vec::from_iter(known);
            return Err(format!("{target:?} is no linear layer that can take an adapter; use some of {known:?}"));
        }
        let is_target = |layer: &&FileTensor| match targets {
            Some(targets) => targets.iter().any(|target| names(layer, target)),
            None => layer.name != HEAD,
        };
        let mut modules = BTreeMap::new();
        for layer in layers.iter().filter(is_target).filter(|layer| !layer.has_any(frozen)) {
            let owner = module(&layer.parts[0].0.name);
            modules.extend(layer.parts.iter().map(|(ours, _)| (module(&ours.name).to_owned(), owner.to_owned())));
        }
        Ok(modules)
    }

    /// Makes the [tensors with gradients](Self::with_gradients) those that train under `groups`, adapters included.
    /// If PEFT would not load those adapters, a [note](Self::notes) says so.
    pub fn train_only(&mut self, model: &Model, groups: &ParamGroups) -> Result<()> {
        self.frozen = groups.frozen.clone();
        let adapted = groups.adapters.as_ref().map(|adapters| self.adapted(model, adapters));
        let adapted = adapted.transpose()?.unwrap_or_default();
        self.notes.extend(self.peft_refusal(&adapted));
        self.factors = adapted.into_iter().flat_map(|(_, factors)| factors).collect();
        Ok(())
    }

    /// Describes the `adapters` of `model` as PEFT's folder. `base` is what the config calls the model that they adapt.
    ///
    /// If `stored` is given, its files' names are written too, where they are those of another Python class than the
    /// language model alone. PEFT and vLLM pass over the names that their class lacks.
    pub fn peft(
        &self,
        model: &Model,
        adapters: &Adapters,
        base: Option<&str>,
        stored: Option<&Self>,
    ) -> Result<PeftExport> {
        let adapted = self.adapted(model, adapters)?;
        let refusal = self.peft_refusal(&adapted);
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": adapters.rank,
            "lora_alpha": if adapters.alpha.fract() == 0.0 { json!(adapters.alpha as u64) } else { json!(adapters.alpha) },
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": adapted.iter().any(|(layer, _)| layer.is_transposed()),
            "inference_mode": true,
            "target_modules": self.target_modules(&adapted),
        });

        let mut tensors: Vec<_> = adapted.into_iter().flat_map(|(_, factors)| factors).collect();
        let usual = BTreeSet::from_iter(tensors.iter().map(|factor| factor.name.clone()));
        // A base model's files have shorter names, under which no class with a head knows its layers.
        let is_longer = |factor: &FileTensor| !usual.iter().any(|name| name.ends_with(&factor.name));
        let others = stored.map(|stored| stored.adapted(model, adapters)).transpose()?.unwrap_or_default();
        tensors.extend(others.into_iter().flat_map(|(_, factors)| factors).filter(is_longer));
        tensors.iter_mut().for_each(|factor| factor.name.insert_str(0, PEFT_PREFIX));
        Ok(PeftExport { config, tensors, refusal })
    }

    /// The names by which PEFT finds the `adapted` modules. A module that transformers renames is there under both
    /// names: PEFT renames its factors but not its target, and would leave it without its adapter.
    fn target_modules(&self, adapted: &[Adapted]) -> Vec<String> {
        let renames = families::named(self.family).map_or(&[][..], |family| family.renamed_modules);
        let mut targets = Vec::new();
        for (layer, _) in adapted {
            let name = module(&layer.name);
            let name = name.strip_prefix(top_module(name)).filter(|rest| !rest.is_empty()).unwrap_or(name);
            targets.push(name.to_owned());
            let applying = renames.iter().filter(|(stored, _)| name.contains(stored));
            targets.extend(applying.map(|(stored, loaded)| name.replace(stored, loaded)));
        }
        targets
    }

    /// Why PEFT would not load adapters on the `adapted` modules, if that is so.
    fn peft_refusal(&self, adapted: &[Adapted]) -> Option<String> {
        let refused = families::named(self.family)?.refused_by_peft?;
        let mut others = BTreeSet::from_iter(adapted.iter().map(|(layer, _)| last_name(module(&layer.name))));
        others.take(refused)?;
        Some(format!(
            "PEFT refuses an adapter on {refused} in the family {}, so transformers can load this run only as a merged \
             export; for `export --adapter`, train with lora.targets = {:?}",
            self.family,
            Vec::from_iter(others)
        ))
    }

    /// Each of the family's modules that has an adapter.
    fn adapted(&self, model: &Model, adapters: &Adapters) -> Result<Vec<Adapted>> {
        let mut adapted = Vec::new();
        for layer in self.linear_layers(model) {
            let owners = layer.parts.iter().map(|(ours, _)| adapters.modules.get(module(&ours.name)));
            match Vec::from_iter(BTreeSet::from_iter(owners))[..] {
                [None] => {}
                [Some(owner)] => adapted.push((layer.clone(), layer.lora_factors(owner, adapters.rank))),
                _ => {
                    let problem = format!("{} joins layers that have separate adapters", layer.name);
                    return Err(Error::refused(format!("{problem}; use the family that the run was trained as")));
                }
            }
        }
        Ok(adapted)
    }

    /// The weights of the family's modules that can take an adapter. A tied head is one, though no file holds it.
    fn linear_layers(&self, model: &Model) -> Vec<FileTensor> {
        let is_linear = |(ours, _): &(Region, _)| ours.name.strip_suffix(WEIGHT).is_some_and(|it| model.can_adapt(it));
        let layers = self.tensors.iter().filter(|tensor| tensor.parts.iter().all(is_linear)).cloned();
        layers.chain(model.spec.tie_embeddings.then(|| FileTensor::head(model))).collect()
    }
}

impl FileTensor {
    /// The weight of a head that is not tied.
    pub(super) fn head(model: &Model) -> Self {
        let ours = Region::whole(HEAD, &[model.spec.vocab_size, model.spec.hidden_size]);
        Self::stack(HEAD.into(), Arrangement::Stacked, [ours].into_iter())
    }

    /// Whether any of our tensors in this one is among `names`.
    pub(super) fn has_any(&self, names: &BTreeSet<String>) -> bool {
        self.parts.iter().any(|(ours, _)| names.contains(&ours.name))
    }
}

/// The module whose weight has this `name`.
fn module(name: &str) -> &str {
    name.strip_suffix(WEIGHT).unwrap_or(name)
}

/// The shortest end of a module's name that is more than a number, such as `q_proj` or `f_proj.0`.
fn last_name(module: &str) -> &str {
    let start = module.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.').rfind('.');
    &module[start.map_or(0, |dot| dot + 1)..]
}
