use rayon::prelude::*;

use crate::device::cpu::{TASK_LEN, add_to, read, sum_by, sum_rows, vectorized};
use crate::{Result, Tensor};

pub(super) fn add_column_sums(x: &Tensor, sums: &Tensor) -> Result<()> {
    let values = read(x)?;
    let totals = sum_rows(
        x.shape(),
        [],
        x.width(),
        #[inline(always)]
        |row, [], sums| {
            sums.iter_mut().zip(values.row(row)).for_each(|(sum, value)| *sum += value);
        },
    )?;
    drop(values);
    add_to(sums, totals)
}

pub(super) fn add_sum_of_squares(x: &Tensor, total: &Tensor) -> Result<()> {
    let sum_block = |block: &[f32]| {
        vectorized(
            #[inline(always)]
            || sum_by(block, |value| value * value),
        )
    };
    let sums: Vec<f64> = read(x)?.values().par_chunks(TASK_LEN).map(sum_block).collect();
    add_to(total, [sums.iter().sum()])
}
