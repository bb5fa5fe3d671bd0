//! A V-shaped pipeline: the model goes down the ranks and up again, as in ZB-V and DualPipeV.
//!
//! The first rank has both the embedding and the head, and each rank holds one early chunk, whose activations live
//! long, and one late chunk, whose do not. So memory is even, which it is not under 1F1B.
//!
//!     cargo run --release --example v_schedule -- verify --config examples/v_schedule.toml --ranks 3
//!     cargo run --release --example v_schedule -- --config examples/v_schedule.toml --ranks 3

use std::process::ExitCode;

use primus_rt::{Action, Error, Pipeline, Program, Result, Schedule, Work};

fn main() -> ExitCode {
    Program::new().schedule("v", VShape).main()
}

pub(crate) struct VShape;

/// A rank's ticks for one micro-batch: a forward and both halves of a backward, in each of its two chunks.
const PERIOD: usize = 6;

impl Schedule for VShape {
    fn check(&self, pipeline: &Pipeline) -> Result<()> {
        if pipeline.virtual_stages > 2 {
            return Err(Error::refused("a V has two chunks on each rank; remove parallel.virtual_stages"));
        }
        hop_ticks(pipeline).map(drop)
    }

    fn placement(&self, pipeline: &Pipeline) -> Vec<usize> {
        (0..pipeline.ranks).chain((0..pipeline.ranks).rev()).collect()
    }

    /// Lays each micro-batch's way out on a clock, a period after the one before. The ticks only give the order: each
    /// action comes later than the one that makes its input, which is all that freedom from deadlock needs.
    fn actions(&self, pipeline: &Pipeline, micro_batches: usize) -> Result<Vec<Action>> {
        let chunks = 2 * pipeline.ranks;
        let hop = hop_ticks(pipeline)?;
        let mut timed = Vec::new();
        for micro in 0..micro_batches {
            for chunk in 0..chunks {
                let [there, back] = [chunk, 2 * chunks - 1 - chunk].map(|hops| micro * PERIOD + hops * hop);
                // Nothing waits for the weights' gradients, so they give way to the next hop.
                let ticks = [(there, Work::Forward), (back, Work::BackwardInputs), (back + hop, Work::BackwardWeights)];
                timed.extend(ticks.map(|(tick, work)| (tick, Action::new(work, chunk, micro))));
            }
        }
        timed.sort_by_key(|&(tick, action)| (tick, action.work == Work::BackwardWeights));
        Ok(timed.into_iter().map(|(_, action)| action).collect())
    }
}

/// `custom.hop_ticks`. With more, a rank holds more micro-batches at once, and has more to do while it waits.
fn hop_ticks(pipeline: &Pipeline) -> Result<usize> {
    match pipeline.custom.get("hop_ticks")?.unwrap_or(2) {
        ticks @ 1..=PERIOD => Ok(ticks),
        ticks => Err(Error::refused(format!("custom.hop_ticks = {ticks}: use a number from 1 to {PERIOD}"))),
    }
}
