//! The handle of an asynchronous collective. Its result is available only by waiting.

use std::sync::Arc;

use primus_rt_kernels::Tensor;

use crate::Result;
use crate::backend::InFlight;

/// A collective that may still be running. It holds its tensors until it is waited for; dropping it waits too.
///
/// Collectives may be waited for in any order. They may also run in any order, so one whose input is another's result
/// must start after that one's `wait`.
#[must_use = "wait for the collective before using its tensors"]
pub struct Pending<T> {
    // Declared first, so dropped first: the pool must not get the memory back before the streams are ordered.
    in_flight: WaitOnDrop,
    value: T,
    _sources: Vec<Tensor>,
}

impl<T> Pending<T> {
    pub(super) fn new(in_flight: Option<Arc<dyn InFlight>>, value: T) -> Self {
        Self { in_flight: WaitOnDrop(in_flight), value, _sources: Vec::new() }
    }

    /// Also keeps `sources` alive, the tensors that the collective only reads.
    pub(super) fn reading(self, sources: Vec<Tensor>) -> Self {
        Self { _sources: sources, ..self }
    }

    /// Makes later work on the device follow the collective. On a GPU the host does not block.
    pub fn wait(mut self) -> Result<T> {
        self.in_flight.wait()?;
        Ok(self.value)
    }
}

struct WaitOnDrop(Option<Arc<dyn InFlight>>);

impl WaitOnDrop {
    fn wait(&mut self) -> Result<()> {
        self.0.take().map_or(Ok(()), |in_flight| in_flight.wait())
    }
}

impl Drop for WaitOnDrop {
    fn drop(&mut self) {
        // Only a broken device fails here, and its next call says so.
        let _ = self.wait();
    }
}
