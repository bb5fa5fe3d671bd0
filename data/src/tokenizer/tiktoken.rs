//! Kimi's `tiktoken.model`, as the `tokenizer.json` that it stands for.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};

use super::bytes;
use super::definition::{byte_level_bpe, special_token, split_into_bytes};
use crate::Result;
use crate::error::refused;

/// Kimi's pre-tokenizer. Its file holds only ranks: this pattern and the number of reserved ids are in its code.
const SPLIT_PATTERN: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const RESERVED_IDS: usize = 256;
pub(super) const CLASS: &str = "TikTokenTokenizer";
const MAX_TOKEN_BYTES: usize = 1024;

/// The `tokenizer.json` of a file of ranks. `text` is the file at `path`, and `settings` the `tokenizer_config.json`
/// that names the reserved ids.
pub(super) fn definition(path: &Path, text: &str, settings: &Value) -> Result<Value> {
    if let Some(class) = settings["tokenizer_class"].as_str().filter(|&class| class != CLASS) {
        return Err(refused!(
            "{} is for a {class}, but only Kimi's {CLASS} is read; give a tokenizer.json",
            path.display()
        ));
    }
    let tokens = read_tokens(path, text)?;
    let vocab: Map<_, _> = tokens.iter().enumerate().map(|(id, token)| (token.clone(), json!(id))).collect();
    let merges = merges(&tokens);
    let mut definition = byte_level_bpe(vocab.into(), &Vec::from_iter(merges.iter().map(String::as_str)));

    let reserved = (tokens.len()..tokens.len() + RESERVED_IDS).map(|id| {
        let name = settings["added_tokens_decoder"][id.to_string()]["content"].as_str();
        special_token(&json!(id), name.unwrap_or(&format!("<|reserved_token_{id}|>")))
    });
    definition["added_tokens"] = reserved.collect();
    // tiktoken takes a piece that is a token whole, even if no merges lead to it.
    definition["model"]["ignore_merges"] = json!(true);
    definition["pre_tokenizer"] = split_into_bytes(SPLIT_PATTERN, false);
    Ok(definition)
}

/// The tokens in the order of their ranks, as byte-level BPE spells them.
fn read_tokens(path: &Path, text: &str) -> Result<Vec<String>> {
    let letters = bytes::letters();
    let parse = |rank, line: &str| {
        let (token, _) = line.trim().split_once(' ').filter(|(_, number)| number.parse() == Ok(rank))?;
        let token = STANDARD.decode(token).ok().filter(|token| token.len() <= MAX_TOKEN_BYTES)?;
        Some(String::from_iter(token.into_iter().map(|byte| letters[usize::from(byte)])))
    };
    let lines = text.lines().filter(|line| !line.trim().is_empty());
    let tokens = lines.enumerate().map(|(rank, line): (usize, _)| {
        parse(rank, line).ok_or_else(|| {
            let wanted = format!("a token of at most {MAX_TOKEN_BYTES} bytes in Base64, and the rank {rank}");
            refused!("{}: \"{line:.40}\" is not {wanted}; copy the tokenizer again", path.display())
        })
    });
    let tokens: Vec<_> = tokens.collect::<Result<_>>()?;
    match letters.iter().position(|letter| !tokens.contains(&letter.to_string())) {
        Some(byte) => Err(refused!("{} has no token for the byte {byte}; copy the tokenizer again", path.display())),
        None => Ok(tokens),
    }
}

/// The BPE merges of ranked tokens. tiktoken joins the two neighbours that make the token of the lowest rank, so every
/// cut of a token is a merge.
fn merges(tokens: &[String]) -> Vec<String> {
    let ranks: HashMap<_, _> = tokens.iter().map(String::as_str).zip(0usize..).collect();
    let of_token = |token: &String| {
        let cuts = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let ranked = cuts.filter_map(|(left, right)| Some((ranks.get(left)?, ranks.get(right)?, left, right)));
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort_unstable();
        Vec::from_iter(ranked.into_iter().map(|(_, _, left, right)| format!("{left} {right}")))
    };
    tokens.iter().flat_map(of_token).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Codec;
    use crate::testing::{Scratch, assert_refused};

    /// The 256 bytes, and then `tokens`.
    fn ranks(tokens: &[&str]) -> String {
        let all = (0..=u8::MAX).map(|byte| vec![byte]).chain(tokens.iter().map(|token| token.as_bytes().into()));
        all.enumerate().map(|(rank, token)| format!("{} {rank}\r\n", STANDARD.encode(token))).collect()
    }

    #[test]
    fn ranks_and_reserved_ids_are_read_and_exported() -> Result<()> {
        let scratch = Scratch::new();
        scratch.write("kimi/tiktoken.model", ranks(&["bc", "ab", " x", "xyz", "12", "34", "aB", "世"]));
        let names = json!({"264": {"content": "[BOS]"}, "265": {"content": "[EOS]"}});
        let settings = json!({"tokenizer_class": CLASS, "eos_token": "[EOS]", "added_tokens_decoder": names});
        scratch.write("kimi/tokenizer_config.json", settings.to_string());
        let kimi = Codec::open(&scratch.path("kimi"), 0, None)?;
        for (name, contents) in kimi.files()? {
            scratch.write(&format!("out/{name}"), contents);
        }
        assert!(std::fs::read_to_string(scratch.path("out/tokenizer_config.json")).unwrap().contains("Fast"));

        let cases: [(&str, &[i32]); 6] = [
            ("abc x", &[97, 256, 258]),
            ("xyz", &[259]),
            ("1234", &[260, 51, 52]),
            ("aB", &[97, 66]),
            ("xyz世", &[259, 263]),
            ("[BOS]<|reserved_token_266|>", &[264, 266]),
        ];
        for codec in [kimi, Codec::open(&scratch.path("out"), 0, None)?] {
            assert_eq!((codec.vocab_size(), codec.bos(), codec.eos()), (520, None, Some(265)));
            for (text, ids) in cases {
                assert_eq!(codec.encode(text)?, ids);
                assert_eq!(codec.decode(ids)?, text);
            }
        }
        Ok(())
    }

    #[test]
    fn other_files_are_refused() {
        let read = |text: &str, settings| definition(Path::new("tiktoken.model"), text, &settings);
        assert_refused(read("YQ== 0\nYg== 2", json!({})), &["tiktoken.model", "Yg== 2", "rank 1"]);
        assert_refused(read("YQ== 0", json!({})), &["the byte 0"]);
        assert_refused(read(&ranks(&[]), json!({"tokenizer_class": "Other"})), &["Other", "tokenizer.json"]);
    }
}
