//! How a model's experts are kept evenly loaded, unless a run says otherwise.

use super::model::ModelSpec;
use super::moe::RouterKind;

/// The Switch Transformer's coefficient of the balancing loss, for softmax routers.
const USUAL_AUX_LOSS: f64 = 0.01;
/// DeepSeek-V3's bias update rate for auxiliary-loss-free balancing, for sigmoid routers.
const USUAL_BIAS_UPDATE: f64 = 0.001;

impl ModelSpec {
    /// Whether any router has a bias, which loss-free balancing can move.
    pub fn has_router_bias(&self) -> bool {
        self.moes().any(|moe| moe.router == RouterKind::Sigmoid)
    }

    /// The coefficient of the balancing loss that the model came with.
    pub fn aux_loss(&self) -> f64 {
        self.aux_loss
    }

    /// The rate of loss-free balancing that the model came with.
    pub fn bias_update(&self) -> f64 {
        self.bias_update
    }

    /// This model with its routers' usual load balancing, if it has none. From random weights, routing collapses
    /// without it.
    pub fn with_usual_balancing(mut self) -> Self {
        if self.has_router_bias() {
            self.bias_update = USUAL_BIAS_UPDATE;
        } else if self.has_experts() && self.aux_loss == 0.0 {
            self.aux_loss = USUAL_AUX_LOSS;
        }
        self
    }

    /// Takes the balancing that the `saved` model came with, so that a resumed run keeps the defaults it began with.
    pub fn keep_balancing_of(&mut self, saved: &Self) {
        self.aux_loss = saved.aux_loss;
        self.bias_update = saved.bias_update;
    }
}
