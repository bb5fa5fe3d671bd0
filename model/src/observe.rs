//! Copying a forward's activations to the host, as regions of the whole micro-batch's.

use std::ops::Range;

use primus_rt_collectives::Axis;
use primus_rt_kernels::Tensor;

use crate::autograd::{Residual, Tape};
use crate::error::Result;
use crate::nn::Head;
use crate::params::Region;
use crate::partition::Partition;
use crate::stage::Stage;
use crate::tokens::{MicroBatch, ZigzagLayout};

pub(crate) struct Observer<'a> {
    found: &'a mut Vec<(Region, Vec<f32>)>,
    runs: ZigzagLayout,
    /// This rank's rows of the stream.
    rows: Range<usize>,
    /// `[sequences, seq_len, hidden_size]`.
    shape: [usize; 3],
    head: Head,
    last_unit: usize,
}

impl<'a> Observer<'a> {
    pub fn new(stage: &Stage, batch: &MicroBatch, runs: ZigzagLayout, found: &'a mut Vec<(Region, Vec<f32>)>) -> Self {
        let rows = Partition::in_group(stage.shards.group(Axis::Tp)).range(runs.rows());
        let shape = [runs.sequences, batch.seq_len, stage.spec.hidden_size];
        Self { found, runs, rows, shape, head: stage.transformer.head, last_unit: stage.transformer.last_unit() }
    }

    /// Takes a block's output, and gives it back unless it was the final norm's.
    pub fn see(&mut self, t: &Tape, block: usize, stream: Residual) -> Result<Option<Residual>> {
        if block == self.last_unit {
            return self.logits(t, &t.gather_rows(&stream.sum()?)?).map(|()| None);
        }
        let name = block.checked_sub(1).map_or("embedding".into(), |layer| format!("block.{layer}"));
        let values = stream.sum()?.columns(0..self.shape[2])?;
        for (rows, tokens) in self.runs.places(self.rows.clone()) {
            let region = Region { rows: tokens, ..Region::whole(&name, &self.shape) };
            self.found.push((region, values.rows(rows)?.to_f32()?));
        }
        Ok(Some(stream))
    }

    fn logits(&mut self, t: &Tape, x: &Tensor) -> Result<()> {
        let (seq_len, vocab) = (self.shape[1], self.head.vocab);
        for (rows, tokens) in self.runs.places(0..x.height()).filter(|(_, tokens)| tokens.start < seq_len) {
            let region =
                Region { rows: tokens, columns: vocab.entries(), ..Region::whole("logits", &[seq_len, vocab.whole()]) };
            self.found.push((region, t.logits(&x.rows(rows)?, self.head)?));
        }
        Ok(())
    }
}
