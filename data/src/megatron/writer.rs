//! Writes a pair of token files in one pass, keeping nothing in memory for each document.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::{HEADER_BYTES, MAGIC, TokenType, VERSION};
use crate::{Error, Result};

const BUFFER_BYTES: usize = 1 << 20;

pub(crate) struct Writer<'a> {
    bin: BufWriter<&'a File>,
    idx: BufWriter<&'a File>,
    targets: BufWriter<&'a File>,
    path: &'a Path,
    token_type: TokenType,
    /// The most tokens in a sequence. The index stores lengths as i32, so a longer document takes several sequences.
    pub(super) max_sequence_len: u64,
    /// The number of tokens in the sequence being written.
    pending: u64,
    sequences: u64,
    /// The sequences that continue a document, in order.
    continuations: Vec<u64>,
}

impl<'a> Writer<'a> {
    /// Starts writing into three empty files, of which `idx` must also be readable. `targets` stays empty for text.
    /// `path` is for messages.
    pub fn new([bin, idx, targets]: [&'a File; 3], vocab_size: usize, path: &'a Path) -> Result<Self> {
        let mut idx = BufWriter::with_capacity(BUFFER_BYTES, idx);
        idx.write_all(&[0; HEADER_BYTES]).map_err(|cause| Error::writing(path, cause))?;
        Ok(Self {
            bin: BufWriter::with_capacity(BUFFER_BYTES, bin),
            idx,
            targets: BufWriter::new(targets),
            path,
            token_type: if vocab_size <= 1 << 16 { TokenType::U16 } else { TokenType::I32 },
            max_sequence_len: i32::MAX as u64,
            pending: 0,
            sequences: 0,
            continuations: Vec::new(),
        })
    }

    /// Adds ids, all below the vocabulary size, to the current document.
    pub fn push(&mut self, ids: &[u32], ends_document: bool) -> Result<()> {
        self.write_ids(ids, ends_document).map_err(|cause| Error::writing(self.path, cause))
    }

    /// Says for each of the ids just added whether it is a target.
    pub fn push_targets(&mut self, is_target: &[bool]) -> Result<()> {
        let bytes: Vec<u8> = is_target.iter().map(|&is_target| is_target.into()).collect();
        self.targets.write_all(&bytes).map_err(|cause| Error::writing(self.path, cause))
    }

    /// Completes the index, after the last document has ended.
    pub fn finish(mut self) -> Result<()> {
        self.write_index().map_err(|cause| Error::writing(self.path, cause))
    }

    fn write_ids(&mut self, ids: &[u32], ends_document: bool) -> io::Result<()> {
        let bytes: Vec<u8> = match self.token_type {
            TokenType::U16 => ids.iter().flat_map(|&id| (id as u16).to_le_bytes()).collect(),
            _ => ids.iter().flat_map(|id| id.to_le_bytes()).collect(),
        };
        self.bin.write_all(&bytes)?;
        self.pending += ids.len() as u64;
        while self.pending > self.max_sequence_len {
            self.end_sequence(self.max_sequence_len)?;
            self.continuations.push(self.sequences);
        }
        if ends_document { self.end_sequence(self.pending) } else { Ok(()) }
    }

    fn end_sequence(&mut self, len: u64) -> io::Result<()> {
        self.pending -= len;
        self.sequences += 1;
        self.idx.write_all(&(len as i32).to_le_bytes())
    }

    fn write_index(&mut self) -> io::Result<()> {
        self.bin.flush()?;
        self.targets.flush()?;
        self.idx.flush()?;
        self.write_offsets()?;
        for first in (0..=self.sequences).filter(|sequence| self.continuations.binary_search(sequence).is_err()) {
            self.idx.write_all(&first.to_le_bytes())?;
        }
        self.idx.flush()?;
        let entries = self.sequences + 1 - self.continuations.len() as u64;
        let [version, sequences, entries] = [VERSION, self.sequences, entries].map(u64::to_le_bytes);
        let header = [&MAGIC[..], &version, &[self.token_type as u8], &sequences, &entries].concat();
        self.idx.get_ref().write_all_at(&header, 0)
    }

    /// Appends the running sum of the lengths, which it reads back from the file.
    fn write_offsets(&mut self) -> io::Result<()> {
        let mut offset = 0u64;
        let all_bytes = 4 * self.sequences;
        for start in (0..all_bytes).step_by(BUFFER_BYTES) {
            let mut lengths = vec![0; BUFFER_BYTES.min((all_bytes - start) as usize)];
            self.idx.get_ref().read_exact_at(&mut lengths, HEADER_BYTES as u64 + start)?;
            for &length in lengths.as_chunks().0 {
                self.idx.write_all(&offset.to_le_bytes())?;
                offset += u64::from(u32::from_le_bytes(length)) * self.token_type.bytes() as u64;
            }
        }
        Ok(())
    }
}
