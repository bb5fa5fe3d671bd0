//! The device that computes nothing. It runs the GPU's host code, so it sees the same allocations and kernels.
//!
//! It also keeps time. A kernel is taken to pass once over its tensors, unless its op [states](Device::costs) more.

mod card;
mod clock;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub use self::card::Card;
use self::clock::Clock;
pub use self::clock::Usage;
pub(crate) use self::clock::{Cost, GemmKernel};
use crate::device::gpu::{Grid, Limits, Program};
use crate::device::pool::{Block, Pool};
use crate::{Device, lock};

/// A stand-in for a GPU, for dry runs.
#[derive(Clone)]
pub struct Meta {
    pub(crate) limits: Limits,
    routes_evenly: bool,
    books: Arc<Mutex<Books>>,
}

struct Books {
    pool: Pool,
    /// With a launch of each of their kernels.
    programs: HashMap<Program, HashMap<&'static str, Grid>>,
    clock: Clock,
}

/// While it lives, the device's kernels are part of a cost that has been stated.
#[must_use = "it must live until the op's kernels are launched"]
pub(crate) struct Stated(Option<Meta>);

impl Meta {
    /// One that chooses its kernels as `card` does, and is as fast.
    pub fn of(card: Card) -> Self {
        let books = Books { pool: Pool::default(), programs: HashMap::new(), clock: Clock::new(card) };
        Self { limits: card.limits, routes_evenly: false, books: Arc::new(Mutex::new(books)) }
    }

    pub(crate) fn new(limits: Limits) -> Self {
        Self::of(Card { limits, ..Card::H100 })
    }

    /// Makes experts get even shares of the tokens, which they do on average. Otherwise a dry run allows for more.
    pub fn routing_evenly(self) -> Self {
        Self { routes_evenly: true, ..self }
    }

    /// Whether it is [`routing_evenly`](Self::routing_evenly).
    pub fn routes_evenly(&self) -> bool {
        self.routes_evenly
    }

    /// What it has been asked to do so far.
    pub fn usage(&self) -> Usage {
        lock(&self.books).clock.usage
    }

    /// The seconds since it was made, by its own clock.
    pub fn now(&self) -> f64 {
        let usage = self.usage();
        usage.busy_s + usage.waiting_s
    }

    /// Lets it idle until that clock shows `seconds`.
    pub fn wait_until(&self, seconds: f64) {
        let wait = (seconds - self.now()).max(0.0);
        lock(&self.books).clock.usage.waiting_s += wait;
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Block {
        let Books { pool, clock, .. } = &mut *lock(&self.books);
        let Ok(block) = pool.take(bytes, |_| Ok::<_, std::convert::Infallible>(0));
        clock.usage.live_bytes = clock.usage.live_bytes.saturating_add(block.bytes);
        block
    }

    pub(crate) fn free(&self, block: Block) {
        let Books { pool, clock, .. } = &mut *lock(&self.books);
        clock.usage.live_bytes = clock.usage.live_bytes.saturating_sub(block.bytes);
        pool.give_back(block);
    }

    pub(crate) fn peak_memory(&self) -> u64 {
        lock(&self.books).pool.peak()
    }

    /// Notes a kernel of `program`, whose tensors have so many `bytes`.
    pub(crate) fn record(&self, program: &Program, kernel: &'static str, grid: Grid, bytes: usize) {
        let Books { programs, clock, .. } = &mut *lock(&self.books);
        if !programs.get(program).is_some_and(|kernels| kernels.contains_key(kernel)) {
            programs.entry(program.clone()).or_default().insert(kernel, grid);
        }
        clock.launch(bytes);
    }

    /// Notes that the driver writes so many `bytes`.
    pub(crate) fn fill(&self, bytes: usize) {
        lock(&self.books).clock.launch(bytes);
    }

    /// Notes that the host waits for a result.
    pub(crate) fn read(&self) {
        lock(&self.books).clock.round_trip();
    }

    /// Every program that a GPU would have needed so far.
    pub(crate) fn programs(&self) -> Vec<Program> {
        lock(&self.books).programs.keys().cloned().collect()
    }

    /// Every kernel of those that it would have launched.
    #[cfg(test)]
    pub(crate) fn launches(&self) -> Vec<(Program, &'static str, Grid)> {
        let programs = &lock(&self.books).programs;
        programs
            .iter()
            .flat_map(|(it, kernels)| kernels.iter().map(|(&name, &grid)| (it.clone(), name, grid)))
            .collect()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.books, &other.books)
    }
}

impl Device {
    /// Tells a meta device what the op that is about to run costs.
    pub(crate) fn costs(&self, cost: impl FnOnce() -> Cost) -> Stated {
        let Self::Meta(meta) = self else { return Stated(None) };
        let (cost, clock) = (cost(), &mut lock(&meta.books).clock);
        clock.spend(cost);
        clock.is_stated = true;
        Stated(Some(meta.clone()))
    }
}

impl Drop for Stated {
    fn drop(&mut self) {
        self.0.iter().for_each(|meta| lock(&meta.books).clock.is_stated = false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::bench::KERNEL_CASES;

    /// If a kernel is made faster, measure its case again, and bring the clock's constants back to it.
    #[test]
    fn the_clock_is_near_what_an_h100_took() {
        let measured_ms = [
            ("gdn-seed", 0.657),
            ("gdn-128", 1.233),
            ("gdn-long", 1.686),
            ("kda-seed", 0.681),
            ("kda-128", 2.239),
            ("kda-long", 2.760),
            ("attn-2k", 1.175),
            ("attn-8k", 7.25),
            ("attn-256", 67.5),
            ("attn-mla", 36.3),
            ("moe", 9.574),
            ("moe-dense", 7.538),
        ];
        let ratios = measured_ms.map(|(name, ms)| {
            let (meta, case) = (Meta::of(Card::H100), KERNEL_CASES.iter().find(|case| case.name == name).unwrap());
            (name, case.run(&Device::Meta(meta)).unwrap().forward_backward_ms / ms)
        });
        assert!(ratios.iter().all(|(_, ratio)| (0.75..1.25).contains(ratio)), "{ratios:.2?}");
    }
}
