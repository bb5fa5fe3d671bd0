//! What can go wrong in a collective, and how a rank's failure is told to the job.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use serde::{Deserialize, Serialize};

/// This crate's result.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error in forming a job or in a collective.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The job cannot run as it was launched. The message gives the way out.
    #[error("{0}")]
    Refused(String),
    /// A tensor does not suit the collective that it was given to.
    #[error("{0}")]
    Misuse(String),
    /// A library, the network or the file system failed.
    #[error("{0}")]
    Transport(String),
    /// Another rank has ended, so the collective cannot complete. That rank reports the cause.
    #[error("another rank ended while this one was waiting for it")]
    Aborted,
    /// The device failed.
    #[error(transparent)]
    Kernels(#[from] primus_rt_kernels::Error),
}

impl Error {
    /// Whether the job was refused before any work.
    pub fn is_refusal(&self) -> bool {
        use primus_rt_kernels::Error::{MissingLibrary, Unavailable};
        matches!(self, Self::Refused(_) | Self::Kernels(MissingLibrary { .. } | Unavailable(_)))
    }
}

/// Why a rank, or a whole job, failed. It can cross processes, and `?` makes one of any error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    message: String,
    refused: bool,
    /// The rank that failed. Absent until the job has heard from its ranks, and also if all failed in the same way.
    rank: Option<usize>,
}

impl Failure {
    /// The most bytes in a failure's message, which is sent to every rank.
    const MAX_BYTES: usize = 1 << 16;

    /// A failure with this message; `refused` says that it came before any work.
    pub fn new(message: impl fmt::Display, refused: bool) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(Self::MAX_BYTES));
        Self { message, refused, rank: None }
    }

    /// Whether the failure came before any work.
    pub fn is_refusal(&self) -> bool {
        self.refused
    }

    pub(crate) fn on(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The root cause to report for a job of `size` ranks: the first failure that is not the effect of another. It
    /// names its rank unless all ranks share it.
    pub(crate) fn of_job(failures: &[(usize, Self)], size: usize) -> Option<Self> {
        let effect = Error::Aborted.to_string();
        let (rank, first) = failures.iter().min_by_key(|(_, failure)| failure.message.contains(&effect))?;
        let shared = failures.len() == size && failures.iter().all(|(_, other)| other == first);
        Some(if shared { first.clone() } else { first.clone().on(*rank) })
    }

    /// Runs a rank's work, with a panic as its failure.
    pub(crate) fn catch<T>(work: impl FnOnce() -> Result<T, Self>) -> Result<T, Self> {
        panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(Self::new(format!("panicked: {}", message.unwrap_or("no message")), false))
        })
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(error, false)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank {
            Some(rank) => write!(f, "rank {rank}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}
