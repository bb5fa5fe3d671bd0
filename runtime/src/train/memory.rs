//! The memory that a rank needs for a step, from a dry run of it.

use primus_rt_collectives::{Communicators, Layout, Mesh};
use primus_rt_data::Batch;
use primus_rt_kernels::{DType, Device};
use primus_rt_model::{Algorithm, ModelSpec, OptimizerOptions, Purpose};

use super::step::Step;
use super::trainer::Trainer;
use crate::Result;
use crate::setup::Workload;

/// The size of the CPU's activations in f32, over that of a GPU's in bf16. Their values are twice as large, but the
/// CPU's ops save fewer tensors for the backward pass.
const F32_OVER_BF16: f64 = 1.5;
/// The least that is left for NCCL and the other libraries, in bytes. Another 5 % of a GPU's memory is for the driver.
const LEAST_RESERVE: u64 = 3 << 29;
/// The number of ranks in a node that the reserve assumes, so that it does not depend on where a job lands.
const NODE_SIZE: usize = 8;

/// The bytes that tensors may take of a GPU with `card` bytes, on which NCCL takes those of [`communicator_bytes`].
pub fn gpu_budget(card: u64, communicators: u64) -> u64 {
    (card - card / 20).saturating_sub(LEAST_RESERVE.max(communicators))
}

/// About how many bytes NCCL takes on each GPU of a job of `ranks`.
pub fn communicator_bytes(spec: &ModelSpec, optimizer: &OptimizerOptions, layout: Layout, ranks: usize) -> u64 {
    let exchanges_matrices = matches!(optimizer.algorithm, Algorithm::Muon(_));
    Communicators { layout, ranks, node_size: NODE_SIZE, has_experts: spec.has_experts(), exchanges_matrices }.bytes()
}

/// Runs this rank's real step on a meta device, which tracks memory and computes nothing, and returns that device.
pub fn dry_run(workload: &Workload, batch: &Batch, micro_batch: usize) -> Result<Device> {
    Ok(dry_run_on_mesh(workload, batch, micro_batch)?.0)
}

/// As [`dry_run`], and also returns the run's mesh, which has noted the collectives that it used.
pub(super) fn dry_run_on_mesh(workload: &Workload, batch: &Batch, micro_batch: usize) -> Result<(Device, Mesh)> {
    let schedule = workload.schedule(micro_batch)?.shortened();
    let meta = workload.to_meta()?;
    let mut trainer = Trainer::with_schedule(meta.clone(), micro_batch, &schedule)?;
    // Twice, since the pool can still grow when it starts from the first step's blocks.
    for _ in 0..2 {
        if workload.purpose == Purpose::Train {
            trainer.step(&Step::dry(batch), |_| Ok(()))?;
        }
        if workload.evaluates {
            trainer.loss_sum(batch)?;
        }
    }
    Ok((meta.device, meta.mesh))
}

/// An estimate of this rank's peak memory on the CPU, in bytes, from a dry run in bf16. It takes no collective.
pub fn cpu_memory(workload: &Workload, batch: &Batch, micro_batch: usize) -> Result<u64> {
    let in_bf16 = Workload { dtype: DType::Bf16, ..workload.clone() };
    let at_rest = in_bf16.to_meta()?;
    Trainer::new(at_rest.clone(), micro_batch)?;
    let state = at_rest.device.peak_memory();
    // A dry run takes the GPU's code, which a program's own sublayer need not support in order to run on the CPU.
    let peak = dry_run(&in_bf16, batch, micro_batch).map_or(state, |meta| meta.peak_memory());
    let scale = if workload.dtype == DType::F32 { F32_OVER_BF16 } else { 1.0 };
    Ok(state.saturating_add((scale * peak.saturating_sub(state) as f64) as u64))
}
