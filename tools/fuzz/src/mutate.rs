//! Small changes to an input, for binary formats and for text alike.

use std::ops::Range;

const MAX_BYTES: usize = 1 << 16;
/// Sizes and counts at which arithmetic goes wrong.
const EDGES: [u64; 13] =
    [0, 1, 2, 127, 255, 1 << 16, 1 << 24, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 40, (1 << 63) - 1, u64::MAX];
const VALUES: [&str; 14] = [
    "-1", "0.5", "1e308", "1e-320", "nan", "-inf", "null", "true", "\"\"", "[]", "{}", "[[0, 0]]", "\u{feff}", "é\r\n",
];

/// A SplitMix64 generator.
pub(crate) struct Mutator(u64);

impl Mutator {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// One of `parents`, with a few changes.
    pub fn child_of(&mut self, parents: &[Vec<u8>]) -> Vec<u8> {
        let mut child = self.pick(parents).clone();
        for _ in 0..*self.pick(&[1, 1, 1, 2, 2, 3, 8]) {
            let other = self.pick(parents);
            let (place, bytes) = self.change(&child, other);
            child.splice(place, bytes);
            child.truncate(MAX_BYTES);
        }
        child
    }

    /// A stretch of `input`, and what takes its place.
    fn change(&mut self, input: &[u8], other: &[u8]) -> (Range<usize>, Vec<u8>) {
        let at = self.below(input.len() + 1);
        let from = |len: usize| at..input.len().min(at + len);
        let edge = *self.pick(&EDGES);
        let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.-".contains(byte);
        let word = next_run(input, at, is_in_word);
        let number = next_run(input, at, u8::is_ascii_digit);
        match self.below(12) {
            0 => (from(1), vec![input.get(at).unwrap_or(&0) ^ 1 << self.below(8)]),
            1 => (from(1), vec![self.below(256) as u8]),
            2 | 3 => {
                let bytes = if self.below(2) == 0 { edge.to_le_bytes() } else { edge.to_be_bytes() };
                let width = 1 << self.below(4);
                (from(width), bytes[..width].to_vec())
            }
            4 => (from(*self.pick(&[1, 4, 8, 40, MAX_BYTES])), Vec::new()),
            5 => (at..at, other.iter().skip(self.below(other.len() + 1)).take(self.below(80)).copied().collect()),
            // Deep nesting and long lists.
            6 => (at..at, input[from(1 + self.below(12))].repeat(1 << self.below(10))),
            7 => (word, other[next_run(other, self.below(other.len() + 1), is_in_word)].to_vec()),
            8 => (number, self.pick(&VALUES).as_bytes().to_vec()),
            9 => (number, self.below(70).to_string().into_bytes()),
            _ => (number, edge.to_string().into_bytes()),
        }
    }

    fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }

    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ z >> 31) % bound as u64) as usize
    }
}

/// The first whole run of bytes that `belong`, at or after `at`.
fn next_run(bytes: &[u8], at: usize, belong: fn(&u8) -> bool) -> Range<usize> {
    let inside = at + bytes[at..].iter().take_while(|byte| !belong(byte)).count();
    let before = bytes[..inside].iter().rev().take_while(|byte| belong(byte)).count();
    inside - before..inside + bytes[inside..].iter().take_while(|byte| belong(byte)).count()
}
