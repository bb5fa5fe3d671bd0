//! The library's one error.

use std::fmt::{self, Display};

/// The result of anything in the library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something did not start, or did not end. Its text is a whole message.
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

    /// Whether it came before any work, for the config or an input.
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

/// In place of `From`, whose impls would be public.
pub(super) trait Public<T> {
    fn public(self) -> Result<T>;
}

impl<T, E: Into<crate::Error>> Public<T> for Result<T, E> {
    fn public(self) -> Result<T> {
        self.map_err(|error| Error(error.into()))
    }
}
