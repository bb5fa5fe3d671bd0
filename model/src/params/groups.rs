//! Parameter groups and frozen parameters: which tensors train, and with what learning rate and weight decay.

use std::collections::BTreeSet;

use super::{Adapters, WEIGHT};
use crate::error::Fault;

/// The parameters that train differently from the rest, named as in [`Model::tensors`](crate::Model::tensors).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ParamGroups {
    /// The tensors that never change, even if a group names them. They do not count in the gradient norm.
    ///
    /// They have no gradient, master copy or optimizer state, and are not reduced. A routed expert, a bias or a
    /// filter that shares its op with one that trains still has a gradient and a master copy.
    pub frozen: BTreeSet<String>,
    /// The first group that names a tensor applies to it.
    pub groups: Vec<ParamGroup>,
    /// The LoRA adapters. Groups may name their factors.
    pub adapters: Option<Adapters>,
}

/// Tensors with a learning rate and a weight decay of their own.
#[derive(Clone, Debug, PartialEq)]
pub struct ParamGroup {
    /// The names of the tensors.
    pub names: BTreeSet<String>,
    /// The factor on the step's learning rate.
    pub lr_scale: f64,
    /// The weight decay. Without it, matrices and filters take the optimizer's, and vectors have none.
    pub weight_decay: Option<f64>,
}

/// How the optimizer treats one trainable parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Training {
    /// The factor on the step's learning rate.
    pub lr_scale: f64,
    /// The weight decay, if it is not the optimizer's.
    pub weight_decay: Option<f64>,
}

impl ParamGroups {
    /// These groups, without the names that are not among `tensors`.
    pub fn restricted_to(&self, tensors: impl Iterator<Item = String>) -> Self {
        let known = self.with_factors(tensors);
        let restrict = |group: &ParamGroup| ParamGroup { names: &group.names & &known, ..*group };
        Self {
            frozen: &self.frozen & &known,
            groups: self.groups.iter().map(restrict).collect(),
            adapters: self.adapters.clone(),
        }
    }

    /// Whether training changes what the tensor `name` computes, through the tensor itself or its adapter.
    pub(crate) fn changes(&self, name: &str) -> bool {
        let module = name.trim_end_matches(WEIGHT);
        !self.frozen.contains(name) || self.adapters.as_ref().is_some_and(|it| it.modules.contains_key(module))
    }

    fn with_factors(&self, tensors: impl Iterator<Item = String>) -> BTreeSet<String> {
        tensors.chain(self.adapters.iter().flat_map(Adapters::tensor_names)).collect()
    }

    /// How the tensor `name` trains, or `None` if it is frozen. `decays` says whether it has weight decay by default.
    pub(super) fn training(&self, name: &str, decays: bool) -> Option<Training> {
        let group = self.groups.iter().find(|group| group.names.contains(name));
        let lr_scale = group.map_or(1.0, |group| group.lr_scale);
        let weight_decay = group.and_then(|group| group.weight_decay).or((!decays).then_some(0.0));
        (!self.frozen.contains(name)).then_some(Training { lr_scale, weight_decay })
    }

    /// One fault for each name that is not among the model's `tensors`, and for each number out of range.
    pub(crate) fn faults(&self, tensors: impl Iterator<Item = String>) -> Vec<Fault> {
        let known = self.with_factors(tensors);
        let unknown = |key: &str, names: &BTreeSet<String>| {
            let fault = |name| Fault::new(key, name, "the model has no such tensor; correct the name, or remove it");
            names.difference(&known).map(fault).collect::<Vec<_>>()
        };
        let mut faults = unknown("frozen", &self.frozen);
        for (index, group) in self.groups.iter().enumerate() {
            faults.extend(unknown(&format!("groups[{index}].names"), &group.names));
            for (key, value) in [("lr_scale", group.lr_scale), ("weight_decay", group.weight_decay.unwrap_or(0.0))] {
                if !(0.0..f64::INFINITY).contains(&value) {
                    faults.push(Fault::new(format!("groups[{index}].{key}"), value, "use a finite number, 0 or more"));
                }
            }
        }
        faults
    }
}
