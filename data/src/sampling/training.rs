//! The endless sequence of training batches.

use std::collections::HashSet;
use std::ops::Range;
use std::path::PathBuf;

use super::batch::Shape;
use super::cursor::{Position, VERSION};
use super::mix::{self, Share};
use super::{Batch, Cursor, TokenStream};
use crate::identity::{Identity, PartChecksums};
use crate::random::{permute, random};
use crate::tokenizer::TokenizerId;
use crate::{DataOptions, Location, Result};

/// One entry of `data.train`, opened.
pub(crate) struct TrainingSource {
    pub location: Location,
    /// The tokens to train on, of which there are two or more.
    pub stream: TokenStream,
    pub identity: Identity,
    /// Whether the tokens were made from text, and so lie in no file that the user knows.
    pub is_text: bool,
}

/// How many passes a run makes over one training source.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Epochs {
    /// The source.
    pub source: Location,
    /// The number of tokens in one epoch of the source.
    pub tokens: u64,
    /// The number of epochs by the end of the run, those before a resume included.
    pub epochs: f64,
}

pub(crate) struct Training {
    sources: Vec<TrainingSource>,
    weights: Vec<u64>,
    shape: Shape,
    shuffle: bool,
    seed: u64,
    skip: Vec<[u64; 2]>,
}

impl Training {
    /// The batches of `sources`, which has an entry for each of `options.train`.
    pub fn new(sources: Vec<TrainingSource>, options: &DataOptions) -> Self {
        let pairs = options.train.iter().zip(&sources);
        let weights: Vec<f64> =
            pairs.map(|(given, opened)| given.weight.unwrap_or(opened.stream.len() as f64)).collect();
        Self {
            sources,
            weights: mix::whole_weights(&weights),
            shape: Shape::of(options),
            shuffle: options.shuffle,
            seed: options.seed,
            skip: options.skip.clone(),
        }
    }

    pub fn sources(&self) -> &[TrainingSource] {
        &self.sources
    }

    pub fn is_packed(&self) -> bool {
        self.shape.packed
    }

    /// See [`Data::steps_to_epochs`](crate::Data::steps_to_epochs).
    pub fn steps_to_epochs(&self, cursor: &Cursor, epochs: f64) -> Option<i128> {
        let Shape { global_batch, seq_len, .. } = self.shape;
        let mut samples_per_epoch = 0;
        let mut samples_read = 0;
        for ((source, position), &weight) in self.sources.iter().zip(&cursor.sources).zip(&self.weights) {
            if weight > 0 {
                samples_per_epoch += (!source.stream.corpus.is_mock()).then(|| source.stream.samples(seq_len))?;
                samples_read += i128::from(position.tokens_read / seq_len as u64);
            }
        }
        // Just under the product, so that 0.1 epochs of 30 samples are 3 and not 4.
        let samples = (epochs * samples_per_epoch as f64 * (1.0 - 4.0 * f64::EPSILON)).ceil() as i128;
        let batches = -(samples_read - samples).div_euclid(global_batch as i128);
        let is_ahead = |batch: &u64| (1..=batches).contains(&(i128::from(*batch) - i128::from(cursor.batches)));
        let skipped: HashSet<u64> = self.skip.iter().flat_map(|&[first, last]| first..=last).filter(is_ahead).collect();
        Some(batches - skipped.len() as i128)
    }

    /// The number of tokens in one epoch of all sources; `None` with mock data.
    pub fn tokens(&self) -> Option<u64> {
        self.sources.iter().map(|source| (!source.stream.corpus.is_mock()).then(|| source.stream.len())).sum()
    }

    /// Each source's epochs once `steps` more batches have been read from `cursor`. Mock data has none.
    pub fn epochs(&self, cursor: &Cursor, steps: u64) -> Vec<Epochs> {
        let tokens_ahead = steps as f64 * self.shape.global_batch as f64 * self.shape.seq_len as f64;
        let total_weight = self.weights.iter().sum::<u64>() as f64;
        let mut all = Vec::new();
        for ((source, position), &weight) in self.sources.iter().zip(&cursor.sources).zip(&self.weights) {
            if !source.stream.corpus.is_mock() {
                let tokens = source.stream.len();
                let tokens_read = position.tokens_read as f64 + tokens_ahead * weight as f64 / total_weight;
                all.push(Epochs { source: source.location.clone(), tokens, epochs: tokens_read / tokens as f64 });
            }
        }
        all
    }

    /// The cursor of a new run.
    pub fn start(&self, tokenizer: Option<TokenizerId>) -> Cursor {
        let position = |source: &TrainingSource| Position {
            id: source.identity.id,
            parts: source.identity.parts.clone(),
            tokens_read: 0,
            train_tokens: Some(source.stream.corpus_tokens()),
        };
        Cursor {
            version: VERSION,
            seed: self.seed,
            seq_len: self.shape.seq_len,
            tokenizer,
            batches: 0,
            sources: self.sources.iter().map(position).collect(),
            mix: self.weights.iter().map(|&weight| Share { weight, drawn: 0 }).collect(),
            dropped: Vec::new(),
        }
    }

    /// Moves `start`, the cursor of a new run, to the checkpoint's position `saved`.
    pub fn resume(&self, start: Cursor, saved: &Cursor) -> Result<Cursor> {
        start.continue_from(saved, &|index, parts| self.changed_file(index, parts))
    }

    /// Like [`resume`](Self::resume), for a branch, whose seed and sources may differ.
    pub fn branch(&self, start: Cursor, saved: &Cursor) -> Result<Cursor> {
        start.branch_from(saved, &|index, parts| self.changed_file(index, parts))
    }

    /// Reads `rows` of the batch at `cursor`, and moves the cursor past that batch.
    pub fn next_batch(&self, cursor: &mut Cursor, rows: Range<usize>) -> Result<Batch> {
        while self.skip.iter().any(|[first, last]| (first - 1..*last).contains(&cursor.batches)) {
            self.advance(cursor, 0..0)?;
        }
        self.advance(cursor, rows)
    }

    fn changed_file(&self, index: usize, saved: &PartChecksums) -> Result<Option<PathBuf>> {
        let source = &self.sources[index];
        let file = source.identity.changed_file(&source.stream.corpus, saved)?;
        Ok(file.map(|file| if source.is_text { source.location.to_string().into() } else { file.into() }))
    }

    fn advance(&self, cursor: &mut Cursor, rows: Range<usize>) -> Result<Batch> {
        let Shape { global_batch, seq_len, .. } = self.shape;
        let mut batch = Batch::for_rows(&rows, self.shape)?;
        for row in 0..global_batch {
            let source = mix::draw(&mut cursor.mix);
            let stream = &self.sources[source].stream;
            let tokens_read = &mut cursor.sources[source].tokens_read;
            if rows.contains(&row) {
                batch.push_sample(stream, self.sample_start(stream, *tokens_read), seq_len + 1, self.shape)?;
            }
            *tokens_read = tokens_read.wrapping_add(seq_len as u64);
        }
        cursor.batches = cursor.batches.wrapping_add(1);
        Ok(batch)
    }

    /// Where a source's next sample starts. Each epoch is shuffled by a permutation of its own.
    fn sample_start(&self, stream: &TokenStream, tokens_read: u64) -> u64 {
        if !self.shuffle {
            return tokens_read;
        }
        let seq_len = self.shape.seq_len as u64;
        let samples = stream.samples(self.shape.seq_len);
        let drawn = tokens_read / seq_len;
        let epoch = drawn / samples;
        let key = [stream.len(), seq_len, epoch].into_iter().fold(self.seed, random);
        permute(drawn % samples, samples, key) * seq_len
    }
}
