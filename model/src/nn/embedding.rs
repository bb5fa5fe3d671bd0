//! Token and position embeddings. Tensor parallelism shards the token table by vocabulary.

use primus_rt_collectives::Axis::Tp;
use primus_rt_kernels::ops;

use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::params::{Declare, Dim, ParamId};
use crate::partition::Partition;

/// The row index for which the lookup kernel returns zeros.
pub(super) const NO_ROW: i32 = -1;

/// An embedding table, or this tensor-parallel rank's rows of one.
#[derive(Clone, Copy)]
pub(crate) struct Embedding {
    pub table: ParamId,
    rows: Dim,
    /// The id whose row gets no gradient from lookups, as PyTorch's `padding_idx`.
    padding_id: Option<usize>,
    /// The factor on the rows that are looked up.
    factor: f32,
}

impl Embedding {
    pub fn new(declare: &mut Declare, name: &str, rows: Dim, hidden: Dim, padding_id: Option<usize>) -> Self {
        Self { table: declare.matrix(&[(name, rows)], hidden), rows, padding_id, factor: 1.0 }
    }

    /// Multiplies the rows that are looked up by `factor`. A head that shares the table is not affected.
    pub fn times(self, factor: f64) -> Self {
        Self { factor: factor as f32, ..self }
    }

    /// The row of `id` in this rank's shard, or [`NO_ROW`] if another rank has it. An id outside the vocabulary maps to
    /// a row that the lookup kernel refuses.
    fn row(self, id: i32) -> i32 {
        let held = self.rows.entries();
        match id as usize {
            index if held.contains(&index) => (index - held.start) as i32,
            index if index < self.rows.whole() => NO_ROW,
            _ => i32::MAX,
        }
    }
}

impl Tape<'_> {
    /// Looks `ids` up in a vocabulary-parallel table, and returns this rank's share of the tokens.
    pub fn embed(&mut self, ids: &[i32], embedding: Embedding) -> Result<Var> {
        let partial = self.look_up(ids, embedding)?;
        self.reduce_scatter_tp(partial)
    }

    /// Looks this rank's share of `ids` up in a table that every tensor-parallel rank holds whole.
    pub fn embed_replicated(&mut self, ids: &[i32], embedding: Embedding) -> Result<Var> {
        self.look_up(&ids[Partition::in_group(self.ctx.group(Tp)).range(ids.len())], embedding)
    }

    fn look_up(&mut self, ids: &[i32], embedding: Embedding) -> Result<Var> {
        let Embedding { table, factor, .. } = embedding;
        let rows: Vec<_> = ids.iter().map(|&id| embedding.row(id)).collect();
        let x = ops::embed(&self.ctx.params.weight(table)?, &rows, factor)?;
        if !self.trains(table) {
            return Ok(self.record(x, |_, _| Ok(())));
        }
        let padding_row = embedding.padding_id.map(|id| embedding.row(id as i32));
        Ok(self.record(x, move |backward, dx| {
            backward.for_weights(move |ctx| {
                let Some(dtable) = ctx.params.gradient(table)? else { return Ok(()) };
                Ok(ops::embed_backward(&dx, &rows, factor, padding_row, &dtable)?)
            })
        }))
    }
}
