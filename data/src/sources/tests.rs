use std::fs::File;

use crate::testing::{Scratch, assert_refused, firsts, gpt2_like, prepare, read};
use crate::{Data, DataOptions, Special, TokenizerSpec};

#[test]
fn a_source_is_a_prefix_either_file_a_folder_or_a_glob() {
    let scratch = Scratch::new();
    for (prefix, first) in [("c/p.v1_b", 4), ("c/p.v1_a", 0), ("c/sub/z", 8), ("c/.hidden", 90)] {
        scratch.counting(prefix, first, &[4]);
    }
    scratch.write("c/p.v1_a.json", "{}");
    scratch.write("c/notes.txt", "left out");
    let cases: [(&str, &[i32]); 10] = [
        ("c/p.v1_b", &[4, 4, 4]),
        ("c/p.v1_b.bin", &[4, 4, 4]),
        ("c/p.v1_b.idx", &[4, 4, 4]),
        ("c", &[0, 4, 8]),
        ("c/", &[0, 4, 8]),
        ("c/*", &[0, 4, 8]),
        ("c/**/*.bin", &[0, 4, 8]),
        ("c/*.idx", &[0, 4, 0]),
        ("./c/./p*b.bin", &[4, 4, 4]),
        ("c/p.v1_[ab]", &[0, 4, 0]),
    ];
    for (source, expected) in cases {
        assert_eq!(firsts(&read(&scratch.options(source, 4, 3), 1), 4), expected, "{source}");
    }
    for missing in ["c/p", "c/*.md", "d/e", "c/[p"] {
        assert_refused(Data::open(&scratch.options(missing, 4, 1)), &["data.train", missing, "no such file"]);
    }
}

#[test]
fn a_split_cuts_between_documents_where_there_are_many() {
    let cases: [(_, &[usize], &[f64], _); 5] = [
        ("many", &[7; 100], &[90.0, 7.5, 2.5], [630, 686]),
        ("rounded down", &[7; 100], &[0.902, 0.098], [630, 700]),
        ("one", &[1000], &[949.0, 50.0, 1.0], [949, 1000]),
        ("few", &[500, 500], &[8.0, 1.0, 1.0], [800, 900]),
        ("no validation", &[7; 100], &[50.3, 0.0, 49.7], [350, 350]),
    ];
    let scratch = Scratch::new();
    for (why, lengths, split, [train_end, valid_end]) in cases {
        scratch.counting("t", 0, lengths);
        let options = DataOptions { split: Some(split.into()), ..scratch.options("t", 2000, 1) };
        assert!(read(&options, 1)[0].tokens.iter().copied().eq((0..train_end).cycle().take(2000)), "{why}");
        let valid = Data::open(&options).unwrap().valid_batches(0..1, u64::MAX).unwrap();
        let valid = valid.map(|valid| valid.map(|valid| valid.batch));
        let targets: Vec<i32> = valid.flat_map(|batch| batch.unwrap().targets).filter(|&id| id >= 0).collect();
        assert_eq!(targets, (train_end + 1..valid_end).collect::<Vec<_>>(), "{why}");
    }
}

#[test]
fn text_reads_as_its_prepared_form_does() {
    let scratch = Scratch::new();
    scratch.write("text/a.txt", "ab ab. b".repeat(20));
    scratch.write("text/b.jsonl", "{\"text\": \"a b\"}\n".repeat(30));
    for tokenizer in [TokenizerSpec::Bytes, gpt2_like(&scratch)] {
        let mut preparing = scratch.preparing("text", &tokenizer);
        preparing.out = scratch.path(if tokenizer == TokenizerSpec::Bytes { "bytes" } else { "bpe" });
        prepare(&preparing).unwrap();
        let mut options = DataOptions { shuffle: true, packed: true, ..scratch.options("text/*", 8, 4) };
        options.tokenizer = Some(tokenizer);
        let direct = read(&options, 20);
        options.train = vec![scratch.source(preparing.out.to_str().unwrap(), None)];
        assert_eq!(direct, read(&options, 20));
    }
}

#[test]
fn the_default_tokenizer_is_the_models_or_bytes() {
    let scratch = Scratch::new();
    scratch.write("a.txt", "ab ab");
    gpt2_like(&scratch);
    let open = |vocab_size, folder| {
        let options =
            DataOptions { vocab_size, model_folder: Some(scratch.path(folder)), ..scratch.options("a.txt", 2, 1) };
        Data::open(&options).map(|data| (data.vocab_size(), data.train_tokens()))
    };
    assert_eq!(open(None, "none"), Ok((257, Some(6))));
    assert_eq!(open(Some(257), "none"), Ok((257, Some(6))));
    assert_eq!(open(Some(257), "gpt2"), Ok((257, Some(3))));
    assert_eq!(open(None, "gpt2"), Ok((13, Some(3))));
    assert_refused(open(Some(300), "none"), &["a.txt", "300", "set data.tokenizer"]);
    assert_refused(open(Some(7), "gpt2"), &["a.txt", "position 1 has id 7", "vocabulary of 7"]);
}

#[test]
fn token_files_of_another_tokenizer_are_refused() {
    let scratch = Scratch::new();
    scratch.write("a.txt", "ab ab");
    let bpe = gpt2_like(&scratch);
    prepare(&scratch.preparing("a.txt", &bpe)).unwrap();
    let options = DataOptions { tokenizer: Some(bpe), ..scratch.options("out", 2, 1) };
    let open = |change: &dyn Fn(&mut DataOptions)| {
        let mut options = options.clone();
        change(&mut options);
        Data::open(&options)
    };
    assert!(open(&|_| ()).is_ok() && open(&|options| options.tokenizer = None).is_ok());
    assert_refused(
        open(&|options| options.tokenizer = Some(TokenizerSpec::Bytes)),
        &["out.json", "set data.tokenizer"],
    );
    assert_refused(open(&|options| options.bos = "a".into()), &["out.json", "set data.bos = false"]);
    assert_refused(open(&|options| options.eos = Special::Off), &["set data.eos = \"<|endoftext|>\""]);

    let mut other = scratch.preparing("a.txt", &TokenizerSpec::Bytes);
    other.out = scratch.path("other");
    prepare(&other).unwrap();
    let with_other =
        |options: &mut DataOptions| (options.tokenizer, options.valid) = (None, vec![scratch.source("other", None)]);
    assert_refused(open(&with_other), &["other.json", "out.json", "prepare both alike"]);

    let record = std::fs::read_to_string(scratch.path("out.json")).unwrap();
    scratch.write("out.json", record.replace("\"version\": 1", "\"version\": 3"));
    assert_refused(open(&|_| ()), &["out.json has version 3"]);
    for length in [0, 20, record.len() - 5] {
        scratch.write("out.json", &record[..length]);
        assert_refused(open(&|_| ()), &["out.json is truncated"]);
    }
    scratch.write("out.json", record.replace("\"tokens\": 3", "\"tokens\": 4"));
    assert_refused(open(&|_| ()), &["out.json records 4 tokens", "holds 3"]);
    scratch.write("out.json", "{\"text\": \"ab\"}\n".repeat(2));
    assert!(open(&|_| ()).is_ok(), "the text that another program made the tokens from");
}

#[test]
fn too_much_or_too_little_text_is_refused() {
    let scratch = Scratch::new();
    File::create(scratch.path("huge.txt")).unwrap().set_len(2 << 30).unwrap();
    scratch.write("empty.txt", "");
    scratch.counting("one", 0, &[1]);
    let open = |source| Data::open(&DataOptions { vocab_size: None, ..scratch.options(source, 2, 1) });
    assert_refused(open("huge.txt"), &["huge.txt", "1 GiB", "primus-rt prepare"]);
    assert_refused(open("empty.txt"), &["empty.txt", "no text"]);
    assert_refused(open("one"), &["data.train", "a sample needs two"]);
}

#[test]
fn a_link_back_into_its_own_folder_is_refused() {
    let scratch = Scratch::new();
    scratch.counting("c/a", 0, &[4]);
    std::os::unix::fs::symlink(".", scratch.path("c/self")).unwrap();
    assert_refused(Data::open(&scratch.options("c", 2, 1)), &["c/self is a link to a folder that it lies in"]);
}
