use super::{ABSENT, has_gradient};
use crate::device::cpu::{edit, fill_rows, read};
use crate::{Result, Tensor};

pub(super) fn embed(table: &Tensor, ids: &[i32], factor: f32) -> Result<Tensor> {
    let y = Tensor::empty(table.device(), table.dtype(), ids.len(), table.width())?;
    let table = read(table)?;
    fill_rows([&y], |token, [y]| match ids[token] {
        ABSENT => y.fill(0.0),
        id => y.iter_mut().zip(table.row(id as usize)).for_each(|(y, value)| *y = factor * value),
    })?;
    Ok(y)
}

pub(super) fn embed_backward(
    dy: &Tensor,
    ids: &[i32],
    factor: f32,
    padding_id: Option<i32>,
    dtable: &Tensor,
) -> Result<()> {
    let dy = read(dy)?;
    edit([dtable], |[mut dtable]| {
        for (token, &id) in ids.iter().enumerate().filter(|&(_, &id)| has_gradient(id, padding_id)) {
            dtable.row(id as usize).iter_mut().zip(dy.row(token)).for_each(|(sum, dy)| *sum += factor * dy);
        }
    })
}
