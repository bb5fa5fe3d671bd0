//! Token files, tokenizers and sampling of primus-rt.
//!
//! [`Data`] gives the batches of a run. They are a pure function of its [`DataOptions`] and a [`Cursor`], so every
//! rank reads its own rows of the same global batch without talking to the others. [`prepare`] turns text into
//! Megatron's token files.
//!
//! ```
//! use primus_rt_data::{Data, DataOptions, Source};
//!
//! let mock = Source::new("mock", ".".as_ref(), None);
//! let data = Data::open(&DataOptions::new(vec![mock], 128, 8))?;
//! // The second of two ranks reads the last four of each step's eight samples.
//! for step in data.train_batches(&data.start(), 4..8)?.take(3) {
//!     let (batch, _cursor_after) = step?;
//!     assert_eq!(batch.tokens.len(), 4 * 128);
//! }
//! # Ok::<(), primus_rt_data::Error>(())
//! ```

mod chat;
mod codec;
mod corpus;
mod data;
mod discovery;
mod error;
mod file_checksums;
mod files;
mod format;
pub mod hub;
mod identity;
mod megatron;
mod options;
mod prefetch;
mod prepare;
mod random;
mod record;
mod sampling;
mod sources;
#[cfg(test)]
mod testing;
mod text;
mod tokenizer;

pub use codec::Codec;
pub use data::Data;
pub use error::{Error, Result};
pub use file_checksums::{FileChecksums, FileHasher};
pub use options::{DataOptions, Location, Overlong, Source};
pub use prefetch::Prefetcher;
pub use prepare::{PrepareOptions, prepare};
pub use sampling::{Batch, Cursor, Epochs, MAX_TOKENS_PER_RANK, UNCOUNTED, ValidationBatch};
pub use text::Progress;
pub use tokenizer::{
    CHAT_TEMPLATE, CHAT_TEMPLATES, Special, StartingWeights, TOKENIZER_FILES, TokenizerId, TokenizerSpec,
    download_tokenizer,
};
