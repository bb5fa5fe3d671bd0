//! `data.split`: cuts a source into training and validation tokens.

use std::ops::Range;

use crate::corpus::Corpus;
use crate::{DataOptions, Result};

const MOCK_VALID_SAMPLES: u64 = 64;

/// The training and the validation tokens of a source.
pub(super) fn ranges(corpus: &Corpus, options: &DataOptions) -> Result<[Range<u64>; 2]> {
    let Some(shares) = &options.split else { return Ok([0..corpus.len(), 0..0]) };
    if corpus.is_mock() {
        let valid = if shares[1] > 0.0 { mock_validation(corpus, options) } else { 0..0 };
        return Ok([0..corpus.len(), valid]);
    }
    let total: f64 = shares.iter().sum();
    let cut = |share: f64| ((share / total * corpus.len() as f64).round() as u64).min(corpus.len());
    let train_end = cut(shares[0]);
    let valid_end = cut(shares[0] + shares[1]);
    // A cut moves to the nearest document boundary, unless documents are so few that this would halve a share.
    let held_out = if valid_end > train_end { valid_end } else { corpus.len() } - train_end;
    let snap = |cut: u64| -> Result<u64> {
        let boundary = corpus.nearest_boundary(cut)?;
        Ok(if 2 * boundary.abs_diff(cut) < train_end.min(held_out) { boundary } else { cut })
    };
    let train_end = snap(train_end)?;
    let valid_end = snap(valid_end)?;
    let is_in_one_conversation =
        shares[1] > 0.0 && corpus.has_conversations() && corpus.document_starts(train_end..valid_end)?.is_empty();
    if is_in_one_conversation && let Some(held_out) = conversation_before(corpus, train_end)? {
        return Ok([0..held_out.start, held_out]);
    }
    Ok([0..train_end, train_end..valid_end])
}

/// The last conversation that starts before `token`, unless no other would be left to train on.
fn conversation_before(corpus: &Corpus, token: u64) -> Result<Option<Range<u64>>> {
    Ok(corpus.conversations()?.into_iter().skip(1).rfind(|tokens| tokens.start < token))
}

/// The last few samples of mock data, which training never reaches.
pub(super) fn mock_validation(corpus: &Corpus, options: &DataOptions) -> Range<u64> {
    corpus.len() - (MOCK_VALID_SAMPLES * options.seq_len as u64 + 1)..corpus.len()
}
