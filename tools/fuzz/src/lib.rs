//! Seeded mutation tests for parsers. One test is both the quick check in CI and the long run:
//!
//! ```sh
//! PRIMUS_RT_FUZZ_S=600 cargo test --release --lib fuzz -- --nocapture
//! ```
//!
//! A test binary that uses this crate also gets its allocator, which counts each thread's bytes.

mod allocator;
mod mutate;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};
use std::{env, fmt};

use self::mutate::Mutator;

/// What a parser may allocate at once: this much, and [`BYTES_PER_BYTE`] for each byte of its input.
const FREE_BYTES: usize = 4 << 20;
const BYTES_PER_BYTE: usize = 256;
const MAX_KEPT: usize = 4096;

/// Gives `parse` the `samples`, which it must accept, and then `cases` mutations of them, the same on every run. With
/// `PRIMUS_RT_FUZZ_S` set it goes on for that many seconds instead, and `PRIMUS_RT_FUZZ_SEED` selects other mutations.
///
/// An input that draws a new kind of error joins the samples, which leads the search past each check in turn.
///
/// # Panics
/// If `parse` panics, or allocates out of proportion to its input. That input is left in a file.
pub fn run<E: fmt::Display>(cases: u64, samples: &[impl AsRef<[u8]>], parse: impl FnMut(&[u8]) -> Result<(), E>) {
    run_within(FREE_BYTES, cases, samples, parse);
}

/// As [`run`], for a parser whose own limits let a short input take up to `free_bytes`.
pub fn run_within<E: fmt::Display>(
    free_bytes: usize,
    cases: u64,
    samples: &[impl AsRef<[u8]>],
    mut parse: impl FnMut(&[u8]) -> Result<(), E>,
) {
    let setting = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let deadline = setting("PRIMUS_RT_FUZZ_S").map(|seconds| Instant::now() + Duration::from_secs(seconds));
    let mut mutator = Mutator::new(setting("PRIMUS_RT_FUZZ_SEED").unwrap_or(0));
    let mut kept: Vec<Vec<u8>> = samples.iter().map(|sample| sample.as_ref().to_vec()).collect();
    for sample in &kept {
        assert_eq!(attempt(sample, free_bytes, &mut parse).0, None, "a sample is refused");
    }
    let mut kinds = HashSet::new();
    let mut tried = 0;
    let mut accepted = 0;
    let mut most_bytes = 0;
    while deadline.map_or(tried < cases, |deadline| Instant::now() < deadline) {
        // Half of the time from the valid ones, since most that are kept stop at an early check.
        let parents = if tried % 2 == 0 { &kept[..samples.len()] } else { &kept[..] };
        let input = mutator.child_of(parents);
        let (error, bytes) = attempt(&input, free_bytes, &mut parse);
        (tried, accepted, most_bytes) = (tried + 1, accepted + u64::from(error.is_none()), most_bytes.max(bytes));
        if kept.len() < MAX_KEPT && kinds.insert(kind(&error.unwrap_or_default())) {
            kept.push(input);
        }
    }
    println!("{tried} inputs, {accepted} accepted, {} kinds of result, at most {most_bytes} bytes held", kinds.len());
}

/// The parser's error, and the most bytes that it held.
fn attempt<E: fmt::Display>(
    input: &[u8],
    free_bytes: usize,
    parse: &mut impl FnMut(&[u8]) -> Result<(), E>,
) -> (Option<String>, usize) {
    let (result, bytes) = allocator::peak_during(|| catch_unwind(AssertUnwindSafe(|| parse(input))));
    let fault = match result {
        Ok(result) if bytes <= free_bytes + BYTES_PER_BYTE * input.len() => {
            return (result.err().map(|error| error.to_string()), bytes);
        }
        Ok(_) => format!("held {bytes} bytes"),
        Err(_) => "panicked".into(),
    };
    let path = env::temp_dir().join(format!("primus-rt-fuzz-{}", std::process::id()));
    std::fs::write(&path, input).expect("the temporary folder takes a file");
    panic!("the parser {fault} on the {} bytes in {}", input.len(), path.display());
}

/// A message without the values in it.
fn kind(message: &str) -> String {
    let words = message.split(' ').filter(|word| word.bytes().all(|byte| byte.is_ascii_lowercase()));
    words.take(12).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "the parser panicked"]
    fn an_index_from_the_input_is_found() {
        run(1000, &[[1, 7]], |bytes| bytes.first().map(|&at| assert!(bytes[usize::from(at)] < 255)).ok_or("empty"));
    }

    #[test]
    #[should_panic = "the parser held"]
    fn an_allocation_sized_by_the_input_is_found() {
        run(1000, &["12"], |bytes| {
            let count = String::from_utf8_lossy(bytes).parse::<u32>();
            count.map(|count| drop(std::hint::black_box(Vec::<u8>::with_capacity(count.min(1 << 26) as usize))))
        });
    }
}
