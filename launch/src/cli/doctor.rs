//! The command `doctor`: what a host offers, and whether its kernels and collectives compute correctly.

use std::fmt::{self, Display};
use std::{env, thread};

use indicatif::HumanBytes;
use primus_rt_collectives::{self as collectives, Failure, Group, HAS_MPI, Placement, run_threads};
use primus_rt_kernels::{self as kernels, Device, Vendor};
use primus_rt_runtime::DeviceChoice;
use serde::{Deserialize, Serialize};

use crate::console::Format;
use crate::device::{config_key, open_device, usable_gpus};
use crate::failure::{Classified, Result};
use crate::ranks::{RanksArg, Task};

/// Runs `doctor` on one rank. A GPU that does not open is a finding of the report, not the end of the command.
pub(crate) fn run(format: Format, placement: Option<&Placement>) -> Result<()> {
    let device = open_device(DeviceChoice::Auto, config_key).unwrap_or_else(|_| Device::cpu());
    let mut checks = check_kernels(&device);
    let threads = run_threads(2, |mesh| collectives::self_check(mesh.world(), &Device::cpu()).classified());
    let name = "collectives over threads";
    checks.push(threads.map_or_else(|error| Check::new(name, false, error), |_| Check::new(name, true, "2 ranks")));
    Findings::new(&device, placement, 1, checks).print(format)
}

/// The task of `doctor` on several ranks.
pub(crate) fn task(ranks: RanksArg, format: Format, placement: Option<Placement>) -> Task {
    Task::new(ranks, move |device, mesh| {
        let world = mesh.world();
        let mut checks = worst_of_all(world, check_kernels(device))?;
        // Ranks that disagree about a collective cannot be asked to agree on a report, so this failure ends the job.
        collectives::self_check(world, device).classified()?;
        let on_cpu = placement.as_ref().map_or("threads", |_| "MPI");
        let transport = device.as_gpu().map_or(on_cpu, |gpu| collectives::nccl_name(gpu.vendor()));
        checks.push(Check::new(format!("collectives over {transport}"), true, format!("{} ranks", world.size())));
        if world.rank() == 0 {
            Findings::new(device, placement.as_ref(), world.size(), checks).print(format)
        } else {
            Ok(())
        }
    })
}

#[derive(Serialize, Deserialize)]
struct Check {
    name: String,
    ok: bool,
    detail: String,
}

impl Check {
    fn new(name: impl Into<String>, ok: bool, detail: impl Display) -> Self {
        Self { name: name.into(), ok, detail: detail.to_string() }
    }
}

fn check_kernels(device: &Device) -> Vec<Check> {
    let describe = |check: kernels::KernelCheck| {
        let is_own_judge = device.is_cpu() && check.passed();
        let finding = if is_own_judge { "finite and repeatable on the CPU".into() } else { check.finding() };
        Check::new(check.name, check.passed(), finding)
    };
    kernels::self_check(device).into_iter().map(describe).collect()
}

/// Describes how `device` runs FP8 and MXFP8 GEMMs.
fn fp8_gemm_support(device: &Device) -> String {
    let way = |is_native| if is_native { "native" } else { "by the exact path" };
    let cause = device.enable_mxfp8().err().map(|error| format!(", because its own failed a check: {error}"));
    let [fp8, mxfp8] = [device.multiplies_fp8(), device.multiplies_mxfp8()].map(way);
    format!("FP8 {fp8}, MXFP8 {mxfp8}{}", cause.unwrap_or_default())
}

/// Rank 0's checks, and then those that failed on any other rank.
fn worst_of_all(world: &Group, own: Vec<Check>) -> Result<Vec<Check>> {
    let all = world.all_gather_values(&own).classified()?.into_iter().enumerate();
    let checks = all.flat_map(|(rank, checks)| checks.into_iter().map(move |check| (rank, check)));
    let shown = checks.filter_map(|(rank, check)| match rank {
        0 => Some(check),
        _ => (!check.ok).then(|| Check { name: format!("{} on rank {rank}", check.name), ..check }),
    });
    Ok(shown.collect())
}

/// All that `doctor` found, which is also what `doctor --json` prints.
#[derive(Serialize)]
struct Findings {
    version: &'static str,
    architecture: &'static str,
    cores: usize,
    gpus: Vec<GpuInfo>,
    /// How the GPU that was checked runs FP8 and MXFP8 GEMMs.
    #[serde(rename = "products")]
    fp8_gemms: Option<String>,
    libraries: Vec<Library>,
    mpi: bool,
    launcher: Option<String>,
    ranks: usize,
    checks: Vec<Check>,
    ok: bool,
}

#[derive(Serialize)]
struct GpuInfo {
    name: String,
    architecture: String,
    memory_bytes: u64,
}

impl GpuInfo {
    fn of(device: &Device) -> Option<Self> {
        let architecture = device.as_gpu()?.architecture().into();
        let memory_bytes = device.total_memory()?;
        Some(Self { name: device.name().into(), architecture, memory_bytes })
    }
}

#[derive(Serialize)]
struct Library {
    name: &'static str,
    version: Option<String>,
    /// Why there is no version.
    error: Option<String>,
}

impl Library {
    fn new(name: &'static str, version: std::result::Result<String, impl Display>) -> Self {
        Self { name, error: version.as_ref().err().map(ToString::to_string), version: version.ok() }
    }

    fn all_of(vendor: Vendor) -> impl Iterator<Item = Self> {
        let own = vendor.libraries().into_iter().map(|library| Self::new(library.name, library.version));
        own.chain([Self::new(collectives::nccl_name(vendor), collectives::nccl_version(vendor))])
    }
}

impl Findings {
    fn new(device: &Device, placement: Option<&Placement>, ranks: usize, mut checks: Vec<Check>) -> Self {
        let mut gpus = Vec::new();
        let count = usable_gpus(DeviceChoice::Auto, config_key).unwrap_or_else(|error| {
            checks.push(Check::new("starting the GPU's driver", false, error));
            0
        });
        for ordinal in 0..count {
            match Device::gpu(ordinal) {
                Ok(gpu) => gpus.extend(GpuInfo::of(&gpu)),
                Err(error) => checks.push(Check::new(format!("opening GPU {ordinal}"), false, error)),
            }
        }
        // With no GPU, either vendor's may be what is missing.
        let vendors = Vendor::present().map_or(Vendor::ALL.to_vec(), |vendor| vec![vendor]);
        Self {
            version: env!("CARGO_PKG_VERSION"),
            architecture: env::consts::ARCH,
            cores: thread::available_parallelism().map_or(1, usize::from),
            gpus,
            fp8_gemms: device.as_gpu().map(|_| fp8_gemm_support(device)),
            libraries: vendors.into_iter().flat_map(Library::all_of).collect(),
            mpi: HAS_MPI,
            launcher: placement.map(|placement| placement.launcher.to_string()),
            ranks,
            ok: checks.iter().all(|check| check.ok),
            checks,
        }
    }

    fn print(&self, format: Format) -> Result<()> {
        format.print(self, self)?;
        let failed: Vec<&str> = self.checks.iter().filter(|check| !check.ok).map(|check| &*check.name).collect();
        if self.ok { Ok(()) } else { Err(Failure::new(format!("these checks failed: {}", failed.join(", ")), false)) }
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |name: &str, value: &str| writeln!(f, "{name:12} {value}");
        line("primus-rt", self.version)?;
        line("CPU", &format!("{}, {} cores", self.architecture, self.cores))?;
        let describe = |gpu: &GpuInfo| format!("{} ({}, {})", gpu.name, gpu.architecture, HumanBytes(gpu.memory_bytes));
        let gpus: Vec<_> = self.gpus.iter().map(describe).collect();
        line("GPUs", &if gpus.is_empty() { "none".into() } else { gpus.join(", ") })?;
        self.fp8_gemms.iter().try_for_each(|support| line("FP8 GEMMs", support))?;
        for Library { name, version, error } in &self.libraries {
            line(name, version.as_deref().or(error.as_deref()).unwrap_or_default())?;
        }
        line("MPI", if self.mpi { "built in" } else { "not built in; only CPU ranks under a launcher need it" })?;
        line("launcher", self.launcher.as_deref().unwrap_or("none"))?;
        let width = self.checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
        self.checks.iter().try_for_each(|Check { name, ok, detail }| {
            write!(f, "\n{:6} {name:width$}  {detail}", if *ok { "ok" } else { "FAILED" })
        })
    }
}
