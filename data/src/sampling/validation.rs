//! One pass over the validation data.

use std::ops::Range;
use std::sync::Arc;

use super::batch::Shape;
use super::mix::{self, Share};
use super::{Batch, TokenStream};
use crate::{DataOptions, Result};

pub(crate) struct Validation {
    streams: Vec<TokenStream>,
    shape: Shape,
}

impl Validation {
    /// The batches of `streams`, each of which has two tokens or more.
    pub fn new(streams: Vec<TokenStream>, options: &DataOptions) -> Self {
        Self { streams, shape: Shape::of(options) }
    }

    pub fn batch_count(&self) -> u64 {
        self.samples().sum::<u64>().div_ceil(self.shape.global_batch as u64)
    }

    /// This rank's `rows` of every batch. Each stream is read in order. The streams are interleaved by size, so that
    /// the first batches represent them all.
    pub fn batches(self: Arc<Self>, rows: Range<usize>) -> impl Iterator<Item = Result<Batch>> {
        let mut shares: Vec<Share> = self.samples().map(|weight| Share { weight, drawn: 0 }).collect();
        (0..self.batch_count()).map(move |_| self.next_batch(&mut shares, &rows))
    }

    fn next_batch(&self, shares: &mut [Share], rows: &Range<usize>) -> Result<Batch> {
        let seq_len = self.shape.seq_len as u64;
        let mut batch = Batch::for_rows(rows, self.shape)?;
        for row in 0..self.shape.global_batch {
            let source = shares.iter().any(|share| share.drawn < share.weight).then(|| mix::draw(shares));
            match source {
                _ if !rows.contains(&row) => {}
                Some(source) => {
                    let stream = &self.streams[source];
                    let start = (shares[source].drawn - 1) * seq_len;
                    batch.push_sample(stream, start, (stream.len() - start).min(seq_len + 1) as usize, self.shape)?;
                }
                None => batch.push_row(&[], &[], self.shape),
            }
        }
        Ok(batch)
    }

    fn samples(&self) -> impl Iterator<Item = u64> {
        self.streams.iter().map(|stream| stream.samples(self.shape.seq_len))
    }
}
