//! Builds the parts of a tokenizer's definition, the JSON that `tokenizer.json` holds.

use serde_json::{Value, json};

pub(super) const END_OF_TEXT: &str = "<|endoftext|>";

/// The definition of a tokenizer with GPT-2's rules. Each merge is its two halves with a space between.
pub(super) fn byte_level_bpe(vocab: Value, merges: &[&str]) -> Value {
    let end = vocab.get(END_OF_TEXT).map(|id| special_token(id, END_OF_TEXT));
    json!({
        "version": "1.0",
        "added_tokens": end.as_slice(),
        "pre_tokenizer": byte_level(false),
        "decoder": byte_level(false),
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    })
}

/// GPT-2's pre-tokenizer and decoder.
pub(super) fn byte_level(add_prefix_space: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": false})
}

/// The pre-tokenizer of byte-level BPE that splits a text by a pattern of its own, in place of GPT-2's.
pub(super) fn split_into_bytes(pattern: &str, add_prefix_space: bool) -> Value {
    json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": false, "use_regex": false},
    ]})
}

/// An entry of `added_tokens`.
pub(super) fn special_token(id: &Value, content: &str) -> Value {
    json!({"id": id, "content": content, "special": true,
           "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
}

/// The post-processor that starts every text with `token`.
pub(super) fn start_with(token: &str, id: u32) -> Value {
    let start = |type_id| json!({"SpecialToken": {"id": token, "type_id": type_id}});
    let text = |name, type_id| json!({"Sequence": {"id": name, "type_id": type_id}});
    json!({
        "type": "TemplateProcessing",
        "single": [start(0), text("A", 0)],
        "pair": [start(0), text("A", 0), start(1), text("B", 1)],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    })
}
