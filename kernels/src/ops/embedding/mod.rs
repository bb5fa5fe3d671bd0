//! The embedding lookup. The ids come from the host, which checks them and sorts them for the backward.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use crate::device::meta::Cost;
use crate::validate::Check;
use crate::{Result, Tensor};

const ABSENT: i32 = -1;

/// Returns the row of `table` for each id, times `factor`. The id −1, a token whose row is on another rank, gives zeros.
pub fn embed(table: &Tensor, ids: &[i32], factor: f32) -> Result<Tensor> {
    check_ids(Check::new("embed", table).activation("table", table, table.shape())?, ids, table.height())?;
    let _cost = table.device().costs(|| Cost::Bytes(2 * ids.len() * table.width() * table.dtype().size()));
    if table.device().is_cpu() { cpu::embed(table, ids, factor) } else { gpu::embed(table, ids, factor) }
}

/// Adds each row of `dy`, times `factor`, to the row of `dtable` that its id names, in a fixed order, except for the ids
/// −1 and `padding_id`.
pub fn embed_backward(dy: &Tensor, ids: &[i32], factor: f32, padding_id: Option<i32>, dtable: &Tensor) -> Result<()> {
    let check = Check::new("embed_backward", dy);
    check.activation("dy", dy, [ids.len(), dy.width()])?;
    check.sums("dtable", dtable, [dtable.height(), dy.width()])?;
    check_ids(&check, ids, dtable.height())?;
    let _cost = dy.device().costs(|| Cost::Bytes(dy.bytes() + 2 * dy.len() * dtable.dtype().size()));
    let backward = if dy.device().is_cpu() { cpu::embed_backward } else { gpu::embed_backward };
    backward(dy, ids, factor, padding_id, dtable)
}

fn has_gradient(id: i32, padding_id: Option<i32>) -> bool {
    id != ABSENT && Some(id) != padding_id
}

fn check_ids(check: &Check, ids: &[i32], rows: usize) -> Result<()> {
    let inside = ids.iter().all(|&id| id == ABSENT || usize::try_from(id).is_ok_and(|id| id < rows));
    check.that(inside, || format!("an id lies outside the table's {rows} rows"))?;
    check.that(i32::try_from(ids.len()).is_ok(), || format!("{} tokens are too many at once", ids.len()))?;
    Ok(())
}
