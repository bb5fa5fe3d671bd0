//! Packed (varlen) sequences: how a micro-batch's tokens form sequences and documents.

use crate::{Device, Error, Result, Tensor};

/// Sequences of one length, one after another, each holding one or more documents.
#[derive(Clone, Debug)]
pub struct Sequences {
    length: usize,
    continues: bool,
    positions: Tensor,
}

impl Sequences {
    /// Makes sequences from `positions`: for each token, how many tokens of its document come before it in its
    /// sequence. So a zero starts a document, and nothing before it reaches the tokens from there on.
    pub fn new(device: &Device, length: usize, positions: &[i32]) -> Result<Self> {
        let sequences = Self::continuing(device, length, positions)?;
        if sequences.continues {
            return Err(Error::argument("sequences", "each must start a document"));
        }
        Ok(sequences)
    }

    /// As `new`, for the later parts of sequences: the positions also count tokens that came before them.
    pub fn continuing(device: &Device, length: usize, positions: &[i32]) -> Result<Self> {
        let counts_up = |sequence: &[i32]| {
            sequence[0] >= 0 && sequence.windows(2).all(|pair| pair[1] == 0 || pair[0].checked_add(1) == Some(pair[1]))
        };
        let whole = !positions.is_empty() && positions.len().is_multiple_of(length);
        if !whole || !positions.chunks(length).all(counts_up) {
            let fault = format!("{} positions must form sequences of {length} that count up", positions.len());
            return Err(Error::argument("sequences", fault));
        }
        let continues = positions.iter().step_by(length).any(|&first| first > 0);
        Ok(Self { length, continues, positions: Tensor::from_i32(device, positions)? })
    }

    /// Whether some sequence begins inside a document.
    pub(crate) fn continues(&self) -> bool {
        self.continues
    }

    /// The number of sequences.
    pub fn count(&self) -> usize {
        self.tokens() / self.length
    }

    /// Tokens per sequence.
    pub fn length(&self) -> usize {
        self.length
    }

    /// The number of tokens in all sequences.
    pub fn tokens(&self) -> usize {
        self.positions.len()
    }

    /// Each token's position in its document, as I32 `[tokens, 1]`.
    pub(crate) fn positions(&self) -> &Tensor {
        &self.positions
    }
}
