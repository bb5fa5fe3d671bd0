//! Small helpers for reading and writing files.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use tempfile::NamedTempFile;

use crate::{Error, Result};

/// The device and inode number, which are the same under every name of a file or folder.
pub(crate) fn identity(path: &Path) -> Option<[u64; 2]> {
    fs::metadata(path).ok().map(|file| [file.dev(), file.ino()])
}

pub(crate) fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A hidden file to be renamed to `path`, in a folder that this creates. It is removed when dropped.
pub(crate) fn draft(path: &Path) -> Result<NamedTempFile> {
    let folder = folder_of(path);
    let mut builder = tempfile::Builder::new();
    // The umask decides who may read it, as for any other file.
    builder.prefix(".primus-rt-").suffix(".partial").permissions(Permissions::from_mode(0o666));
    fs::create_dir_all(folder).and_then(|()| builder.tempfile_in(folder)).map_err(|cause| Error::writing(path, cause))
}

/// Up to `limit` bytes of a text file, as UTF-8 with no byte order mark.
pub(crate) fn read_start(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    decode(File::open(path)?).take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Drops a byte order mark, and turns UTF-16 that has one into UTF-8. Other bytes pass unchanged.
pub(crate) fn decode(bytes: impl Read) -> impl BufRead {
    BufReader::with_capacity(1 << 16, DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes))
}
