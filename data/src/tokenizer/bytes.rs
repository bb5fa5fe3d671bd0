//! `bytes` as a Hugging Face tokenizer: byte-level BPE without merges.

use serde_json::{Map, json};

use super::pretrained::{Pretrained, byte_level_bpe};
use super::{BYTES_END, END_OF_TEXT};
use crate::{Result, TokenizerSpec};

/// That of [`as_pretrained`], by which an export's tokenizer is known to be `bytes` again.
pub(super) const FINGERPRINT: &str = "df9c59cb9bcda1a8";

pub(super) fn as_pretrained() -> Result<Pretrained> {
    // Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let printable = (0..=u8::MAX).filter(is_printable).map(|byte| (char::from(byte), byte));
    let others = ('\u{100}'..).zip((0..=u8::MAX).filter(|byte| !is_printable(byte)));
    let mut vocab: Map<_, _> = printable.chain(others).map(|(letter, byte)| (letter.into(), json!(byte))).collect();
    vocab.insert(END_OF_TEXT.into(), json!(BYTES_END));
    Pretrained::new(&TokenizerSpec::Bytes, byte_level_bpe(vocab.into(), &[]), &|_| Ok(None))
}
