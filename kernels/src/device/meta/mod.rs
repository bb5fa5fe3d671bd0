//! The meta device, which computes nothing. It runs the GPU's host code, so it sees the same allocations and kernels.
//!
//! It also keeps time. A kernel is taken to pass once over its tensors, unless its op [states](Device::costs) more.

mod card;
mod clock;

use std::collections::HashSet;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

pub use self::card::Card;
use self::clock::Clock;
pub use self::clock::Usage;
pub(crate) use self::clock::{Cost, GemmKernel};
use crate::device::gpu::{Argument, Grid, Limits, Program};
use crate::device::pool::{Block, Pool};
use crate::{Device, lock};

/// A stand-in for a GPU, for dry runs.
#[derive(Clone)]
pub struct Meta {
    pub(crate) limits: Limits,
    routes_evenly: bool,
    /// The number of SMs that GEMMs leave free.
    pub(super) spare_sms: Arc<AtomicUsize>,
    state: Arc<Mutex<State>>,
}

struct State {
    pool: Pool,
    programs: HashSet<Program>,
    #[cfg(test)]
    launches: Vec<Launch>,
    clock: Clock,
}

/// A kernel launch, as the tests of the toolchains check it.
#[cfg(test)]
#[derive(Clone)]
pub(crate) struct Launch {
    pub program: Program,
    pub kernel: &'static str,
    pub grid: Grid,
    pub arguments: Vec<Argument>,
}

/// A guard: while it lives, launches are charged no memory traffic, since their op has stated its whole cost.
#[must_use = "it must live until the op's kernels are launched"]
pub(crate) struct Stated(Option<Meta>);

impl Meta {
    /// A meta device that chooses its kernels as `card` does, and is as fast.
    pub fn of(card: Card) -> Self {
        let state = State {
            pool: Pool::default(),
            programs: HashSet::new(),
            #[cfg(test)]
            launches: Vec::new(),
            clock: Clock::new(card),
        };
        Self {
            limits: card.limits,
            routes_evenly: false,
            spare_sms: Arc::default(),
            state: Arc::new(Mutex::new(state)),
        }
    }

    pub(crate) fn new(limits: Limits) -> Self {
        Self::of(Card { limits, ..Card::H100 })
    }

    /// Makes dry runs assume that tokens are routed evenly, as they are on average. Otherwise they allow for a skew.
    pub fn routing_evenly(self) -> Self {
        Self { routes_evenly: true, ..self }
    }

    /// Whether this device is [`routing_evenly`](Self::routing_evenly).
    pub fn routes_evenly(&self) -> bool {
        self.routes_evenly
    }

    /// The time and memory that the device's work would have taken so far.
    pub fn usage(&self) -> Usage {
        lock(&self.state).clock.usage
    }

    /// The seconds since the device was made, by its own clock.
    pub fn now(&self) -> f64 {
        let usage = self.usage();
        usage.busy_s + usage.waiting_s
    }

    /// Lets the device idle until its clock shows `seconds`.
    pub fn wait_until(&self, seconds: f64) {
        let wait = (seconds - self.now()).max(0.0);
        lock(&self.state).clock.usage.waiting_s += wait;
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Block {
        let State { pool, clock, .. } = &mut *lock(&self.state);
        let Ok(block) = pool.take(bytes, |_| Ok::<_, std::convert::Infallible>(0));
        clock.usage.live_bytes = clock.usage.live_bytes.saturating_add(block.bytes);
        block
    }

    pub(crate) fn free(&self, block: Block) {
        let State { pool, clock, .. } = &mut *lock(&self.state);
        clock.usage.live_bytes = clock.usage.live_bytes.saturating_sub(block.bytes);
        pool.give_back(block);
    }

    pub(crate) fn defragment(&self) {
        let Ok(()) = lock(&self.state).pool.merge_if_grown(|_, _| Ok::<_, std::convert::Infallible>(Some(0)));
    }

    pub(crate) fn peak_memory(&self) -> u64 {
        lock(&self.state).pool.peak()
    }

    pub(crate) fn start_step(&self) {
        lock(&self.state).pool.start_step();
    }

    /// Notes a launch of `program`'s `kernel`.
    #[cfg_attr(not(test), expect(unused_variables))]
    pub(crate) fn record(&self, program: &Program, kernel: &'static str, grid: Grid, arguments: &[Argument]) {
        let state = &mut *lock(&self.state);
        if !state.programs.contains(program) {
            state.programs.insert(program.clone());
        }
        #[cfg(test)]
        state.launches.push(Launch { program: program.clone(), kernel, grid, arguments: arguments.into() });
        state.clock.launch(arguments.iter().map(Argument::tensor_bytes).sum());
    }

    /// Charges a memset of `bytes`.
    pub(crate) fn fill(&self, bytes: usize) {
        lock(&self.state).clock.launch(bytes);
    }

    /// Charges a synchronization, in which the host waits for a result.
    pub(crate) fn read(&self) {
        lock(&self.state).clock.round_trip();
    }

    /// Every program that a GPU would have needed so far.
    pub(crate) fn programs(&self) -> Vec<Program> {
        lock(&self.state).programs.iter().cloned().collect()
    }

    /// Every launch so far, in order.
    #[cfg(test)]
    pub(crate) fn launches(&self) -> Vec<Launch> {
        lock(&self.state).launches.clone()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }
}

impl Device {
    /// Tells a meta device what the op that is about to run costs.
    pub(crate) fn costs(&self, cost: impl FnOnce() -> Cost) -> Stated {
        let Self::Meta(meta) = self else { return Stated(None) };
        let cost = cost();
        let clock = &mut lock(&meta.state).clock;
        clock.spend(cost);
        clock.is_stated = true;
        Stated(Some(meta.clone()))
    }
}

impl Drop for Stated {
    fn drop(&mut self) {
        self.0.iter().for_each(|meta| lock(&meta.state).clock.is_stated = false);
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
            ("gdn-128", 1.209),
            ("gdn-long", 1.686),
            ("kda-seed", 0.681),
            ("kda-128", 2.239),
            ("kda-long", 2.760),
            ("attn-2k", 1.165),
            ("attn-8k", 7.27),
            ("attn-256", 52.2),
            ("attn-mla", 33.1),
            ("moe", 9.574),
            ("moe-dense", 7.538),
        ];
        let ratios = measured_ms.map(|(name, ms)| {
            let meta = Meta::of(Card::H100);
            let case = KERNEL_CASES.iter().find(|case| case.name == name).unwrap();
            (name, case.run(&Device::Meta(meta)).unwrap().forward_backward_ms / ms)
        });
        assert!(ratios.iter().all(|(_, ratio)| (0.75..1.25).contains(ratio)), "{ratios:.2?}");
    }
}
