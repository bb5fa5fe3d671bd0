//! The crate's error type.

use std::io;
use std::path::Path;

/// The result of everything in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, as one message that names the key or file, the value and the way out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option or an input file is wrong.
    #[error("{0}")]
    Refused(String),
    /// Any other failure, such as a full disk.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// Whether the fault lies in the options or the input files.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused(_))
    }

    pub(crate) fn reading(path: &Path, cause: impl std::fmt::Display) -> Self {
        refused!("cannot read {}: {cause}; check the path, and that the file is whole", path.display())
    }

    pub(crate) fn writing(path: &Path, cause: io::Error) -> Self {
        Self::Failed(format!("cannot write {}: {cause}; check the free space and permissions there", path.display()))
    }
}

macro_rules! refused {
    ($($message:tt)*) => { $crate::Error::Refused(format!($($message)*)) };
}
pub(crate) use refused;
