//! Checkpoints that do not depend on the parallel layout: safetensors shards, and a manifest that says which box (a
//! range of rows and columns) of which tensor lies where.

mod base;
mod boxes;
mod file;
mod lock;
mod manifest;
mod read;
mod retention;
mod store;
#[cfg(test)]
mod tests;
mod watchdog;
mod write;

pub use self::base::{Base, BaseSource};
pub use self::file::Checksum;
pub use self::manifest::RunState;
pub use self::read::Checkpoint;
pub(crate) use self::retention::{Retention, keep_for_good};
pub use self::store::Store;
pub(crate) use self::watchdog::{IoProgress, IoWatchdog};
pub(crate) use self::write::{Shard, ShardWriter, commit, discard};

/// A copy of the `config.json` that the model first came from, for export.
pub(crate) const SOURCE_CONFIG: &str = "source-config.json";
