use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, UNIX_EPOCH};

use super::*;
use crate::megatron::TokenType;
use crate::testing::{Scratch, assert_refused};
use crate::{Data, DataOptions};

const IN_BACKGROUND: StartLimits = StartLimits { check: 0, hash: 0 };
/// The length of a file, which ends inside a block. Two such files are too many tokens for a [`CorpusId`] to cover.
const TOKENS: usize = 4 * BLOCK_TOKENS as usize + 100;

/// The source `set`, of two files that have one document each.
fn two_files(scratch: &Scratch) -> DataOptions {
    for name in ["set/a", "set/b"] {
        scratch.tokens(name, TokenType::U8, &[vec![7; TOKENS]]);
    }
    scratch.options("set", 4, 2)
}

fn start(options: &DataOptions, saved: &FileChecksums, limits: StartLimits) -> Result<FileHasher> {
    FileHasher::start(Data::open(options)?.training.sources(), options.packed, saved, limits)
}

fn checksums(options: &DataOptions, saved: &FileChecksums) -> Result<FileChecksums> {
    Ok(start(options, saved, StartLimits::DEFAULT)?.checksums())
}

/// Sets a token in the second block of `set/b`, and gives the file a time of its own.
fn set_token(scratch: &Scratch, id: u8) {
    let file = File::options().write(true).open(scratch.path("set/b.bin")).unwrap();
    file.write_all_at(&[id], BLOCK_TOKENS + 50).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_secs(id.into())).unwrap();
}

fn wait_for_thread(hasher: &FileHasher) {
    while Arc::strong_count(&hasher.0) > 1 {
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn an_edit_is_refused_but_a_touched_or_merged_copy_is_not() -> Result<()> {
    let scratch = Scratch::new();
    let options = two_files(&scratch);
    let saved = checksums(&options, &FileChecksums::default())?;
    set_token(&scratch, 8);
    assert_refused(checksums(&options, &saved), &["data.train", "b.bin", "differ"]);
    set_token(&scratch, 7);
    let touched = checksums(&options, &saved)?;
    assert_ne!(touched.0[0].files[1].stamp, saved.0[0].files[1].stamp, "the next job need not read it again");

    scratch.tokens("merged", TokenType::U16, &[vec![7; 2 * TOKENS]]);
    let merged = checksums(&scratch.options("merged", 4, 2), &touched)?;
    assert_eq!((merged.0.len(), merged.0[0].files[0].hashed), (1, 2 * TOKENS as u64));
    Ok(())
}

#[test]
fn a_file_with_the_same_stamp_is_not_read_again() -> Result<()> {
    let scratch = Scratch::new();
    let options = two_files(&scratch);
    let mut saved = checksums(&options, &FileChecksums::default())?;
    saved.0[0].files[0].checksum = Checksum(1);
    assert_eq!(checksums(&options, &saved)?, saved);
    Ok(())
}

#[test]
fn the_background_thread_goes_on_where_the_last_job_stopped() -> Result<()> {
    let scratch = Scratch::new();
    let options = two_files(&scratch);
    let whole = checksums(&options, &FileChecksums::default())?;
    let corpus = Data::open(&options)?.training.sources()[0].stream.corpus.clone();
    let mut begun = whole.clone();
    begun.0[0].files = FileChecksum::unhashed(&corpus)?;
    begun.0[0].files[0].hash_block(&corpus, false)?;
    let hasher = start(&options, &begun, IN_BACKGROUND)?;
    wait_for_thread(&hasher);
    assert_eq!((hasher.check(), hasher.checksums()), (Ok(()), whole));
    Ok(())
}

#[test]
fn an_edit_that_is_found_in_the_background_keeps_the_next_job_from_starting() -> Result<()> {
    let scratch = Scratch::new();
    let options = two_files(&scratch);
    let saved = checksums(&options, &FileChecksums::default())?;
    set_token(&scratch, 8);
    let hasher = start(&options, &saved, IN_BACKGROUND)?;
    wait_for_thread(&hasher);
    assert_refused(hasher.check(), &["b.bin"]);
    assert_refused(start(&options, &hasher.checksums(), IN_BACKGROUND).map(drop), &["b.bin"]);
    Ok(())
}

#[test]
fn a_moved_document_boundary_counts_anywhere_in_a_packed_file() -> Result<()> {
    let scratch = Scratch::new();
    scratch.counting("t", 0, &[5000, 5000]);
    let options = DataOptions { packed: true, ..scratch.options("t", 4, 2) };
    let saved = checksums(&options, &FileChecksums::default())?;
    scratch.counting("moved", 0, &[5001, 4999]);
    assert_refused(checksums(&DataOptions { packed: true, ..scratch.options("moved", 4, 2) }, &saved), &["moved.bin"]);
    Ok(())
}
