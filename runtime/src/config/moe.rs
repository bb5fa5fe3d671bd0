//! The config's `[moe]` table: how the experts' loads are balanced.

use primus_rt_model::ModelSpec;

use super::reader::{Reader, number};
use crate::{Error, Result};

/// The settings for load balancing. A key that is absent takes the model's own value.
#[derive(Clone, Copy, Debug)]
pub struct MoeConfig {
    aux_loss: Option<f64>,
    bias_update: Option<f64>,
}

impl MoeConfig {
    pub(super) fn read(reader: &mut Reader) -> Self {
        Self {
            aux_loss: reader.optional("moe.aux_loss", number(0.0..=ModelSpec::MAX_AUX_LOSS)),
            bias_update: reader.optional("moe.bias_update", number(0.0..=1.0)),
        }
    }

    pub(crate) fn aux_loss(self, spec: &ModelSpec) -> f64 {
        self.aux_loss.unwrap_or(spec.aux_loss())
    }

    pub(crate) fn bias_update(self, spec: &ModelSpec) -> f64 {
        self.bias_update.unwrap_or(spec.bias_update())
    }

    /// Refuses balancing that would have no effect on `spec`.
    pub fn check(self, spec: &ModelSpec) -> Result<()> {
        let mut faults = Vec::new();
        if let Some(aux_loss) = self.aux_loss.filter(|&aux_loss| aux_loss > 0.0 && !spec.has_experts()) {
            faults.push(format!("moe.aux_loss = {aux_loss}: this model has no experts; remove the key"));
        }
        if let Some(rate) = self.bias_update.filter(|&rate| rate > 0.0 && !spec.has_router_bias()) {
            let problem = if spec.has_experts() {
                "only a sigmoid router has a bias, and this model's is a softmax; use moe.aux_loss instead"
            } else {
                "this model has no experts; remove the key"
            };
            faults.push(format!("moe.bias_update = {rate}: {problem}"));
        }
        if faults.is_empty() { Ok(()) } else { Err(Error::refused(faults.join("\n"))) }
    }
}
