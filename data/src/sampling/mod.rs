//! Which tokens make up each sample of each batch.

mod batch;
mod cursor;
mod mix;
mod packing;
#[cfg(test)]
mod tests;
mod token_stream;
mod training;
mod validation;

pub use batch::{Batch, MAX_TOKENS_PER_RANK, UNCOUNTED};
pub use cursor::Cursor;
pub(crate) use packing::Packing;
pub(crate) use token_stream::TokenStream;
pub use training::Epochs;
pub(crate) use training::{Training, TrainingSource};
pub(crate) use validation::Validation;
pub use validation::ValidationBatch;
