//! Hugging Face folders. A family is only a mapping from its `config.json` and tensor names to ours.

mod config;
mod fla;
mod pretrained;
#[cfg(test)]
mod tests;

use std::path::Path;

use self::config::Config;
pub use self::pretrained::Pretrained;
use crate::error::Result;
use crate::spec::ModelSpec;

/// The architecture that `config.json` in `folder` describes.
pub fn read_spec(folder: &Path) -> Result<ModelSpec> {
    let config = Config::read(&folder.join("config.json"))?;
    match config.get::<String>("model_type")?.as_deref() {
        Some("gated_deltanet") => fla::gated_deltanet(&config),
        Some("kda") => fla::kda(&config),
        _ => Err(config.refuse("model_type", "the families that can be read are \"gated_deltanet\" and \"kda\"")),
    }
}
