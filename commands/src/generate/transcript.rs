//! Decodes a sample as it grows.

use primus_rt_data::Codec;
use primus_rt_runtime::Result;

use super::Sample;

/// A sample's tokens, and the text decoded from them so far.
///
/// A token's text depends on the token before it, and a character may span several tokens. So new tokens are decoded
/// together with the last piece, and held back until they end on a whole character. Text that may be the start
/// of a reply's end is held back too.
pub(super) struct Transcript<'a> {
    codec: &'a Codec,
    tokens: Vec<i32>,
    prompt_len: usize,
    /// Where the last piece starts and ends in `tokens`.
    last_start: usize,
    last_end: usize,
    text: String,
    /// The texts that end a reply, and are no part of it.
    reply_ends: &'a [String],
    pub has_ended: bool,
}

impl<'a> Transcript<'a> {
    pub fn new(codec: &'a Codec, prompt: Vec<i32>, reply_ends: &'a [String]) -> Self {
        let prompt_len = prompt.len();
        Self {
            codec,
            tokens: prompt,
            prompt_len,
            last_start: 0,
            last_end: prompt_len,
            text: String::new(),
            reply_ends,
            has_ended: false,
        }
    }

    /// Adds `token`, and returns the text that it completes, which may be empty.
    pub fn push(&mut self, token: i32) -> Result<&str> {
        self.tokens.push(token);
        let piece = self.pending()?;
        if let Some(end) = self.reply_ends.iter().filter_map(|end| piece.find(end)).min() {
            self.has_ended = true;
            self.tokens.truncate(self.last_end);
            return Ok(self.accept(&piece[..end]));
        }
        let may_be_ending = |end: &String| piece.char_indices().any(|(at, _)| end.starts_with(&piece[at..]));
        let is_whole = !piece.is_empty() && !piece.ends_with(char::REPLACEMENT_CHARACTER);
        Ok(if is_whole && !self.reply_ends.iter().any(may_be_ending) { self.accept(&piece) } else { "" })
    }

    /// Returns the text that is still held back.
    pub fn flush(&mut self) -> Result<&str> {
        let piece = self.pending()?;
        Ok(self.accept(&piece))
    }

    pub fn into_sample(mut self) -> Sample {
        Sample { text: self.text, tokens: self.tokens.split_off(self.prompt_len) }
    }

    fn pending(&self) -> Result<String> {
        let shown = self.codec.decode(&self.tokens[self.last_start..self.last_end])?;
        let all = self.codec.decode(&self.tokens[self.last_start..])?;
        Ok(all.chars().skip(shown.chars().count()).collect())
    }

    fn accept(&mut self, piece: &str) -> &str {
        self.last_start = self.last_end;
        self.last_end = self.tokens.len();
        self.text += piece;
        &self.text[self.text.len() - piece.len()..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_come_whole() {
        let folder = tempfile::tempdir().unwrap();
        let codec = Codec::open(folder.path(), 257, None).unwrap();
        let mut transcript = Transcript::new(&codec, vec![b'a'.into()], &[]);
        let bytes = ["é注b".as_bytes(), &[0xe6]].concat();
        let pieces: Vec<_> = bytes.iter().map(|&byte| transcript.push(byte.into()).unwrap().to_owned()).collect();
        assert_eq!(pieces, ["", "é", "", "", "注", "b", ""]);
        assert_eq!(transcript.flush().unwrap(), "\u{fffd}");
        assert_eq!(transcript.into_sample().text, "é注b\u{fffd}");
    }

    #[test]
    fn the_end_of_a_reply_is_never_shown() {
        let folder = tempfile::tempdir().unwrap();
        let codec = Codec::open(folder.path(), 257, None).unwrap();
        let ends = ["<e>".to_owned()];
        let mut transcript = Transcript::new(&codec, vec![b'a'.into()], &ends);
        let pieces: Vec<_> = "b<c<<e>".bytes().map(|byte| transcript.push(byte.into()).unwrap().to_owned()).collect();
        assert_eq!(pieces, ["b", "", "<c", "", "", "", "<"]);
        assert!(transcript.has_ended && transcript.flush().unwrap().is_empty());
        assert_eq!(transcript.into_sample().text, "b<c<");
    }
}
