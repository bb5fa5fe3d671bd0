//! The tokenizer `bytes`: the 256 bytes, and one id that ends a text.

use serde_json::{Map, Value, json};

use super::definition::{END_OF_TEXT, byte_level_bpe};

pub(super) const VOCAB_SIZE: usize = 257;
const END_OF_TEXT_ID: u32 = 256;
/// The fingerprint of [`definition`], by which an export's tokenizer is recognized as `bytes`.
pub(super) const FINGERPRINT: &str = "df9c59cb9bcda1a8";

/// `bytes` as a `tokenizer.json`: byte-level BPE without merges.
pub(super) fn definition() -> Value {
    let mut vocab: Map<_, _> = letters().into_iter().zip(0..).map(|(letter, id)| (letter.into(), json!(id))).collect();
    vocab.insert(END_OF_TEXT.into(), json!(END_OF_TEXT_ID));
    byte_level_bpe(vocab.into(), &[])
}

pub(super) fn token_to_id(token: &str) -> Option<u32> {
    match token.as_bytes() {
        &[byte] => Some(byte.into()),
        _ => (token == END_OF_TEXT).then_some(END_OF_TEXT_ID),
    }
}

/// How byte-level BPE spells each byte: a printable one as itself, and the others as the characters from U+0100 on.
pub(super) fn letters() -> Vec<char> {
    let is_printable = |byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let mut others = '\u{100}'..;
    (0..=u8::MAX).filter_map(|byte| if is_printable(byte) { Some(byte.into()) } else { others.next() }).collect()
}
