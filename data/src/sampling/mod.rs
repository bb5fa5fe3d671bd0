//! Which tokens make up each sample of each batch.

mod batch;
mod cursor;
mod mix;
mod stream;
#[cfg(test)]
mod tests;
mod training;
mod validation;

pub use batch::{Batch, MAX_TOKENS_PER_RANK, UNCOUNTED};
pub use cursor::Cursor;
pub(crate) use stream::Stream;
pub(crate) use training::Training;
pub(crate) use validation::Validation;
