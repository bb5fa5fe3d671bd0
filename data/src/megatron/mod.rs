//! Megatron's token files: `PREFIX.bin` holds the bare ids, and `PREFIX.idx` says where sequences and documents lie.
//!
//! Conversations have a third file of our own, `PREFIX.targets`, with a byte for each token: 1 for a target, else 0.

mod index;
mod prefix;
mod reader;
mod storage;
#[cfg(test)]
mod tests;
mod writer;

pub(crate) use prefix::{Prefix, is_token_file};
pub(crate) use reader::TokenFile;
pub(crate) use storage::DescriptorBudget;
pub(crate) use writer::Writer;

const MAGIC: &[u8; 9] = b"MMIDIDX\0\0";
const VERSION: u64 = 1;
/// The size of the header: the magic, the version, the token type, the number of sequences, and the number of documents
/// plus one.
const HEADER_BYTES: usize = 9 + 8 + 1 + 8 + 8;

/// How ids are stored, by the code in the header. Codes 6 and 7 are floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TokenType {
    U8 = 1,
    I8 = 2,
    I16 = 3,
    I32 = 4,
    I64 = 5,
    U16 = 8,
}

impl TokenType {
    const ALL: [Self; 6] = [Self::U8, Self::I8, Self::I16, Self::I32, Self::I64, Self::U16];

    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    fn decode(self, bytes: &[u8], ids: &mut Vec<i64>) {
        fn extend<const N: usize, T: Into<i64>>(ids: &mut Vec<i64>, bytes: &[u8], decode: impl Fn([u8; N]) -> T) {
            ids.extend(bytes.as_chunks().0.iter().map(|&id| decode(id).into()));
        }
        match self {
            Self::U8 => extend(ids, bytes, u8::from_le_bytes),
            Self::I8 => extend(ids, bytes, i8::from_le_bytes),
            Self::I16 => extend(ids, bytes, i16::from_le_bytes),
            Self::I32 => extend(ids, bytes, i32::from_le_bytes),
            Self::I64 => extend(ids, bytes, i64::from_le_bytes),
            Self::U16 => extend(ids, bytes, u16::from_le_bytes),
        }
    }
}
