//! Decisions that all ranks must share. They block the host, so they are for use between steps.

use primus_rt_collectives::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;

/// Collectives that give all ranks of a group the same outcome, so that no rank goes on while another has failed.
pub trait Consensus {
    /// Whether this is the group's rank 0, which writes the files that a job writes once.
    fn is_rank_0(&self) -> bool;

    /// Returns this rank's value if every rank succeeded, or else the first failed rank's error on all ranks. The error
    /// names that rank, unless all ranks had the same one.
    ///
    /// Making `result` must take no collective, which a rank that failed early would leave out.
    fn agree<T>(&self, result: Result<T>) -> Result<T>;

    /// As [`agree`](Self::agree), but the error names no rank. It is for input that the ranks divide among them.
    fn agree_on_input<T>(&self, result: Result<T>) -> Result<T>;

    /// Does `work` on rank 0 alone, and gives its result to every rank.
    fn on_rank_0<T: Serialize + DeserializeOwned>(&self, work: impl FnOnce() -> Result<T>) -> Result<T>;
}

impl Consensus for Group {
    fn is_rank_0(&self) -> bool {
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

    fn on_rank_0<T: Serialize + DeserializeOwned>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let results = self.all_gather_values(&self.is_rank_0().then(work))?;
        results.into_iter().flatten().next().expect("a group has a rank 0")
    }
}
