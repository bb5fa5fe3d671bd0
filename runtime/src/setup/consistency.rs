//! Refuses a job whose ranks have not read the same config and data.
//!
//! Each rank reads its files itself, so an edit during the start, a host's stale cache or a bad local copy can make
//! them differ. The ranks would then hang, or train with a mix of settings.

use primus_rt_collectives::Group;
use primus_rt_data::Cursor;

use crate::config::Resolved;
use crate::consensus::Consensus;
use crate::{Config, Error, Result};

/// The prefixes of the keys that may differ between ranks: paths, and settings that the ranks act on together.
const OWN: [&str; 12] = [
    "model.from",
    "distill.teacher",
    "data.train",
    "data.valid",
    "data.tokenizer",
    "data.chat_template",
    "train.device",
    "train.time_limit_s",
    "parallel.timeout_s",
    "checkpoint.every_s",
    "output.",
    "custom.",
];

pub(crate) fn check_config(config: &Config, world: &Group) -> Result<()> {
    let of_rank_0 = world.on_rank_0(|| Ok(config.resolved.to_string()))?;
    let mut differences = Resolved::parse(&config.resolved.to_string()).differences(&Resolved::parse(&of_rank_0));
    differences.retain(|[key, ..]| !OWN.iter().any(|own| key.starts_with(own)));
    world.agree(differences.first().map_or(Ok(()), |[key, own, of_rank_0]| {
        let way_out = "give all ranks the same config, and leave its file alone while a job starts";
        Err(Error::refused(format!("{key} = {own}, but rank 0 has {of_rank_0}; {way_out}")))
    }))
}

pub(crate) fn check_data(cursor: &Cursor, world: &Group) -> Result<()> {
    let is_same = world.on_rank_0(|| Ok(cursor.clone()))? == *cursor;
    world.agree(is_same.then_some(()).ok_or_else(|| {
        Error::refused("its data.train or its tokenizer is not rank 0's; check that all hosts see the same files")
    }))
}
