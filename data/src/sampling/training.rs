//! The endless sequence of training batches.

use std::ops::Range;

use super::batch::Shape;
use super::cursor::{Position, VERSION};
use super::mix::{self, Share};
use super::{Batch, Cursor, TokenStream};
use crate::corpus::CorpusId;
use crate::random::{permute, random};
use crate::tokenizer::TokenizerId;
use crate::{DataOptions, Result};

pub(crate) struct Training {
    streams: Vec<TokenStream>,
    ids: Vec<CorpusId>,
    weights: Vec<u64>,
    shape: Shape,
    shuffle: bool,
    seed: u64,
    skip: Vec<[u64; 2]>,
}

impl Training {
    /// `sources` has a stream of two tokens or more for each of `options.train`.
    pub fn new(sources: Vec<(TokenStream, CorpusId)>, options: &DataOptions) -> Self {
        let (streams, ids): (Vec<_>, _) = sources.into_iter().unzip();
        let sources = options.train.iter().zip(&streams);
        let weights: Vec<f64> = sources.map(|(source, stream)| source.weight.unwrap_or(stream.len() as f64)).collect();
        Self {
            streams,
            ids,
            weights: mix::whole_weights(&weights),
            shape: Shape::of(options),
            shuffle: options.shuffle,
            seed: options.seed,
            skip: options.skip.clone(),
        }
    }

    pub fn tokens(&self) -> Option<u64> {
        self.streams.iter().map(|stream| (!stream.corpus.is_mock()).then(|| stream.len())).sum()
    }

    pub fn start(&self, tokenizer: Option<TokenizerId>) -> Cursor {
        let start =
            |(&id, stream): (_, &TokenStream)| Position { id, tokens_read: 0, train_tokens: Some(stream.len()) };
        Cursor {
            version: VERSION,
            seed: self.seed,
            seq_len: self.shape.seq_len,
            tokenizer,
            batches: 0,
            sources: self.ids.iter().zip(&self.streams).map(start).collect(),
            mix: self.weights.iter().map(|&weight| Share { weight, drawn: 0 }).collect(),
            dropped: Vec::new(),
        }
    }

    /// Reads `rows` of the batch at `cursor`, and moves the cursor past that batch.
    pub fn next_batch(&self, cursor: &mut Cursor, rows: Range<usize>) -> Result<Batch> {
        while self.skip.iter().any(|[first, last]| (first - 1..*last).contains(&cursor.batches)) {
            self.advance(cursor, 0..0)?;
        }
        self.advance(cursor, rows)
    }

    fn advance(&self, cursor: &mut Cursor, rows: Range<usize>) -> Result<Batch> {
        let Shape { global_batch, seq_len, .. } = self.shape;
        let mut batch = Batch::for_rows(&rows, self.shape)?;
        for row in 0..global_batch {
            let source = mix::draw(&mut cursor.mix);
            let (stream, tokens_read) = (&self.streams[source], &mut cursor.sources[source].tokens_read);
            if rows.contains(&row) {
                batch.push_sample(stream, self.sample_start(stream, *tokens_read), seq_len + 1, self.shape)?;
            }
            *tokens_read = tokens_read.wrapping_add(seq_len as u64);
        }
        cursor.batches = cursor.batches.wrapping_add(1);
        Ok(batch)
    }

    fn sample_start(&self, stream: &TokenStream, tokens_read: u64) -> u64 {
        if !self.shuffle {
            return tokens_read;
        }
        let (seq_len, samples) = (self.shape.seq_len as u64, stream.samples(self.shape.seq_len));
        let drawn = tokens_read / seq_len;
        let key = [stream.len(), seq_len, drawn / samples].into_iter().fold(self.seed, random);
        permute(drawn % samples, samples, key) * seq_len
    }
}
