//! Choosing a micro-batch, and refusing what cannot fit.
//!
//! The choice depends on the config and on a card's total memory, never on what is free, so a run is repeatable.

use std::fs;

use primus_rt_collectives::Mesh;
use primus_rt_data::Batch;
use primus_rt_kernels::Device;
use primus_rt_model::Purpose;

use crate::report::Notice;
use crate::session::Session;
use crate::together::Together;
use crate::trainer::{Step, Trainer};
use crate::{Error, Result, schedule};

/// Tokens per micro-batch beyond which a step gets no faster.
const USEFUL_GPU_TOKENS: usize = 65_536;
const USEFUL_CPU_TOKENS: usize = 2048;
/// What a default leaves of a card, besides a twentieth, for the driver, its libraries and NCCL.
const GPU_RESERVE: u64 = 3 << 29;

pub(crate) struct Plan {
    pub micro_batch: usize,
    /// What the run needs and which keys lower it.
    advice: String,
}

impl Plan {
    /// Also compiles the kernels that the run will use. `batch` is any batch of this rank.
    pub fn new(session: &Session, batch: &Batch) -> Result<Self> {
        if session.device.is_cpu() {
            return Self::for_cpu(session);
        }
        let own = session.device.total_memory().unwrap_or(u64::MAX);
        let smallest = session.world().all_gather_values(&own)?.into_iter().fold(own, u64::min);
        let (plan, stand_in) = session.world().agree(Self::for_gpu(session, batch, smallest))?;
        session.device.precompile(&stand_in)?;
        Ok(plan)
    }

    /// Adds the way out to an error that says that memory ran out.
    pub fn explain(&self, error: Error) -> Error {
        if !error.is_out_of_memory() {
            return error;
        }
        Error::failed(format!("{error}; other programs may hold part of the card. {}", self.advice))
    }

    /// Returns the device of the chosen micro-batch's dry run too.
    fn for_gpu(session: &Session, batch: &Batch, card: u64) -> Result<(Self, Device)> {
        let share = session.rows().len();
        let budget = (card - card / 20).saturating_sub(GPU_RESERVE);
        let micro_batch = match session.config.train.micro_batch {
            Some(micro_batch) => micro_batch.min(share),
            None => {
                let fits = |micro_batch| Ok(dry_run(session, batch, micro_batch)?.peak_memory() <= budget);
                largest_even_cut(share, USEFUL_GPU_TOKENS / session.config.data.seq_len, fits)?
            }
        };
        let stand_in = dry_run(session, batch, micro_batch)?;
        let needed = stand_in.peak_memory();
        let advice = advice(session, micro_batch, &format!("{} per GPU", gibibytes(needed)));
        if needed > card {
            return Err(Error::refused(format!("out of GPU memory on a card of {}. {advice}", gibibytes(card))));
        }
        Ok((Self { micro_batch, advice }, stand_in))
    }

    fn for_cpu(session: &Session) -> Result<Self> {
        let share = session.rows().len();
        let micro_batch = match session.config.train.micro_batch {
            Some(micro_batch) => micro_batch.min(share),
            None => largest_even_cut(share, USEFUL_CPU_TOKENS / session.config.data.seq_len, |_| Ok(true))?,
        };
        let host = fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
        let ranks_here = session.world().all_gather_bytes(&host)?.iter().filter(|&other| *other == host).count();
        let needed = least_cpu_memory(session, micro_batch).saturating_mul(ranks_here as u64);
        let advice = advice(session, micro_batch, &format!("at least {} on this host", gibibytes(needed)));
        session.world().agree(match host_memory() {
            Some(memory) if needed > memory => {
                Err(Error::refused(format!("out of memory on a host with {}. {advice}", gibibytes(memory))))
            }
            _ => Ok(Self { micro_batch, advice }),
        })
    }
}

/// The largest micro-batch up to `most` that `fits`, lowered so that `share` is cut evenly; or else 1.
fn largest_even_cut(share: usize, most: usize, mut fits: impl FnMut(usize) -> Result<bool>) -> Result<usize> {
    let even = |micro_batch: usize| share.div_ceil(share.div_ceil(micro_batch));
    let (mut low, mut high) = (1, most.clamp(1, share));
    let mut guess = high;
    while low < high {
        (low, high) = if fits(even(guess))? { (guess, high) } else { (low, even(guess).max(low + 1) - 1) };
        guess = (low + high).div_ceil(2);
    }
    Ok(even(low))
}

/// Runs the real code on a device that only keeps the books.
fn dry_run(session: &Session, batch: &Batch, micro_batch: usize) -> Result<Device> {
    let (device, mesh) = (session.device.stand_in(), Mesh::meta(session.world().size(), 0)?);
    // Two whole micro-batches and the remainder take all the memory that more would.
    let share = session.rows().len();
    let micro_batches = schedule::micro_batches(share.min(2 * micro_batch + share % micro_batch), micro_batch);
    let mut trainer = Trainer::new(session, &device, &mesh, micro_batches)?;
    // Twice, since the pool can still grow when it starts from the first step's blocks.
    for _ in 0..2 {
        if session.purpose == Purpose::Train {
            let adamw = session.config.optimizer.adamw;
            trainer.step(&Step { batch, targets: 1, adamw, dump: None, notice: Notice::default() })?;
        }
        if session.inputs.data.valid_batch_count() > 0 {
            trainer.loss_sum(batch)?;
        }
    }
    Ok(device)
}

/// A bound from below on a CPU rank's bytes.
fn least_cpu_memory(session: &Session, micro_batch: usize) -> u64 {
    let (spec, parameters) = (&session.inputs.spec, session.inputs.model.parameter_count() as f64);
    let (hidden, value) = (spec.hidden_size() as f64, session.precision.dtype().size() as f64);
    // Weights, gradients and moments; and the output of each matrix in a block, which the backward pass needs.
    let (per_parameter, per_token) = match session.purpose {
        Purpose::Train => {
            let in_blocks = (parameters - 2.0 * hidden * spec.vocab_size() as f64).max(0.0);
            (value + 4.0 + 8.0 / session.mesh.shard().size() as f64, value * (hidden + in_blocks / hidden / 2.0))
        }
        _ => (value, value * hidden),
    };
    (parameters * per_parameter + (micro_batch * session.config.data.seq_len) as f64 * per_token) as u64
}

/// The host's memory, or the limit of this process's container if that is less.
fn host_memory() -> Option<u64> {
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = info.lines().find_map(|line| line.strip_prefix("MemTotal:"))?.trim().strip_suffix(" kB")?;
    let limit = fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    Some((kibibytes.parse::<u64>().ok()? << 10).min(limit.unwrap_or(u64::MAX)))
}

fn advice(session: &Session, micro_batch: usize, needed: &str) -> String {
    let (seq_len, parameters) = (session.config.data.seq_len, session.inputs.model.parameter_count());
    let keys = if micro_batch > 1 { "train.micro_batch or data.seq_len" } else { "data.seq_len" };
    format!(
        "The run needs {needed}, for {parameters} parameters at train.micro_batch = {micro_batch} and \
         data.seq_len = {seq_len}; lower {keys}, or the sizes in [model], or share the optimizer's state among more \
         devices"
    )
}

fn gibibytes(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::{Config, Event};

    #[test]
    fn the_cut_is_the_fewest_even_micro_batches_that_fit() {
        for (share, most, room) in
            (1..40).flat_map(|share| (0..12).flat_map(move |m| (0..12).map(move |r| (share, m, r))))
        {
            let got = largest_even_cut(share, most, |micro_batch| Ok(micro_batch <= room)).unwrap();
            assert_eq!(got, share.div_ceil(share.div_ceil(most.min(room).max(1))), "{share} {most} {room}");
        }
    }

    fn plan(recipe: &str, card_gib: u64, overrides: &[&str]) -> Result<(usize, u64)> {
        let overrides: Vec<_> = overrides.iter().map(|text| text.to_string()).collect();
        let config =
            Config::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../configs/{recipe}.toml")), &overrides)?;
        let (device, mesh) = (Device::meta(), Mesh::meta(8, 0)?);
        let session = Session::open(&config, &device, &mesh, Purpose::Train, None, &mut |_: Event| {})?;
        let data = &session.inputs.data;
        let (batch, _) = data.train_batches(&data.start(), session.rows())?.next().unwrap()?;
        let (plan, stand_in) = Plan::for_gpu(&session, &batch, card_gib << 30)?;
        Ok((plan.micro_batch, stand_in.peak_memory()))
    }

    #[test]
    fn the_default_micro_batch_follows_the_card() {
        assert_eq!(plan("gdn-300m", 500, &[]).unwrap().0, 32);
        let (micro_batch, needed) = plan("gdn-300m", 16, &[]).unwrap();
        assert!((2..32).contains(&micro_batch) && needed < 15 << 30, "{micro_batch} takes {needed}");
    }

    #[test]
    fn recipes_fit_the_gpus_that_they_are_meant_for() {
        let small =
            ["gdn-hybrid-300m", "mamba-hybrid-300m", "mamba-370m", "kda-hybrid-1b", "zebra-llama-1b", "zebra-llama-3b"];
        for (recipe, card_gib) in small.map(|recipe| (recipe, 79)).into_iter().chain([("zebra-llama-8b", 139)]) {
            let (_, needed) = plan(recipe, card_gib, &[]).unwrap();
            assert!(needed < (card_gib - 5) << 30, "{recipe} needs {needed}");
        }
    }

    #[test]
    fn what_cannot_fit_is_refused_with_its_size_and_the_keys() {
        let error = plan("gdn-300m", 16, &["train.micro_batch=64"]).unwrap_err();
        assert!(error.is_refusal());
        for words in ["card of 16.0 GiB", "GiB per GPU", "train.micro_batch = 64", "lower train.micro_batch"] {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
