//! A stamp file in the kernel cache, which records that a kind of GPU, its libraries and a build have passed the
//! self-check together.

use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_128;

use super::{Gpu, cache};

/// The path of one stamp file. A cache that cannot be read or written costs only time.
pub struct SelfCheckStamp(Option<PathBuf>);

impl SelfCheckStamp {
    /// The stamp for this kind of GPU, its libraries, the running binary and whatever else `more` describes.
    pub fn new(gpu: &Gpu, more: &str) -> Self {
        let path = || {
            let build = xxh3_128(&std::fs::read("/proc/self/exe").ok()?);
            let architecture = gpu.architecture();
            let libraries = gpu.vendor().libraries();
            let key = xxh3_128(format!("{architecture} {} {libraries:?} {build} {more}", gpu.name()).as_bytes());
            Some(cache::folder()?.join(format!("passed-{architecture}-{key:032x}")))
        };
        Self(path())
    }

    /// Whether the stamp has been written.
    pub fn exists(&self) -> bool {
        self.0.as_ref().is_some_and(|path| path.exists())
    }

    /// Writes the stamp. The self-check has made its folder, by compiling.
    pub fn write(&self) {
        if let Some(Err(error)) = self.0.as_ref().map(std::fs::File::create) {
            tracing::debug!("{:?} was not written: {error}", self.0);
        }
    }
}
