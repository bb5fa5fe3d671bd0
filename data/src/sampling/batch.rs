//! Turns positions in a token stream into the arrays that a model reads.

use std::ops::Range;

use super::TokenStream;
use crate::corpus::Corpus;
use crate::error::refused;
use crate::{DataOptions, Result};

/// The target of a token that does not count towards the loss.
pub const UNCOUNTED: i32 = -1;

/// The most tokens that one rank may read in a step.
pub const MAX_TOKENS_PER_RANK: usize = 1 << 28;

/// One rank's samples of a global batch. Each array is `[rows, seq_len]`, row-major.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// The inputs.
    pub tokens: Vec<i32>,
    /// The token after each input, or [`UNCOUNTED`].
    pub targets: Vec<i32>,
    /// How many tokens precede each input in its sample or, when packed, in its document's piece of the sample.
    pub positions: Vec<i32>,
}

impl Batch {
    /// The number of targets that count towards the loss.
    pub fn counted_targets(&self) -> usize {
        self.targets.iter().filter(|&&target| target != UNCOUNTED).count()
    }

    /// An empty batch with room for this rank's `rows`.
    pub(super) fn for_rows(rows: &Range<usize>, shape: Shape) -> Result<Self> {
        let Shape { global_batch, seq_len, .. } = shape;
        if rows.end > global_batch {
            return Err(refused!("the rows {rows:?} lie outside train.global_batch = {global_batch}"));
        }
        let tokens = rows.len() * seq_len;
        if tokens > MAX_TOKENS_PER_RANK {
            return Err(refused!(
                "train.global_batch = {global_batch} and data.seq_len = {seq_len} give a rank {tokens} tokens per \
                 step; lower them or add ranks, to stay within {MAX_TOKENS_PER_RANK}"
            ));
        }
        let array = || Vec::with_capacity(tokens);
        Ok(Self { tokens: array(), targets: array(), positions: array() })
    }

    /// Adds the sample made of `len` tokens from `start`, wrapping at the stream's end. A whole sample has
    /// `seq_len + 1` tokens.
    pub(super) fn push_sample(&mut self, stream: &TokenStream, start: u64, len: usize, shape: Shape) -> Result<()> {
        if let Some(packing) = &stream.packing {
            return self.push_conversations(&stream.corpus, packing.sample_at(start), shape);
        }
        let ids = stream.read(start, len)?;
        let document_starts = if shape.packed { stream.document_starts(start, len)? } else { Vec::new() };
        self.push_row(&ids, &document_starts, shape);
        Ok(())
    }

    /// Adds a row in which each of `conversations` is a document, and the padding is one more.
    fn push_conversations(&mut self, corpus: &Corpus, conversations: &[Range<u64>], shape: Shape) -> Result<()> {
        let mut room = shape.seq_len;
        for tokens in conversations {
            let ids = corpus.read(tokens.clone())?;
            let labelled = ids.iter().zip(corpus.targets(tokens.clone())?).skip(1);
            self.targets.extend(labelled.map(|(&id, is_target)| if is_target { id } else { UNCOUNTED }));
            self.targets.push(UNCOUNTED);
            self.positions.extend(0..ids.len() as i32);
            room -= ids.len();
            self.tokens.extend(ids);
        }
        self.push_row(&[], &[], Shape { seq_len: room, ..shape });
        Ok(())
    }

    /// Adds a row, padded to `seq_len`. `document_starts` holds indices into `ids`, in order.
    pub(super) fn push_row(&mut self, ids: &[i32], document_starts: &[usize], shape: Shape) {
        let starts_document = |i| document_starts.binary_search(&i).is_ok();
        let mut first = 0;
        for i in 0..shape.seq_len {
            if starts_document(i) {
                first = i;
            }
            self.tokens.push(ids.get(i).copied().unwrap_or(0));
            self.targets.push(ids.get(i + 1).copied().filter(|_| !starts_document(i + 1)).unwrap_or(UNCOUNTED));
            self.positions.push((i - first) as i32);
        }
    }
}

/// The options that say what a global batch looks like.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub global_batch: usize,
    pub seq_len: usize,
    pub packed: bool,
}

impl Shape {
    pub fn of(options: &DataOptions) -> Self {
        Self { global_batch: options.global_batch, seq_len: options.seq_len, packed: options.packed }
    }
}
