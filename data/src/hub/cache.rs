//! One repository's folder in the cache, in the layout of `huggingface_hub`.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_128;

use crate::{Error, Result, files};

/// The names of all files of one commit.
pub(super) type Listing = BTreeSet<String>;

pub(super) struct RepositoryCache(PathBuf);

impl RepositoryCache {
    /// The folder of the repository `name`, which is `OWNER/NAME` with no revision.
    pub fn new(cache: &Path, name: &str) -> Self {
        Self(cache.join(format!("models--{}", name.replace('/', "--"))))
    }

    /// The commit that a branch or tag was at when it was first downloaded. A commit stands for itself.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let pinned = fs::read_to_string(self.reference(revision)).unwrap_or_else(|_| revision.into());
        Some(pinned.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn pin(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit { Ok(()) } else { store(&self.reference(revision), commit) }
    }

    /// The folder of a commit's files.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    /// The path of a file's partial download.
    pub fn partial(&self, commit: &str, file: &str) -> PathBuf {
        self.0.join(format!("blobs/{:032x}.incomplete", xxh3_128(format!("{commit}/{file}").as_bytes())))
    }

    pub fn is_marked_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    pub fn mark_absent(&self, commit: &str, file: &str) -> Result<()> {
        store(&self.absence(commit, file), "")
    }

    pub fn listing(&self, commit: &str) -> Option<Listing> {
        serde_json::from_slice(&fs::read(self.listing_file(commit)).ok()?).ok()
    }

    pub fn keep_listing(&self, commit: &str, listing: &Listing) -> Result<()> {
        store(&self.listing_file(commit), &serde_json::json!(listing).to_string())
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.0.join("refs").join(revision)
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.0.join(".no_exist").join(commit).join(file)
    }

    /// The path of a commit's listing: the one file in the cache that only primus-rt writes.
    fn listing_file(&self, commit: &str) -> PathBuf {
        self.0.join(format!(".primus-rt/{commit}.json"))
    }
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.chars().all(|digit| digit.is_ascii_hexdigit())
}

/// Publishes a small file by rename, so that ranks can race.
fn store(path: &Path, contents: &str) -> Result<()> {
    let mut draft = files::draft(path)?;
    let written = draft.write_all(contents.as_bytes()).and_then(|()| draft.as_file().sync_all());
    written.and_then(|()| Ok(draft.persist(path).map(drop)?)).map_err(|cause| Error::writing(path, cause))
}
