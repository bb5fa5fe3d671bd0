//! Cuts long documents into pieces that give the whole document's ids, so that one huge file takes every core and
//! little memory.
//!
//! A cut lies between a word and what adjoins it, and is taken only if the text after it leaves the ids before it as
//! they are. The next piece is encoded behind some of the text before the cut, whose ids are then dropped: many
//! tokenizers treat the start of a text specially.

use std::path::Path;

use super::chunk::{Chunk, Place};
use crate::Result;
use crate::tokenizer::Tokenizer;

const PIECE_BYTES: usize = 1 << 17;
/// The bytes of text on each side of a cut that are encoded to test it.
const CONTEXT_BYTES: usize = 256;
/// How many cuts are tried before the piece is allowed to grow.
const ATTEMPTS: usize = 64;
/// The largest piece, in bytes. Tokenizers need about a hundred times a piece's size in memory.
const MAX_PIECE_BYTES: usize = 1 << 24;

/// A part of a document that one thread encodes.
pub(super) struct Piece {
    /// The context, then the piece's own text.
    pub text: String,
    /// How many ids the context has; `None` at the start of a document.
    context_ids: Option<usize>,
    pub ends_document: bool,
    place: Place,
}

impl Piece {
    /// The piece's ids, with `bos` and `eos` if it starts or ends a document.
    pub fn encode(&self, tokenizer: &Tokenizer, [bos, eos]: [Option<u32>; 2], path: &Path) -> Result<Vec<u32>> {
        let ids = tokenizer.encode(&self.text).map_err(|cause| {
            self.place
                .fault(path, format!("cannot tokenize the text from here on: {cause}; remove what it cannot spell"))
        })?;
        let bos = bos.filter(|_| self.context_ids.is_none() && !tokenizer.has_start_token(&ids));
        let eos = eos.filter(|_| self.ends_document);
        Ok(bos.into_iter().chain(ids.into_iter().skip(self.context_ids.unwrap_or(0))).chain(eos).collect())
    }
}

pub(super) struct Cutter<'a> {
    tokenizer: &'a Tokenizer,
    path: &'a Path,
    /// The piece that is being filled.
    open: Option<Piece>,
    /// Where in the open piece the search for a cut goes on.
    search_from: usize,
}

impl<'a> Cutter<'a> {
    pub fn new(tokenizer: &'a Tokenizer, path: &'a Path) -> Self {
        Self { tokenizer, path, open: None, search_from: PIECE_BYTES }
    }

    /// The pieces that this chunk completes.
    pub fn push(&mut self, chunk: &Chunk) -> Result<Vec<Piece>> {
        let new = |text, context_ids| Piece { text, context_ids, ends_document: false, place: chunk.place };
        let mut open = self.open.take().unwrap_or_else(|| new(String::new(), None));
        let mut pieces = Vec::new();
        let mut rest = chunk.text;
        while !rest.is_empty() {
            let (next, later) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES / 2));
            open.text.push_str(next);
            rest = later;
            if let Some((cut, context_start, context_ids)) = self.find_cut(&open.text) {
                let next = new(open.text[context_start..].into(), Some(context_ids));
                open.text.truncate(cut);
                pieces.push(std::mem::replace(&mut open, next));
                self.search_from = PIECE_BYTES;
            } else if open.text.len() > MAX_PIECE_BYTES {
                let message = format!("{} MiB of text have no break between words; add some", MAX_PIECE_BYTES >> 20);
                return Err(open.place.fault(self.path, message));
            }
        }
        if chunk.ends_document {
            pieces.push(Piece { ends_document: true, ..open });
            self.search_from = PIECE_BYTES;
        } else {
            self.open = Some(open);
        }
        Ok(pieces)
    }

    /// Returns a cut in `text`, the start of the context before it, and the number of that context's ids.
    fn find_cut(&mut self, text: &str) -> Option<(usize, usize, usize)> {
        let end = text.floor_char_boundary(text.len().saturating_sub(CONTEXT_BYTES));
        let start = text.floor_char_boundary(self.search_from);
        let searched = text.get(start..end)?;
        self.search_from = self.search_from.max(end);
        let kind = |c: char| (c.is_alphanumeric(), c.is_whitespace());
        let neighbours = searched.chars().zip(searched.char_indices().skip(1));
        let breaks = neighbours.filter(|&(before, (_, after))| {
            self.tokenizer.is_bytes() || (kind(before) != kind(after) && !before.is_whitespace())
        });
        breaks.take(ATTEMPTS).find_map(|(_, (at, _))| {
            let cut = start + at;
            let from = text.floor_char_boundary(cut - CONTEXT_BYTES);
            let to = text.floor_char_boundary(cut + CONTEXT_BYTES);
            let before = self.tokenizer.encode(&text[from..cut]).ok()?;
            let around = self.tokenizer.encode(&text[from..to]).ok()?;
            around.starts_with(&before).then_some((cut, from, before.len()))
        })
    }
}
