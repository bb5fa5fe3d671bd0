//! From tokens to the stream. Tensor parallelism cuts the table by the vocabulary.

use primus_rt_collectives::Axis::Tp;
use primus_rt_kernels::ops;

use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::params::{Declare, Dim, ParamId};
use crate::partition::Partition;

/// The id that looks up a row of zeros.
pub(crate) const NO_ROW: i32 = -1;

#[derive(Clone, Copy)]
pub(crate) struct Embedding {
    pub table: ParamId,
    rows: Dim,
    /// The id whose row gets no gradient from being looked up.
    frozen: Option<usize>,
}

impl Embedding {
    pub fn new(declare: &mut Declare, name: &str, rows: Dim, hidden: Dim, frozen: Option<usize>) -> Self {
        Self { table: declare.matrix(&[(name, rows)], hidden), rows, frozen }
    }

    /// The row of this rank's piece for `id`. An id that no rank has stays one that the lookup refuses.
    fn row(self, id: i32) -> i32 {
        let (held, index) = (self.rows.entries(), id as usize);
        match index {
            _ if held.contains(&index) => (index - held.start) as i32,
            _ if index < self.rows.whole() => NO_ROW,
            _ => i32::MAX,
        }
    }
}

impl Tape<'_> {
    /// This rank's tokens of the stream, from a table of which each tensor-parallel rank has some rows.
    pub fn embed(&mut self, ids: &[i32], embedding: Embedding) -> Result<Var> {
        let partial = self.look_up(ids, embedding)?;
        self.sum_and_scatter(partial)
    }

    /// The same, from a table that each of them has whole.
    pub fn embed_own(&mut self, ids: &[i32], embedding: Embedding) -> Result<Var> {
        self.look_up(&ids[Partition::in_group(self.shards.group(Tp)).range(ids.len())], embedding)
    }

    fn look_up(&mut self, ids: &[i32], embedding: Embedding) -> Result<Var> {
        let (table, rows): (_, Vec<_>) = (embedding.table, ids.iter().map(|&id| embedding.row(id)).collect());
        let frozen = embedding.frozen.map(|id| embedding.row(id as i32));
        let x = ops::embed(&self.shards.weight(table)?, &rows)?;
        Ok(self.record(x, move |backward, dx| {
            backward.for_weights(move |shards| Ok(ops::embed_backward(&dx, &rows, frozen, &shards.gradient(table)?)?))
        }))
    }
}
