//! A note in the kernel cache that some GPU, libraries and build have passed their checks together.

use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_128;

use super::{Gpu, cache};

/// The place of one such note. A cache that cannot be read or written costs only time.
pub struct SelfCheckStamp(Option<PathBuf>);

impl SelfCheckStamp {
    /// For this GPU's kind, its libraries, the running program and whatever else `more` describes.
    pub fn new(gpu: &Gpu, more: &str) -> Self {
        let path = || {
            let build = xxh3_128(&std::fs::read("/proc/self/exe").ok()?);
            let (architecture, libraries) = (gpu.architecture(), gpu.vendor().libraries());
            let key = xxh3_128(format!("{architecture} {} {libraries:?} {build} {more}", gpu.name()).as_bytes());
            Some(cache::folder()?.join(format!("passed-{architecture}-{key:032x}")))
        };
        Self(path())
    }

    /// Whether the note is there.
    pub fn exists(&self) -> bool {
        self.0.as_ref().is_some_and(|path| path.exists())
    }

    /// Leaves the note. The checks have made its folder, by compiling.
    pub fn write(&self) {
        if let Some(Err(error)) = self.0.as_ref().map(std::fs::File::create) {
            tracing::debug!("{:?} was not written: {error}", self.0);
        }
    }
}
