//! The checks before the first training run on a kind of GPU that primus-rt itself has never run on.

use std::env;

use primus_rt_collectives::{self as collectives, Group};
use primus_rt_kernels::{self as kernels, Device, SelfCheckStamp};
use primus_rt_runtime::Result;
use tracing::info;

/// The architectures on which the project's own tests have passed.
const PROVEN: [&str; 1] = ["sm_90a"];
/// The environment variable that, set to 1, starts a run without the checks.
const UNCHECKED: &str = "PRIMUS_RT_UNCHECKED";

/// Runs `doctor`'s checks, unless they have passed before on every rank's GPU. All ranks must call it.
pub fn check_first_run(device: &Device, world: &Group) -> Result<()> {
    let Some(gpu) = device.as_gpu() else { return Ok(()) };
    let is_exempt = PROVEN.contains(&gpu.architecture()) || env::var(UNCHECKED).as_deref() == Ok("1");
    // A run on one rank shows nothing of the collectives.
    let transport = || if world.size() > 1 { collectives::nccl_version(gpu.vendor()).ok() } else { None };
    let due =
        (!is_exempt).then(|| SelfCheckStamp::new(gpu, &transport().unwrap_or_default())).filter(|it| !it.exists());
    let Some(first) = world.all_gather_values(&due.is_some())?.iter().position(|&is_due| is_due) else { return Ok(()) };
    if world.rank() == first {
        info!("checking the kernels against the CPU, since this is the first run on a {}", gpu.architecture());
    }
    if due.is_some() {
        check_kernels(device)?;
    }
    if world.size() > 1 {
        collectives::self_check(world, device)?;
    }
    due.iter().for_each(SelfCheckStamp::write);
    Ok(device.reset_peak_memory()?)
}

fn check_kernels(device: &Device) -> kernels::Result<()> {
    let failed = kernels::self_check(device).into_iter().filter(|check| !check.passed());
    let findings: Vec<_> = failed.map(|check| format!("  {}: {}\n", check.name, check.finding())).collect();
    if findings.is_empty() {
        return Ok(());
    }
    Err(kernels::Error::FailedChecks(format!(
        "nothing was trained, because {} failed these checks:\n{}Please report that, with the output of \
         `primus-rt doctor`. If the run uses none of these ops, {UNCHECKED}=1 starts it all the same",
        device.name(),
        findings.concat()
    )))
}
