//! One commit of a repository: which files it has, and getting them from the cache or the hub.

use std::fmt::Display;
use std::io::BufReader;
use std::path::PathBuf;

use serde::Deserialize;

use super::cache::{Listing, RepositoryCache, is_commit};
use super::environment::Environment;
use super::http::{self, ATTEMPTS, Failure};
use super::id::{is_id, split_id, stays_inside};
use super::transfer::Transfer;
use crate::error::refused;
use crate::{Error, Result};

/// The number of attempts to list a commit that is cached already. It is small, since a compute node often has no
/// network.
const ATTEMPTS_WHEN_CACHED: u32 = 2;

/// One commit of a model's repository.
pub struct Repository {
    environment: Environment,
    id: String,
    cache: RepositoryCache,
    commit: String,
    /// The commit's files; `None` if the hub could not be asked, or is a mirror that lists no files.
    listing: Option<Listing>,
    access: Access,
}

/// Whether files that the cache lacks can be downloaded.
enum Access {
    Online,
    Offline,
    /// The request for the cached commit's listing failed in this way.
    Failed(Failure),
    /// The hub has lost the cached commit, as after a force push.
    CommitGone,
}

/// What the hub says of a revision.
#[derive(Deserialize)]
struct RevisionInfo {
    sha: String,
    #[serde(default)]
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Repository {
    pub(super) fn open(environment: Environment, id: &str) -> Result<Self> {
        if !is_id(id) {
            return Err(refused!("{id:?} is no hub id; write OWNER/NAME or OWNER/NAME@REVISION"));
        }
        let (name, revision) = split_id(id);
        let cache = RepositoryCache::new(&environment.cache, name);
        let cached = cache.commit_of(revision).filter(|commit| cache.snapshot(commit).is_dir());
        let mut repository = Self {
            access: if environment.offline { Access::Offline } else { Access::Online },
            listing: cached.as_ref().and_then(|commit| cache.listing(commit)),
            commit: cached.unwrap_or_default(),
            id: id.into(),
            environment,
            cache,
        };
        match (repository.commit.is_empty(), repository.environment.offline) {
            (true, true) => {
                return Err(refused!(
                    "there is no file or folder {id}, and it is not cached in {}; check the spelling, or unset \
                     HF_HUB_OFFLINE to download it",
                    repository.environment.cache.display()
                ));
            }
            (true, false) => repository.pin_present_commit()?,
            (false, false) if repository.listing.is_none() => repository.list_cached_commit(),
            (false, _) => {}
        }
        Ok(repository)
    }

    /// See [`with_repository`](super::with_repository).
    pub(super) fn run<T, E: From<Error> + Display>(
        mut self,
        work: impl Fn(&Self) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        let result = work(&self);
        if result.is_err() && self.has_lost_its_commit() {
            tracing::warn!("the hub has dropped commit {} of {}, so its present one is used", self.commit, self.id);
            self.pin_present_commit()?;
            return work(&self);
        }
        let cause = match &self.access {
            Access::Offline if self.listing.is_none() => "HF_HUB_OFFLINE is set".into(),
            Access::Failed(failure) => format!("{} cannot be asked: {failure}", self.environment.endpoint),
            _ => return result,
        };
        result.map_err(|error| refused!("{error} (only the cache was searched, since {cause})").into())
    }

    /// The folder in which the downloaded files lie, under their names in the repository.
    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// Whether a file that is not cached is taken to be absent, for want of a way to ask the hub.
    pub fn is_cache_only(&self) -> bool {
        self.listing.is_none() && !matches!(self.access, Access::Online)
    }

    /// The names of the repository's files, if they are known.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.listing.iter().flatten().map(String::as_str)
    }

    /// The path of one file, or `None` if the repository has no such file.
    pub fn download(&self, file: &str) -> Result<Option<PathBuf>> {
        let Self { environment, id, cache, commit, .. } = self;
        if !stays_inside(file) {
            return Err(refused!("{file:?} of {id} names no file on the hub; check the repository's index"));
        }
        let destination = self.folder().join(file);
        if destination.exists() {
            return Ok(Some(destination));
        }
        let is_absent = match &self.listing {
            Some(listing) => !listing.contains(file),
            None => self.is_cache_only() || cache.is_marked_absent(commit, file),
        };
        if is_absent {
            return Ok(None);
        }
        if environment.offline {
            let cache = environment.cache.display();
            return Err(refused!("{file} of {id} is not cached in {cache}; unset HF_HUB_OFFLINE to download it"));
        }

        tracing::info!("downloading {file} of {id}");
        let escaped = file.split('/').map(http::escape).collect::<Vec<_>>().join("/");
        let route = &format!("{}/resolve/{commit}/{escaped}", split_id(id).0);
        let partial = &cache.partial(commit, file);
        let is_listed = self.listing.is_some();
        match (Transfer { environment, route, is_listed, partial, destination: &destination }).run() {
            Ok(()) => Ok(Some(destination)),
            // A 404 without the hub's code may be a proxy's passing fault, so it is not remembered.
            Err(Failure::NotFound { code: None }) => Ok(None),
            Err(Failure::NotFound { code: Some(code) }) if code == "EntryNotFound" => {
                cache.mark_absent(commit, file).map(|()| None)
            }
            Err(Failure::Local(error)) => Err(error),
            Err(failure @ Failure::Denied(_)) => Err(refused!(
                "the hub answers {failure} for {file} of {id}; accept the repository's terms there, and set HF_TOKEN"
            )),
            Err(failure) => Err(refused!(
                "cannot download {file} of {id} from {}: {failure}; check the network and try again, which resumes it",
                environment.endpoint
            )),
        }
    }

    fn pin_present_commit(&mut self) -> Result<()> {
        let revision = split_id(&self.id).1;
        let info = self.revision_info(revision, ATTEMPTS).map_err(|failure| self.unavailable(&failure))?;
        if is_commit(revision) && !info.sha.eq_ignore_ascii_case(revision) {
            return Err(self.unavailable(&Failure::Permanent(format!("it offers commit {}", info.sha))));
        }
        self.cache.pin(revision, &info.sha)?;
        self.adopt(info);
        Ok(())
    }

    /// Asks for the listing of a commit that another program has cached, perhaps only in part.
    fn list_cached_commit(&mut self) {
        match self.revision_info(&self.commit, ATTEMPTS_WHEN_CACHED) {
            Ok(info) if info.sha == self.commit => self.adopt(info),
            Err(failure) if !failure.is_unknown_revision() => {
                tracing::warn!("{}: {failure}; using the cached files of {}", self.environment.endpoint, self.id);
                self.access = Access::Failed(failure);
            }
            _ => self.access = Access::CommitGone,
        }
    }

    fn has_lost_its_commit(&self) -> bool {
        match self.access {
            Access::Online => self
                .revision_info(&self.commit, 1)
                .map_or_else(|failure| failure.is_unknown_revision(), |info| info.sha != self.commit),
            Access::CommitGone => true,
            Access::Offline | Access::Failed(_) => false,
        }
    }

    fn adopt(&mut self, info: RevisionInfo) {
        let listing: Listing = info.siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        self.listing = Some(listing).filter(|listing| !listing.is_empty());
        self.commit = info.sha;
        self.access = Access::Online;
        if let Some(listing) = &self.listing {
            // A cache that is shared read-only still serves the files that it has.
            let _ = self.cache.keep_listing(&self.commit, listing);
        }
    }

    fn revision_info(&self, revision: &str, attempts: u32) -> std::result::Result<RevisionInfo, Failure> {
        let route = format!("api/models/{}/revision/{}", split_id(&self.id).0, http::escape(revision));
        let attempt = || {
            let reply = http::get(&self.environment, &route, 0, self.environment.metadata_timeout)?;
            let body = BufReader::new(reply.response.into_body().into_reader());
            let info = serde_json::from_reader(body).ok().filter(|info: &RevisionInfo| is_commit(&info.sha));
            info.ok_or_else(|| Failure::transient("its answer names no commit"))
        };
        http::retry(&self.environment, attempts, || 0, attempt)
    }

    fn unavailable(&self, failure: &Failure) -> Error {
        let id = &self.id;
        let (name, revision) = split_id(id);
        // A repository without an owner is public, so such a name is most likely a mistyped folder.
        let or_token = if name.contains('/') { ", or set HF_TOKEN if it is a private or gated repository" } else { "" };
        match failure {
            _ if failure.is_unknown_revision() => {
                refused!("{name} has no branch, tag or commit {revision:?} on the hub; name one as {name}@REVISION")
            }
            Failure::NotFound { .. } | Failure::Denied(_) => refused!(
                "there is no file or folder {id}, and the hub answers {failure} for it; check the spelling{or_token}"
            ),
            _ => refused!(
                "there is no file or folder {id}, and it cannot be fetched from {}: {failure}; check the spelling, or \
                 download it where there is a network",
                self.environment.endpoint
            ),
        }
    }
}
