//! Choosing the micro-batch size, and refusing a run that cannot fit in memory.
//!
//! The choice depends on the config and on a GPU's total memory, never on what is free, so a run is repeatable.

#[cfg(test)]
mod tests;

use primus_rt_collectives::{Layout, Mesh};
use primus_rt_data::Batch;
use primus_rt_kernels::Device;
use primus_rt_model::{Purpose, Recompute, Zero};

use super::memory::{communicator_bytes, cpu_memory, dry_run_on_mesh, gpu_budget};
use crate::consensus::Consensus;
use crate::setup::{Session, Workload};
use crate::{Error, Result, host};

/// The number of tokens per micro-batch, on one rank, beyond which a step gets no faster.
const USEFUL_GPU_TOKENS: usize = 65_536;
const USEFUL_CPU_TOKENS: usize = 2048;
/// With this many micro-batches for each stage after the first, a pipeline idles for at most a ninth of a step.
const MICRO_BATCHES_PER_STAGE: usize = 8;

/// A micro-batch size that fits, with the advice to give if memory runs out all the same.
pub struct MicroBatchChoice {
    /// The number of sequences per micro-batch.
    pub micro_batch: usize,
    /// A message that says how much memory the run needs, and which keys lower that.
    advice: String,
    /// A warning, if less of a GPU's memory is free than the run may need.
    pub(crate) shortage: Option<String>,
}

/// The dry run of the chosen micro-batch on this rank.
struct DryRun {
    /// The meta device, which has listed the step's kernels.
    device: Device,
    mesh: Mesh,
}

impl MicroBatchChoice {
    /// Chooses the micro-batch, compiles the kernels that the run will use, and connects and checks its collectives.
    /// `batch` is any batch of this rank.
    pub fn new(session: &Session, batch: &Batch) -> Result<Self> {
        Self::of(&session.workload(), batch)
    }

    /// Chooses a workload's micro-batch, as [`new`](Self::new) does a session's. All ranks get the same one.
    pub fn of(workload: &Workload, batch: &Batch) -> Result<Self> {
        if workload.device.is_cpu() {
            return Self::for_cpu(workload, batch, host::memory());
        }
        let own = workload.device.total_memory().unwrap_or(u64::MAX);
        let smallest = workload.mesh.world().all_gather_values(&own)?.into_iter().fold(own, u64::min);
        let (choice, dry) = Self::with_dry_run(workload, batch, smallest)?;
        workload.device.precompile(&dry.device)?;
        let world = workload.mesh.world();
        let Some(gpu) = workload.device.as_gpu().filter(|_| world.size() > 1 && !world.is_simulated()) else {
            return Ok(choice);
        };
        {
            let _connecting = workload.mesh.control().warm_up();
            workload.mesh.connect_as(&dry.mesh, &workload.device)?;
        }
        workload.device.reset_peak_memory()?;
        let ranks = world.all_gather_values(&[dry.device.peak_memory(), gpu.available_memory()?])?;
        Ok(Self { shortage: shortage(&ranks), ..choice })
    }

    /// Adds the advice to an out-of-memory error. Any other error stays as it is.
    pub fn explain(&self, error: Error) -> Error {
        if !error.is_out_of_memory() {
            return error;
        }
        Error::failed(format!("{error}; other programs may hold part of the card. {}", self.advice))
    }

    /// Chooses the micro-batch for GPUs of `card` bytes, by dry runs on every rank and for the rank that needs most.
    /// Also returns the last dry run's meta device, which has listed the step's kernels.
    pub fn for_gpu(workload: &Workload, batch: &Batch, card: u64) -> Result<(Self, Device)> {
        Self::with_dry_run(workload, batch, card).map(|(choice, dry)| (choice, dry.device))
    }

    fn with_dry_run(workload: &Workload, batch: &Batch, card: u64) -> Result<(Self, DryRun)> {
        let world = workload.mesh.world();
        let measure = |micro_batch| -> Result<_> {
            let (device, mesh) = world.agree(dry_run_on_mesh(workload, batch, micro_batch))?;
            let most = world.all_gather_values(&device.peak_memory())?.into_iter().fold(0, u64::max);
            Ok((most, DryRun { device, mesh }))
        };
        let nccl = communicator_bytes(workload.spec, &workload.optimizer, workload.parallel.layout, world.size());
        let fits = |micro_batch| Ok(measure(micro_batch)?.0 <= gpu_budget(card, nccl));
        let micro_batch = choose_for_gpu(workload, fits)?;
        let (needed, dry) = measure(micro_batch)?;
        let for_nccl = if nccl > 0 { format!(", and NCCL about {} more", gibibytes(nccl)) } else { String::new() };
        let advice = advice(workload, micro_batch, &format!("{} per GPU{for_nccl}", gibibytes(needed)));
        if needed.saturating_add(nccl) > card {
            return Err(Error::refused(format!("out of GPU memory on a card of {}. {advice}", gibibytes(card))));
        }
        Ok((Self { micro_batch, advice, shortage: None }, dry))
    }

    /// Chooses the micro-batch for the CPU, and refuses a run whose ranks on this host need more than `host_memory`.
    fn for_cpu(workload: &Workload, batch: &Batch, host_memory: Option<u64>) -> Result<Self> {
        let world = workload.mesh.world();
        let micro_batch = choose_micro_batch(workload, USEFUL_CPU_TOKENS, |_| Ok(true))?;
        let host = host::name();
        let own = world.agree(cpu_memory(workload, batch, micro_batch))?;
        let ranks = world.all_gather_values(&(host.clone(), own))?;
        let needed = ranks.iter().filter(|rank| rank.0 == host).map(|rank| rank.1).fold(0, u64::saturating_add);
        let advice = advice(workload, micro_batch, &format!("about {} on this host", gibibytes(needed)));
        world.agree(match host_memory {
            Some(memory) if needed > memory => {
                Err(Error::refused(format!("out of memory on a host with {}. {advice}", gibibytes(memory))))
            }
            _ => Ok(Self { micro_batch, advice, shortage: None }),
        })
    }
}

/// Names the first of `ranks` that needs more bytes than it has available. A dry run allows for skewed routes, so that
/// is no reason to refuse the run.
fn shortage(ranks: &[[u64; 2]]) -> Option<String> {
    let (rank, &[needed, available]) = ranks.iter().enumerate().find(|(_, [needed, available])| needed > available)?;
    Some(format!(
        "rank {rank} may need {} for tensors, but the driver, NCCL and other programs leave it {}; \
         lower train.micro_batch if it runs out",
        gibibytes(needed),
        gibibytes(available)
    ))
}

/// The config's micro-batch, or else the best size that passes `fit`.
pub fn choose_for_gpu(workload: &Workload, fit: impl FnMut(usize) -> Result<bool>) -> Result<usize> {
    choose_micro_batch(workload, USEFUL_GPU_TOKENS, fit)
}

/// The micro-batch beyond which a step gets no faster. It may be zero.
pub fn most_useful_on_gpu(layout: Layout, seq_len: usize) -> usize {
    most_useful(USEFUL_GPU_TOKENS, layout, seq_len)
}

fn most_useful(tokens: usize, layout: Layout, seq_len: usize) -> usize {
    tokens * layout.ring * layout.ulysses / seq_len
}

/// Lowers `micro_batch` as far as it can without splitting a rank's `share` of sequences into more micro-batches.
pub fn even_cut(share: usize, micro_batch: usize) -> usize {
    share.div_ceil(share.div_ceil(micro_batch))
}

fn choose_micro_batch(
    workload: &Workload,
    useful_tokens: usize,
    fits: impl FnMut(usize) -> Result<bool>,
) -> Result<usize> {
    let share = workload.sequences;
    let layout = workload.parallel.layout;
    if let Some(micro_batch) = workload.micro_batch {
        return Ok(micro_batch.min(share));
    }
    let useful = most_useful(useful_tokens, layout, workload.seq_len);
    largest_even_cut(share, useful.min(share / (MICRO_BATCHES_PER_STAGE * (layout.pp - 1)).max(1)), fits)
}

/// The largest micro-batch up to `most` that `fits`, lowered so that it splits `share` sequences evenly; or else 1.
fn largest_even_cut(share: usize, most: usize, mut fits: impl FnMut(usize) -> Result<bool>) -> Result<usize> {
    let even = |micro_batch| even_cut(share, micro_batch);
    let mut low = 1;
    let mut high = most.clamp(1, share);
    let mut guess = high;
    while low < high {
        if fits(even(guess))? {
            low = guess;
        } else {
            high = even(guess).max(low + 1) - 1;
        }
        guess = (low + high).div_ceil(2);
    }
    Ok(even(low))
}

fn advice(workload: &Workload, micro_batch: usize, needed: &str) -> String {
    let seq_len = workload.seq_len;
    let parameters = workload.model.parameter_count();
    let keys = if micro_batch > 1 { "train.micro_batch or data.seq_len" } else { "data.seq_len" };
    let can_recompute = workload.purpose == Purpose::Train && workload.recompute != Recompute::Full;
    let can_shard = workload.parallel.zero != Zero::Three && workload.mesh.shard().size() > 1;
    let settings = [
        (can_recompute, "set train.recompute = \"full\"; "),
        (
            workload.spec.has_experts() && workload.parallel.layout.ep < workload.mesh.shard().size(),
            "raise parallel.ep; ",
        ),
        (can_shard, "set parallel.zero = 3; "),
        (workload.parallel.layout.replicas > 1, "lower parallel.replicas; "),
    ];
    let settings: String = settings.into_iter().filter_map(|(helps, setting)| helps.then_some(setting)).collect();
    format!(
        "The run needs {needed}, for {parameters} parameters at train.micro_batch = {micro_batch} and \
         data.seq_len = {seq_len}; lower {keys}, or the sizes in [model]; {settings}or cut it among more devices \
         by parallel.tp, pp, ulysses or ring. `primus-rt plan` lists what fits"
    )
}

fn gibibytes(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
}
