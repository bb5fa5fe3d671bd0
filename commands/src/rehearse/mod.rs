//! `rehearse`: one real rank of a large job on this device, with its peers and links simulated.
//!
//! Steps over the simulated links alternate with steps over links that take no time. Their difference is the
//! communication that computation does not hide.

mod profile;

use std::time::{Duration, Instant};

use primus_rt_collectives::{Axis, Mesh, Rehearsal};
use primus_rt_data::Batch;
use primus_rt_kernels::{Device, Meta};
use primus_rt_model::Fp8Recipe;
use primus_rt_runtime::setup::{LayoutConstraints, Workload};
use primus_rt_runtime::train::{MicroBatchChoice, Step, Trainer};
use primus_rt_runtime::{Config, Error, Event, Observer, Result};
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

pub use self::profile::{CollectiveTime, RehearsalProfile};
use crate::Node;
use crate::bench::median;
use crate::plan::PlanInput;

/// Pairs of steps are timed until there are this many, or until they have taken this long.
const MOST_PAIRS: usize = 10;
const ENOUGH_TIME: Duration = Duration::from_millis(2500);

/// The job to rehearse.
#[derive(Clone, Debug)]
pub struct RehearseOptions {
    /// The number of the job's ranks.
    pub ranks: usize,
    /// The rank that this device plays.
    pub rank: usize,
    /// The kind of node whose links are simulated.
    pub node: Node,
    /// Whether to time each collective and kernel of one more step.
    pub profile: bool,
}

/// The figures of a rehearsal, as `rehearse --json` writes them.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Rehearsed {
    /// Always true: the links and the other ranks are simulated.
    pub simulated: bool,
    /// The job's layout, in words.
    pub layout: String,
    /// The number of sequences in a micro-batch.
    pub micro_batch: usize,
    /// The number of this rank's micro-batches in a step.
    pub micro_batches: usize,
    /// The median time of a step.
    pub step_s: f64,
    /// The median time of the same step with links that take no time.
    pub compute_s: f64,
    /// The share of a step that communication adds: `1 − compute_s / step_s`.
    pub exposed: f64,
    /// The whole job's speed, if no rank is slower than this one.
    pub tokens_per_s: f64,
    /// Model FLOPs utilization at that speed, where the device's peak is known.
    pub mfu: Option<f64>,
    /// The most memory that the rank's tensors took.
    pub peak_memory_bytes: u64,
    /// The collectives and kernels of one more step, if they were asked for.
    #[serde(flatten)]
    pub profile: Option<RehearsalProfile>,
}

/// Runs and times some steps of one rank of `config`'s job. It reads no data or weights, and writes no file.
pub fn rehearse(
    config: &Config,
    options: &RehearseOptions,
    device: &Device,
    observer: &mut dyn Observer,
) -> Result<Rehearsed> {
    let &RehearseOptions { ranks, rank, ref node, profile } = options;
    if rank >= ranks {
        return Err(Error::refused(format!("--rank {rank}: the job has --ranks {ranks}; use 0 to {}", ranks - 1)));
    }
    let input = &PlanInput::open(config, ranks, node, observer)?;
    let parallel = &config.parallel;
    LayoutConstraints { ranks, global_batch: config.data.global_batch, model: Some(&input.model) }.check(parallel)?;
    let (mesh, links) = Mesh::rehearsed(ranks, rank, input.links, device)?;
    let sequences = input.sequences(parallel);
    let dry = input.workload(Meta::of(node.card), &mesh, parallel.clone(), config.train.recompute, sequences)?;
    let workload = Workload { device: device.clone(), ..dry };
    if let Some(Err(cause)) = (workload.fp8 == Some(Fp8Recipe::Mx)).then(|| device.enable_mxfp8()) {
        observer.observe(Event::Warning(&format!("this GPU's own MXFP8 GEMMs are not used: {cause}")));
    }
    let batch = &random_batch(&workload)?;
    let choice = MicroBatchChoice::of(&workload, batch)?;

    let tokens = config.data.global_batch as u64 * config.data.seq_len as u64;
    let step = &Step { targets: tokens, ..Step::dry(batch) };
    let run = || {
        let mut trainer = Trainer::new(workload, choice.micro_batch)?;
        trainer.stage.fill_with_noise()?;
        trainer.stage.running_stats_mut().route_evenly();
        let times = time_steps(&mut trainer, step, &links, observer)?;
        let step = || trainer.step(step, |_| Ok(())).map(drop);
        Ok((times, profile.then(|| RehearsalProfile::of(device, step)).transpose()?))
    };
    let ([step_s, compute_s], profile) = run().map_err(|error| choice.explain(error))?;
    let tokens_per_s = tokens as f64 / step_s;
    let flops = input.model.trained_flops_per_token(config.data.seq_len, &input.groups) as f64;
    Ok(Rehearsed {
        simulated: true,
        layout: parallel.describe(ranks),
        micro_batch: choice.micro_batch,
        micro_batches: sequences.div_ceil(choice.micro_batch),
        step_s,
        compute_s,
        exposed: 1.0 - compute_s / step_s,
        tokens_per_s,
        mfu: device.peak_flops().map(|peak| flops * tokens_per_s / (peak * ranks as f64)),
        peak_memory_bytes: device.peak_memory(),
        profile,
    })
}

/// The median times of a step over the links, and over instant links. It leaves the links taking their time.
///
/// A step is timed from just before one update until just before the next. No collective is running then, so each is
/// charged to the step that started it.
fn time_steps(trainer: &mut Trainer, step: &Step, links: &Rehearsal, observer: &mut dyn Observer) -> Result<[f64; 2]> {
    let mut last_end = Instant::now();
    let mut is_finite = true;
    let mut time_step = |next_is_instant| {
        let mut seconds = 0.0;
        let stats = trainer.step(step, |shards| {
            shards.device().synchronize()?;
            seconds = last_end.elapsed().as_secs_f64() - links.take_overhead_seconds()?;
            links.set_instant(next_is_instant);
            last_end = Instant::now();
            Ok(())
        })?;
        is_finite &= stats.grad_norm.is_finite();
        Ok::<_, Error>(seconds)
    };
    // The first step fills the pool and loads the kernels.
    time_step(false)?;
    let began = Instant::now();
    let mut linked = Vec::new();
    let mut instant = Vec::new();
    while linked.is_empty() || (linked.len() < MOST_PAIRS && began.elapsed() < ENOUGH_TIME) {
        linked.push(time_step(true)?);
        instant.push(time_step(false)?);
    }
    if !is_finite {
        observer.observe(Event::Warning("the gradients were not finite, so these steps ran faster than real ones"));
    }
    Ok([median(&mut linked), median(&mut instant)])
}

/// Sequences of random tokens, each one document.
///
/// The tokens are from this rank's share of the vocabulary, since the embeddings of the others would be zeros.
fn random_batch(workload: &Workload) -> Result<Batch> {
    let count = workload.sequences * workload.seq_len;
    if count > primus_rt_data::MAX_TOKENS_PER_RANK {
        let fault = format!("train.global_batch and data.seq_len give a rank {count} tokens a step");
        return Err(Error::refused(format!("{fault}; lower them, or raise --ranks")));
    }
    let tp = workload.mesh.group(Axis::Tp);
    let share = (workload.spec.vocab_size() / tp.size()).max(1);
    let first = (share * tp.rank()).min(workload.spec.vocab_size() - share);
    let token = |index: usize| (first + xxh3_64(&index.to_le_bytes()) as usize % share) as i32;
    let mut batch = Batch::default();
    batch.tokens = (0..count).map(token).collect();
    batch.targets = (1..=count).map(token).collect();
    batch.positions = (0..count).map(|index| (index % workload.seq_len) as i32).collect();
    Ok(batch)
}
