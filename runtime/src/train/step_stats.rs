//! A step's statistics and the ranks' flags, exchanged in one all-gather that needs no host wait of its own.

use primus_rt_collectives::{Group, Pending};
use primus_rt_kernels::{Tensor, ops};
use primus_rt_model::{Losses, StepEnd};

use crate::Result;

/// The flags that a rank knows before a step, and all must know after it. Over the ranks, counts add and flags combine
/// by "or".
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StepFlags {
    /// The number of targets in the next step's batch. They are counted a step ahead, so that no step waits for its own
    /// count.
    pub(crate) next_targets: u64,
    pub(crate) next_batch_failed: bool,
    pub(crate) save_is_due: bool,
    pub(crate) time_is_up: bool,
    pub(crate) stop_requested: bool,
    /// Whether a checkpoint is being written in the background.
    pub(crate) is_saving: bool,
}

/// A step's results over all ranks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepStats {
    /// The objective's terms, summed over the counted targets.
    pub(crate) losses: Losses,
    /// The norm of the gradient, before clipping.
    pub grad_norm: f64,
    /// The highest peak of device memory on any rank, in bytes.
    pub(crate) peak_memory: u64,
    pub(crate) end: StepEnd,
    pub(crate) flags: StepFlags,
}

/// The all-gather of a step's statistics, in flight: one row of f32 for each rank.
pub(crate) struct PendingStepStats(Pending<Tensor>);

/// The length of a rank's row: the losses, the squared norm, two counts of two digits each, and five flags.
const ROW: usize = Losses::TERMS + 10;
/// Integers are sent as two digits in this base, which f32 holds exactly.
const BASE: u64 = 1 << f32::MANTISSA_DIGITS;

impl PendingStepStats {
    /// Starts the all-gather. `loss` has this rank's sums and `norm_squared` the whole gradient's, both on the device.
    pub fn start(world: &Group, loss: &Tensor, norm_squared: &Tensor, flags: StepFlags) -> Result<Self> {
        let rows = Tensor::empty(loss.device(), loss.dtype(), world.size(), ROW)?;
        let digits = |count: u64| [count / BASE, count % BASE].map(|digit| digit as f32);
        let StepFlags { next_batch_failed, save_is_due, time_is_up, stop_requested, is_saving, .. } = flags;
        let bits = [next_batch_failed, save_is_due, time_is_up, stop_requested, is_saving].map(f32::from);
        let targets = digits(flags.next_targets);
        let memory = digits(loss.device().peak_memory());
        let row = world.shard_of(&rows)?;
        row.write_f32(&[&[0.0; Losses::TERMS + 1][..], &targets, &memory, &bits].concat())?;
        ops::copy(loss, &row.columns(0..Losses::TERMS)?)?;
        ops::copy(norm_squared, &row.columns(Losses::TERMS..Losses::TERMS + 1)?)?;
        Ok(Self(world.all_gather(rows)?))
    }

    /// Blocks until the device has finished the step, and combines the ranks' rows.
    pub fn wait(self) -> Result<StepStats> {
        let count = |high: f32, low: f32| high as u64 * BASE + low as u64;
        let mut all = StepStats::default();
        for row in self.0.wait()?.to_f32()?.as_chunks::<ROW>().0 {
            let [loss, z_loss, distill_loss, norm_squared, ref rest @ ..] = *row;
            let [targets_high, targets_low, memory_high, memory_low, ref flags @ ..] = *rest;
            let [failed, save, time, stop, saving] = flags.map(|flag| flag > 0.0);
            all.losses.add([loss, z_loss, distill_loss]);
            all.grad_norm = f64::from(norm_squared).sqrt();
            all.peak_memory = all.peak_memory.max(count(memory_high, memory_low));
            all.flags.next_targets += count(targets_high, targets_low);
            all.flags.next_batch_failed |= failed;
            all.flags.save_is_due |= save;
            all.flags.time_is_up |= time;
            all.flags.stop_requested |= stop;
            all.flags.is_saving |= saving;
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use primus_rt_collectives::run_threads;
    use primus_rt_kernels::{DType, Device};

    use super::*;

    #[test]
    fn every_rank_learns_exact_counts_and_any_ranks_flags() {
        let ranks = run_threads(3, |mesh| {
            let rank = mesh.world().rank();
            let row = |values: &[f32]| Tensor::from_f32(&Device::cpu(), DType::F32, 1, values.len(), values);
            let flags = StepFlags { next_targets: (1 << 40) + 1, time_is_up: rank == 1, ..StepFlags::default() };
            Ok(PendingStepStats::start(mesh.world(), &row(&[rank as f32, 2.0, 3.0])?, &row(&[16.0])?, flags)?.wait()?)
        });
        for stats in ranks.unwrap() {
            assert_eq!(stats.losses, Losses { cross_entropy: 3.0, z_loss: 6.0, distillation: 9.0 });
            assert_eq!(stats.grad_norm, 4.0);
            assert_eq!(
                stats.flags,
                StepFlags { next_targets: (3 << 40) + 3, time_is_up: true, ..StepFlags::default() }
            );
        }
    }
}
