//! Launches `embedding.cu`.

use super::has_gradient;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("embedding.cu");
const VECTOR: usize = 8;

fn program() -> Program {
    Program::new(&SOURCE, &[("VECTOR", VECTOR)])
}

pub(super) fn embed(table: &Tensor, ids: &[i32], factor: f32) -> Result<Tensor> {
    let device = table.device();
    let ids = Tensor::from_i32(device, ids)?;
    let y = Tensor::empty(device, table.dtype(), ids.len(), table.width())?;
    let arguments = arguments![table, &ids, &y, y.height(), y.width(), factor];
    program().launch(device, "embed", Grid::covering(y.len() / VECTOR), arguments)?;
    Ok(y)
}

/// Sorts the ids on the host, while the GPU is still busy with the layers' backward, and launches the kernel.
pub(super) fn embed_backward(
    dy: &Tensor,
    ids: &[i32],
    factor: f32,
    padding_id: Option<i32>,
    dtable: &Tensor,
) -> Result<()> {
    let mut pairs: Vec<(i32, i32)> = ids.iter().copied().zip(0..).collect();
    pairs.sort_unstable();
    let tokens: Vec<_> = pairs.iter().map(|&(_, token)| token).collect();
    // An entry holds its id and the length of the run that it starts, which is zero for all but a run's first.
    let mut runs = Vec::with_capacity(2 * pairs.len());
    for run in pairs.chunk_by(|a, b| a.0 == b.0) {
        let id = run[0].0;
        runs.extend([id, if has_gradient(id, padding_id) { run.len() as i32 } else { 0 }]);
        runs.resize(runs.len() + 2 * (run.len() - 1), 0);
    }
    let device = dy.device();
    let tokens = Tensor::from_i32(device, &tokens)?;
    let runs = Tensor::from_i32(device, &runs)?;
    let arguments = arguments![dy, &tokens, &runs, dtable, dy.height(), dy.width(), factor];
    program().launch(device, "embed_backward", Grid::covering(dy.len() / VECTOR), arguments)
}
