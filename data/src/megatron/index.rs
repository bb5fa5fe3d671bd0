//! The `.idx` parser. It builds no table: the byte offsets, which must follow each other without a gap, already say
//! at which token each sequence starts.
//!
//! After the header come three arrays: each sequence's length (i32), each sequence's byte offset in the `.bin` (i64),
//! and each document's first sequence (i64), which ends with the number of sequences. A multimodal index has a fourth
//! array, with each sequence's mode (i8). Megatron's GPT data set ignores the modes, and so does this parser.

use std::ops::Range;

use super::storage::ReadAt;
use super::{HEADER_BYTES, MAGIC, TokenType, VERSION};

/// A value, or what is wrong with the index. The caller adds the file's name and the advice.
pub(super) type Checked<T> = Result<T, String>;

const SAMPLED_WINDOWS: usize = 8;
const WINDOW_ENTRIES: usize = 64;
/// The most entries that are read at once while a whole index is checked.
const BLOCK_ENTRIES: usize = 1 << 14;

/// The sizes of a pair of token files.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub token_type: TokenType,
    sequences: usize,
    documents: usize,
    bin_bytes: u64,
}

impl Header {
    /// Parses `start`, the first bytes of an `.idx`, and checks it against that file's size.
    fn parse(start: &[u8], idx_bytes: u64, bin_bytes: u64) -> Checked<Self> {
        if !MAGIC.starts_with(&start[..start.len().min(MAGIC.len())]) {
            return Err("the .idx does not start with MMIDIDX, so it is not a Megatron index".into());
        }
        if start.len() < HEADER_BYTES {
            return Err(format!("the .idx is truncated: it has {idx_bytes} bytes, less than a header"));
        }
        let number_at = |at: usize| u64::from_le_bytes(std::array::from_fn(|byte| start[at + byte]));
        let version = number_at(9);
        let code = start[17];
        let sequences = number_at(18);
        let entries = number_at(26);
        if version != VERSION {
            return Err(format!("the .idx has version {version}, and only version {VERSION} is known"));
        }
        let token_type = TokenType::ALL.into_iter().find(|&known| known as u8 == code);
        let token_type = token_type.ok_or(format!("the .idx has token type {code}, which is no integer type"))?;
        let actual = u128::from(idx_bytes);
        let expected = HEADER_BYTES as u128 + 12 * u128::from(sequences) + 8 * u128::from(entries);
        let with_modes = expected + u128::from(sequences);
        if actual != expected && actual != with_modes {
            let fault = if actual < expected { "truncated" } else { "too long" };
            return Err(format!("the .idx is {fault}: it has {actual} bytes, and its header calls for {expected}"));
        }
        let documents = (entries as usize).checked_sub(1).ok_or("the .idx has no list of documents")?;
        Ok(Self { token_type, sequences: sequences as usize, documents, bin_bytes })
    }

    pub fn tokens(&self) -> u64 {
        self.bin_bytes / self.token_type.bytes() as u64
    }
}

/// An `.idx` whose entries are read, and checked, as they are needed.
pub(super) struct Index<'a> {
    pub bytes: &'a dyn ReadAt,
    pub header: Header,
}

impl<'a> Index<'a> {
    /// Checks the header, both sizes, and every entry or, beyond `whole_up_to` sequences, a sample of them.
    pub fn parse(bytes: &'a dyn ReadAt, idx_bytes: u64, bin_bytes: u64, whole_up_to: usize) -> Checked<Self> {
        let start = bytes.read_at(0..idx_bytes.min(HEADER_BYTES as u64)).map_err(unreadable)?;
        let index = Self { bytes, header: Header::parse(&start, idx_bytes, bin_bytes)? };
        index.check(whole_up_to)?;
        Ok(index)
    }

    /// Where documents start among `tokens`, in order.
    pub fn document_starts(&self, tokens: Range<u64>) -> Checked<Vec<u64>> {
        let mut starts = Vec::new();
        for document in self.first_document_from(tokens.start)?..self.header.documents {
            let start = self.document_start(document)?;
            if start >= tokens.end {
                break;
            }
            if start < starts.last().copied().unwrap_or(tokens.start) {
                return Err(format!("document {document} starts before the one that precedes it"));
            }
            starts.push(start);
        }
        starts.dedup();
        Ok(starts)
    }

    /// The number of tokens in each document of an index that has one sequence for each, as conversations do.
    pub fn document_lengths(&self) -> Checked<Vec<u32>> {
        let Header { sequences, documents, .. } = self.header;
        let lengths = self.array(0, 0..sequences, u32::from_le_bytes)?;
        let tokens: u64 = lengths.iter().map(|&length| u64::from(length)).sum();
        if documents != sequences || tokens != self.header.tokens() || lengths.contains(&0) {
            return Err(format!("{documents} conversations cannot be {sequences} sequences with {tokens} tokens"));
        }
        Ok(lengths)
    }

    /// The document boundary that lies nearest to `token`.
    pub fn nearest_boundary(&self, token: u64) -> Checked<u64> {
        let next = self.first_document_from(token)?;
        let before = self.document_start(next.saturating_sub(1))?;
        let after = self.document_start(next)?;
        Ok(if before.abs_diff(token) < after.abs_diff(token) { before } else { after })
    }

    /// The first document that starts at `token` or later, by binary search.
    fn first_document_from(&self, token: u64) -> Checked<usize> {
        let mut low = 0;
        let mut high = self.header.documents;
        while low < high {
            let middle = low + (high - low) / 2;
            if self.document_start(middle)? < token { low = middle + 1 } else { high = middle }
        }
        Ok(low)
    }

    /// The position of a document's first token. The document after the last starts at the number of tokens.
    fn document_start(&self, document: usize) -> Checked<u64> {
        let Header { token_type, sequences, bin_bytes, .. } = self.header;
        let sequence = self.first_sequence(document..document + 1)?;
        if sequence == sequences {
            return Ok(self.header.tokens());
        }
        let bytes = self.sequence_bytes(sequence..sequence + 1)?;
        if bytes.end > bin_bytes {
            return Err(format!("sequence {sequence} ends at byte {}, beyond the .bin's {bin_bytes}", bytes.end));
        }
        Ok(bytes.start / token_type.bytes() as u64)
    }

    fn check(&self, whole_up_to: usize) -> Checked<()> {
        let Header { sequences, documents, bin_bytes: actual, .. } = self.header;
        let mut end = 0;
        for range in ranges_to_check(sequences, whole_up_to) {
            end = self.sequence_bytes(range)?.end;
        }
        if end > actual {
            return Err(format!("the .bin is truncated: it has {actual} bytes, and the .idx calls for {end}"));
        }
        if end < actual {
            return Err(format!(
                "the .bin has {actual} bytes, but the .idx ends at byte {end}: they are not a pair, or its offsets wrapped"
            ));
        }
        let first = self.document_entries(0..1)?[0];
        let last = self.document_entries(documents..documents + 1)?[0];
        if first != 0 || last != sequences as i64 {
            return Err(format!("the documents span sequences {first} to {last}, not 0 to {sequences}"));
        }
        ranges_to_check(documents, whole_up_to).into_iter().try_for_each(|range| self.first_sequence(range).map(drop))
    }

    /// The bytes of the `.bin` that a non-empty range of sequences takes. Each must end where the next one starts.
    fn sequence_bytes(&self, range: Range<usize>) -> Checked<Range<u64>> {
        let sequences = self.header.sequences;
        let width = self.header.token_type.bytes() as i64;
        let lengths = self.array(0, range.clone(), i32::from_le_bytes)?;
        let offsets = self.array(4 * sequences, range.start..sequences.min(range.end + 1), i64::from_le_bytes)?;
        let mut end = 0;
        for (at, &length) in lengths.iter().enumerate() {
            let sequence = range.start + at;
            let offset = offsets[at];
            if length < 0 || offset < 0 || offset % width != 0 || (sequence == 0 && offset != 0) {
                return Err(format!(
                    "sequence {sequence} has {length} tokens at byte offset {offset}, which cannot be"
                ));
            }
            end = offset as u64 + length as u64 * width as u64;
            if let Some(&next) = offsets.get(at + 1)
                && u64::try_from(next) != Ok(end)
            {
                let why = if next as u32 == end as u32 { " (it wrapped at 32 bits when it was written)" } else { "" };
                let sequence = sequence + 1;
                return Err(format!(
                    "sequence {sequence} has byte offset {next}{why}, but the one before it ends at {end}"
                ));
            }
        }
        Ok(offsets[0] as u64..end)
    }

    /// The first sequence of a non-empty range of documents, whose entries must be in order and in range.
    fn first_sequence(&self, range: Range<usize>) -> Checked<usize> {
        let Header { sequences, documents, .. } = self.header;
        let entries = self.document_entries(range.start..documents.min(range.end) + 1)?;
        for (at, document) in range.enumerate() {
            let first = entries[at];
            let next = entries.get(at + 1).copied().unwrap_or(first);
            if first < 0 || first > next || next > sequences as i64 {
                return Err(format!("document {document} spans sequences {first} to {next}, of {sequences}"));
            }
        }
        Ok(entries[0] as usize)
    }

    fn document_entries(&self, range: Range<usize>) -> Checked<Vec<i64>> {
        self.array(12 * self.header.sequences, range, i64::from_le_bytes)
    }

    /// A range of the entries of the array that starts `offset` bytes after the header.
    fn array<const N: usize, T>(
        &self,
        offset: usize,
        range: Range<usize>,
        decode: fn([u8; N]) -> T,
    ) -> Checked<Vec<T>> {
        let byte_of = |entry: usize| (HEADER_BYTES + offset + N * entry) as u64;
        let bytes = self.bytes.read_at(byte_of(range.start)..byte_of(range.end)).map_err(unreadable)?;
        Ok(bytes.as_chunks().0.iter().map(|&entry| decode(entry)).collect())
    }
}

/// All of `0..count` if that is few enough, else evenly spread windows that include both ends.
fn ranges_to_check(count: usize, whole_up_to: usize) -> Vec<Range<usize>> {
    if count <= whole_up_to.max(SAMPLED_WINDOWS * WINDOW_ENTRIES) {
        return (0..count).step_by(BLOCK_ENTRIES).map(|start| start..count.min(start + BLOCK_ENTRIES)).collect();
    }
    let starts = (0..SAMPLED_WINDOWS).map(|window| (count - WINDOW_ENTRIES) * window / (SAMPLED_WINDOWS - 1));
    starts.map(|start| start..start + WINDOW_ENTRIES).collect()
}

fn unreadable(cause: std::io::Error) -> String {
    format!("the .idx cannot be read ({cause})")
}
