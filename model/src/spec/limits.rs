//! Which specs can be built. Within these limits no product of sizes overflows.

use primus_rt_kernels::ops::{MAX_CONV_WIDTH, MAX_HEAD_DIM, MAX_NORM_WIDTH};

use super::{DeltaRuleSpec, MixerSpec, MlpSpec, ModelSpec};
use crate::error::Fault;

pub(crate) const MAX_LAYERS: usize = 1024;
pub(super) const MAX_HIDDEN_SIZE: usize = MAX_NORM_WIDTH;
pub(super) const MAX_HEADS: usize = 1024;
const MAX_VOCAB_SIZE: usize = 1 << 22;
const MAX_MLP_SIZE: usize = 1 << 18;

impl ModelSpec {
    /// Everything that is wrong with this spec, under the keys of `run.toml`.
    pub(crate) fn faults(&self) -> Vec<Fault> {
        let mut faults = Faults::default();
        faults.size("vocab_size", self.vocab_size, MAX_VOCAB_SIZE);
        faults.size("hidden_size", self.hidden_size, MAX_HIDDEN_SIZE);
        faults.fraction("norm_eps", self.norm_eps);
        faults.fraction("init_std", self.init_std);
        if let Some(token) = self.pad_token.filter(|&token| token >= self.vocab_size) {
            faults.add("pad_token", token, format!("use an id below the vocabulary's size, {}", self.vocab_size));
        }
        faults.size("layers", self.blocks.len(), MAX_LAYERS);
        for block in &self.blocks {
            match &block.mixer {
                MixerSpec::Gdn(mixer) => faults.delta_rule("gdn", mixer),
                MixerSpec::Kda(mixer) => faults.delta_rule("kda", mixer),
            }
            match block.mlp {
                MlpSpec::SwiGlu { size } => faults.size("mlp_size", size, MAX_MLP_SIZE),
            }
        }
        faults.0
    }
}

#[derive(Default)]
struct Faults(Vec<Fault>);

impl Faults {
    /// Blocks repeat, and so would their faults.
    fn add(&mut self, key: &str, value: impl ToString, problem: impl ToString) {
        let fault = Fault::new(format!("model.{key}"), value.to_string(), problem.to_string());
        if !self.0.contains(&fault) {
            self.0.push(fault);
        }
    }

    fn size(&mut self, key: &str, value: usize, most: usize) {
        if !(1..=most).contains(&value) {
            self.add(key, value, format!("use a number from 1 to {most}"));
        }
    }

    /// Kernels take these in f32, where a smaller value would turn into zero.
    fn fraction(&mut self, key: &str, value: f64) {
        if !(1e-30..=1.0).contains(&value) {
            self.add(key, format!("{value:?}"), "use a number from 1e-30 to 1");
        }
    }

    fn delta_rule(&mut self, table: &str, mixer: &DeltaRuleSpec) {
        let key = |name| format!("{table}.{name}");
        let &DeltaRuleSpec { key_heads, value_heads, .. } = mixer;
        self.size(&key("key_heads"), key_heads, MAX_HEADS);
        if value_heads != key_heads {
            self.size(&key("value_heads"), value_heads, MAX_HEADS);
        }
        if key_heads > 0 && value_heads % key_heads != 0 {
            self.add(&key("value_heads"), value_heads, format!("use a multiple of the {key_heads} key heads"));
        }
        self.size(&key("key_dim"), mixer.key_dim, MAX_HEAD_DIM);
        if mixer.value_dim != mixer.key_dim {
            self.size(&key("value_dim"), mixer.value_dim, MAX_HEAD_DIM);
        }
        if let Some(taps) = mixer.conv_size {
            self.size(&key("conv_size"), taps, MAX_CONV_WIDTH);
        }
        match mixer.lower_bound {
            Some(bound) if table == "gdn" => {
                self.add(&key("lower_bound"), bound, "only KDA has this option; remove it")
            }
            Some(bound) if !(-1e4..0.0).contains(&bound) => {
                self.add(&key("lower_bound"), format!("{bound:?}"), "use a negative number down to -10000, such as -5");
            }
            _ => {}
        }
    }
}
