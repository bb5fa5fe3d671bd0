//! The families, one or two to a file. Many take their keys and tensor names from `llama`.

mod deepseek;
mod fla;
mod gpt2;
mod kimi;
mod llama;
mod mamba2;
mod olmo;
mod own;
mod qwen;
mod qwen_moe;
mod rope;

use super::family::Family;

/// Every family. A model that was given by its sizes is exported as the first of these that can express it.
pub(super) const ALL: [&Family; 12] = [
    &llama::FAMILY,
    &gpt2::FAMILY,
    &qwen::FAMILY,
    &olmo::FAMILY,
    &mamba2::FAMILY,
    &fla::GDN,
    &fla::KDA,
    &qwen_moe::QWEN3_5,
    &qwen_moe::NEXT,
    &deepseek::FAMILY,
    &kimi::FAMILY,
    UNIVERSAL,
];

/// The family that can express every model.
pub(super) const UNIVERSAL: &Family = &own::FAMILY;

/// The family with this name or `model_type`.
pub(super) fn named(name: &str) -> Option<&'static Family> {
    ALL.into_iter().find(|family| family.name == name || family.model_type == name)
}

/// The names of all families, for a message.
pub(super) fn names() -> String {
    ALL.map(|family| family.name).join(", ")
}
