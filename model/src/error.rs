//! The errors of this crate.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from describing, loading or running a model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Sizes or options that no model can have.
    #[error("{}", lines(.0))]
    Invalid(Vec<Fault>),
    /// A model's file is missing, damaged or asks for something that is not implemented.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with the file, and the way out.
        problem: String,
    },
    /// The calling code broke this crate's contract.
    #[error("internal error: {0}")]
    Misuse(String),
    /// The error of a program that is built on the library: its own code has failed, or has misused the API.
    #[error("{message}")]
    Program {
        /// The whole message.
        message: String,
        /// Whether the config or an input is at fault.
        is_refusal: bool,
    },
    /// A device or an op failed.
    #[error(transparent)]
    Kernel(#[from] primus_rt_kernels::Error),
    /// A collective failed.
    #[error(transparent)]
    Collective(#[from] primus_rt_collectives::Error),
}

impl Error {
    /// Whether the user's input is at fault, as opposed to a failure while running.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Invalid(_) | Self::File { .. } | Self::Program { is_refusal: true, .. })
            || matches!(self, Self::Collective(error) if error.is_refusal())
    }

    pub(crate) fn refused(message: impl Display) -> Self {
        Self::Program { message: message.to_string(), is_refusal: true }
    }

    pub(crate) fn failed(message: impl Display) -> Self {
        Self::Program { message: message.to_string(), is_refusal: false }
    }

    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}

/// One key with a value that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// The key as the user wrote it, such as `model.gdn.key_dim`.
    pub key: String,
    /// The key's value.
    pub value: String,
    /// Why the value cannot be used, and what to use instead.
    pub problem: String,
}

impl Fault {
    pub(crate) fn new(key: impl Display, value: impl Display, problem: impl Display) -> Self {
        Self { key: key.to_string(), value: value.to_string(), problem: problem.to_string() }
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {}: {}", self.key, self.value, self.problem)
    }
}

fn lines(faults: &[Fault]) -> String {
    faults.iter().map(Fault::to_string).collect::<Vec<_>>().join("\n")
}
