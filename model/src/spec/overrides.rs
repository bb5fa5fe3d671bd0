//! The keys of `[model]` that apply to a model from any source.

use serde::{Deserialize, Serialize};

use super::{ModelSpec, RopeScaling};
use crate::error::{Error, Fault, Result};

/// Changes that leave every tensor's shape as it is, such as for a longer context.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Overrides {
    /// RoPE's base, in every block that has RoPE.
    pub rope_theta: Option<f64>,
    /// RoPE's scaling, likewise.
    pub rope_scaling: Option<RopeScaling>,
    /// The length that an export advertises.
    pub max_length: Option<usize>,
}

impl ModelSpec {
    /// This model with `overrides`, or [`Error::Invalid`] with every fault.
    pub fn with_overrides(&self, overrides: &Overrides) -> Result<Self> {
        const NO_ROPE: &str = "no block of this model has RoPE; remove the key";
        let (mut spec, mut has_rope) = (self.clone(), false);
        for rope in spec.blocks.iter_mut().filter_map(|block| block.mixer.rope_mut()) {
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
