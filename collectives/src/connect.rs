//! Connecting a job's communicators before training starts, and checking them on the way.
//!
//! NCCL allocates its buffers for a kind of collective, or for a peer, when they are first used. In training that may
//! be at the end of the first step, when tensors have taken the card. A dry run says beforehand what will be used.

use std::collections::BTreeSet;

use primus_rt_kernels::Device;

use crate::backend::meta::Used;
use crate::self_check::check_as_used;
use crate::{Error, Group, Mesh, Result};

impl Mesh {
    /// Runs each kind of collective that a dry run on the mesh `dry` has used, in each of its communicators and with
    /// the same peers, and fails if a result is wrong. Every rank must call it, with its own dry run.
    #[doc(hidden)]
    pub fn connect_as(&self, dry: &Self, device: &Device) -> Result<()> {
        connect(self.world(), dry.world(), device)?;
        for (slice, dry) in dry.slices() {
            connect(&self.slice_by(slice)?, &dry, device)?;
        }
        Ok(())
    }
}

/// Connects `group` as `dry` was used, and then each of the groups that it was split into.
fn connect(group: &Group, dry: &Group, device: &Device) -> Result<()> {
    if group.size() > 1 {
        let all = group.all_gather_values(&dry.used())?;
        // Dry runs make up their routes, so two ranks may disagree on whether they exchange anything.
        let callers = (0..group.size()).filter(|&peer| all[peer].peers.contains(&group.rank()));
        let used = Used {
            axis: all.iter().find_map(|used| used.axis),
            all_reduce: all.iter().any(|used| used.all_reduce),
            reduce_scatter: all.iter().any(|used| used.reduce_scatter),
            peers: callers.chain(all[group.rank()].peers.iter().copied()).collect::<BTreeSet<_>>(),
        };
        let group = &used.axis.map_or_else(|| group.clone(), |axis| group.axis(axis, group));
        check_as_used(group, &used, device).map_err(|error| match error {
            Error::Transport(fault) => Error::Transport(format!(
                "the check of the {} group's collectives failed: {fault}. `primus-rt doctor` on the same ranks, with \
                 NCCL_DEBUG=INFO, shows more",
                group.name()
            )),
            other => other,
        })?;
    }
    for parts in dry.splits_made() {
        let part_of = |member: usize| parts[member];
        connect(&group.split(part_of)?, &dry.split(part_of)?, device)?;
    }
    Ok(())
}
