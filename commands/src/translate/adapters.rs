//! `[lora]`, from the table `lora` of Primus's fine-tuning files or from flags of the same meaning.

use std::collections::BTreeSet;

use primus_rt_model::{Export, Model};
use primus_rt_runtime::Result;

use super::Type::{Real, Whole};
use super::{Row, Translator};

const SIZES: &[Row] = &[
    ("lora.dim|lora-dim|lora-rank", "lora.rank", Whole(Some(32))),
    ("lora.alpha|lora-alpha", "lora.alpha", Real(Some(32.0))),
];
const TARGETS: &str = "lora.target-modules|lora-target-modules";
/// Megatron's fused layers, each with its modules in Llama and the families like it, and then in GPT-2 and Granite.
const MODULES: [(&str, &[&str], &[&str]); 4] = [
    ("linear_qkv", &["q_proj", "k_proj", "v_proj"], &["c_attn"]),
    ("linear_proj", &["o_proj"], &["attn.c_proj"]),
    ("linear_fc1", &["gate_proj", "up_proj"], &["c_fc", "input_linear"]),
    ("linear_fc2", &["down_proj"], &["mlp.c_proj", "output_linear"]),
];
/// The names of modules do not depend on the vocabulary.
const ANY_VOCAB_SIZE: usize = 256;

impl Translator {
    /// Writes `[lora]`, and returns why training would refuse its targets, if it would. `[model]` must be written.
    pub(super) fn lora(&mut self) -> Result<Option<String>> {
        if !(self.flags.switch("lora.enabled")? || self.flags.has("lora-dim|lora-rank")) {
            return Ok(None);
        }
        self.carry(SIZES)?;
        let named = self.flags.list(TARGETS, "names of layers", |names| (!names.is_empty()).then(|| names.to_vec()))?;
        // Megatron's four are every linear layer of a transformer, which is the default here in any family.
        let named = named.filter(|named| MODULES.iter().any(|(name, ..)| !named.iter().any(|other| other == name)));
        let fault = named.and_then(|named| self.lora_targets(&named));
        let flags = &mut self.flags;
        if flags.real("lora.dropout|lora-dropout")?.is_some_and(|share| share > 0.0) {
            flags.leave("lora.dropout|lora-dropout", "there is no dropout");
        }
        flags.note(
            "LoRA on Megatron's fused layers",
            "q, k, v, gate and up get an adapter each, unless the family fuses them",
        );
        flags.note("LoRA's base weights", "they are random until model.from replaces the sizes in [model]");
        Ok(fault)
    }

    /// Writes `lora.targets`: the modules that the `named` layers are in the model's family. Returns what is wrong with
    /// them, if the family lacks any.
    fn lora_targets(&mut self, named: &[String]) -> Option<String> {
        let spec = self.spec(ANY_VOCAB_SIZE);
        let family = spec.and_then(|spec| Export::new(&spec, None).ok().zip(Model::new(&spec).ok()));
        let fault = |targets: &[String]| {
            let (export, model) = family.as_ref()?;
            export.adapted_modules(model, Some(targets), &BTreeSet::new()).err()
        };
        let modules = |name: &String| {
            let candidates = match MODULES.iter().find(|(fused, ..)| fused == name) {
                Some(&(_, usual, others)) if family.is_some() => [usual, others].concat(),
                Some(&(_, usual, _)) => usual.to_vec(),
                None => Vec::new(),
            };
            let present = candidates.into_iter().filter(|&module| fault(&[module.into()]).is_none());
            let present = Vec::from_iter(present.map(String::from));
            if present.is_empty() { vec![name.clone()] } else { present }
        };
        let targets = Vec::from_iter(named.iter().flat_map(modules));
        self.config.set("lora.targets", &targets);
        fault(&targets).map(|problem| format!("lora.targets: {problem}"))
    }
}
