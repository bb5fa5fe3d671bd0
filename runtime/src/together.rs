//! Decisions that all ranks must share. These block the host, so they are for use between steps.

use primus_rt_collectives::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;

pub(crate) trait Together {
    /// Rank 0, which writes what a job writes once.
    fn is_lead(&self) -> bool;

    /// This rank's value if every rank succeeded, or else the first rank's error, on all of them. It names that rank,
    /// unless all had the same.
    ///
    /// Making `result` must take no collective, which a rank that failed early would leave out.
    fn agree<T>(&self, result: Result<T>) -> Result<T>;

    /// As [`agree`](Self::agree), for input that the ranks divide: its fault is the same whichever rank finds it.
    fn agree_on_input<T>(&self, result: Result<T>) -> Result<T>;

    /// Does `work` on the lead alone, and gives its result to every rank.
    fn on_lead<T: Serialize + DeserializeOwned>(&self, work: impl FnOnce() -> Result<T>) -> Result<T>;
}

impl Together for Group {
    fn is_lead(&self) -> bool {
        self.rank() == 0
    }

    fn agree<T>(&self, result: Result<T>) -> Result<T> {
        let errors = self.all_gather_values(&result.as_ref().err().cloned())?;
        match errors.iter().enumerate().find_map(|(rank, error)| Some((rank, error.clone()?))) {
            Some((_, error)) if errors.iter().all(|other| other.as_ref() == Some(&error)) => Err(error),
            Some((rank, error)) => Err(error.on_rank(rank)),
            None => result,
        }
    }

    fn agree_on_input<T>(&self, result: Result<T>) -> Result<T> {
        let errors = self.all_gather_values(&result.as_ref().err().cloned())?;
        errors.into_iter().flatten().next().map_or(result, Err)
    }

    fn on_lead<T: Serialize + DeserializeOwned>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let results = self.all_gather_values(&self.is_lead().then(work))?;
        results.into_iter().flatten().next().expect("a group has a rank 0")
    }
}
