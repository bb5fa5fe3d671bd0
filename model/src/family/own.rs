//! `primus_rt`, for models that no other family expresses: its config holds the spec, and its tensors have our names.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Config, Family, Names, llama, merged};
use crate::error::Result;
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family {
    name: "primus_rt",
    model_type: "primus_rt",
    class: "PrimusRtForCausalLM",
    read,
    write,
    keys: &[],
    dropout: (&[], 0.0),
    names: Names::OURS,
};

fn read(config: &Config) -> Result<ModelSpec> {
    ModelSpec::deserialize(config.needed::<Value>("spec")?)
        .map_err(|cause| config.refuse("spec", format!("{cause}; a later release may have written it")))
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let auto_map = json!({
        "AutoConfig": "modeling_primus_rt.PrimusRtConfig",
        "AutoModelForCausalLM": "modeling_primus_rt.PrimusRtForCausalLM",
    });
    let spec =
        &ModelSpec { family: None, context_length: spec.context_length.or(spec.learned_positions), ..spec.clone() };
    Some(merged(llama::common_keys(spec), json!({"auto_map": auto_map, "spec": spec})))
}
