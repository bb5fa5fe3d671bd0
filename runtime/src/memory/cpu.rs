//! The host memory that a rank needs to train or evaluate on the CPU.

use primus_rt_data::Batch;
use primus_rt_kernels::DType;

use super::dry_run;
use crate::Result;
use crate::trainer::Trainer;
use crate::workload::Workload;

/// The size of the CPU's activations in f32, over that of a GPU's in bf16. Their values are twice as large, but the
/// CPU's ops save fewer tensors for the backward pass.
const F32_OVER_BF16: f64 = 1.5;

/// An estimate of this rank's peak in bytes, from a dry run in bf16. It takes no collective.
pub(crate) fn cpu_memory(workload: &Workload, batch: &Batch, micro_batch: usize) -> Result<u64> {
    let in_bf16 = Workload { dtype: DType::Bf16, ..workload.clone() };
    let at_rest = in_bf16.to_meta()?;
    Trainer::new(at_rest.clone(), micro_batch)?;
    let state = at_rest.device.peak_memory();
    // A dry run takes the GPU's code, which a program's own sublayer need not support in order to run on the CPU.
    let peak = dry_run(&in_bf16, batch, micro_batch).map_or(state, |meta| meta.peak_memory());
    let scale = if workload.dtype == DType::F32 { F32_OVER_BF16 } else { 1.0 };
    Ok(state.saturating_add((scale * peak.saturating_sub(state) as f64) as u64))
}
