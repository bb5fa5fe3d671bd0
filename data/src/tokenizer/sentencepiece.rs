//! The vocabulary in SentencePiece's `tokenizer.model`. It encodes no text, but tells a model's tokenizer from another.

use std::collections::HashMap;

/// The number of `ModelProto.pieces`, and of each piece's text, in SentencePiece's protobuf schema.
const FIRST_FIELD: u64 = 1;

/// The id of each token, or `None` if `model` is no SentencePiece model.
pub(super) fn vocabulary(model: &[u8]) -> Option<HashMap<String, u32>> {
    let text_of = |piece| String::from_utf8(first_fields(piece)?.first()?.to_vec()).ok();
    let pieces = Some(first_fields(model)?).filter(|pieces| !pieces.is_empty())?;
    pieces.into_iter().zip(0..).map(|(piece, id)| Some((text_of(piece)?, id))).collect()
}

/// The contents of each occurrence of a protobuf message's first field.
fn first_fields(mut message: &[u8]) -> Option<Vec<&[u8]>> {
    let mut found = Vec::new();
    while !message.is_empty() {
        let tag = take_varint(&mut message)?;
        let length = match tag & 7 {
            0 => take_varint(&mut message).map(|_| 0)?,
            1 => 8,
            2 => take_varint(&mut message)?.try_into().ok()?,
            5 => 4,
            _ => return None,
        };
        let contents = message.split_off(..length)?;
        found.extend((tag >> 3 == FIRST_FIELD).then_some(contents));
    }
    Some(found)
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    Some(bytes.split_off(..length)?.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}
