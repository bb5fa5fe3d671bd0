//! `[lora]`, from the table `lora` of Primus's fine-tuning files or from flags of the same meaning.

use primus_rt_runtime::Result;

use super::Type::{Real, Whole};
use super::{Row, Translator};

const SIZES: &[Row] = &[
    ("lora.dim|lora-dim|lora-rank", "lora.rank", Whole(Some(32))),
    ("lora.alpha|lora-alpha", "lora.alpha", Real(Some(32.0))),
];
const TARGETS: &str = "lora.target-modules|lora-target-modules";
/// Megatron's fused layers, and the modules that they are in Llama and the families like it.
const MODULES: [(&str, &[&str]); 4] = [
    ("linear_qkv", &["q_proj", "k_proj", "v_proj"]),
    ("linear_proj", &["o_proj"]),
    ("linear_fc1", &["gate_proj", "up_proj"]),
    ("linear_fc2", &["down_proj"]),
];

impl Translator {
    pub(super) fn lora(&mut self) -> Result<()> {
        if !(self.flags.switch("lora.enabled")? || self.flags.has("lora-dim|lora-rank")) {
            return Ok(());
        }
        self.carry(SIZES)?;
        let Self { flags, config } = self;
        let named = flags.list(TARGETS, "names of layers", |names| (!names.is_empty()).then(|| names.to_vec()))?;
        // Megatron's four are every linear layer of a transformer, which is the default here in any family.
        if let Some(named) =
            named.filter(|named| MODULES.iter().any(|(name, _)| !named.iter().any(|other| other == name)))
        {
            let modules = |name: &String| match MODULES.iter().find(|(fused, _)| fused == name) {
                Some((_, modules)) => modules.iter().map(|&module| module.into()).collect(),
                None => vec![name.clone()],
            };
            config.set("lora.targets", named.iter().flat_map(modules).collect::<Vec<String>>());
        }
        if flags.real("lora.dropout|lora-dropout")?.is_some_and(|share| share > 0.0) {
            flags.leave("lora.dropout|lora-dropout", "there is no dropout");
        }
        flags.note("LoRA on Megatron's fused layers", "q, k, v, gate and up each get an adapter of their own");
        flags.note("LoRA's base weights", "they are random until model.from replaces the sizes in [model]");
        Ok(())
    }
}
