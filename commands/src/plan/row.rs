//! A plan's entries, as `plan --json` writes them.

use std::collections::BTreeMap;

use primus_rt_collectives::Layout;
use primus_rt_runtime::config::{RECOMPUTE, ZERO_LEVELS};
use serde::Serialize;

use super::estimate::Estimate;
use super::input::PlanInput;
use super::search::Search;
use super::space::SearchSpace;
use super::usage::GROUPS;

/// One way to run a config, and what it would take.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlanRow {
    /// The keys of `[parallel]`.
    pub parallel: ParallelKeys,
    /// The degree of data parallelism, which takes the ranks that those keys leave.
    pub dp: usize,
    /// `train.micro_batch`.
    pub micro_batch: usize,
    /// `train.recompute`.
    pub recompute: &'static str,
    /// The peak memory of the rank that needs most.
    pub memory_bytes: u64,
    /// The bytes of a GPU that the driver and NCCL leave for tensors in this layout.
    pub room_bytes: u64,
    /// Whether the peak is within that room.
    pub fits: bool,
    /// The time of a step.
    pub step_s: f64,
    /// The whole job's speed.
    pub tokens_per_s: f64,
    /// The time of all the run's steps, unless their number depends on the data.
    pub finish_s: Option<f64>,
    /// Model FLOPs utilization: the model's FLOPs as a share of the GPUs' peak.
    pub mfu: f64,
    /// The pipeline bubble: the share of a step for which the mean stage waits for the others.
    pub bubble: f64,
    /// The rank whose memory and traffic these are.
    pub rank: usize,
    /// The parts of `memory_bytes`.
    pub memory: MemoryParts,
    /// The bytes that the rank sends in a step, for each process group in which it sends any.
    pub traffic_bytes: BTreeMap<&'static str, u64>,
    /// The bytes that the busiest rank sends out of its node in a step.
    pub network_bytes: u64,
    /// Whether memory and traffic are from dry runs of the rank's whole work, rather than added up from its parts.
    pub exact: bool,
    /// Whether the config, as it stands, runs this way.
    pub configured: bool,
    /// Whether the hardware is beyond what plans have been compared with: anything but one H100.
    pub estimate: bool,
}

/// The keys of `[parallel]` that a plan chooses.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are the config's keys")]
pub struct ParallelKeys {
    pub tp: usize,
    pub pp: usize,
    pub schedule: String,
    pub virtual_stages: usize,
    pub ulysses: usize,
    pub ring: usize,
    pub ep: usize,
    pub replicas: usize,
    pub zero: usize,
}

/// A rank's memory, in bytes.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryParts {
    /// The weights that the forward and backward passes read.
    pub weights: u64,
    /// Gradients, master weights and moments.
    pub optimizer: u64,
    /// The activations that forward passes save for backward passes.
    pub activations: u64,
    /// The rest: logits, gathered weights, workspaces, pipeline buffers and the allocator's fragmentation.
    pub buffers: u64,
}

impl PlanRow {
    pub(super) fn new(
        input: &PlanInput,
        space: &SearchSpace,
        search: &Search,
        flops: f64,
        estimate: &Estimate,
    ) -> Self {
        let &Estimate { candidate, step_s, bubble, stage, memory, sent, is_exact, .. } = estimate;
        let parallel = space.parallel(candidate.choice);
        let data = &input.config.data;
        let ranks = input.ranks;
        let Layout { tp, pp, ulysses, ring, ep, replicas, .. } = parallel.layout;
        let zero = 1 + ZERO_LEVELS.iter().take_while(|&&zero| zero != parallel.zero).count();
        let schedule = parallel.schedule.name.to_string();
        let virtual_stages = parallel.virtual_stages;
        let tokens_per_s = data.global_batch as f64 * data.seq_len as f64 / step_s;

        let mut left = memory.total as u64;
        let [weights, optimizer, activations] = [memory.weights, memory.optimizer, memory.activations].map(|bytes| {
            let part = left.min(bytes as u64);
            left -= part;
            part
        });
        let traffic = GROUPS.iter().zip(sent.groups).map(|(&(name, _), bytes)| (name, bytes.round() as u64));
        Self {
            parallel: ParallelKeys { tp, pp, schedule, virtual_stages, ulysses, ring, ep, replicas, zero },
            dp: ranks / parallel.ranks_per_sequence(),
            micro_batch: candidate.micro_batch,
            recompute: RECOMPUTE.iter().find(|named| named.1 == candidate.recompute).map_or("", |named| named.0),
            memory_bytes: memory.total as u64,
            room_bytes: estimate.room as u64,
            fits: estimate.fits(),
            step_s,
            tokens_per_s,
            finish_s: input.config.steps().map(|steps| steps as f64 * step_s),
            mfu: flops * tokens_per_s / (input.node.card.bf16_flops * ranks as f64),
            bubble,
            rank: ranks / pp * stage,
            memory: MemoryParts { weights, optimizer, activations, buffers: left },
            traffic_bytes: traffic.filter(|&(_, bytes)| bytes > 0).collect(),
            network_bytes: estimate.network_bytes.round() as u64,
            exact: is_exact,
            configured: Some(candidate) == search.configured,
            estimate: ranks > 1 || input.node.name != "H100",
        }
    }

    /// The row's config keys, each as `[table, key, value in TOML]`.
    pub fn settings(&self) -> Vec<[String; 3]> {
        let train = [("micro_batch", (self.micro_batch as i64).into()), ("recompute", self.recompute.into())];
        let train = train.map(|(key, value): (_, toml::Value)| ["train".into(), key.into(), value.to_string()]);
        let parallel = toml::Table::try_from(&self.parallel).unwrap_or_default().into_iter();
        train.into_iter().chain(parallel.map(|(key, value)| ["parallel".into(), key, value.to_string()])).collect()
    }
}
