use crate::device::cpu::{fill_rows, read};
use crate::ops::Groups;
use crate::quantize::element::amax;
use crate::quantize::{BLOCK, Element};
use crate::{Result, Tensor};

pub(super) fn round_columns(element: Element, x: &Tensor, groups: Option<&Groups>, y: &Tensor) -> Result<()> {
    let runs = groups.map_or_else(|| Ok(std::iter::once(0..x.height()).collect()), Groups::ranges)?;
    let cols = x.width();
    let x = read(x)?;
    let mut scales = Vec::new();
    let mut block_of_row = Vec::new();
    for block in
        runs.into_iter().flat_map(|run| run.clone().step_by(BLOCK).map(move |row| row..run.end.min(row + BLOCK)))
    {
        block_of_row.resize(block.end, scales.len());
        let scale = |col: usize| element.scale(amax(block.clone().map(|row| x.row(row)[col])));
        scales.push((0..cols).map(scale).collect::<Vec<_>>());
    }
    fill_rows([y], |row, [y]| {
        for ((y, &x), &scale) in y.iter_mut().zip(x.row(row)).zip(&scales[block_of_row[row]]) {
            *y = element.decode(element.encode(x, scale), scale.value());
        }
    })
}
