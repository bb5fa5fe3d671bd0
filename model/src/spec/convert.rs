//! The architecture that a model has after some of its attention has become other mixers.

use serde_json::json;

use super::mixer_sizes::{DeltaRuleSizes, Mamba2Sizes, MlaSizes};
use super::mixers::{AttentionSpec, Mamba2Spec, MixerSpec, MlaSpec, OutputGate};
use super::model::ModelSpec;
use super::rope::RopeSpec;
use super::sizes::{MixerKind, Sizes};
use crate::error::{Error, Fault, Result};

impl ModelSpec {
    /// This model with `pattern` repeated over its attention mixers. The new mixers take their options from the tables
    /// of `sizes`, and by default have the heads of the attention that they replace.
    pub(crate) fn converted(&self, pattern: &[MixerKind], sizes: &Sizes) -> Result<Self> {
        let mut faults = self.pattern_faults(pattern, sizes);
        let mut spec = Self { family: None, untrained: Vec::new(), ..self.clone() };
        let attention_mixers = spec.mixers_mut().filter_map(|mixer| Some((mixer.attention()?, mixer)));
        for ((old, mixer), kind) in attention_mixers.zip(pattern.iter().cycle()) {
            let width = self.hidden_size;
            *mixer = match kind {
                MixerKind::Gdn => MixerSpec::Gdn(delta_rule_sizes(&sizes.gdn, &old).gdn(width)),
                MixerKind::Kda => MixerSpec::Kda(delta_rule_sizes(&sizes.kda, &old).kda(width)),
                MixerKind::Mamba2 => MixerSpec::Mamba2(mamba2(&sizes.mamba2, &old, width)),
                MixerKind::Mla => MixerSpec::Mla(mla(&sizes.mla, &old, width)),
                _ => *mixer,
            };
        }
        faults.extend(spec.faults());
        if faults.is_empty() { Ok(spec) } else { Err(Error::Invalid(faults)) }
    }

    fn pattern_faults(&self, pattern: &[MixerKind], sizes: &Sizes) -> Vec<Fault> {
        let tables = [
            (MixerKind::Gdn, "model.gdn", sizes.gdn.is_some()),
            (MixerKind::Kda, "model.kda", sizes.kda.is_some()),
            (MixerKind::Mamba2, "model.mamba2", sizes.mamba2.is_some()),
            (MixerKind::Mla, "model.mla", sizes.mla.is_some()),
        ];
        let is_known = |kind: &MixerKind| *kind == MixerKind::Attention || tables.iter().any(|table| table.0 == *kind);
        let problem = match self.mixers().filter_map(MixerSpec::attention).count() {
            _ if !pattern.iter().all(is_known) => Some("use gdn, kda, mamba2, mla or attention".into()),
            0 => Some("the source has no attention layer to convert; name another model".into()),
            _ if pattern.iter().all(|kind| *kind == MixerKind::Attention) => {
                Some("it would convert no layer; name at least one of gdn, kda, mamba2 and mla".into())
            }
            count if pattern.len() <= count => None,
            count => Some(format!("name no more than the source's {count} attention layers")),
        };
        let mut faults = Vec::from_iter(problem.map(|problem| Fault::new("--pattern", json!(pattern), problem)));
        for (_, key, _) in tables.iter().filter(|(kind, _, is_set)| *is_set && !pattern.contains(kind)) {
            faults.push(Fault::new(key, "{ ... }", "--pattern does not have this mixer; add it, or remove these keys"));
        }
        if let Some(bias) = sizes.gdn.as_ref().and_then(|gdn| gdn.gate_bias) {
            faults.push(Fault::new("model.gdn.gate_bias", bias, "only KDA has this option; remove it"));
        }
        faults
    }
}

/// A head of q and k is shared by no other in the delta rule, so every query head gets a copy of its keys and values.
/// A sigmoid gate can start as a constant, which a SiLU without a bias cannot.
fn delta_rule_sizes(table: &Option<DeltaRuleSizes>, old: &AttentionSpec) -> DeltaRuleSizes {
    let mut sizes = table.clone().unwrap_or_default();
    let key_heads = *sizes.key_heads.get_or_insert(sizes.value_heads.unwrap_or(old.heads));
    sizes.value_heads.get_or_insert(if old.heads.is_multiple_of(key_heads) { old.heads } else { key_heads });
    sizes.key_dim.get_or_insert(old.head_dim);
    sizes.value_dim.get_or_insert(old.head_dim);
    sizes.output_gate.get_or_insert(OutputGate::Sigmoid);
    sizes
}

/// Mamba2 gets biases, with which its gate can start as a constant.
fn mamba2(table: &Option<Mamba2Sizes>, old: &AttentionSpec, width: usize) -> Mamba2Spec {
    let mut sizes = table.clone().unwrap_or_default();
    let heads = *sizes.heads.get_or_insert(old.heads);
    sizes.groups.get_or_insert(heads);
    sizes.head_dim.get_or_insert(old.head_dim);
    sizes.state_size.get_or_insert(old.head_dim);
    Mamba2Spec { bias: true, ..sizes.spec(width) }
}

/// MLA's rotary channels are the attention's fastest ones, at the same frequencies. The others no longer rotate.
fn mla(table: &Option<MlaSizes>, old: &AttentionSpec, width: usize) -> MlaSpec {
    let mut sizes = table.clone().unwrap_or_default();
    let old_pairs = old.rope.map_or(0, |rope| rope.pairs());
    let rope_dim = *sizes.rope_dim.get_or_insert(2 * old_pairs.min(old.head_dim / 4).max(1));
    sizes.plain_dim.get_or_insert(old.head_dim.saturating_sub(rope_dim.min(2 * old_pairs)).max(1));
    sizes.heads.get_or_insert(old.heads);
    sizes.value_dim.get_or_insert(old.head_dim);
    sizes.kv_rank.get_or_insert(width.min(old.kv_heads * old.head_dim));
    sizes.rotate.get_or_insert(old.rope.is_some());
    let spec = sizes.spec(width);
    let like = |old: RopeSpec| {
        let theta = old.theta.powf(rope_dim as f64 / old.dim as f64);
        RopeSpec { theta, scaling: old.scaling, ..spec.rope }
    };
    MlaSpec { rope: old.rope.map_or(spec.rope, like), bias: old.input_bias || old.output_bias, ..spec }
}
