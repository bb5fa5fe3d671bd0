//! What freezing and LoRA leave to do: which units need a backward, and how many parameters train.

use crate::error::Result;
use crate::model::Model;
use crate::params::{EMBEDDING, HEAD, Kind, ParamGroups, Parameter, RandomWeights, WEIGHT};
use crate::spec::ModelSpec;

impl Model {
    /// The number of parameters that train under `groups`, adapters included.
    pub fn trained_parameter_count(&self, groups: &ParamGroups) -> u64 {
        let own = self.layout().parameters().filter(|parameter| !groups.frozen.contains(&parameter.name));
        (own.map(Parameter::elements).sum::<usize>() + self.adapter_parameter_count(groups)) as u64
    }

    /// As [`Self::flops_per_token`], without the gradients that `groups` makes needless and with those of adapters.
    pub fn trained_flops_per_token(&self, seq_len: usize, groups: &ParamGroups) -> u64 {
        let first = self.first_trained_unit(groups);
        let frozen = |unit: usize, kind| {
            let parameters = self.layout().of_kind(unit, kind);
            parameters.filter(|it| groups.frozen.contains(&it.name)).map(Parameter::elements).sum::<usize>() as f64
        };
        let own_costs = self.own_costs(seq_len);
        let of_teacher = self.unit_costs(seq_len).iter().sum::<f64>() - own_costs.iter().sum::<f64>();
        let mut flops = 6.0 * (self.adapter_parameter_count(groups) as f64 + of_teacher);
        for (unit, cost) in own_costs.into_iter().enumerate().skip(1) {
            let without_gradient = match self.spec.layers.get(unit - 1) {
                Some(layer) => frozen(unit, Kind::Matrix) + layer.routed_share() * frozen(unit, Kind::Experts),
                None if groups.frozen.contains(&self.head_weight()) => cost,
                None => 0.0,
            };
            flops += if unit < first { 2.0 * cost } else { 6.0 * cost - 2.0 * without_gradient };
        }
        flops.round() as u64
    }

    /// The first unit in which anything trains, or else the last one. The backward stops there.
    pub fn first_trained_unit(&self, groups: &ParamGroups) -> usize {
        let last = self.units() - 1;
        (0..last).find(|&unit| self.layout().of_unit(unit).any(|it| groups.changes(&it.name))).unwrap_or(last)
    }

    /// The initial weights for `seed` of the model `saved`, whose custom sublayers are those of this one.
    pub fn random_weights(&self, saved: &ModelSpec, seed: u64) -> Result<RandomWeights> {
        let saved = Self::new(&ModelSpec { custom: self.spec.custom.clone(), ..saved.clone() })?;
        let inits = saved.layout().parameters().map(|parameter| (parameter.name.clone(), parameter.init)).collect();
        Ok(RandomWeights { seed, inits })
    }

    /// Whether `module` can take a LoRA adapter.
    pub(crate) fn can_adapt(&self, module: &str) -> bool {
        self.layout().adaptable.contains(module)
    }

    fn adapter_parameter_count(&self, groups: &ParamGroups) -> usize {
        let Some(adapters) = &groups.adapters else { return 0 };
        let weights = self.layout().parameters().map(|it| (it.name.trim_end_matches(WEIGHT), &it.shape[..]));
        let head = [self.spec.vocab_size, self.spec.hidden_size];
        let sides = |(module, shape): (&str, &[usize])| match (adapters.modules.get(module), shape) {
            (Some(owner), &[outputs, inputs]) => outputs + if owner == module { inputs } else { 0 },
            _ => 0,
        };
        adapters.rank * weights.chain(self.spec.tie_embeddings.then_some((HEAD, &head[..]))).map(sides).sum::<usize>()
    }

    /// The name of the tensor that the head multiplies by.
    fn head_weight(&self) -> String {
        format!("{}{WEIGHT}", if self.spec.tie_embeddings { EMBEDDING } else { HEAD })
    }
}
