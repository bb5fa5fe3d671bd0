//! Asynchronous collectives on the tape, which overlap communication with computation in both passes.
//!
//! ```text
//! forward:    start ──── other ops ────▶ wait
//! backward:   wait ◀── their backward ── start the transpose
//! ```

use std::cell::Cell;
use std::rc::Rc;

use primus_rt_kernels::Tensor;

use super::tape::Tape;
use super::var::{GradWriter, Var};
use crate::error::{Error, Result};

/// Waits for a collective, and returns its output.
pub(crate) type WaitForOutput = Box<dyn FnOnce() -> Result<Tensor>>;

/// Waits for a collective's transpose, and writes its result as the gradient of the collective's input.
pub(crate) type WaitForGradient = Box<dyn FnOnce(GradWriter) -> Result<()>>;

/// Starts a collective's transpose from its output's gradient.
type StartBackward = Box<dyn FnOnce(&Tensor) -> Result<()>>;

/// A linear exchange between ranks, such as an all-to-all. Its backward is its transpose.
pub(crate) trait Collective: 'static {
    /// Starts the exchange of the input `x`.
    fn start(&self, x: &Tensor) -> Result<WaitForOutput>;

    /// Starts the transposed exchange of the output's gradient `dy`.
    fn start_transpose(&self, dy: &Tensor) -> Result<WaitForGradient>;
}

/// The output of a collective that may still be running. Only [`Tape::wait`] can read it.
#[must_use = "wait for the collective to get its output"]
pub(crate) struct PendingVar {
    output: WaitForOutput,
    start_backward: StartBackward,
}

impl Tape<'_> {
    /// Starts `collective` on `x`. The ops between here and [`Self::wait`] overlap it, and their backward overlaps its
    /// transpose.
    pub fn start(&mut self, x: Var, collective: impl Collective) -> Result<PendingVar> {
        let output = collective.start(&x.value)?;
        let dx = x.gradient;
        let transpose = Rc::new(Cell::new(None::<WaitForGradient>));
        let started = Rc::clone(&transpose);
        self.record_step(move |_| match started.take() {
            Some(wait) => wait(dx),
            None => Err(Error::Misuse("a collective was started and never waited for".into())),
        });
        let start_backward = Box::new(move |dy: &Tensor| {
            transpose.set(Some(collective.start_transpose(dy)?));
            Ok(())
        });
        Ok(PendingVar { output, start_backward })
    }

    /// Makes later work on the device follow the collective, and returns its output.
    pub fn wait(&mut self, pending: PendingVar) -> Result<Var> {
        let PendingVar { output, start_backward } = pending;
        Ok(self.record(output()?, move |_, dy| start_backward(&dy)))
    }
}
