use crate::device::cpu::{add_to, read, sum_rows};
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
