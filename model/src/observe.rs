//! Copying a forward's activations to the host, as regions of the whole micro-batch's activations.

use primus_rt_collectives::Axis;
use primus_rt_kernels::Tensor;

use crate::autograd::{Residual, Tape};
use crate::error::Result;
use crate::nn::Head;
use crate::parallel::ZigzagLayout;
use crate::params::Region;
use crate::partition::Partition;
use crate::transformer::Transformer;

/// Collects the residual stream after the embedding and after each layer, and the first sequence's logits.
pub(crate) struct Observer<'a> {
    found: &'a mut Vec<(Region, Vec<f32>)>,
    zigzag: ZigzagLayout,
    /// The shape of the whole residual stream: `[sequences, seq_len, hidden_size]`.
    shape: [usize; 3],
    head: Head,
    last_unit: usize,
    stream_unit: f32,
}

impl<'a> Observer<'a> {
    pub fn new(
        transformer: &Transformer,
        zigzag: ZigzagLayout,
        hidden_size: usize,
        found: &'a mut Vec<(Region, Vec<f32>)>,
    ) -> Self {
        let shape = [zigzag.sequences, zigzag.seq_len, hidden_size];
        Self {
            found,
            zigzag,
            shape,
            head: transformer.head,
            last_unit: transformer.last_unit(),
            stream_unit: transformer.stream_unit,
        }
    }

    /// Copies the residual stream after the embedding or a layer to the host, and returns it. After the last unit (the
    /// final norm) it runs the LM head, copies the first sequence's logits instead, and returns `None`.
    pub fn see(&mut self, t: &Tape, unit: usize, stream: Residual) -> Result<Option<Residual>> {
        if unit == self.last_unit {
            return self.logits(t, &t.all_gather_tp(&stream.sum()?)?).map(|()| None);
        }
        let name = unit.checked_sub(1).map_or("embedding".into(), |layer| format!("block.{layer}"));
        let values = stream.sum()?.columns(0..self.shape[2])?;
        let own_rows = Partition::in_group(t.ctx.group(Axis::Tp)).range(self.zigzag.rows());
        for (rows, tokens) in self.zigzag.token_ranges(own_rows) {
            let region = Region { rows: tokens, ..Region::whole(&name, &self.shape) };
            let stored = values.rows(rows)?.to_f32()?;
            self.found.push((region, stored.into_iter().map(|value| self.stream_unit * value).collect()));
        }
        Ok(Some(stream))
    }

    fn logits(&mut self, t: &Tape, x: &Tensor) -> Result<()> {
        let seq_len = self.zigzag.seq_len;
        let vocab = self.head.vocab;
        for (rows, tokens) in self.zigzag.token_ranges(0..x.height()).filter(|(_, tokens)| tokens.start < seq_len) {
            let region =
                Region { rows: tokens, columns: vocab.entries(), ..Region::whole("logits", &[seq_len, vocab.whole()]) };
            self.found.push((region, t.logits(&x.rows(rows)?, self.head)?));
        }
        Ok(())
    }
}
