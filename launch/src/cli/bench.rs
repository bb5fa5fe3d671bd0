//! The command `bench`: its arguments, and the cases that it times.

mod collectives;

use std::fmt::{self, Display};
use std::path::PathBuf;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use indicatif::{HumanBytes, HumanCount};
use primus_rt_collectives::{Layout, Mesh};
use primus_rt_commands::{BenchBatch, STEP_CASES, StepBench, StepCase, kernels_as_json, model_case};
use primus_rt_kernels::bench::{KERNEL_CASES, KernelCase};
use primus_rt_kernels::{Device, KernelTime};
use primus_rt_runtime::Config;
use serde::Serialize;
use tracing::{info, warn};

use crate::console::{self, Format};
use crate::context::Context;
use crate::failure::{Classified, Result, refusal};
use crate::ranks::{RanksArg, Task};

/// The cases that the CPU times unless it is told otherwise. The other cases would take it minutes or hours.
const CPU_CASES: [&str; 3] = ["gdn-seed", "kda-seed", "cpu"];
/// The largest collective that `bench` times. Bandwidth has levelled off long before.
const MOST_BENCH_BYTES: u64 = 8 << 30;

#[derive(Debug, Args)]
pub(crate) struct BenchArgs {
    /// What to time: a case such as gdn-300m:fp8, or a model's config.json [default: collectives on several ranks; else
    /// all on a GPU, and the smallest on the CPU]
    #[arg(value_name = "CASE", value_parser = known_case)]
    pub cases: Vec<String>,
    /// The tokens of a sequence, for a config.json [default: 2048, or the most that the model takes]
    #[arg(long, value_name = "N", value_parser = positive())]
    pub seq_len: Option<usize>,
    /// The sequences of a micro-batch, for a config.json [default: 4]
    #[arg(long, value_name = "N", value_parser = positive())]
    pub micro_batch: Option<usize>,
    /// The micro-batches that each rank adds to a step, for a config.json [default: 1]
    #[arg(long, value_name = "N", value_parser = positive())]
    pub micro_batches: Option<usize>,
    /// Also time each GPU kernel
    #[arg(long)]
    pub profile: bool,
    /// Time collectives in the groups of this run's layout, on its device
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Override a dotted key of --config or of a step's case with a TOML value, or a bare word as a string
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// The sizes at which to time collectives [default: 16 KiB to 256 MiB, or to 1 MiB on the CPU]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_BENCH_BYTES))]
    pub bytes: Vec<usize>,
    #[command(flatten)]
    pub ranks: RanksArg,
    #[command(flatten)]
    pub format: Format,
}

impl BenchArgs {
    fn batch(&self) -> BenchBatch {
        let Self { seq_len, micro_batch, micro_batches, .. } = *self;
        BenchBatch { seq_len, micro_batch, micro_batches }
    }
}

fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u32::MAX.into())
}

/// The cases that one rank can run.
fn all() -> impl Iterator<Item = &'static str> {
    KERNEL_CASES.into_iter().map(|case| case.name).chain(STEP_CASES)
}

fn built_in() -> Vec<&'static str> {
    all().chain([collectives::CASE]).collect()
}

fn known_case(case: &str) -> std::result::Result<String, String> {
    if built_in().contains(&case) || model_case(case).map_err(|error| error.to_string())?.is_some() {
        return Ok(case.to_owned());
    }
    Err(format!(
        "there is no such file or case; name a model's config.json or its folder, or one of {}",
        built_in().join(", ")
    ))
}

pub(crate) fn task(args: BenchArgs, context: &Context) -> Result<Task> {
    let ranks = context.world_size(args.ranks);
    if ranks == 1 && (args.config.is_some() || args.cases.iter().any(|case| case == collectives::CASE)) {
        return Err(refusal("collectives can be timed only between ranks; add `--ranks 2`, or use a launcher"));
    }
    if args.batch() != BenchBatch::default() && args.cases.iter().all(|case| built_in().contains(&case.as_str())) {
        return Err(refusal(
            "--seq-len, --micro-batch and --micro-batches are for a config.json; name one, or leave them out",
        ));
    }
    let config = args.config.as_deref().map(|path| Config::load_with(&context.registry, path, &args.set));
    let config = config.transpose().classified()?;
    let layout = config.as_ref().map(|config| config.parallel.layout).unwrap_or_default();
    let task = Task::new(args.ranks, move |device, mesh| run(&args, layout, device, mesh));
    Ok(config.iter().fold(task, Task::placed_by))
}

fn run(args: &BenchArgs, layout: Layout, device: &Device, mesh: &Mesh) -> Result<()> {
    let names: Vec<&str> = match &args.cases[..] {
        [] if mesh.world().size() > 1 => vec![collectives::CASE],
        [] if device.is_cpu() => CPU_CASES.into(),
        [] => all().collect(),
        named => named.iter().map(String::as_str).collect(),
    };
    // A mistake in the last case must not wait for the minutes that the others take.
    let cases: Vec<_> = names.into_iter().map(|name| Case::new(name, args, device, mesh)).collect::<Result<_>>()?;
    if !args.bytes.is_empty() && !cases.iter().any(|case| matches!(case, Case::Collectives)) {
        return Err(refusal("--bytes is for the case `collectives`; name it, or leave --bytes out"));
    }
    if !args.set.is_empty() && args.config.is_none() && !cases.iter().any(|case| matches!(case, Case::Step(_))) {
        return Err(refusal("--set changes a training step's case or --config; name one, or leave --set out"));
    }
    let laid_out = mesh.with_layout(layout).classified()?;
    let is_rank_0 = mesh.world().rank() == 0;
    let mut rows = Vec::new();
    if is_rank_0 {
        info!("timing on {}", device.name());
        if args.profile && device.is_cpu() {
            warn!("--profile times a GPU's kernels, so it adds nothing on the CPU");
        }
    }
    let mut report = |row: Row| {
        let row = rows.push_mut(row);
        if is_rank_0 && !args.format.json { console::print(row) } else { Ok(()) }
    };
    for case in cases {
        match case {
            Case::Kernel(case) => report(Row::of_kernel(case, args.profile, device)?)?,
            Case::Step(case) => report(Row::Step(case.run(args.profile).classified()?))?,
            Case::Collectives => {
                collectives::measure(&laid_out, device, &args.bytes, |row| report(Row::Collective(row)))?
            }
        }
    }
    if is_rank_0 && args.format.json { console::print(serde_json::to_string(&rows)?) } else { Ok(()) }
}

enum Case {
    Kernel(&'static KernelCase),
    Step(Box<StepCase>),
    Collectives,
}

impl Case {
    fn new(name: &str, args: &BenchArgs, device: &Device, mesh: &Mesh) -> Result<Self> {
        if name == collectives::CASE {
            return Ok(Self::Collectives);
        }
        if let Some(case) = KERNEL_CASES.iter().find(|case| case.name == name) {
            return Ok(Self::Kernel(case));
        }
        let case = StepCase::new(name, args.batch(), &args.set, device, mesh);
        Ok(Self::Step(Box::new(case.map_err(|error| error.about(name)).classified()?)))
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Row {
    Kernel {
        case: &'static str,
        forward_ms: f64,
        forward_backward_ms: f64,
        #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "kernels_as_json")]
        kernels: Vec<KernelTime>,
    },
    Step(StepBench),
    Collective(collectives::Timing),
}

impl Row {
    fn of_kernel(case: &KernelCase, profile: bool, device: &Device) -> Result<Self> {
        let timing = case.run(device).classified()?;
        Ok(Self::Kernel {
            case: case.name,
            forward_ms: timing.forward_ms,
            forward_backward_ms: timing.forward_backward_ms,
            kernels: if profile { timing.profile } else { Vec::new() },
        })
    }
}

impl Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kernels = match self {
            Self::Collective(timing) => return timing.fmt(f),
            Self::Kernel { case, forward_ms, forward_backward_ms, kernels } => {
                write!(f, "{case:9} forward {forward_ms:.3} ms, with backward {forward_backward_ms:.3} ms")?;
                kernels
            }
            Self::Step(StepBench {
                case,
                precision,
                global_batch,
                micro_batch,
                seq_len,
                step_ms,
                tokens_per_s,
                mfu,
                peak_memory_bytes,
                kernels,
                ..
            }) => {
                let speed = HumanCount(*tokens_per_s as u64);
                let memory = HumanBytes(*peak_memory_bytes);
                write!(f, "{case:9} step {step_ms:.1} ms, {speed} tokens/s, {memory}")?;
                mfu.iter().try_for_each(|mfu| write!(f, ", MFU {:.1}%", mfu * 100.0))?;
                write!(
                    f,
                    "; {}, {global_batch} x {seq_len} tokens in micro-batches of {micro_batch}",
                    precision.name()
                )?;
                kernels
            }
        };
        kernels
            .iter()
            .try_for_each(|KernelTime { name, launches, ms, .. }| write!(f, "\n{ms:12.3} ms {launches:5} x {name}"))
    }
}
