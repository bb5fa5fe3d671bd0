//! LoRA adapters: which matrices have one, and the names and values of their factors.

use std::collections::BTreeMap;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Init, Region};
use crate::spec::ModelSpec;

/// The name of the LM head's module. It has a weight of its own only if it is not tied to the embedding.
pub(crate) const HEAD: &str = "lm_head";
/// The name of the embedding's module.
pub(crate) const EMBEDDING: &str = "model.embeddings";
/// What follows a module's name in the names of its weight, and of the two factors of its adapter.
pub(crate) const WEIGHT: &str = ".weight";
pub(crate) const DOWN: &str = ".lora_A.weight";
pub(crate) const UP: &str = ".lora_B.weight";

/// A model's LoRA adapters. An adapted weight acts as `W + alpha / rank × B A`, and must itself be frozen.
///
/// Checkpoints store this struct.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adapters {
    /// The number of rows of each A, and of columns of each B.
    pub rank: usize,
    /// The update's scale, times the rank.
    pub alpha: f64,
    /// The seed of the initial A. B starts at zero.
    pub seed: u64,
    /// Each adapted module, and the module whose A it uses. They differ where a family stores several of our modules as
    /// one, such as GPT-2's q, k and v.
    pub modules: BTreeMap<String, String>,
}

impl Adapters {
    /// The factor on `B A`.
    pub fn scale(&self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }

    /// The initial values of `region`, if it is part of an adapter.
    pub fn initial_values(&self, region: &Region) -> Option<Vec<f32>> {
        Self::init(&region.name, &region.shape).map(|init| init.values(self.seed, region))
    }

    /// The architecture once the adapters are merged. Merging parts an adapted head from the embedding.
    pub fn merged_spec(&self, spec: &ModelSpec) -> ModelSpec {
        ModelSpec { tie_embeddings: spec.tie_embeddings && !self.modules.contains_key(HEAD), ..spec.clone() }
    }

    /// The values of a `region` of the [merged](Self::merged_spec) model. `read` gives those of `spec` and of its
    /// adapters.
    pub fn merge<E>(
        &self,
        spec: &ModelSpec,
        region: &Region,
        read: impl Fn(&Region) -> Result<Vec<f32>, E>,
    ) -> Result<Vec<f32>, E> {
        let adapted = region.name.strip_suffix(WEIGHT).and_then(|module| self.modules.get_key_value(module));
        let (Some((module, owner)), &[outputs, inputs]) = (adapted, &region.shape[..]) else { return read(region) };
        let stored = if module == HEAD && spec.tie_embeddings { EMBEDDING } else { module };
        let mut values = read(&Region { name: format!("{stored}{WEIGHT}"), ..region.clone() })?;
        let up = Region::whole(&format!("{module}{UP}"), &[outputs, self.rank]);
        let up = read(&Region { rows: region.rows.clone(), ..up })?;
        let down = Region::whole(&format!("{owner}{DOWN}"), &[self.rank, inputs]);
        let down = read(&Region { columns: region.columns.clone(), ..down })?;

        let width = region.columns.len().max(1);
        values.par_chunks_mut(width).zip(up.par_chunks(self.rank)).for_each(|(values, up)| {
            let mut update = vec![0.0; width];
            for (up, down) in up.iter().zip(down.chunks(width)) {
                update.iter_mut().zip(down).for_each(|(sum, down)| *sum += up * down);
            }
            values.iter_mut().zip(update).for_each(|(value, update)| *value += self.scale() * update);
        });
        Ok(values)
    }

    /// The names of all factors.
    pub(crate) fn tensor_names(&self) -> impl Iterator<Item = String> {
        self.modules.iter().flat_map(|(module, owner)| [format!("{module}{UP}"), format!("{owner}{DOWN}")])
    }

    /// How the factor `name` starts, as in PEFT, or `None` if that is no factor's name.
    pub(super) fn init(name: &str, shape: &[usize]) -> Option<Init> {
        match shape {
            &[_, inputs] if name.ends_with(DOWN) => Some(Init::Uniform((inputs as f32).sqrt().recip())),
            _ => name.ends_with(UP).then_some(Init::Constant(0.0)),
        }
    }
}
