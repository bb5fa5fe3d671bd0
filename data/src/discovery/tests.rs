use std::path::PathBuf;

use super::{Found, Split, find};
use crate::testing::{Scratch, assert_refused};
use crate::{Data, DataOptions, Result};

/// A folder `set` with these files, whose names are separated by spaces.
fn folder(files: &str) -> Scratch {
    let scratch = Scratch::new();
    for name in files.split_whitespace() {
        scratch.write(&format!("set/{name}"), "");
    }
    scratch
}

/// The names within `set` of the files that `source` stands for, separated by spaces.
fn names(scratch: &Scratch, source: &str, split: Split) -> Result<String> {
    let files: Vec<PathBuf> = match find(&scratch.path(source), split)? {
        Found::Text(files) => files,
        Found::Tokens(prefixes) => prefixes.iter().map(|prefix| prefix.bin()).collect(),
    };
    let name = |file: &PathBuf| file.strip_prefix(scratch.path("set")).unwrap().display().to_string();
    Ok(files.iter().map(name).collect::<Vec<_>>().join(" "))
}

#[test]
fn a_folder_with_splits_gives_its_training_or_its_validation_files() {
    // The training files, the validation files, and the rest.
    let cases = [
        (
            "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet",
            "data/validation-00000-of-00001.parquet",
            "data/test-00000-of-00001.parquet data/unsupervised-00000-of-00001.parquet sample/train.parquet",
        ),
        ("train.jsonl", "dev.jsonl", "test.jsonl extra.jsonl notes.txt"),
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", ""),
        (
            "data/train.csv",
            "data/dev.csv",
            "CARD.md ETHICS.md meta.yaml refs.bib docs/a.md docs/b.md a.txt b.txt c.txt",
        ),
        ("Train.csv", "Val.csv", "Test.csv"),
        ("pre-training_train1.tsv", "pre-training_valid.tsv", "pre-training_eval.tsv"),
        ("training_data/train.jsonl", "training_data/val.jsonl", "training_data/test.jsonl"),
        ("train/a_test.jsonl train/b/c.jsonl", "valid/a.jsonl", "test/a.jsonl"),
        ("train.parquet", "validation.jsonl", "train.csv train_urls.txt"),
        ("a.jsonl contest.jsonl", "val.jsonl", "test.jsonl"),
        (
            "split=train/env=dev/p.parquet",
            "split=validation/env=dev/p.parquet",
            "split=test/env=dev/p.parquet _SUCCESS",
        ),
        ("train.parquet/part-0.snappy.parquet", "val.parquet/part-0.snappy.parquet", "train.parquet/_SUCCESS"),
        (
            "train/data-00000-of-00001.arrow",
            "validation/data-00000-of-00001.arrow",
            "train/state.json dataset_dict.json",
        ),
        ("train.txt", "valid.txt", "test.txt"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("train_text_document.bin", "valid_text_document.bin", "test_text_document.bin"),
    ];
    for (train, valid, rest) in cases {
        let scratch = folder(&format!("{train} {valid} {rest} README.md LICENSE load.py dataset_infos.json"));
        assert_eq!(names(&scratch, "set", Split::Train).unwrap(), train);
        assert_eq!(names(&scratch, "set/", Split::Validation).unwrap(), valid);
    }
}

#[test]
fn a_folder_without_splits_gives_its_data_files() {
    // The files that are read, and the rest.
    let cases = [
        ("part-0.snappy.parquet", "LICENSE.txt load.py notes.txt stats.json DATASHEET.md logo.png"),
        ("year=1/a.parquet year=2/a.parquet", "_metadata _common_metadata _temporary/0/b.parquet"),
        ("env=dev/a.parquet env=prod/a.parquet", ""),
        ("part-0.json part-1.json", "_SUCCESS _committed_1 .part-0.json.crc"),
        ("part-00000 part-00001", "_SUCCESS"),
        ("a.parquet", "a.jsonl"),
        ("a.txt b.jsonl", "README.md build.sh requirements.txt __pycache__/x.pyc"),
        ("a.txt b.txt", "README.md LICENSE metadata.csv"),
        ("a.txt license_plates.txt", "LICENSE-MIT.txt README_zh.md load.py"),
        ("a.jsonl", "LICENSE-CC.txt LICENSE-MIT DATASHEET.md"),
        ("validation-0.parquet validation-1.parquet", ""),
        ("data/en-00000-of-00001.parquet data/fr-00000-of-00001.parquet", ""),
        // Notes, books and source code are all documents, whatever their names.
        ("README.md a.md dev.md plans.txt", ""),
        ("a.txt b.txt dog_training.txt the-test-of-time.txt", ""),
        ("LICENSE README.md __init__.py requirements.txt test/a.py train.py", ""),
        ("a.py b.py tests/data/test.json tests/data/train.json x.md y.md z.md", ""),
        ("code.bin pile_train.bin web.bin", ""),
    ];
    for (read, rest) in cases {
        let scratch = folder(&format!("{read} {rest}"));
        for split in [Split::Train, Split::Validation] {
            assert_eq!(names(&scratch, "set", split).unwrap(), read);
        }
    }
}

#[test]
fn a_glob_takes_the_files_it_matches_and_the_split_of_each_folder() {
    let scratch = folder("a/train.jsonl a/test.jsonl b/train.jsonl b/test.jsonl b/LICENSE b/_SUCCESS b/load.py");
    let cases = [
        ("set/*", "a/train.jsonl b/train.jsonl"),
        ("set/a/test*", "a/test.jsonl"),
        ("set/b/*", "b/test.jsonl b/train.jsonl"),
        ("set/**/*", "a/test.jsonl a/train.jsonl b/test.jsonl b/train.jsonl"),
        ("set/b/LICENSE", "b/LICENSE"),
    ];
    for (source, expected) in cases {
        assert_eq!(names(&scratch, source, Split::Train).unwrap(), expected);
    }
}

#[test]
fn a_split_that_is_missing_or_ambiguous_is_refused() {
    let no_validation = folder("train.jsonl test.jsonl");
    assert_refused(names(&no_validation, "set", Split::Validation), &["no validation split", "test.jsonl"]);
    assert_refused(names(&folder("val.jsonl test.jsonl"), "set", Split::Train), &["no train split"]);
    let several = folder("data/train_sft-00000-of-00001.parquet data/train_gen-00000-of-00001.parquet");
    assert_refused(names(&several, "set", Split::Train), &["more than one train split", "train_gen", "train_sft"]);

    let scratch = folder("data/train-00000-of-00001.parquet");
    let options = DataOptions { valid: vec![scratch.source("set/", None)], ..scratch.options("set", 2, 1) };
    assert_refused(Data::open(&options), &["data.valid", "no validation split", "data.split"]);
}

#[test]
fn a_card_says_which_files_make_up_each_split() {
    let scratch = folder("en/a.jsonl en/b.jsonl en/train.jsonl fr/train.jsonl fr/dev.jsonl");
    let with_configs = |configs: &str, split| {
        scratch.write(
            "set/README.md",
            format!("---\nlicense: mit\nconfigs:\n{configs}---\n# Title\n").replace('\n', "\r\n"),
        );
        names(&scratch, "set", split)
    };
    let en = "- config_name: en\n  data_files:\n  - split: train\n    path: en/a*\n  - {split: validation, path: [./en/b.jsonl]}\n";
    let fr = "- config_name: fr\n  data_dir: fr\n";
    let absent = "- config_name: default\n  data_files: all/*\n";
    assert_eq!(with_configs(en, Split::Train).unwrap(), "en/a.jsonl");
    assert_eq!(with_configs(&[absent, en].concat(), Split::Validation).unwrap(), "en/b.jsonl");
    assert_eq!(with_configs(&[en, fr, "  default: true\n"].concat(), Split::Validation).unwrap(), "fr/dev.jsonl");
    assert_eq!(with_configs("- data_files: 'fr/**'\n", Split::Train).unwrap(), "fr/dev.jsonl fr/train.jsonl");
    assert_eq!(with_configs(absent, Split::Train).unwrap(), "en/train.jsonl fr/train.jsonl");
    assert_refused(with_configs(&[en, fr].concat(), Split::Train), &["README.md", "no default", "\"en\", \"fr\""]);
    assert_refused(with_configs("- [\n", Split::Train), &["README.md", "YAML"]);
}

#[test]
fn a_table_whose_log_may_delete_rows_is_refused_by_name() {
    let logs =
        [("_delta_log/0.json", "Delta"), (".hoodie/hoodie.properties", "Hudi"), ("metadata/snap-1.avro", "Iceberg")];
    for (log, format) in logs {
        let scratch = folder(&format!("table/a.parquet table/{log}"));
        for source in ["set", "set/table", "set/*"] {
            assert_refused(names(&scratch, source, Split::Train), &[format, "deleted"]);
        }
        assert_eq!(names(&scratch, "set/table/*.parquet", Split::Train).unwrap(), "table/a.parquet");
    }
}
