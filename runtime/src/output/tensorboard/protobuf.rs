//! The little of protobuf's wire format that events need. A key is a field's number and its wire type, in one byte.

/// A field that holds a string or a message.
pub(super) fn field(key: u8, contents: &[u8]) -> Vec<u8> {
    [&[key][..], &varint(contents.len() as u64), contents].concat()
}

pub(super) fn varint(number: u64) -> Vec<u8> {
    let rests = std::iter::successors(Some(number), |&rest| (rest >= 0x80).then_some(rest >> 7));
    rests.map(|rest| rest as u8 & 0x7f | if rest >= 0x80 { 0x80 } else { 0 }).collect()
}
