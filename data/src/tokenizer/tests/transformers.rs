//! The ids that transformers gives, from `tests/fixtures/tokenizers`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::*;

/// A tokenizer's folder, and the ids of `AutoTokenizer` for it.
#[derive(Deserialize)]
struct Case {
    name: String,
    files: BTreeMap<String, Value>,
    text: String,
    ids: Vec<i32>,
    eos: i32,
    vocab_size: usize,
}

#[test]
fn a_folder_its_copy_in_a_checkpoint_and_its_export_give_the_ids_of_transformers() {
    let cases = std::fs::read_to_string("../tests/fixtures/tokenizers/cases.jsonl").unwrap();
    assert!(cases.lines().count() > 30);
    for line in cases.lines() {
        let Case { name, files, text, ids, eos, vocab_size } = serde_json::from_str(line).unwrap();
        let scratch = Scratch::new();
        for (file, contents) in files {
            scratch.write(&format!("source/{file}"), contents.as_str().map_or(contents.to_string(), Into::into));
        }
        let source = TokenizerSpec::Path(scratch.path("source"));
        let tokenizer = Tokenizer::load(&source, &Special::Default, &Special::Default).expect(&name);
        for (folder, files) in [("checkpoint", tokenizer.files()), ("export", tokenizer.export_files())] {
            files.iter().for_each(|(file, contents)| drop(scratch.write(&format!("{folder}/{file}"), contents)));
            assert!(identity(&TokenizerSpec::Path(scratch.path(folder))).same_as(tokenizer.id()), "{name}: {folder}");
        }
        for folder in ["source", "checkpoint", "export"] {
            let codec = Codec::open(&scratch.path(folder), 0, None).unwrap();
            assert_eq!(codec.encode(&text).unwrap(), ids, "{name}: {folder}");
            assert_eq!((codec.eos(), codec.vocab_size()), (Some(eos), vocab_size), "{name}: {folder}");
        }
    }
}
