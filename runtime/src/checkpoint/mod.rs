//! Checkpoints that know nothing of the layout: safetensors shards, and a manifest of the boxes that they hold.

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

pub(crate) use self::manifest::RunState;
pub(crate) use self::read::Checkpoint;
pub(crate) use self::retention::Retention;
pub(crate) use self::store::Store;
pub(crate) use self::watchdog::{IoWatchdog, Progress};
pub(crate) use self::write::{Shard, ShardWriter, commit, discard};

/// A copy of the `config.json` that the model first came from, for export.
pub(crate) const SOURCE_CONFIG: &str = "source-config.json";
