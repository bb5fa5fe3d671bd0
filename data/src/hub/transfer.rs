//! Downloads one file: resumes it after an interruption, and checks its size and hash before renaming it into place.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use ureq::http::HeaderMap;

use super::environment::Environment;
use super::http::{self, ATTEMPTS, Failure, Reply, header};
use crate::{Error, files};

const BUFFER_BYTES: usize = 1 << 20;

/// One file to download.
pub(super) struct Transfer<'a> {
    pub environment: &'a Environment,
    pub route: &'a str,
    /// Whether the repository's listing has the file, so that a 404 is a transient error.
    pub is_listed: bool,
    /// The path of the partial download. It stays after a failure, for a later process to resume from.
    pub partial: &'a Path,
    pub destination: &'a Path,
}

impl Transfer<'_> {
    pub fn run(&self) -> Result<(), Failure> {
        for path in [self.partial, self.destination] {
            fs::create_dir_all(files::folder_of(path)).map_err(|cause| self.unwritable(cause))?;
        }
        // Ranks take turns, so only the first one downloads.
        let shared = File::options().read(true).write(true).create(true).truncate(false).open(self.partial);
        match shared.and_then(|file| file.lock().map(|()| file)) {
            Ok(_) if self.destination.exists() => Ok(()),
            Ok(file) => self.complete(&file, self.partial),
            // The partial file is another user's, or the file system has no locks.
            Err(_) => {
                let draft = files::draft(self.partial).map_err(Failure::Local)?;
                self.complete(draft.as_file(), draft.path())
            }
        }
    }

    /// Fills `file`, which is at `path`, and renames it to the destination.
    fn complete(&self, file: &File, path: &Path) -> Result<(), Failure> {
        let progress = || file.metadata().map_or(0, |metadata| metadata.len());
        http::retry(self.environment, ATTEMPTS, progress, || self.attempt(file))?;
        file.sync_all().and_then(|()| fs::rename(path, self.destination)).map_err(|cause| self.unwritable(cause))
    }

    fn attempt(&self, mut file: &File) -> Result<(), Failure> {
        let unwritable = |cause| self.unwritable(cause);
        let offset = file.seek(SeekFrom::End(0)).map_err(unwritable)?;
        let reply = http::get(self.environment, self.route, offset, self.environment.download_timeout);
        let Reply { response, hub_headers } = reply.map_err(|failure| match failure {
            Failure::NotFound { code: None } if self.is_listed => Failure::transient(failure),
            failure => failure,
        })?;
        let range = header(response.headers(), "Content-Range").and_then(parse_content_range);
        let (start, offered_size) = match (response.status().as_u16(), range) {
            (200, _) => (0, response.body().content_length()),
            (206, Some((start, size))) if start == offset => (start, size),
            _ => return Err(self.discard(file, "the server cannot resume the download")),
        };
        let stated_size = header(&hub_headers, "X-Linked-Size").and_then(|size| size.parse::<u64>().ok());
        if let Some((offered, stated)) = offered_size.zip(stated_size).filter(|(offered, stated)| offered != stated) {
            return Err(Failure::transient(format!("{offered} bytes are offered for a file of {stated}")));
        }

        file.set_len(start).and_then(|()| file.seek(SeekFrom::Start(start))).map_err(unwritable)?;
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = body.read(&mut buffer).map_err(Failure::transient)? {
            file.write_all(&buffer[..count]).map_err(unwritable)?;
        }
        let received = file.stream_position().map_err(unwritable)?;
        if let Some(size) = stated_size.or(offered_size).filter(|&size| size != received) {
            let cause = format!("{received} bytes arrived for a file of {size}");
            return Err(if received < size { Failure::transient(cause) } else { self.discard(file, &cause) });
        }
        match find_damage(file, received, stated_hash(&hub_headers)).map_err(unwritable)? {
            Some(damage) => Err(self.discard(file, damage)),
            None => Ok(()),
        }
    }

    /// Empties `file`, so that the next attempt starts at the first byte.
    fn discard(&self, file: &File, cause: &str) -> Failure {
        file.set_len(0).map_or_else(|cause| self.unwritable(cause), |()| Failure::transient(cause))
    }

    fn unwritable(&self, cause: io::Error) -> Failure {
        Failure::Local(Error::writing(self.destination, cause))
    }
}

/// The first byte and the whole size, from `bytes FIRST-LAST/SIZE`.
fn parse_content_range(text: &str) -> Option<(u64, Option<u64>)> {
    let (first, rest) = text.strip_prefix("bytes ")?.split_once('-')?;
    Some((first.parse().ok()?, rest.split_once('/')?.1.parse().ok()))
}

/// The file's SHA-256 or SHA-1 in hexadecimal. A plain `ETag` is such a hash only from a server that names the commit.
fn stated_hash(hub_headers: &HeaderMap) -> Option<&str> {
    let plain = header(hub_headers, "ETag").filter(|_| hub_headers.contains_key("X-Repo-Commit"));
    let tag = header(hub_headers, "X-Linked-Etag").or(plain)?.trim_start_matches("W/").trim_matches('"');
    Some(tag).filter(|tag| matches!(tag.len(), 40 | 64) && tag.chars().all(|digit| digit.is_ascii_hexdigit()))
}

/// Why the `size` bytes of `file` cannot be the repository's file, if they cannot.
fn find_damage(file: &File, size: u64, hash: Option<&str>) -> io::Result<Option<&'static str>> {
    let Some(hash) = hash else {
        // Some mirrors state no hash. A proxy's login page still shows by how it starts.
        let mut start = [0; 64];
        file.read_at(&mut start, 0)?;
        let start = start.trim_ascii_start().to_ascii_lowercase();
        let is_page = start.starts_with(b"<html") || start.starts_with(b"<!doctype html");
        return Ok(is_page.then_some("a web page arrived in place of the file"));
    };
    let has_hash = |algorithm, prefix: &str| digest(file, algorithm, prefix).map(|own| own.eq_ignore_ascii_case(hash));
    let is_intact = match hash.len() {
        64 => has_hash(&SHA256, "")?,
        // The hub states a small file's id as a git blob, and some mirrors the SHA-1 of its contents.
        _ => {
            has_hash(&SHA1_FOR_LEGACY_USE_ONLY, &format!("blob {size}\0"))? || has_hash(&SHA1_FOR_LEGACY_USE_ONLY, "")?
        }
    };
    Ok((!is_intact).then_some("what arrived does not have the hash that the hub states"))
}

/// The hash of `prefix` and then `file`, in hexadecimal.
fn digest(mut file: &File, algorithm: &'static Algorithm, prefix: &str) -> io::Result<String> {
    let mut context = Context::new(algorithm);
    context.update(prefix.as_bytes());
    let mut buffer = vec![0; BUFFER_BYTES];
    file.rewind()?;
    while let count @ 1.. = file.read(&mut buffer)? {
        context.update(&buffer[..count]);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
