use crate::device::cpu::{fill_rows, read};
use crate::{Result, Tensor};

pub(super) fn forward(heads: usize, own: &Tensor, shared: &Tensor, y: &Tensor) -> Result<()> {
    let own_width = own.width() / heads;
    let own = read(own)?;
    let shared = read(shared)?;
    fill_rows([y], |token, [y]| {
        for (head, own) in y.chunks_mut(y.len() / heads).zip(own.row(token).chunks(own_width)) {
            head[..own_width].copy_from_slice(own);
            head[own_width..].copy_from_slice(shared.row(token));
        }
    })
}

pub(super) fn backward(heads: usize, dy: &Tensor, down: &Tensor, dshared: &Tensor) -> Result<()> {
    let own_width = down.width() / heads;
    let joined_width = dy.width() / heads;
    let dy = read(dy)?;
    fill_rows([down, dshared], |token, [down, dshared]| {
        dshared.fill(0.0);
        for (down, head) in down.chunks_mut(own_width).zip(dy.row(token).chunks(joined_width)) {
            down.copy_from_slice(&head[..own_width]);
            dshared.iter_mut().zip(&head[own_width..]).for_each(|(sum, dy)| *sum += dy);
        }
    })
}
