use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::megatron::TokenType;
use crate::testing::{RawIndex, Scratch, assert_refused, firsts, gpt2_like, read, read_from};
use crate::{Cursor, Data, DataOptions, Special};

/// Sources `a`, `b` and `c` have ids from 0, 1000 and 2000.
fn mix(scratch: &Scratch, weights: &[(&str, f64)]) -> DataOptions {
    for (name, first) in [("a", 0), ("b", 1000), ("c", 2000)] {
        scratch.counting(name, first, &[41]);
    }
    let train = weights.iter().map(|&(name, weight)| scratch.source(name, Some(weight))).collect();
    DataOptions { train, ..scratch.options("a", 4, 2) }
}

#[test]
fn a_run_resumed_at_any_step_reads_what_an_unbroken_one_does() {
    let scratch = Scratch::new();
    let options =
        DataOptions { shuffle: true, skip: vec![[14, 15]], ..mix(&scratch, &[("a", 0.7), ("b", 0.3), ("a", 0.1)]) };
    let unbroken = read(&options, 20);
    for stop in 0..20 {
        let saved = serde_json::to_string(&read_from(&options, None, stop).unwrap().1).unwrap();
        let resumed = read_from(&options, Some(&serde_json::from_str(&saved).unwrap()), 20 - stop).unwrap().0;
        assert_eq!(resumed, unbroken[stop..], "stopped at {stop}");
    }
}

#[test]
fn a_stored_cursor_of_version_1_keeps_its_meaning() {
    let scratch = Scratch::new();
    let stored = r#"{"version": 1, "seed": 5, "seq_len": 4, "tokenizer": null, "batches": 3, "dropped": [],
        "sources": [{"id": {"tokens": 41, "checksum": 9489110650935899756}, "tokens_read": 24}],
        "mix": [{"weight": 1099511627776, "drawn": 6}]}"#;
    let options = DataOptions { shuffle: true, seed: 5, ..mix(&scratch, &[("a", 1.0)]) };
    let cursor: Cursor = serde_json::from_str(stored).unwrap();
    let resumed = Data::open(&options).unwrap().resume(&cursor).unwrap();
    assert_eq!(read_from(&options, None, 3).unwrap().1, resumed);
    assert_eq!(serde_json::json!(resumed)["sources"][0]["id"]["checksum"], "83b017dc8f68f66c");
    assert_eq!(firsts(&read_from(&options, Some(&cursor), 3).unwrap().0, 4), [16, 28, 36, 8, 24, 0]);
}

#[test]
fn a_new_mix_continues_each_source() {
    let scratch = Scratch::new();
    let mut cursor = None;
    let mut step = |weights: &[(&str, f64)]| {
        let (batches, after) = read_from(&mix(&scratch, weights), cursor.as_ref(), 2).unwrap();
        cursor = Some(after);
        firsts(&batches, 4)
    };
    assert_eq!(step(&[("a", 1.0)]), [0, 4, 8, 12]);
    assert_eq!(step(&[("b", 1.0), ("a", 1.0)]), [1000, 16, 1004, 20]);
    assert_eq!(step(&[("b", 1.0)]), [1008, 1012, 1016, 1020]);
    assert_eq!(step(&[("b", 0.0), ("c", 1.0)]), [2000, 2004, 2008, 2012]);
    assert_eq!(step(&[("a", 1.0), ("c", 1.0)]), [24, 2016, 28, 2020]);
}

#[test]
fn a_new_seq_len_continues_at_the_same_token() {
    let scratch = Scratch::new();
    let options = mix(&scratch, &[("a", 1.0)]);
    let cursor = read_from(&options, None, 2).unwrap().1;
    let batches = read_from(&DataOptions { seq_len: 5, ..options }, Some(&cursor), 1).unwrap().0;
    assert_eq!(firsts(&batches, 5), [16, 21]);
}

#[test]
fn a_source_is_known_by_its_contents() {
    let scratch = Scratch::new();
    let cursor = read_from(&mix(&scratch, &[("a", 1.0)]), None, 1).unwrap().1;
    scratch.tokens("moved/1", TokenType::U16, &[(0..30).collect()]);
    scratch.tokens("moved/2", TokenType::U8, &[(30..41).collect()]);
    assert_eq!(firsts(&read_from(&scratch.options("moved", 4, 2), Some(&cursor), 1).unwrap().0, 4), [8, 12]);

    scratch.tokens("a", TokenType::I32, &[(0..41).map(|id| if id == 20 { 0 } else { id }).collect()]);
    assert_refused(read_from(&scratch.options("a", 4, 2), Some(&cursor), 1), &["data.train", "contents", "weight = 0"]);
}

#[test]
fn a_changed_seed_or_tokenizer_is_refused() {
    let scratch = Scratch::new();
    let options = DataOptions { vocab_size: None, ..scratch.options("mock", 4, 2) };
    let cursor = read_from(&options, None, 1).unwrap().1;
    assert_refused(read_from(&DataOptions { seed: 9, ..options.clone() }, Some(&cursor), 1), &["train.seed = 9"]);
    let other_end = DataOptions { eos: Special::Off, ..options.clone() };
    assert_refused(read_from(&other_end, Some(&cursor), 1), &["data.tokenizer"]);

    assert_eq!(Data::open(&other_end).unwrap().check_tokenizer(&cursor), Ok(()), "the weights still fit");
    let other = Data::open(&DataOptions { tokenizer: Some(gpt2_like(&scratch)), ..options }).unwrap();
    assert_refused(other.check_tokenizer(&cursor), &["data.tokenizer", "bytes"]);
}

/// Writes `count` shards of `tokens` zeros in the folder `shards`, and returns options that read them.
fn sparse_shards(scratch: &Scratch, count: usize, tokens: i32) -> DataOptions {
    for shard in 0..count {
        scratch.write(&format!("shards/{shard:03}.idx"), RawIndex::new(TokenType::U8, vec![tokens]).bytes());
        File::create(scratch.path(&format!("shards/{shard:03}.bin"))).unwrap().set_len(tokens as u64).unwrap();
    }
    scratch.options("shards", 4, 2)
}

fn overwrite(scratch: &Scratch, name: &str, at: u64, bytes: &[u8]) {
    File::options().write(true).open(scratch.path(name)).unwrap().write_all_at(bytes, at).unwrap();
}

#[test]
fn one_changed_token_in_any_of_many_shards_is_refused() {
    let scratch = Scratch::new();
    let options = sparse_shards(&scratch, 256, 8200);
    let cursor = read_from(&options, None, 1).unwrap().1;
    for (shard, at) in [("001.bin", 0), ("130.bin", 5000), ("254.bin", 8199)] {
        overwrite(&scratch, &format!("shards/{shard}"), at, &[1]);
        let data = Data::open(&options).unwrap();
        assert_refused(data.resume(&cursor), &["data.train", "contents", shard]);
        assert_eq!(data.branch(&cursor).unwrap().sources[0].tokens_read, 0, "a branch takes it for a new source");
        overwrite(&scratch, &format!("shards/{shard}"), at, &[0]);
    }
    // The same tokens as one file.
    let merged = Scratch::new();
    let resumed = Data::open(&sparse_shards(&merged, 1, 256 * 8200)).unwrap().resume(&cursor).unwrap();
    assert_eq!(resumed.sources[0].tokens_read, 8);
}

#[test]
fn a_small_shard_beside_huge_ones_counts() {
    let scratch = Scratch::new();
    let options = sparse_shards(&scratch, 2, 1 << 30);
    scratch.tokens("shards/000a", TokenType::U8, &[vec![5; 100]]);
    let cursor = read_from(&options, None, 1).unwrap().1;
    overwrite(&scratch, "shards/000a.bin", 50, &[6]);
    assert_refused(Data::open(&options).unwrap().resume(&cursor), &["000a.bin"]);
}

#[test]
fn one_changed_letter_in_a_large_text_is_refused() {
    let scratch = Scratch::new();
    scratch.write("text/a.txt", "a ".repeat(1_100_000));
    let options = DataOptions { vocab_size: None, ..scratch.options("text", 4, 2) };
    let cursor = read_from(&options, None, 1).unwrap().1;
    overwrite(&scratch, "text/a.txt", 10_000, b"b");
    assert_refused(Data::open(&options).unwrap().resume(&cursor), &["contents", "/text;"]);
}

#[test]
fn moved_document_boundaries_count_only_for_packed_data() {
    let scratch = Scratch::new();
    scratch.counting("t", 0, &[10, 20]);
    let plain = scratch.options("t", 4, 2);
    let packed = DataOptions { packed: true, ..plain.clone() };
    let cursor = read_from(&packed, None, 1).unwrap().1;
    scratch.counting("t", 0, &[20, 10]);
    assert_refused(read_from(&packed, Some(&cursor), 1), &["contents"]);
    assert_eq!(firsts(&read_from(&plain, Some(&cursor), 1).unwrap().0, 4), [8, 12]);
}

#[test]
fn each_source_has_its_own_epochs_across_a_change_of_mix() {
    let scratch = Scratch::new();
    let tokens_by_the_end = |options: &DataOptions, saved: &Cursor| {
        let data = Data::open(options).unwrap();
        let epochs = data.epochs(&data.resume(saved).unwrap(), 10);
        epochs.iter().map(|source| (source.epochs * source.tokens as f64).round()).collect::<Vec<_>>()
    };
    let cursor = read_from(&mix(&scratch, &[("a", 1.0)]), None, 5).unwrap().1;
    assert_eq!(tokens_by_the_end(&mix(&scratch, &[("a", 1.0), ("b", 3.0)]), &cursor), [60.0, 60.0]);
    let mut with_mock = mix(&scratch, &[("a", 1.0)]);
    with_mock.train.insert(0, scratch.source("mock", Some(1.0)));
    assert_eq!(tokens_by_the_end(&with_mock, &cursor), [80.0]);
}
