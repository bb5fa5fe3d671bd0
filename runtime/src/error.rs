//! Errors. A refusal is about bad input and comes before any work; a failure is anything else.

use std::any::Any;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

use primus_rt_collectives as collectives;
use primus_rt_kernels as kernels;
use primus_rt_model as model;
use serde::{Deserialize, Serialize};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run did not start, or did not end.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    message: String,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    Refused,
    OutOfMemory,
    /// A file system has no room, or a quota is used up.
    NoSpace,
    /// Any other error in reading or writing a file.
    Io,
    Failed,
}

impl Error {
    /// Whether the run was refused before any work, for its config or its input files.
    pub fn is_refusal(&self) -> bool {
        self.kind == Kind::Refused
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        self.kind == Kind::OutOfMemory
    }

    /// Whether it is an error of the file system, which may pass.
    pub(crate) fn is_io(&self) -> bool {
        matches!(self.kind, Kind::Io | Kind::NoSpace)
    }

    pub(crate) fn is_no_space(&self) -> bool {
        self.kind == Kind::NoSpace
    }

    /// An error of the file system, from a message that names the file.
    pub(crate) fn io(message: impl Display) -> Self {
        Self { message: message.to_string(), kind: Kind::Io }
    }

    /// The same kind of error, as the cause of what `context` says.
    pub(crate) fn causing(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    pub(crate) fn on_rank(self, rank: usize) -> Self {
        self.causing(format!("rank {rank}"))
    }

    /// Puts `key` before the message of a refusal, to name the setting that it is about.
    pub fn about(self, key: &str) -> Self {
        if self.is_refusal() { Self::refused(format!("{key}: {self}")) } else { self }
    }

    /// An error in the config or an input file, found before any work.
    pub fn refused(message: impl Display) -> Self {
        Self::new(message, true)
    }

    /// An error during the work.
    pub fn failed(message: impl Display) -> Self {
        Self::new(message, false)
    }

    pub(crate) fn no_thread(cause: io::Error) -> Self {
        Self::failed(format!("cannot start a thread: {cause}; raise `ulimit -u`"))
    }

    fn new(message: impl Display, is_refusal: bool) -> Self {
        Self { message: message.to_string(), kind: if is_refusal { Kind::Refused } else { Kind::Failed } }
    }
}

impl From<kernels::Error> for Error {
    fn from(error: kernels::Error) -> Self {
        match error {
            kernels::Error::OutOfMemory { .. } | kernels::Error::OutOfHostMemory(_) => {
                Self { message: error.to_string(), kind: Kind::OutOfMemory }
            }
            kernels::Error::MissingLibrary { .. } | kernels::Error::Unavailable(_) => Self::refused(error),
            _ => Self::failed(error),
        }
    }
}

impl From<collectives::Error> for Error {
    fn from(error: collectives::Error) -> Self {
        match error {
            collectives::Error::Kernels(error) => error.into(),
            _ => Self::new(&error, error.is_refusal()),
        }
    }
}

impl From<model::Error> for Error {
    fn from(error: model::Error) -> Self {
        match error {
            model::Error::Kernel(error) => error.into(),
            model::Error::Collective(error) => error.into(),
            _ => Self::new(&error, error.is_refusal()),
        }
    }
}

impl From<model::api::Error> for Error {
    fn from(error: model::api::Error) -> Self {
        model::api::bridge::cause(error).into()
    }
}

impl From<primus_rt_data::Error> for Error {
    fn from(error: primus_rt_data::Error) -> Self {
        Self::new(&error, error.is_refusal())
    }
}

/// Turns an error of the file system into one that names the file.
pub trait OnFile<T> {
    /// Says that `path` could not be read.
    fn reading(self, path: &Path) -> Result<T>;
    /// Says that `path` could not be written.
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T, E: Display + 'static> OnFile<T> for Result<T, E> {
    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::io(format!("cannot read {}: {cause}", path.display())))
    }

    fn writing(self, path: &Path) -> Result<T> {
        let way_out = "check the free space and permissions there";
        self.map_err(|cause| {
            let kind = match (&cause as &dyn Any).downcast_ref().map(io::Error::kind) {
                Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => Kind::NoSpace,
                _ => Kind::Io,
            };
            Error { message: format!("cannot write {}: {cause}; {way_out}", path.display()), kind }
        })
    }
}
