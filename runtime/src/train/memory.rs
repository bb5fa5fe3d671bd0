//! The memory that a rank needs for a step, from a dry run of it.

use primus_rt_data::Batch;
use primus_rt_kernels::{DType, Device};
use primus_rt_model::Purpose;

use super::step::Step;
use super::trainer::Trainer;
use crate::Result;
use crate::setup::Workload;

/// The size of the CPU's activations in f32, over that of a GPU's in bf16. Their values are twice as large, but the
/// CPU's ops save fewer tensors for the backward pass.
const F32_OVER_BF16: f64 = 1.5;
/// The bytes of a GPU's memory that are left for the driver, its libraries and NCCL, on top of 5 % of that memory.
const GPU_RESERVE: u64 = 3 << 29;

/// The bytes that tensors may take of a GPU with `card` bytes.
pub fn gpu_budget(card: u64) -> u64 {
    (card - card / 20).saturating_sub(GPU_RESERVE)
}

/// Runs this rank's real step on a meta device, which tracks memory and computes nothing, and returns that device.
pub fn dry_run(workload: &Workload, batch: &Batch, micro_batch: usize) -> Result<Device> {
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
    Ok(meta.device)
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
