//! The command `rehearse`, and its report.

use std::fmt::Write;

use indicatif::{HumanBytes, HumanCount};
use primus_rt_commands::{CollectiveTime, Node, RehearsalProfile, RehearseOptions, Rehearsed};
use primus_rt_kernels::KernelTime;
use tracing::{info, warn};

use super::args::{ClusterArgs, RehearseArgs};
use crate::context::Context;
use crate::device::device_of;
use crate::failure::{Classified, Result};
use crate::progress::log;

pub(crate) fn run(args: &RehearseArgs, context: &Context) -> Result<()> {
    let config = args.config.load(context)?;
    let ClusterArgs { ranks, ref gpu } = args.cluster;
    let options = RehearseOptions { ranks, rank: args.rank, node: Node::new(gpu).classified()?, profile: args.profile };
    let device = device_of(&config).classified()?;
    info!("rehearsing rank {} of {ranks} on {}, over the simulated links of {gpu} nodes", args.rank, device.name());
    if device.is_cpu() {
        warn!("the CPU overlaps nothing, so these figures say nothing about GPUs");
    }
    let rehearsed = primus_rt_commands::rehearse(&config, &options, &device, &mut log).classified()?;
    if config.parallel.layout.pp > 1 {
        info!("the other stages never keep this one waiting here; `primus-rt plan` gives the pipeline's bubble");
    }
    args.format.print(&rehearsed, report(&rehearsed))
}

fn report(rehearsed: &Rehearsed) -> String {
    let Rehearsed { layout, micro_batch, micro_batches, step_s, compute_s, exposed, .. } = rehearsed;
    let mut text = format!(
        "Simulated: {layout}, micro-batches of {micro_batch}, {micro_batches} in a step\n\
         step {step_s:.4} s, or {compute_s:.4} s with links that take no time: {:.1}% exposed\n\
         {} tokens/s, {}",
        100.0 * exposed,
        HumanCount(rehearsed.tokens_per_s as u64),
        HumanBytes(rehearsed.peak_memory_bytes)
    );
    text.extend(rehearsed.mfu.map(|mfu| format!(", MFU {:.1}%", 100.0 * mfu)));
    let Some(RehearsalProfile { collectives, kernels, .. }) = &rehearsed.profile else { return text };
    text.push_str("\n\n  waited, ms  in forwards  running, ms");
    for time @ CollectiveTime { name, calls, running_ms, waited_forward_ms, .. } in collectives {
        let waited_ms = time.waited_ms();
        let _ = write!(text, "\n{waited_ms:12.3} {waited_forward_ms:12.3} {running_ms:12.3} {calls:5} x {name}");
    }
    for KernelTime { name, launches, ms, .. } in kernels {
        let _ = write!(text, "\n{ms:38.3} {launches:5} x {name}");
    }
    text
}
