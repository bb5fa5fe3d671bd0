//! `run.toml`: reading it, checking it and filling in its defaults, with a module for each of the larger tables.

mod budget;
mod custom;
mod data;
mod distill;
mod document;
#[cfg(test)]
mod fuzz;
mod model;
mod moe;
mod optimizer;
mod parallel;
mod precision;
mod reader;
mod registry;
mod resolved;
mod shared_data;
mod sizes;
#[cfg(test)]
mod tests;
mod tuning;

use std::path::{Path, PathBuf};
use std::time::Duration;

use primus_rt_data::DataOptions;
use primus_rt_kernels::Device;
use primus_rt_model::api::Options;
use primus_rt_model::{KeptInBf16, Overrides, Recompute};
use serde::{Deserialize, Serialize};

pub(crate) use self::budget::Budget;
pub(crate) use self::distill::DistillConfig;
pub(crate) use self::document::ConfigSource;
use self::document::Document;
pub(crate) use self::model::BYTES_VOCAB_SIZE;
pub use self::model::{Init, ModelConfig, ModelLocation};
pub use self::moe::MoeConfig;
pub use self::optimizer::OptimizerConfig;
pub(crate) use self::optimizer::{GroupConfig, LrDecay, LrSchedule};
pub use self::parallel::{Parallel, RECOMPUTE, ZERO_LEVELS};
pub use self::precision::{Precision, emulation_note};
use self::reader::{Kind, Reader, flag, number, text, whole, word};
pub use self::registry::Registry;
pub use self::resolved::Resolved;
use self::shared_data::SharedData;
pub use self::sizes::mixer_sizes;
pub(crate) use self::tuning::{LoraConfig, Tuning};
use crate::{Error, Result};

pub(crate) const MAX_STEPS: u64 = 1_000_000_000_000;
const MAX_SECONDS: f64 = 1e9;
const F32_ON_GPU: &str = "it runs only on the CPU; use \"bf16\", or set train.device = \"cpu\"";

/// A run's settings. Loading checks all that can be checked without opening another file.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where the model comes from: `model.from`, or the sizes in `[model]`.
    pub model: ModelConfig,
    /// The keys of `[model]` that may also change a pretrained model.
    pub(crate) overrides: Overrides,
    /// `model.family`: the family to export as.
    pub family: Option<String>,
    /// The `[data]` table, with the global batch and the seed.
    pub data: DataOptions,
    /// The `[train]` table.
    pub train: Train,
    pub(crate) tuning: Tuning,
    /// The `[optimizer]` table.
    pub optimizer: OptimizerConfig,
    /// The `[parallel]` table.
    pub parallel: Parallel,
    /// The `[moe]` table.
    pub moe: MoeConfig,
    pub(crate) distill: Option<DistillConfig>,
    pub(crate) eval: Eval,
    pub(crate) checkpoint: Checkpoints,
    pub(crate) output: Output,
    /// The keys with their defaults filled in, but for defaults that depend on the device, the data or a checkpoint.
    pub(crate) resolved: Resolved,
    pub(crate) source: ConfigSource,
    pub(crate) shared_data: SharedData,
    /// The schedules, context exchanges and sublayers that the config could name.
    pub registry: Registry,
}

/// The kind of device to run on: `train.device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceChoice {
    /// A GPU if there is one, or else the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
    /// An AMD GPU.
    Rocm,
}

/// The `[train]` table.
#[derive(Clone, Debug)]
pub struct Train {
    pub(crate) budget: Budget,
    /// The number of sequences per micro-batch, or `None` if a dry run is to choose.
    pub micro_batch: Option<usize>,
    precision: Option<Precision>,
    /// The parts of the model that stay in bf16 when the rest is in FP8.
    pub kept_in_bf16: KeptInBf16,
    /// How much activation checkpointing to use.
    pub recompute: Recompute,
    pub(crate) z_loss: f64,
    device: DeviceChoice,
    pub(crate) time_limit: Option<Duration>,
}

/// The `[eval]` table. An `every` of 0 evaluates only at the end, and `batches` of 0 takes all batches.
#[derive(Clone, Debug)]
pub(crate) struct Eval {
    pub every: u64,
    pub batches: u64,
}

/// The `[checkpoint]` table. Zero turns `every` and `keep_every` off.
#[derive(Clone, Debug)]
pub(crate) struct Checkpoints {
    pub every: u64,
    pub interval: Option<Duration>,
    pub keep: usize,
    pub keep_every: u64,
    pub background: bool,
}

/// The `[output]` table.
#[derive(Clone, Debug)]
pub(crate) struct Output {
    pub dir: PathBuf,
    pub dump: Option<PathBuf>,
    pub dump_activations: Option<PathBuf>,
    /// The steps to trace.
    pub trace: Vec<u64>,
}

impl Config {
    /// Reads the file at `path`, and applies `overrides`, each the `KEY=VALUE` of a `--set`.
    ///
    /// The error lists every fault.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        Self::load_with(&Registry::default(), path, overrides)
    }

    /// As [`load`](Self::load), for a program that has registered names of its own.
    pub fn load_with(registry: &Registry, path: &Path, overrides: &[String]) -> Result<Self> {
        Self::from_document(Document::read(path)?, registry, path, overrides)
    }

    /// As [`load`](Self::load), for a file at `path` that would hold `text`.
    pub fn parse(text: &str, path: &Path, overrides: &[String]) -> Result<Self> {
        Self::parse_with(&Registry::default(), text, path, overrides)
    }

    pub(crate) fn parse_with(registry: &Registry, text: &str, path: &Path, overrides: &[String]) -> Result<Self> {
        Self::from_document(Document::parse(text, path)?, registry, path, overrides)
    }

    /// The `[custom]` table, for a program's own parts.
    pub fn custom(&self) -> &Options {
        &self.parallel.exchange.custom
    }

    /// The kind of device to run on.
    pub fn device(&self) -> DeviceChoice {
        self.train.device
    }

    /// How long a rank waits for the others.
    pub fn timeout(&self) -> Duration {
        self.parallel.timeout
    }

    /// The folder that the run writes to.
    pub fn output_dir(&self) -> &Path {
        &self.output.dir
    }

    /// The precision on `device`: `train.precision`, or else the device's default.
    pub fn precision(&self, device: &Device) -> Result<Precision> {
        match self.train.precision {
            Some(Precision::F32) if !device.is_cpu() => {
                Err(Error::refused(format!("train.precision = \"f32\": {F32_ON_GPU}")))
            }
            Some(precision) => Ok(precision),
            None => Ok(Precision::default_on(device)),
        }
    }

    fn from_document(mut document: Document, registry: &Registry, path: &Path, overrides: &[String]) -> Result<Self> {
        let malformed: Vec<_> = overrides.iter().filter_map(|assignment| document.set(assignment).err()).collect();
        let reader = &mut Reader::new(document, registry.clone());
        reader.faults = malformed;
        let config = Self::read(reader, path);
        let source = format!("{}{}", path.display(), if overrides.is_empty() { "" } else { " with --set" });
        match &reader.all_faults()[..] {
            [] => Ok(config),
            [fault] => Err(Error::refused(format!("{source}: {fault}"))),
            faults => Err(Error::refused(format!("{source} has {} faults:\n  {}", faults.len(), faults.join("\n  ")))),
        }
    }

    fn read(reader: &mut Reader, path: &Path) -> Self {
        let overrides = sizes::overrides(reader);
        Self {
            model: ModelConfig::read(reader, &overrides),
            overrides,
            family: reader.optional("model.family", text("the name of a family")),
            data: data::read(reader),
            train: Train::read(reader),
            tuning: Tuning::read(reader),
            optimizer: OptimizerConfig::read(reader),
            parallel: Parallel::read(reader),
            moe: MoeConfig::read(reader),
            distill: DistillConfig::read(reader),
            eval: Eval::read(reader),
            checkpoint: Checkpoints::read(reader),
            output: Output::read(reader, path),
            resolved: std::mem::take(&mut reader.resolved),
            source: reader.document.source.clone(),
            shared_data: SharedData::default(),
            registry: reader.registry.clone(),
        }
    }
}

impl Train {
    fn read(reader: &mut Reader) -> Self {
        let budget = Budget::read(reader);
        let micro_batch = reader.optional("train.micro_batch", whole(1..=1 << 24));
        let precision = reader.optional("train.precision", word(Precision::CHOICES));
        let kept_in_bf16 = precision::kept_in_bf16(reader, precision);
        let recompute = parallel::recompute(reader);
        let z_loss = reader.or("train.z_loss", number(0.0..=1.0), 0.0);
        let device = reader.optional("train.device", word("\"auto\", \"cpu\", \"cuda\" or \"rocm\""));
        if precision == Some(Precision::F32) && matches!(device, Some(DeviceChoice::Cuda | DeviceChoice::Rocm)) {
            reader.refuse("train.precision", F32_ON_GPU);
        }
        let time_limit = seconds_or_never(reader, "train.time_limit_s", 0.0);
        let device = device.unwrap_or(DeviceChoice::Auto);
        Self { budget, micro_batch, precision, kept_in_bf16, recompute, z_loss, device, time_limit }
    }
}

impl Eval {
    fn read(reader: &mut Reader) -> Self {
        let every = reader.or("eval.every", whole(0..=MAX_STEPS), 0);
        if every > 0 && !reader.has("data.valid") && !reader.has("data.split") {
            reader.refuse("eval.every", "there is no validation data; set data.valid or data.split, or use 0");
        }
        Self { every, batches: reader.or("eval.batches", whole(0..=MAX_STEPS), 0) }
    }
}

impl Checkpoints {
    fn read(reader: &mut Reader) -> Self {
        let keep_every = reader.or("checkpoint.keep_every", whole(0..=MAX_STEPS), 0);
        Self {
            // Saves by the clock would almost never fall on a milestone.
            every: reader.or("checkpoint.every", whole(0..=MAX_STEPS), keep_every),
            interval: seconds_or_never(reader, "checkpoint.every_s", 1800.0),
            keep: reader.or("checkpoint.keep", whole(1..=1_000_000_000), 3),
            keep_every,
            background: reader.or("checkpoint.background", flag(), true),
        }
    }
}

impl Output {
    fn read(reader: &mut Reader, config_path: &Path) -> Self {
        let default = reader.document.working_dir.join("runs").join(config_path.file_stem().unwrap_or_default());
        reader.resolved.set("output.dir", default.to_string_lossy());
        let steps = Kind::<Vec<u64>>::any("a list of steps, counted from 1, such as [10, 11]");
        Self {
            dir: reader.path("output.dir").unwrap_or(default),
            dump: reader.path("output.dump"),
            dump_activations: reader.path("output.dump_activations"),
            trace: reader.or("output.trace", steps.such_that(|steps| !steps.contains(&0)), Vec::new()),
        }
    }

    /// The key and the path of each dump that is asked for.
    pub fn dumps(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let dumps = [("output.dump", &self.dump), ("output.dump_activations", &self.dump_activations)];
        dumps.into_iter().filter_map(|(key, path)| Some((key, path.as_deref()?)))
    }
}

fn seconds_or_never(reader: &mut Reader, key: &str, default: f64) -> Option<Duration> {
    let seconds = reader.or(key, number(0.0..=MAX_SECONDS), default);
    (seconds > 0.0).then(|| Duration::from_secs_f64(seconds))
}
