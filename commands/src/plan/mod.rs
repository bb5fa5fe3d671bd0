//! `plan`: the memory, traffic and time of a config's layouts, from dry runs of its model.
//!
//! 1. [`probe`] measures each kind of unit (the embedding, a layer or the LM head) once for each local shape.
//! 2. [`estimate`] adds those measurements up for a layout, and [`search`] tries the layouts of the [`space`].
//!    In a large job, [`scout`] first finds the degrees that are worth trying.
//! 3. [`exact`] gives the best layouts and the config's own the dry runs of a whole stage that training makes.

mod estimate;
mod exact;
mod input;
mod node;
mod pipeline;
mod probe;
mod row;
mod scout;
mod search;
mod space;
#[cfg(test)]
mod tests;
mod unit_dry_run;
mod usage;

use std::collections::HashSet;

use primus_rt_data::MAX_TOKENS_PER_RANK;
use primus_rt_runtime::train::memory;
use primus_rt_runtime::{Config, Error, Event, Observer, Result};

pub(crate) use self::input::PlanInput;
pub use self::node::Node;
pub use self::row::{MemoryParts, ParallelKeys, PlanRow};
use self::search::Search;
use self::space::{LONGEST_RING, SearchSpace, degrees};

/// The most rows in a full list. A longer list keeps only each layout's best micro-batch and recompute.
const MOST_ROWS: usize = 20_000;

/// The cluster to plan for, and how widely to search.
#[derive(Clone, Debug)]
pub struct PlanOptions {
    /// The number of GPUs; at least one.
    pub ranks: usize,
    /// The kind of GPU, and the links between GPUs.
    pub node: Node,
    /// The `KEY=VALUE` of each `--set` that the config was loaded with. A plan leaves those keys as they are.
    pub fixed: Vec<String>,
    /// Whether to try every layout, however long it takes.
    pub all: bool,
}

/// The result of [`plan`]: the candidate layouts and settings for a config.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Planned {
    /// The candidates that fit in memory, fastest first, and then the others. There is at least one.
    pub rows: Vec<PlanRow>,
    /// The GPU's name.
    pub gpu: String,
    /// The most bytes of a GPU's memory that tensors may take, in any layout.
    pub room_bytes: u64,
    /// The number of the model's parameters.
    pub parameters: u64,
}

/// Ranks the layouts, micro-batches and `train.recompute` settings of `config`. It needs no GPU, data or weights.
pub fn plan(config: &Config, options: &PlanOptions, observer: &mut dyn Observer) -> Result<Planned> {
    let input = &PlanInput::open(config, options.ranks.max(1), &options.node, observer)?;
    let space = &SearchSpace::new(input, &options.fixed);
    let search = &Search::run(input, space, options)?;
    if search.found.is_empty() {
        let failed = |error| Error::refused(format!("no setting can run on {}: {error}", options.node.name));
        return Err(search.failure.as_ref().map_or_else(|| no_layout(input, space), failed));
    }
    let mut note = |note: String| observer.observe(Event::Note(&note));
    if let Some(failure) = &search.failure {
        note(format!("some settings cannot run, and are left out; the first: {failure}"));
    }
    if search.untried > 0 {
        let Search { grids, scouted, .. } = search;
        let tried = grids - search.untried;
        note(format!(
            "of {grids} combinations of tp, pp, ulysses, ring and ep, the {scouted} around the best were tried in a few \
             settings, and the best {tried} in all; --set holds a key, and --all tries every one"
        ));
    }
    let keeps_all = search.found.len() <= MOST_ROWS;
    let mut seen = HashSet::new();
    if !keeps_all {
        note("there are so many layouts that each is listed only with its best micro-batch and recompute".into());
    }
    let kept = search.found.iter().filter(|estimate| {
        let choice = estimate.candidate.choice;
        let is_new = seen.insert((degrees(choice.layout), choice.layout.replicas, choice.schedule, choice.zero as u8));
        keeps_all || is_new || choice == space.own
    });
    let flops = input.model.trained_flops_per_token(config.data.seq_len, &input.groups) as f64;
    Ok(Planned {
        rows: kept.map(|estimate| PlanRow::new(input, space, search, flops, estimate)).collect(),
        gpu: options.node.name.clone(),
        room_bytes: memory::gpu_budget(options.node.card.memory, 0),
        parameters: input.model.parameter_count(),
    })
}

fn no_layout(input: &PlanInput, space: &SearchSpace) -> Error {
    let ranks = input.ranks;
    let data = &input.config.data;
    if space.fixes_layout_keys()
        && let Err(faults) = space.constraints().check(&input.config.parallel)
    {
        return Error::refused(format!(
            "no layout of {ranks} ranks has the values that --set or --no-search fixes. {faults}"
        ));
    }
    let batch = data.global_batch;
    let seq_len = data.seq_len;
    Error::refused(if space.grids().is_empty() {
        format!(
            "--ranks {ranks}: no layout has that many. It must be the product of dp, which divides \
             train.global_batch = {batch}; tp and ulysses, which divide the heads; pp, at most {}; and ring, which a \
             plan takes up to {LONGEST_RING}. Use another number of ranks, such as {}, or another batch",
            input.model.units(),
            1_usize << ranks.ilog2()
        )
    } else {
        format!(
            "--ranks {ranks}: in every layout, train.global_batch = {batch} and data.seq_len = {seq_len} give a rank \
             more than {MAX_TOKENS_PER_RANK} tokens a step, or the model has too few layers for the pipeline; \
             lower the batch, or use more ranks"
        )
    })
}
