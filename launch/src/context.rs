//! The process that a command runs in.

use std::time::Instant;

use primus_rt_collectives::Placement;
use primus_rt_runtime::Registry;

use crate::console::Console;
use crate::failure::{Result, refusal};
use crate::ranks::{RanksArg, Task};

/// The state of this process that any command may need.
pub(crate) struct Context {
    pub console: Console,
    pub placement: Option<Placement>,
    pub started: Instant,
    pub registry: Registry,
}

impl Context {
    /// How many ranks the command will have.
    pub fn world_size(&self, ranks: RanksArg) -> usize {
        self.placement.as_ref().map_or(ranks.ranks.unwrap_or(1), |placement| placement.size)
    }

    /// Runs a command that has no ranks.
    pub fn alone(&self, name: &str, command: impl FnOnce() -> Result<()>) -> Result<Option<Task>> {
        match &self.placement {
            Some(Placement { launcher, size: size @ 2.., .. }) => {
                Err(refusal(format!("{launcher} started {size} copies of `{name}`, which is one process; start one")))
            }
            _ => command().map(|()| None),
        }
    }
}
