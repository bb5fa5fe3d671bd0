//! Compiled kernels on disk, so that only a host's first run waits for the compiler.

use std::io::Write;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::Program;
use crate::Result;

/// A folder of compiled kernels. Each file is named by a hash of its source, options and compiler, and ends in a
/// checksum.
pub(super) struct Cache {
    folder: Option<PathBuf>,
    compiler: String,
}

/// The folder of the user's kernel cache, unless no environment variable says where that is.
pub(super) fn folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    Some(variable("PRIMUS_RT_CACHE").or_else(|| Some(caches?.join("primus-rt")))?.join("kernels"))
}

impl Cache {
    pub fn for_user(compiler: String) -> Self {
        Self { folder: folder(), compiler }
    }

    /// The program's binary. A cache that cannot be read or written costs only time.
    pub fn get_or_compile(&self, program: &Program, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let Some(folder) = &self.folder else { return compile() };
        let path = folder.join(self.file_name(program));
        if let Some(binary) = read(&path) {
            return Ok(binary);
        }
        let binary = compile()?;
        if let Err(error) = publish(folder, &path, &binary) {
            tracing::debug!("{} was not cached: {error}", path.display());
        }
        Ok(binary)
    }

    fn file_name(&self, program: &Program) -> String {
        let mut hash = Xxh3::new();
        let compiler = self.compiler.as_str();
        let options = program.to_string();
        let texts = program.headers().map(|header| header.text);
        for part in [compiler, &options, program.source.text].into_iter().chain(texts.map(|text| text as &str)) {
            hash.update(part.as_bytes());
            hash.update(&[0]);
        }
        format!("{}-{:032x}", program.source.name, hash.digest128())
    }
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (binary, checksum) = bytes.split_last_chunk()?;
    (xxh3_128(binary) == u128::from_le_bytes(*checksum)).then(|| binary.to_vec())
}

/// Writes a binary under a temporary name and renames it, so that ranks may race.
fn publish(folder: &Path, path: &Path, binary: &[u8]) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(binary)?;
    file.write_all(&xxh3_128(binary).to_le_bytes())?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::gpu::Source;

    #[test]
    fn a_binary_is_reused_only_if_it_is_whole_and_nothing_has_changed() {
        const OLD: Source = Source { name: "a.cu", text: "old", headers: &[] };
        const NEW: Source = Source { name: "a.cu", text: "new", headers: &[] };
        let folder = tempfile::tempdir().unwrap();
        let get = |compiler: &str, program: &Program, fresh: u8| {
            let cache = Cache { folder: Some(folder.path().into()), compiler: compiler.into() };
            cache.get_or_compile(program, || Ok(vec![fresh; 100])).unwrap()[0]
        };
        let program = Program::new(&OLD, &[("WIDTH", 16)]);
        assert_eq!(get("one", &program, 1), 1);
        assert_eq!(get("one", &program, 2), 1);
        assert_eq!(get("two", &program, 3), 3);
        assert_eq!(get("one", &Program::new(&OLD, &[("WIDTH", 32)]), 4), 4);
        assert_eq!(get("one", &Program::new(&NEW, &[("WIDTH", 16)]), 5), 5);
        for file in std::fs::read_dir(folder.path()).unwrap() {
            std::fs::File::options().write(true).open(file.unwrap().path()).unwrap().set_len(50).unwrap();
        }
        assert_eq!(get("one", &program, 6), 6);
    }
}
