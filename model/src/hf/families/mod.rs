//! The families, a few to a file at most. Many take their keys and tensor names from `llama`.

mod activation;
mod deepseek;
mod fla;
mod gemma;
mod glm;
mod gpt2;
mod granite;
mod kimi;
mod lfm2;
mod llama;
mod mamba2;
mod mistral;
mod nemotron;
mod olmo;
mod olmo3;
mod own;
mod qwen;
mod qwen2;
mod qwen_moe;
mod rope;
mod smollm3;
mod windows;

use super::family::Family;

/// Every family. A model that was given by its sizes is exported as the first of these that can express it.
pub(super) const ALL: [&Family; 23] = [
    &llama::FAMILY,
    &gpt2::FAMILY,
    &qwen::FAMILY,
    &olmo::FAMILY,
    &mamba2::FAMILY,
    &qwen_moe::QWEN3_5,
    &qwen_moe::NEXT,
    &deepseek::FAMILY,
    &kimi::FAMILY,
    &mistral::FAMILY,
    &qwen2::QWEN2,
    &qwen2::QWEN3,
    &qwen_moe::QWEN3,
    &smollm3::FAMILY,
    &olmo3::FAMILY,
    &glm::FAMILY,
    &gemma::FAMILY,
    &nemotron::FAMILY,
    &granite::FAMILY,
    &lfm2::FAMILY,
    &fla::GDN,
    &fla::KDA,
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
