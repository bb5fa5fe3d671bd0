//! GPU source, embedded in the binary and specialized by constants.

use std::hash::{Hash, Hasher};

/// A file of CUDA C++.
#[derive(Debug)]
pub(crate) struct Source {
    pub name: &'static str,
    pub text: &'static str,
    /// The headers that the file includes, beyond those that every kernel has.
    pub headers: &'static [Source],
}

/// The [`Source`] in a file beside the calling one, and its own headers. The file's name must be unique.
macro_rules! source {
    ($name:literal $(, $header:expr)*) => {
        $crate::device::gpu::Source { name: $name, text: include_str!($name), headers: &[$($header),*] }
    };
}
pub(crate) use source;

macro_rules! common {
    ($name:literal) => {
        Source { name: $name, text: include_str!(concat!("include/", $name)), headers: &[] }
    };
}

const COMMON_HEADERS: &[Source] = &[
    common!("nvidia_instructions.cuh"),
    common!("amd_instructions.cuh"),
    common!("common.cuh"),
    common!("nvidia_tile.cuh"),
    common!("amd_tile.cuh"),
    common!("tile.cuh"),
    common!("hopper_instructions.cuh"),
    common!("hopper_warpgroup.cuh"),
    #[cfg(test)]
    common!("emulated_waves.cuh"),
];

/// A source with values for its preprocessor constants: the unit that is compiled and cached.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    pub source: &'static Source,
    pub defines: Vec<(&'static str, usize)>,
}

impl Program {
    pub fn new(source: &'static Source, defines: &[(&'static str, usize)]) -> Self {
        Self { source, defines: defines.to_vec() }
    }

    pub fn headers(&self) -> impl Iterator<Item = &'static Source> {
        COMMON_HEADERS.iter().chain(self.source.headers)
    }

    fn key(&self) -> (&str, &[(&'static str, usize)]) {
        (self.source.name, &self.defines)
    }
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Program {}

impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.source.name)?;
        self.defines.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}
