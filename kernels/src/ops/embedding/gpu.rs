//! Launches `embedding.cu`.

use super::has_gradient;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("embedding.cu");
const VECTOR: usize = 8;
/// The most tokens that one thread adds up. In real text one id can be a quarter of all tokens.
const LONGEST_RUN: usize = 64;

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

/// Sorts the ids on the host, while the GPU is still busy with the layers' backward, and launches the kernels.
///
/// An id's tokens are cut at each multiple of `LONGEST_RUN` in the sorted order. The first run is added to the table,
/// and each later one makes a partial sum, which a second kernel adds in order.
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
    let partial_sums = pairs.len().div_ceil(LONGEST_RUN);
    // A `Run` for each token, and then for each partial sum. Those that start no run have a length of zero.
    let mut runs = vec![[0; 2]; pairs.len() + partial_sums];
    let mut end = 0;
    for same in pairs.chunk_by(|a, b| a.0 == b.0) {
        let id = same[0].0;
        let start = end;
        end += same.len();
        if !has_gradient(id, padding_id) {
            continue;
        }
        let later = start / LONGEST_RUN + 1..end.div_ceil(LONGEST_RUN);
        runs[start] = [id, (end.min(later.start * LONGEST_RUN) - start) as i32];
        if !later.is_empty() {
            runs[pairs.len() + later.start] = [id, later.len() as i32];
        }
        for row in later {
            runs[row * LONGEST_RUN] = [!(row as i32), (end - row * LONGEST_RUN).min(LONGEST_RUN) as i32];
        }
    }
    let device = dy.device();
    let tokens = Tensor::from_i32(device, &tokens)?;
    let runs = Tensor::from_i32(device, runs.as_flattened())?;
    let partial = Tensor::empty(device, DType::F32, partial_sums, dy.width())?;
    let arguments = arguments![dy, &tokens, &runs, dtable, &partial, dy.height(), dy.width(), factor];
    program().launch(device, "embed_backward", Grid::covering(dy.len() / VECTOR), arguments)?;
    let runs = runs.rows(2 * pairs.len()..runs.height())?;
    let arguments = arguments![&partial, &runs, dtable, partial_sums, dy.width()];
    program().launch(device, "embed_backward_partial", Grid::covering(partial.len() / VECTOR), arguments)
}
