//! The `.idx` parser. It builds no table: the byte offsets, which must follow each other without a gap, already say
//! at which token each sequence starts.

use std::ops::{Deref, Range};

use super::{HEADER_BYTES, MAGIC, TokenType, VERSION};

/// What is wrong with an index; the caller adds the file and the way out.
type Checked<T> = Result<T, String>;

const SAMPLED_WINDOWS: usize = 8;
const WINDOW_ENTRIES: usize = 64;

/// After the header come an i32 length and an i64 byte offset for each sequence, as two arrays, then each document's
/// first sequence as an i64, and last the number of sequences again.
pub(super) struct Index<B> {
    bytes: B,
    pub token_type: TokenType,
    sequences: usize,
    documents: usize,
    bin_bytes: u64,
}

impl<B: Deref<Target = [u8]>> Index<B> {
    /// Checks the header, both sizes, and every entry or, beyond `whole_up_to` sequences, a sample of them.
    pub fn parse(bytes: B, bin_bytes: u64, whole_up_to: usize) -> Checked<Self> {
        if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
            return Err("the .idx does not start with MMIDIDX, so it is not a Megatron index".into());
        }
        if bytes.len() < HEADER_BYTES {
            return Err(format!("the .idx is truncated: it has {} bytes, less than a header", bytes.len()));
        }
        let [version, sequences, entries] = [9, 18, 26].map(|at| u64::from_le_bytes(field(&bytes, at)));
        if version != VERSION {
            return Err(format!("the .idx has version {version}, and only version {VERSION} is known"));
        }
        let code = bytes[17];
        let token_type = TokenType::ALL.into_iter().find(|&known| known as u8 == code);
        let token_type = token_type.ok_or(format!("the .idx has token type {code}, which is no integer type"))?;
        let (actual, expected) =
            (bytes.len() as u128, HEADER_BYTES as u128 + 12 * sequences as u128 + 8 * entries as u128);
        if actual != expected {
            let fault = if actual < expected { "truncated" } else { "too long" };
            return Err(format!("the .idx is {fault}: it has {actual} bytes, and its header calls for {expected}"));
        }
        let documents = (entries as usize).checked_sub(1).ok_or("the .idx has no list of documents")?;
        let index = Self { bytes, token_type, sequences: sequences as usize, documents, bin_bytes };
        index.check(whole_up_to)?;
        Ok(index)
    }

    pub fn tokens(&self) -> u64 {
        self.bin_bytes / self.token_type.bytes() as u64
    }

    /// Where documents start among `tokens`, in order. Each entry that this reads is checked.
    pub fn document_starts(&self, tokens: Range<u64>) -> Checked<Vec<u64>> {
        let mut starts = Vec::new();
        for document in self.first_document_from(tokens.start)?..self.documents {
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

    /// The edge of a document that lies nearest to `token`.
    pub fn nearest_boundary(&self, token: u64) -> Checked<u64> {
        let next = self.first_document_from(token)?;
        let (before, after) = (self.document_start(next.saturating_sub(1))?, self.document_start(next)?);
        Ok(if before.abs_diff(token) < after.abs_diff(token) { before } else { after })
    }

    fn first_document_from(&self, token: u64) -> Checked<usize> {
        let (mut low, mut high) = (0, self.documents);
        while low < high {
            let middle = low + (high - low) / 2;
            if self.document_start(middle)? < token { low = middle + 1 } else { high = middle }
        }
        Ok(low)
    }

    /// The first token of a document; of the one after the last, the number of tokens.
    fn document_start(&self, document: usize) -> Checked<u64> {
        let sequence = self.first_sequence(document)?;
        if sequence == self.sequences {
            return Ok(self.tokens());
        }
        let bytes = self.sequence_bytes(sequence)?;
        if bytes.end > self.bin_bytes {
            return Err(format!(
                "sequence {sequence} ends at byte {}, beyond the .bin's {}",
                bytes.end, self.bin_bytes
            ));
        }
        Ok(bytes.start / self.token_type.bytes() as u64)
    }

    fn check(&self, whole_up_to: usize) -> Checked<()> {
        let mut end = 0;
        for sequence in to_check(self.sequences, whole_up_to) {
            end = self.sequence_bytes(sequence)?.end;
        }
        let actual = self.bin_bytes;
        if end > actual {
            return Err(format!("the .bin is truncated: it has {actual} bytes, and the .idx calls for {end}"));
        }
        if end < actual {
            return Err(format!(
                "the .bin has {actual} bytes, but the .idx ends at byte {end}: they are not a pair, or its offsets wrapped"
            ));
        }
        let (first, last) = (self.document_entry(0), self.document_entry(self.documents));
        if first != 0 || last != self.sequences as i64 {
            return Err(format!("the documents span sequences {first} to {last}, not 0 to {}", self.sequences));
        }
        to_check(self.documents, whole_up_to).try_for_each(|document| self.first_sequence(document).map(drop))
    }

    /// The bytes of a sequence, having checked that the next one starts where it ends.
    fn sequence_bytes(&self, sequence: usize) -> Checked<Range<u64>> {
        let length = i32::from_le_bytes(field(&self.bytes, HEADER_BYTES + 4 * sequence));
        let (offset, width) = (self.offset(sequence), self.token_type.bytes() as i64);
        if length < 0 || offset < 0 || offset % width != 0 || (sequence == 0 && offset != 0) {
            return Err(format!("sequence {sequence} has {length} tokens at byte offset {offset}, which cannot be"));
        }
        let (end, next) = (offset as u64 + length as u64 * width as u64, sequence + 1);
        if next < self.sequences && u64::try_from(self.offset(next)) != Ok(end) {
            let offset = self.offset(next);
            let why = if offset as u32 == end as u32 { " (it wrapped at 32 bits when it was written)" } else { "" };
            return Err(format!("sequence {next} has byte offset {offset}{why}, but the one before it ends at {end}"));
        }
        Ok(offset as u64..end)
    }

    fn first_sequence(&self, document: usize) -> Checked<usize> {
        let (first, next) = (self.document_entry(document), self.document_entry(self.documents.min(document + 1)));
        if first < 0 || first > next || next > self.sequences as i64 {
            return Err(format!("document {document} spans sequences {first} to {next}, of {}", self.sequences));
        }
        Ok(first as usize)
    }

    fn offset(&self, sequence: usize) -> i64 {
        i64::from_le_bytes(field(&self.bytes, HEADER_BYTES + 4 * self.sequences + 8 * sequence))
    }

    fn document_entry(&self, document: usize) -> i64 {
        i64::from_le_bytes(field(&self.bytes, HEADER_BYTES + 12 * self.sequences + 8 * document))
    }
}

/// All of `0..count` if that is few enough, else evenly spread windows that take in both ends.
fn to_check(count: usize, whole_up_to: usize) -> impl Iterator<Item = usize> {
    let whole = count <= whole_up_to.max(SAMPLED_WINDOWS * WINDOW_ENTRIES);
    let (windows, width) = if whole { (1, count) } else { (SAMPLED_WINDOWS, WINDOW_ENTRIES) };
    (0..windows).flat_map(move |window| {
        let start = (count - width) * window / (SAMPLED_WINDOWS - 1);
        start..start + width
    })
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&bytes[at..at + N]);
    field
}
