//! The keys of `[model]` that apply to a model from any source.

use serde::{Deserialize, Serialize};

use super::mixers::MixerSpec;
use super::model::ModelSpec;
use super::rope::RopeScaling;
use crate::error::{Error, Fault, Result};

/// Changes that leave every tensor's shape as it is, such as for a longer context.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Overrides {
    /// RoPE's base, in every layer that has RoPE, except sliding attention in a family that gives it its own.
    pub rope_theta: Option<f64>,
    /// RoPE's scaling, in the same layers.
    pub rope_scaling: Option<RopeScaling>,
    /// The context length that an export advertises.
    pub max_length: Option<usize>,
}

impl ModelSpec {
    /// This model with `overrides`, or [`Error::Invalid`] with every fault.
    pub fn with_overrides(&self, overrides: &Overrides) -> Result<Self> {
        const NO_ROPE: &str = "no layer of this model has RoPE; remove the key";
        let mut spec = self.clone();
        let mut has_rope = false;
        // A longer context changes no distance inside a window.
        let keeps_rope =
            |mixer: &MixerSpec| self.own_sliding_rope && mixer.attention().is_some_and(|mixer| mixer.window.is_some());
        for rope in spec.mixers_mut().filter(|mixer| !keeps_rope(mixer)).filter_map(MixerSpec::rope_mut) {
            rope.theta = overrides.rope_theta.unwrap_or(rope.theta);
            rope.scaling = overrides.rope_scaling.unwrap_or(rope.scaling);
            has_rope = true;
        }
        spec.context_length = overrides.max_length.or(spec.context_length);

        let mut faults = spec.faults();
        if !has_rope {
            faults.extend(overrides.rope_theta.map(|theta| Fault::new("model.rope_theta", theta, NO_ROPE)));
            faults.extend(overrides.rope_scaling.map(|_| Fault::new("model.rope_scaling", "{ ... }", NO_ROPE)));
        }
        if let Some((length, rows)) = overrides.max_length.zip(spec.learned_positions).filter(|(a, b)| a != b) {
            let problem = format!("this model has a table of {rows} learned positions; remove the key");
            faults.push(Fault::new("model.max_length", length, problem));
        }
        if faults.is_empty() { Ok(spec) } else { Err(Error::Invalid(faults)) }
    }
}
