//! `bytes` as a Hugging Face tokenizer: byte-level BPE without merges.

use serde_json::{Map, json};

use super::pretrained::{Pretrained, byte_level_bpe};
use super::{BYTES_END, END_OF_TEXT};
use crate::{Result, TokenizerSpec};

/// That of [`as_pretrained`], by which an export's tokenizer is known to be `bytes` again.
pub(super) const FINGERPRINT: &str = "df9c59cb9bcda1a8";

pub(super) fn as_pretrained() -> Result<Pretrained> {
    let mut vocab: Map<_, _> = letters().into_iter().zip(0..).map(|(letter, id)| (letter.into(), json!(id))).collect();
    vocab.insert(END_OF_TEXT.into(), json!(BYTES_END));
    Pretrained::new(&TokenizerSpec::Bytes, byte_level_bpe(vocab.into(), &[]), &|_| Ok(None))
}

/// How byte-level BPE spells each byte: a printable one as itself, and the others as the characters from U+0100 on.
pub(super) fn letters() -> Vec<char> {
    let is_printable = |byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let mut others = '\u{100}'..;
    (0..=u8::MAX).filter_map(|byte| if is_printable(byte) { Some(byte.into()) } else { others.next() }).collect()
}
