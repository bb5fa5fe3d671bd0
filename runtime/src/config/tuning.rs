//! `train.freeze` and the `[lora]` table: which part of the model trains.

use super::reader::{Kind, Reader, number, whole};

const DEFAULT_RANK: usize = 16;
const MAX_RANK: usize = 4096;

/// What a run freezes and adapts. The names are checked once the model is known.
#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    /// Globs over the family's tensor names.
    pub freeze: Vec<String>,
    pub lora: Option<LoraConfig>,
}

/// The `[lora]` table.
#[derive(Clone, Debug)]
pub(crate) struct LoraConfig {
    pub rank: usize,
    pub alpha: f64,
    /// The ends of the family's module names, or `None` for the default ones.
    pub targets: Option<Vec<String>>,
}

impl Tuning {
    pub(super) fn read(reader: &mut Reader) -> Self {
        let globs = Kind::any("a list of globs over tensor names, such as [\"model.embed_tokens.*\"]");
        let freeze = reader.optional("train.freeze", globs).unwrap_or_default();
        let rank = reader.optional("lora.rank", whole(1..=MAX_RANK)).unwrap_or(DEFAULT_RANK);
        let alpha = reader.optional("lora.alpha", number(1e-3..=1e6)).unwrap_or(2.0 * rank as f64);
        let names = Kind::<Vec<String>>::any("a list of one or more module names, such as [\"q_proj\", \"v_proj\"]");
        let targets = reader.optional("lora.targets", names.such_that(|names| !names.is_empty()));
        let lora = reader.has("lora").then(|| {
            reader.resolved.set("lora.rank", rank);
            reader.resolved.set("lora.alpha", alpha);
            LoraConfig { rank, alpha, targets }
        });
        Self { freeze, lora }
    }
}
