//! The ops at the two ends of a model: from tokens, and to the loss. Tensor parallelism cuts both by the vocabulary.

use primus_rt_collectives::Axis::Tp;
use primus_rt_kernels::ops::{self, CrossEntropy};
use primus_rt_kernels::{DType, Device, Tensor, padded};

use super::weight::Weight;
use super::{Tape, Var};
use crate::error::Result;
use crate::options::Fp8;
use crate::params::{Axis, Declare, ParamId, Reading};
use crate::share::Share;

/// The id that looks up a row of zeros.
const NO_ROW: i32 = -1;

#[derive(Clone, Copy)]
pub(crate) struct Embedding {
    pub table: ParamId,
    rows: Axis,
    /// The id whose row gets no gradient from being looked up.
    frozen: Option<usize>,
}

impl Embedding {
    pub fn new(declare: &mut Declare, name: &str, rows: Axis, hidden: Axis, frozen: Option<usize>) -> Self {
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

#[derive(Clone, Copy)]
pub(crate) struct Head {
    weight: Weight,
    /// The block that holds the weight.
    pub block: usize,
    pub vocab: Axis,
}

impl Head {
    /// It has a matrix of its own, unless it is `tied` to a table.
    pub fn new(declare: &mut Declare, tied: Option<ParamId>, vocab: Axis, hidden: Axis) -> Self {
        let matrix = tied.unwrap_or_else(|| declare.matrix(&[("lm_head", vocab)], hidden));
        Self { weight: Weight::sharing(declare, "lm_head", matrix), block: matrix.block, vocab }
    }

    /// How many tokens' logits exist at once. Each chunk rereads the weight and its gradient, so it should be large.
    fn chunk(self, device: &Device) -> usize {
        let logits = if device.is_cpu() { 1 << 25 } else { 1 << 31 };
        // Quantised copies of the logits' gradient and of the weight share that room.
        let shares = self.weight.mode().map_or(1, |mode| if mode == Fp8::PerBlock { 4 } else { 2 });
        (logits / self.vocab.stored()).clamp(64, 8192) / shares
    }
}

/// What a micro-batch should predict, and what becomes of its loss.
#[derive(Clone, Copy)]
pub(crate) struct Targets<'a> {
    pub ids: &'a [i32],
    /// The summed loss is added to this one f32.
    pub loss: &'a Tensor,
    /// Gradients are those of this multiple of the summed loss. Evaluation has none.
    pub gradient_scale: Option<f32>,
}

impl Tape<'_> {
    /// This rank's tokens of the stream, from a table of which each tensor-parallel rank has some rows.
    pub fn embed(&mut self, ids: &[i32], embedding: Embedding) -> Result<Var> {
        let partial = self.look_up(ids, embedding)?;
        self.sum_and_scatter(partial)
    }

    /// The same, from a table that each of them has whole.
    pub fn embed_own(&mut self, ids: &[i32], embedding: Embedding) -> Result<Var> {
        self.look_up(&ids[Share::in_group(self.shards.group(Tp)).range(ids.len())], embedding)
    }

    /// This rank's unpadded logits, on the host.
    pub fn logits(&self, x: &Tensor, head: Head) -> Result<Vec<f32>> {
        let (Head { weight, vocab, .. }, shards) = (head, self.shards);
        let (input, matrix) = (weight.input(shards, x.clone(), false)?, weight.matrix(shards, Reading::Forward)?);
        Ok(weight.forward(shards, &input, &matrix, x.dtype())?.columns(0..vocab.size())?.to_f32()?)
    }

    /// The head and its cross-entropy. Logits are too large to keep, so both gradients are made here, chunk by chunk.
    pub fn head_loss(&mut self, x: Var, head: Head, targets: Targets) -> Result<()> {
        let (weight, shards, all) = (head.weight, self.shards, self.gather_rows(&x.value)?);
        let (ids, chunk) = (Tensor::from_i32(shards.device(), targets.ids)?, head.chunk(shards.device()));
        let dall = targets.gradient_scale.map(|_| all.empty_like()).transpose()?;
        let matrix = weight.matrix(shards, Reading::Both)?;
        let matrix = if dall.is_some() { matrix.written_if_compact()? } else { matrix };
        for first in (0..ids.len()).step_by(chunk) {
            let rows = first..ids.len().min(first + chunk);
            let x = weight.input(shards, all.rows(rows.clone())?, dall.is_some())?;
            let logits = weight.forward(shards, &x, &matrix, all.dtype())?;
            self.cross_entropy(&logits, head.vocab, &ids.rows(rows.clone())?, targets)?;
            if let Some(dall) = &dall {
                let dlogits = weight.output_gradient(shards, logits)?;
                weight.input_grad(&dlogits, &matrix, &dall.rows(rows)?)?;
                weight.weight_grad(shards, &dlogits, &x)?;
            }
        }
        dall.map_or(Ok(()), |dall| x.gradient.send(self.sequence_cut().scatter(dall)?.wait()?))
    }

    fn look_up(&mut self, ids: &[i32], embedding: Embedding) -> Result<Var> {
        let (table, rows): (_, Vec<_>) = (embedding.table, ids.iter().map(|&id| embedding.row(id)).collect());
        let frozen = embedding.frozen.map(|id| embedding.row(id as i32));
        let x = ops::embed(&self.shards.weight(table)?, &rows)?;
        Ok(self.record(x, move |backward, dx| {
            backward.for_weights(move |shards| Ok(ops::embed_backward(&dx, &rows, frozen, &shards.gradient(table)?)?))
        }))
    }

    /// Turns the logits into their gradient, in training. Those of padding rows are zero, and so are their own gradient.
    fn cross_entropy(&self, logits: &Tensor, vocab: Axis, ids: &Tensor, targets: Targets) -> Result<()> {
        let op = CrossEntropy { vocab: vocab.size(), gradient_scale: targets.gradient_scale };
        let logits = &logits.columns(0..padded(vocab.size()))?;
        if vocab.size() == vocab.whole() {
            return Ok(op.run(logits, ids, targets.loss)?);
        }
        let log_sums = Tensor::empty(logits.device(), DType::F32, 1, logits.height())?;
        op.log_sums(logits, &log_sums)?;
        Ok(op.run_part(logits, vocab.entries().start, &self.gather_rows(&log_sums)?, ids, targets.loss)?)
    }
}
