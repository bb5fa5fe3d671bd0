//! Restates the YaRN of a `deepseek_v3` export in the one form that transformers, vLLM and llama.cpp read alike.
//!
//! llama.cpp assumes DeepSeek's published keys, `mscale = mscale_all_dim`: one factor on every attention score, and
//! none on the rotary channels. Plain YaRN has a factor on the rotary channels alone. Scores are linear in q, so scaling
//! the rows of q's projection turns one form into the other and changes no result.

use serde_json::{Value, json};

use super::Export;
use crate::params::Region;
use crate::spec::{MixerSpec, ModelSpec, RopeScaling, yarn_scale};

/// The modules of ours whose rows are the channels of MLA's q, head by head.
const QUERY_PROJECTIONS: [&str; 2] = [".attn.q_proj.", ".attn.q_b_proj."];

/// The factors that an export's weights need after [`Export::restate_yarn`]: one for each channel of a head of q.
pub struct QueryScales(Vec<f32>);

impl Export {
    /// Changes the config to DeepSeek's form of YaRN, if the model has another. Every exported tensor must then pass
    /// through the result.
    ///
    /// A source that states both `mscale` and `mscale_all_dim` keeps them, so that its export has its tensors.
    pub fn restate_yarn(&mut self, spec: &ModelSpec) -> Option<QueryScales> {
        let mla = spec.mixers().find_map(MixerSpec::mla).filter(|_| self.family == "deepseek_v3")?;
        let RopeScaling::Yarn { factor, attention_factor, .. } = mla.rope.scaling else { return None };
        if factor <= 1.0 || (mla.yarn_strength != 0.0 && attention_factor.is_some()) {
            return None;
        }
        for spelling in ["rope_parameters", "rope_scaling"] {
            if let Some(Value::Object(keys)) = self.config.get_mut(spelling) {
                keys.remove("attention_factor");
                keys.extend(["mscale", "mscale_all_dim"].map(|key| (key.to_owned(), json!(1.0))));
            }
        }
        let plain = (yarn_scale(factor, mla.yarn_strength) / yarn_scale(factor, 1.0)).powi(2);
        let rotary = plain * mla.rope.magnification().powi(2);
        Some(QueryScales([vec![plain as f32; mla.plain_dim], vec![rotary as f32; mla.rope.dim]].concat()))
    }
}

impl QueryScales {
    /// Scales the `values` of a `whole` tensor of ours, if it is a projection to q.
    pub fn apply(&self, whole: &Region, values: &mut [f32]) {
        if QUERY_PROJECTIONS.iter().any(|module| whole.name.contains(module)) {
            for (row, scale) in values.chunks_mut(whole.columns.len()).zip(self.0.iter().cycle()) {
                row.iter_mut().for_each(|value| *value *= scale);
            }
        }
    }
}
