//! Warnings about how a job's ranks were started: faults that change no result, but cost much of its speed.

use std::{env, fs, thread};

use primus_rt_collectives::{Axis, Layout, why_one_queue};
use primus_rt_kernels::Vendor;
use serde::{Deserialize, Serialize};

use super::Session;
use crate::{Result, host};

/// The cores that a GPU rank keeps busy: with launches, NCCL's proxy threads, the data and saves.
const CORES_PER_GPU: usize = 4;
/// The groups that communicate in every layer, and so need the links within a node.
const WITHIN_A_NODE: [Axis; 2] = [Axis::Tp, Axis::Ulysses];

/// Where one rank runs.
#[derive(Clone, Serialize, Deserialize)]
struct Place {
    host: String,
    /// The cores that the rank may use, as a mask, and how many they are.
    mask: String,
    cores: usize,
    /// The number of nodes that each of the groups [`WITHIN_A_NODE`] spans.
    spans: [usize; 2],
}

impl Session<'_> {
    /// What is amiss in how the ranks were started. Every rank must call it.
    pub(crate) fn placement_warnings(&self) -> Result<Vec<String>> {
        if self.world().size() == 1 {
            return Ok(Vec::new());
        }
        let mut spans = [0; 2];
        for (span, axis) in spans.iter_mut().zip(WITHIN_A_NODE) {
            *span = self.mesh.nodes(axis)?.into_iter().collect::<std::collections::BTreeSet<_>>().len();
        }
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let mask = status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or_default().into();
        let cores = thread::available_parallelism().map_or(usize::MAX, usize::from);
        let places = self.world().all_gather_values(&Place { host: host::name(), mask, cores, spans })?;

        let mut warnings = Vec::from_iter(across_nodes(&places, self.mesh.layout()));
        if let Some(gpu) = self.device.as_gpu() {
            warnings.extend(too_few_cores(&places));
            warnings.extend(self.one_queue(gpu.vendor())?);
        }
        Ok(warnings)
    }

    /// Says so if collectives of different groups, or collectives and kernels, cannot run side by side.
    fn one_queue(&self, vendor: Vendor) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        // It matters where layers communicate, and on AMD the user can do nothing about it.
        let is_worth_saying = vendor == Vendor::Nvidia && self.mesh.layout().communicates_in_passes();
        if let Some(reason) = why_one_queue(vendor)?.filter(|_| is_worth_saying) {
            warnings.push(format!("all groups' collectives wait in one queue, because {reason}"));
        }
        if vendor == Vendor::Nvidia && env::var("CUDA_DEVICE_MAX_CONNECTIONS").is_ok_and(|value| value.trim() == "1") {
            warnings.push(
                "CUDA_DEVICE_MAX_CONNECTIONS=1 puts all streams in one hardware queue, which keeps collectives from \
                 overlapping computation; unset it"
                    .into(),
            );
        }
        Ok(warnings)
    }
}

fn across_nodes(places: &[Place], layout: Layout) -> impl Iterator<Item = String> {
    let groups = WITHIN_A_NODE.into_iter().zip([layout.tp, layout.ulysses]).enumerate();
    groups.filter_map(|(index, (axis, degree))| {
        let (rank, place) = places.iter().enumerate().find(|(_, place)| place.spans[index] > 1)?;
        Some(format!(
            "parallel.{} = {degree}: the group of rank {rank} lies on {} hosts, so every layer waits for the network; \
             keep tp x ulysses within a host, and give each host consecutive ranks \
             (`srun --distribution=block`, `mpirun --map-by slot`)",
            axis.name(),
            place.spans[index]
        ))
    })
}

/// Names the first rank whose share of cores is too small. Ranks that are bound to the same cores share them.
fn too_few_cores(places: &[Place]) -> Option<String> {
    let mut sharing = std::collections::HashMap::<_, usize>::new();
    places.iter().for_each(|place| *sharing.entry((&place.host, &place.mask)).or_default() += 1);
    let share = |place: &Place| place.cores as f64 / sharing[&(&place.host, &place.mask)] as f64;
    let (rank, place) = places.iter().enumerate().find(|(_, place)| share(place) < CORES_PER_GPU as f64)?;
    Some(format!(
        "rank {rank} on {} has too few cores to keep its GPU busy, {:.1} of the {CORES_PER_GPU} that it needs; \
         use `srun --cpus-per-task=8` or `mpirun --bind-to none`",
        place.host,
        share(place)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_on_the_same_cores_share_them() {
        let place =
            |host: &str, mask: &str, cores| Place { host: host.into(), mask: mask.into(), cores, spans: [1; 2] };
        assert_eq!(too_few_cores(&[place("a", "0f", 4), place("a", "f0", 4), place("b", "0f", 4)]), None);
        assert_eq!(too_few_cores(&vec![place("a", "ff", 8); 2]), None);
        let shared = too_few_cores(&[place("a", "0f", 4), place("b", "0f", 4), place("b", "0f", 4)]).unwrap();
        assert!(shared.starts_with("rank 1 on b has too few cores") && shared.contains("2.0 of the 4"), "{shared}");
    }
}
