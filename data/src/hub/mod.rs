//! Downloads from the Hugging Face hub into the cache that its own libraries use.
//!
//! A revision stays at the commit that it was first downloaded at, and that commit's listing is cached with it. So
//! whatever was asked for once is answered without the network, a file's absence included.

mod cache;
mod environment;
mod http;
mod id;
#[cfg(test)]
mod mock;
mod repository;
#[cfg(test)]
mod tests;
mod transfer;

use std::fmt::Display;
use std::path::PathBuf;

use environment::Environment;
pub use id::{is_id, split_id};
pub use repository::Repository;

use crate::{Error, Result};

/// The path of one file of a model's repository, or `None` if it has no such file.
pub fn download(id: &str, file: &str) -> Result<Option<PathBuf>> {
    with_repository(id, |repository| repository.download(file))
}

/// Runs `work` on the repository that `id` names. If the cache lacks what `work` needs and the hub has since dropped
/// the cached commit, `work` runs once more, on the revision's present commit.
pub fn with_repository<T, E: From<Error> + Display>(
    id: &str,
    work: impl Fn(&Repository) -> std::result::Result<T, E>,
) -> std::result::Result<T, E> {
    Repository::open(Environment::of_process(), id)?.run(work)
}

/// The folder `HF_ASSETS_CACHE`, which Hugging Face sets aside for the files of other programs.
pub(crate) fn assets() -> PathBuf {
    Environment::of_process().assets
}
