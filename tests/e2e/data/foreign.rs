//! Data as other programs write it.

use std::fs;

use super::CONFIG;
use crate::support::{Launch, Scratch, repository};

fn fixture(name: &str) -> Vec<u8> {
    fs::read(repository(&format!("tests/fixtures/data/{name}"))).unwrap()
}

/// The text that `prepare` finds in `input`, with `|` at the end of each document.
fn prepared_text(scratch: &Scratch, input: &str) -> String {
    scratch.run(&["prepare", input, "--out", "prepared", "--tokenizer", "bytes"]).succeeds();
    let ids = fs::read(scratch.path("prepared.bin")).unwrap();
    ids.as_chunks().0.iter().map(|&id| u8::try_from(u16::from_le_bytes(id)).map_or('|', char::from)).collect()
}

#[test]
fn a_licence_and_a_script_are_no_documents() {
    let scratch = Scratch::new();
    scratch.write("table/part-00000-1a2b-c000.snappy.parquet", fixture("two-rows.parquet"));
    for name in ["LICENSE", "README.md", "load.py", "_SUCCESS"] {
        scratch.write(&format!("table/{name}"), "not a row");
    }
    assert_eq!(prepared_text(&scratch, "table"), "ab|cd|");
}

#[test]
fn one_folder_gives_the_training_and_the_validation_rows() {
    let scratch = Scratch::with_config(CONFIG);
    scratch.write("set/train.csv", "id,text\n1,\"to be, or\"\n2,not to be\n");
    scratch.write("set/validation.json", r#"[{"text": "that is"}]"#);
    scratch.write("set/test.jsonl", r#"{"text": "the question"}"#);
    assert_eq!(prepared_text(&scratch, "set"), "to be, or|not to be|");
    let run = scratch.train(Launch::Alone, &["data.train=set", "data.valid=set"]);
    run.succeeds().says(&["has 20 tokens", "leaving out test.jsonl"]);
    assert_eq!(scratch.series("runs/run", "valid_targets"), ["that is".len() as f64]);
}

#[test]
fn a_parquet_page_that_fails_its_checksum_is_refused() {
    let scratch = Scratch::new();
    scratch.write("rows.parquet", fixture("wrong-crc.parquet"));
    let prepare = ["prepare", "rows.parquet", "--out", "tokens", "--tokenizer", "bytes"];
    scratch.run(&prepare).refuses(&["rows.parquet", "checksum"]);
}

#[test]
fn megatrons_multimodal_index_is_read() {
    let scratch = Scratch::with_config(CONFIG);
    scratch.write("t.bin", fixture("multimodal.bin"));
    scratch.write("t.idx", fixture("multimodal.idx"));
    let args = ["data.train=mock", "data.valid=t", "data.packed=true", "data.seq_len=2"];
    assert_eq!(scratch.eval(Launch::Alone, &args)["valid_targets"], 10);
}
