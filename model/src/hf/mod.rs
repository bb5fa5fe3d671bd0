//! Hugging Face folders, in and out.
//!
//! A family is only a mapping between its `config.json` and tensor names and ours. Each has a file in `families/`, and
//! nothing outside that folder names one.

mod adapters;
mod base;
mod compare;
mod config;
mod export;
mod families;
mod family;
mod file_tensor;
mod names;
mod pickle;
mod pretrained;
mod select;
mod source;
mod stored;
#[cfg(test)]
mod tests;
mod torch_file;
mod weight_files;
mod yarn;

pub use self::adapters::PeftExport;
pub use self::export::Export;
pub use self::file_tensor::FileTensor;
pub use self::pretrained::{Contents, CopiedTensor, Pretrained};
pub use self::source::{read_notes, read_settings, read_spec, untrained_by_config};
pub use self::weight_files::WEIGHT_FILES;
pub use self::yarn::QueryScales;
