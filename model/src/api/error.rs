//! The library's error type.

use std::fmt::{self, Display};

/// The result of anything in the library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of the library. Its text is a complete message for the user.
#[derive(Debug)]
pub struct Error(pub(crate) crate::Error);

impl Error {
    /// The config or an input cannot be used: exit status 2. Name the key, its value and the way out.
    pub fn refused(message: impl Display) -> Self {
        Self(crate::Error::refused(message))
    }

    /// Any other failure: exit status 1.
    pub fn failed(message: impl Display) -> Self {
        Self(crate::Error::failed(message))
    }

    /// Whether the config or an input was refused before any work was done.
    pub fn is_refusal(&self) -> bool {
        self.0.is_refusal()
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {}

/// Converts an internal error to the public one. An impl of `From` would itself be public.
pub(super) trait Public<T> {
    fn public(self) -> Result<T>;
}

impl<T, E: Into<crate::Error>> Public<T> for Result<T, E> {
    fn public(self) -> Result<T> {
        self.map_err(|error| Error(error.into()))
    }
}
