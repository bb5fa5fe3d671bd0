//! Loops over rows, on all cores and with the widest vectors. Mark their closures `#[inline(always)]`.

use rayon::prelude::*;

use super::{MatrixMut, edit, vectorized};
use crate::{Result, Tensor};

/// The grain size: about the fewest elements that are worth handing to another thread.
pub(crate) const TASK_LEN: usize = 1 << 14;

/// The number of rows that are summed in f32, before the sums of such blocks are added in f64.
const BLOCK_ROWS: usize = 32;

/// Calls `work` with each row's number and that row of every target, under the rules of [`edit`].
pub(crate) fn fill_rows<const N: usize>(
    targets: [&Tensor; N],
    work: impl Fn(usize, [&mut [f32]; N]) + Sync,
) -> Result<()> {
    sum_rows(
        targets[0].shape(),
        targets,
        0,
        #[inline(always)]
        |row, targets, _| work(row, targets),
    )?;
    Ok(())
}

/// As [`fill_rows`] over a matrix of this shape, but `work` also gets `sums` accumulators to add to. Returns their
/// totals over all rows.
pub(crate) fn sum_rows<const N: usize>(
    [rows, cols]: [usize; 2],
    targets: [&Tensor; N],
    sums: usize,
    work: impl Fn(usize, [&mut [f32]; N], &mut [f32]) + Sync,
) -> Result<Vec<f64>> {
    let run_block = |(first, mut targets): (usize, [MatrixMut; N])| {
        let mut partial = vec![0.0; sums];
        vectorized(
            #[inline(always)]
            || {
                for row in first..rows.min(first + BLOCK_ROWS) {
                    work(row, targets.each_mut().map(|target| target.row(row - first)), &mut partial);
                }
            },
        );
        partial
    };
    let partials: Vec<Vec<f32>> = edit(targets, |mut targets| {
        let block = |first| (first, targets.each_mut().map(|target| target.split_off(BLOCK_ROWS)));
        let blocks: Vec<_> = (0..rows).step_by(BLOCK_ROWS).map(block).collect();
        blocks.into_par_iter().with_min_len(TASK_LEN.div_ceil(BLOCK_ROWS * cols.max(1))).map(run_block).collect()
    })?;
    let mut totals = vec![0.0; sums];
    for partial in partials {
        totals.iter_mut().zip(partial).for_each(|(total, sum)| *total += f64::from(sum));
    }
    Ok(totals)
}
