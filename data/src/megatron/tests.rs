use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use super::index::{Checked, Index};
use super::*;
use crate::Data;
use crate::random::random;
use crate::testing::{RawIndex, Scratch, assert_refused, read, read_from};

fn parse(bytes: &impl Deref<Target = [u8]>, bin_bytes: u64, whole_up_to: usize) -> Checked<Index<'_>> {
    Index::parse(bytes, bytes.len() as u64, bin_bytes, whole_up_to)
}

#[test]
fn the_headers_token_type_is_obeyed() {
    let scratch = Scratch::new();
    for token_type in TokenType::ALL {
        scratch.tokens("t", token_type, &[vec![3, 127, 0], vec![], vec![64, 5]]);
        let batch = &read(&scratch.options("t", 4, 1), 1)[0];
        assert_eq!((&batch.tokens[..], &batch.targets[..]), (&[3, 127, 0, 64][..], &[127, 0, 64, 5][..]));
    }
    scratch.tokens("t", TokenType::U16, &[vec![65_535, 40_000, 1]]);
    assert_eq!(read(&scratch.options("t", 2, 1), 1)[0].tokens, [65_535, 40_000]);
}

#[test]
fn an_id_outside_the_vocabulary_is_named_alike_on_any_rank() {
    let scratch = Scratch::new();
    scratch.tokens("corpus/a", TokenType::U16, &[vec![99; 5]]);
    for (token_type, id) in [(TokenType::U16, 100), (TokenType::I32, -1), (TokenType::I64, (1 << 32) + 1)] {
        scratch.tokens("corpus/b", token_type, &[vec![1, 2, id, 3]]);
        let mut options = scratch.options("corpus", 4, 2);
        options.vocab_size = Some(100);
        let data = Data::open(&options).unwrap();
        for rows in [0..2, 1..2] {
            let step = data.train_batches(&data.start(), rows).unwrap().next().unwrap();
            assert_refused(step, &["b.bin", "position 2 ", &format!("id {id},"), "vocabulary of 100"]);
        }
        assert!(data.train_batches(&data.start(), 0..1).unwrap().next().unwrap().is_ok(), "it is not in row 0");
    }
}

#[test]
fn a_document_beyond_4_gib_is_read_and_a_wrapped_offset_is_refused() {
    let scratch = Scratch::new();
    let mut index = RawIndex::new(TokenType::U16, vec![1 << 30, 1 << 30, 5, 3]);
    let bin = File::create(scratch.path("far.bin")).unwrap();
    bin.write_all_at(&[7, 0, 8, 0, 9, 0], index.offsets[3] as u64).unwrap();
    scratch.write("far.idx", index.bytes());
    let file = TokenFile::open(&Prefix::new(&scratch.path("far")), usize::MAX, &DescriptorBudget::new(0)).unwrap();
    let far = (1 << 31) + 5;
    let mut ids = Vec::new();
    file.read(far - 1..far + 3, &mut ids).unwrap();
    assert_eq!((ids, file.document_starts(far - 1..far + 3).unwrap()), (vec![0, 7, 8, 9], vec![far]));

    for wrap in [|offset| i64::from(offset as i32), |offset| i64::from(offset as u32)] as [fn(i64) -> i64; 2] {
        index.offsets.iter_mut().for_each(|offset| *offset = wrap(*offset));
        scratch.write("far.idx", index.bytes());
        assert_refused(Data::open(&scratch.options("far", 4, 1)), &["far.idx", "offset", "wrapped"]);
    }
}

#[test]
fn a_large_index_is_sampled_at_the_start_and_then_checked_as_it_is_read() {
    let mut raw = RawIndex::new(TokenType::I32, vec![1 << 18; 10_000]);
    let bin_bytes = 10_000 << 20;
    raw.offsets[700] += 4;
    assert!(parse(&raw.bytes(), bin_bytes, 10_000).is_err());
    let bytes = raw.bytes();
    let index = parse(&bytes, bin_bytes, 1000).unwrap();
    assert_eq!(index.document_starts(5000 << 18..5001 << 18), Ok(vec![5000 << 18]));
    assert!(index.document_starts(699 << 18..701 << 18).unwrap_err().contains("sequence 70"));

    raw.offsets.iter_mut().for_each(|offset| *offset &= 0xffff_ffff);
    assert!(parse(&raw.bytes(), bin_bytes, 1000).err().unwrap().contains("wrapped"));
}

#[test]
fn damaged_files_are_refused_at_the_start() {
    type Damage = fn(&mut Vec<u8>);
    let cases: [(&str, Damage, &str); 10] = [
        ("t.bin", |bin| bin.truncate(39), "the .bin is truncated: it has 39 bytes, and the .idx calls for 40"),
        ("t.bin", |bin| bin.extend([0; 4]), "not a pair"),
        ("t.idx", Vec::clear, "the .idx is truncated"),
        ("t.idx", |idx| idx.truncate(idx.len() - 1), "the .idx is truncated"),
        ("t.idx", |idx| idx.push(0), "too long"),
        ("t.idx", |idx| idx[0] = b'X', "not a Megatron index"),
        ("t.idx", |idx| idx[9] = 2, "version 2"),
        ("t.idx", |idx| idx[17] = 7, "token type 7"),
        ("t.idx", |idx| idx[18..34].fill(0xff), "the .idx is truncated"),
        ("t.idx", |idx| idx[34] += 1, "sequence 1 has byte offset 16"),
    ];
    let scratch = Scratch::new();
    for (name, damage, message) in cases {
        scratch.counting("t", 0, &[4, 6]);
        let mut bytes = fs::read(scratch.path(name)).unwrap();
        damage(&mut bytes);
        scratch.write(name, bytes);
        assert_refused(Data::open(&scratch.options("t", 4, 1)), &[name, message]);
    }
    for name in ["t.bin", "t.idx"] {
        scratch.counting("t", 0, &[4, 6]);
        fs::remove_file(scratch.path(name)).unwrap();
        assert_refused(Data::open(&scratch.options("t", 4, 1)), &[name, "needs both"]);
    }
}

/// A valid index with empty sequences, empty documents, and documents of several sequences; and its `.bin`'s size.
fn random_index(seed: u64) -> (RawIndex, u64) {
    let token_type = TokenType::ALL[seed as usize % TokenType::ALL.len()];
    let lengths: Vec<i32> = (0..random(seed, 0) % 30).map(|at| (random(seed, 1 + at) % 6) as i32).collect();
    let sequences = lengths.len() as i64;
    let tokens = lengths.iter().sum::<i32>();
    let mut index = RawIndex::new(token_type, lengths);
    index.documents =
        (0..random(seed, 50) % 20).map(|at| (random(seed, 51 + at) % (sequences as u64 + 1)) as i64).collect();
    index.documents.extend([0, sequences]);
    index.documents.sort_unstable();
    (index, tokens as u64 * token_type.bytes() as u64)
}

#[test]
fn any_valid_index_gives_the_starts_that_its_lengths_imply() {
    for seed in 0..2000 {
        let (raw, bin_bytes) = random_index(seed);
        let bytes = raw.bytes();
        let index = parse(&bytes, bin_bytes, 0).unwrap();
        let start_of = |&sequence: &i64| raw.lengths[..sequence as usize].iter().sum::<i32>() as u64;
        let mut edges: Vec<u64> = raw.documents.iter().map(start_of).collect();
        edges.dedup();
        let [a, b] = [100, 101].map(|at| random(seed, at) % (index.header.tokens() + 1));
        let range = a.min(b)..a.max(b);
        let expected: Vec<u64> = edges.iter().copied().filter(|edge| range.contains(edge)).collect();
        assert_eq!(index.document_starts(range), Ok(expected), "seed {seed}");
        let distance = edges.iter().map(|edge| edge.abs_diff(a)).min();
        assert_eq!(Some(index.nearest_boundary(a).unwrap().abs_diff(a)), distance, "seed {seed}");
    }
}

#[test]
fn no_damage_to_an_index_panics_or_leads_outside_the_tokens() {
    for seed in 0..20_000 {
        // Most of a long index goes unchecked at the start.
        let long = || (RawIndex::new(TokenType::U16, vec![2; 700]), 2800);
        let (raw, bin_bytes) = if seed % 10 == 0 { long() } else { random_index(seed) };
        let mut bytes = raw.bytes();
        for change in 0..=seed % 3 {
            let at = random(seed, 200 + change) as usize % bytes.len();
            bytes[at] = [0, 1, 0x7f, 0x80, 0xff, bytes[at] ^ 2][random(seed, 300 + change) as usize % 6];
        }
        let Ok(index) = parse(&bytes, bin_bytes, 0) else { continue };
        let tokens = index.header.tokens();
        let from = random(seed, 400) % (index.header.tokens() + 1);
        let starts = index.document_starts(from..tokens).unwrap_or_default();
        assert!(starts.is_sorted() && starts.iter().all(|start| (from..tokens).contains(start)), "seed {seed}");
        assert!(index.nearest_boundary(from).unwrap_or(0) <= tokens, "seed {seed}");
    }
}

/// An input is the size of a `.bin`, and then its `.idx`.
#[test]
fn fuzzed_indexes_are_refused_or_stay_within_the_tokens() {
    let indexes = (0..12).map(random_index).chain([(RawIndex::new(TokenType::U16, vec![2; 700]), 2800)]);
    let samples: Vec<_> = indexes.map(|(raw, size)| [&size.to_le_bytes()[..], &raw.bytes()].concat()).collect();
    primus_rt_fuzz::run(100_000, &samples, |bytes| {
        let (size, bytes) = bytes.split_first_chunk().ok_or("no size")?;
        let index = parse(&bytes, u64::from_le_bytes(*size), 0)?;
        let tokens = index.header.tokens();
        let from = index.header.tokens() / 3;
        let starts = index.document_starts(from..tokens)?;
        assert!(starts.is_sorted() && starts.iter().all(|start| (from..tokens).contains(start)));
        assert!(index.nearest_boundary(from)? <= tokens);
        Ok::<_, String>(())
    });
}

#[test]
fn the_writer_spreads_a_long_document_over_sequences() {
    let scratch = Scratch::new();
    let [bin, idx] = ["w.bin", "w.idx"].map(|name| File::create_new(scratch.path(name)).unwrap());
    let path = scratch.path("w.bin");
    let targets = tempfile::tempfile().unwrap();
    let mut writer = Writer::new([&bin, &idx, &targets], 70_000, &path).unwrap();
    writer.max_sequence_len = 3;
    for (ids, ends_document) in [(&[1, 2][..], false), (&[3, 4, 5, 6, 69_999], true), (&[7, 8, 9], true)] {
        writer.push(ids, ends_document).unwrap();
    }
    writer.finish().unwrap();
    let mut expected = RawIndex::new(TokenType::I32, vec![3, 3, 1, 3]);
    expected.documents = vec![0, 3, 4];
    assert_eq!(fs::read(scratch.path("w.idx")).unwrap(), expected.bytes());

    let mut options = scratch.options("w", 9, 1);
    options.packed = true;
    let batch = &read_from(&options, None, 1).unwrap().0[0];
    assert_eq!(batch.tokens, [1, 2, 3, 4, 5, 6, 69_999, 7, 8]);
    assert_eq!(batch.positions, [0, 1, 2, 3, 4, 5, 6, 0, 1]);
}

#[test]
fn a_multimodal_index_reads_as_a_plain_one() {
    let scratch = Scratch::new();
    scratch.counting("t", 0, &[3, 4, 5]);
    let options = crate::DataOptions { packed: true, ..scratch.options("t", 11, 1) };
    let plain = read(&options, 1);
    scratch.write("t.idx", [fs::read(scratch.path("t.idx")).unwrap(), vec![0, 1, 0]].concat());
    assert_eq!(read(&options, 1), plain);
}

/// Opens a pair of token files that were written long ago, with this many descriptors to keep.
fn open_old_pair(scratch: &Scratch, descriptors: u64) -> TokenFile {
    scratch.counting("t", 0, &[3000, 3000]);
    for name in ["t.bin", "t.idx"] {
        File::open(scratch.path(name)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    TokenFile::open(&Prefix::new(&scratch.path("t")), 0, &DescriptorBudget::new(descriptors)).unwrap()
}

#[test]
fn a_file_that_is_changed_after_it_was_opened_is_named() {
    let changes: [fn(&File); 4] = [
        |file| file.set_len(0).unwrap(),
        |file| file.set_len(file.metadata().unwrap().len() - 1).unwrap(),
        |file| file.set_len(1 << 20).unwrap(),
        |file| file.write_all_at(&[1], 40).unwrap(),
    ];
    let scratch = Scratch::new();
    for descriptors in [0, 2] {
        for change in changes {
            let tokens = open_old_pair(&scratch, descriptors);
            change(&File::options().write(true).open(scratch.path("t.bin")).unwrap());
            assert_refused(tokens.read(5000..5010, &mut Vec::new()), &["t.bin was changed"]);
            change(&File::options().write(true).open(scratch.path("t.idx")).unwrap());
            assert_refused(tokens.document_starts(0..6000), &["t.idx was changed"]);
        }
    }
}

#[test]
fn a_file_that_is_removed_or_replaced_gives_its_old_ids_or_an_error() {
    let changes: [fn(&Path); 2] = [
        |path| fs::remove_file(path).unwrap(),
        |path| {
            fs::write(path.with_extension("new"), [0; 24_000]).unwrap();
            fs::rename(path.with_extension("new"), path).unwrap();
        },
    ];
    let scratch = Scratch::new();
    for change in changes {
        let kept_open = open_old_pair(&scratch, 2);
        let reopened = open_old_pair(&scratch, 0);
        change(&scratch.path("t.bin"));
        let mut ids = Vec::new();
        kept_open.read(7..9, &mut ids).unwrap();
        assert_eq!(ids, [7, 8]);
        assert_refused(reopened.read(7..9, &mut ids), &["t.bin"]);
    }
}
