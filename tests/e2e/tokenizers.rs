//! Which tokenizer pretrained weights accept, and whether transformers still gives the ids that the fixture holds.

use std::process::Command;

use serde_json::json;

use crate::support::Launch::Alone;
use crate::support::{RUN, Scratch, finish, repository};

fn write_tokenizer(scratch: &Scratch, folder: &str, tokens: &[&str]) {
    let vocab: serde_json::Value = tokens.iter().copied().zip(0..).collect();
    let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "?"});
    let definition = json!({"pre_tokenizer": {"type": "Whitespace"}, "model": model});
    scratch.write(&format!("{folder}/tokenizer.json"), definition.to_string());
}

#[test]
fn pretrained_weights_refuse_another_models_tokenizer() {
    let scratch = Scratch::with_tiny_run();
    write_tokenizer(&scratch, "own", &["?", "</s>", "The", "square"]);
    write_tokenizer(&scratch, "longer", &["?", "</s>", "The", "square", "of"]);
    write_tokenizer(&scratch, "other", &["?", "</s>", "square", "The"]);
    scratch.train(Alone, &["data.tokenizer=own", "model.vocab_size=8", "train.steps=1"]).succeeds();
    scratch.run(&["export", RUN, "--out", "export"]).succeeds();
    scratch.run(&["prepare", "text.jsonl", "--out", "tokens", "--tokenizer", "other"]).succeeds();

    for from in ["export", RUN] {
        let model = format!("model={{ from = '{from}' }}");
        let train = |args: &[&str]| {
            scratch.train(Alone, &[&[&*model, "output.dir=tuned", "train.steps=1", "--fresh"], args].concat())
        };
        train(&["data.tokenizer=other"]).refuses(&["data.tokenizer", "\"The\" the id 2", "data.replace_tokenizer"]);
        let refusal = train(&["data.train=tokens"]);
        assert!(!refusal.refuses(&["prepare the text again"]).stderr.contains("set data.tokenizer"));
        train(&["data.tokenizer=longer"]).succeeds();
        train(&["data.tokenizer=other", "data.replace_tokenizer=true"]).succeeds();
        train(&["data.tokenizer=other", "model.init=random"]).succeeds();
    }
}

#[test]
#[ignore = "needs transformers in PRIMUS_RT_PYTHON"]
fn python_gives_the_ids_of_the_fixture() {
    let python = std::env::var_os("PRIMUS_RT_PYTHON").expect("PRIMUS_RT_PYTHON names an interpreter with transformers");
    let made = finish(Command::new(python).arg("-B").arg(repository("tests/fixtures/tokenizers/make_cases.py")));
    let stored = std::fs::read_to_string(repository("tests/fixtures/tokenizers/cases.jsonl")).unwrap();
    assert!(made.succeeds().stdout == stored, "make_cases.py prints other cases than cases.jsonl holds");
}
