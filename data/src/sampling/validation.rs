//! One pass over the validation data.

use std::ops::Range;
use std::sync::Arc;

use super::batch::Shape;
use super::mix::{self, Share};
use super::{Batch, TokenStream};
use crate::{DataOptions, Location, Result};

/// A rank's rows of one validation batch. They are all from one source, so that its loss is known apart.
#[derive(Clone, Debug, PartialEq)]
pub struct ValidationBatch {
    /// The rows.
    pub batch: Batch,
    /// The index of their source. It is 0 for rows that are all padding.
    pub source: usize,
}

pub(crate) struct Validation {
    sources: Vec<(Location, TokenStream)>,
    shape: Shape,
}

impl Validation {
    /// The batches of `sources`, each of which has two tokens or more.
    pub fn new(sources: Vec<(Location, TokenStream)>, options: &DataOptions) -> Self {
        Self { sources, shape: Shape::of(options) }
    }

    pub fn locations(&self) -> impl Iterator<Item = &Location> {
        self.sources.iter().map(|(location, _)| location)
    }

    pub fn batch_count(&self) -> u64 {
        self.samples().sum::<u64>().div_ceil(self.shape.global_batch as u64)
    }

    /// This rank's `rows` of every batch. Each source is read in order, in groups of as many samples as a rank has
    /// rows, which the ranks take in turn.
    pub fn batches(self: Arc<Self>, rows: Range<usize>, most: u64) -> impl Iterator<Item = Result<ValidationBatch>> {
        let group = rows.len().max(1);
        let ranks = self.shape.global_batch / group;
        let counts = self.samples_in(most);
        let groups: u64 = counts.iter().map(|count| count.div_ceil(group as u64)).sum();
        let groups_of = move |(source, count): (usize, u64)| {
            (0..count).step_by(group).map(move |first| (source, first..count.min(first + group as u64)))
        };
        let mut own = counts.into_iter().enumerate().flat_map(groups_of).skip(rows.start / group).step_by(ranks);
        (0..groups.div_ceil(ranks as u64)).map(move |_| {
            let (source, samples) = own.next().unwrap_or((0, 0..0));
            Ok(ValidationBatch { batch: self.read(source, samples, &rows)?, source })
        })
    }

    /// How many samples each source has in `batches` global batches. The shares are by size, so that a few batches
    /// represent all sources. A source whose share rounds to nothing adds one sample, so that it has a loss.
    fn samples_in(&self, batches: u64) -> Vec<u64> {
        if batches >= self.batch_count() {
            return self.samples().collect();
        }
        let mut shares: Vec<Share> = self.samples().map(|weight| Share { weight, drawn: 0 }).collect();
        for _ in 0..batches * self.shape.global_batch as u64 {
            mix::draw(&mut shares);
        }
        shares.iter().map(|share| share.drawn.max(1).min(share.weight)).collect()
    }

    /// These `samples` of a source, padded to the number of `rows`.
    fn read(&self, source: usize, mut samples: Range<u64>, rows: &Range<usize>) -> Result<Batch> {
        let (_, stream) = &self.sources[source];
        let seq_len = self.shape.seq_len as u64;
        let mut batch = Batch::for_rows(rows, self.shape)?;
        for _ in rows.clone() {
            match samples.next().map(|sample| sample * seq_len) {
                Some(start) => {
                    batch.push_sample(stream, start, (stream.len() - start).min(seq_len + 1) as usize, self.shape)?;
                }
                None => batch.push_row(&[], &[], self.shape),
            }
        }
        Ok(batch)
    }

    fn samples(&self) -> impl Iterator<Item = u64> {
        self.sources.iter().map(|(_, stream)| stream.samples(self.shape.seq_len))
    }
}
