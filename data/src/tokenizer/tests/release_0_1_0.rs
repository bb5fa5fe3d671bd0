//! Token files and checkpoints of release 0.1.0, whose tokenizer has settings that it left out.

use serde_json::Value;

use super::*;
use crate::Cursor;
use crate::megatron::TokenType;
use crate::testing::read_from;

/// A tokenizer in `t/`, and the identity that 0.1.0 recorded for it: with no start token, and without `<think>`.
fn tokenizer(scratch: &Scratch) -> (TokenizerSpec, Value) {
    scratch.write("t/tokenizer.json", llama_like().to_string());
    let config = json!({"add_bos_token": false, "added_tokens_decoder": {"17": {"content": "<think>"}}});
    scratch.write("t/tokenizer_config.json", config.to_string());
    let eos = json!({"token": "</s>", "id": 2});
    let recorded = json!({"name": "t", "hash": "bc6cdbbfeb1a016c", "vocab_size": 17, "bos": null, "eos": eos});
    (TokenizerSpec::Path(scratch.path("t")), recorded)
}

#[test]
fn its_token_files_open_with_their_tokenizer_or_a_checkpoints_copy_of_it() {
    let scratch = Scratch::new();
    let (spec, recorded) = tokenizer(&scratch);
    scratch.tokens("old", TokenType::U16, &[vec![11, 11, 2]]);
    let record =
        json!({"format": "primus-rt tokens", "version": 1, "tokenizer": recorded, "documents": 1, "tokens": 3});
    scratch.write("old.json", record.to_string());
    let options = DataOptions { tokenizer: Some(spec), ..scratch.options("old", 2, 1) };
    let data = Data::open(&options).unwrap();
    data.save_tokenizer(&scratch.path("checkpoint")).unwrap();
    let resumed = DataOptions {
        model_folder: Some(scratch.path("checkpoint")),
        weights: StartingWeights::Resumed(data.start().tokenizer().cloned()),
        ..scratch.options("old", 2, 1)
    };
    assert_eq!(read_from(&resumed, Some(&data.start()), 1).unwrap().0[0].tokens, [11, 11]);

    // Published weights have learned the ids with the settings. Those of a run on these files have not.
    let from = |weights| Data::open(&DataOptions { weights, model_folder: Some(scratch.path("t")), ..options.clone() });
    assert_refused(from(StartingWeights::Pretrained(None)), &["old.json", "0.1.0", "prepare the text again"]);
    assert!(from(StartingWeights::Pretrained(data.start().tokenizer().cloned())).is_ok());
    assert!(from(StartingWeights::Resumed(Some(identity(options.tokenizer.as_ref().unwrap())))).is_ok());

    // The new weights have seen no start token, so neither do their prompts.
    let codec = Codec::open(&scratch.path("checkpoint"), 17, Some(&data.start())).unwrap();
    assert_eq!(codec.encode("ab").unwrap(), [11]);

    assert_refused(Data::open(&DataOptions { eos: Special::Off, bos: Special::Off, ..options.clone() }), &["data.eos"]);
    assert_refused(Data::open(&DataOptions { tokenizer: Some(gpt2_like(&scratch)), ..options }), &["data.tokenizer"]);
}

#[test]
fn its_runs_on_text_go_on_with_the_ids_that_they_began_with() {
    let scratch = Scratch::new();
    let (spec, recorded) = tokenizer(&scratch);
    let text = [3, 0, 11, 2];
    scratch.write("a.txt", "<think> ab");
    scratch.tokens("as-it-was", TokenType::U16, &[text.map(i64::from).into()]);
    let mut cursor = json!(Data::open(&scratch.options("as-it-was", 4, 1)).unwrap().start());
    cursor["tokenizer"] = recorded;
    let cursor: Cursor = serde_json::from_value(cursor).unwrap();

    let fresh = DataOptions { tokenizer: Some(spec), ..scratch.options("a.txt", 4, 1) };
    let resumed = DataOptions { weights: StartingWeights::Resumed(cursor.tokenizer().cloned()), ..fresh.clone() };
    let (batches, after) = read_from(&resumed, Some(&cursor), 1).unwrap();
    assert_eq!(batches[0].tokens, text);
    assert_eq!(read_from(&resumed, Some(&after), 1).unwrap().0[0].tokens, text);
    assert_eq!(read_from(&fresh, None, 1).unwrap().0[0].tokens[..2], [1, 17]);
    assert_eq!(Codec::open(&scratch.path("t"), 17, Some(&cursor)).unwrap().encode("ab").unwrap(), [11]);
}
