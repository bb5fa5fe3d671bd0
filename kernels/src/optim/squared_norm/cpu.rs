use rayon::prelude::*;

use crate::device::cpu::{TASK_LEN, add_to, read, sum_by, vectorized};
use crate::{Result, Tensor};

pub(super) fn add_squares(tensors: &[Tensor], total: &Tensor) -> Result<()> {
    let sum_block = |block: &[f32]| {
        vectorized(
            #[inline(always)]
            || sum_by(block, |value| value * value),
        )
    };
    tensors.iter().try_for_each(|x| {
        let sums: Vec<f64> = read(x)?.values().par_chunks(TASK_LEN).map(sum_block).collect();
        add_to(total, [sums.iter().sum()])
    })
}
