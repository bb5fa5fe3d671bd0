//! Turns each crate's errors into a [`Failure`] that still tells a refusal from the rest.

use std::fmt::Display;

use primus_rt_collectives::Failure;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// The process's exit status.
#[derive(Clone, Copy)]
pub(crate) enum Exit {
    Done = 0,
    Failed = 1,
    Refused = 2,
}

impl Exit {
    pub fn of(failure: &Failure) -> Self {
        if failure.is_refusal() { Self::Refused } else { Self::Failed }
    }

    /// Logs `failure`, and returns its status.
    pub fn report(failure: &Failure) -> Self {
        tracing::error!("{failure}");
        Self::of(failure)
    }
}

/// A failure before any work: exit status 2.
pub(crate) fn refusal(message: impl Display) -> Failure {
    Failure::new(message, true)
}

/// A result whose error knows whether it is a refusal. A plain `?` would forget that.
pub(crate) trait Classified<T> {
    fn classified(self) -> Result<T>;
}

macro_rules! classify {
    ($($error:ty),*) => {$(
        impl<T> Classified<T> for std::result::Result<T, $error> {
            fn classified(self) -> Result<T> {
                self.map_err(|error| Failure::new(&error, error.is_refusal()))
            }
        }
    )*};
}

classify!(primus_rt_collectives::Error, primus_rt_data::Error, primus_rt_runtime::Error);

impl<T> Classified<T> for primus_rt_kernels::Result<T> {
    fn classified(self) -> Result<T> {
        self.map_err(primus_rt_runtime::Error::from).classified()
    }
}
