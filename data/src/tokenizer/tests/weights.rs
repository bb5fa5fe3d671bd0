//! Which tokenizers pretrained weights accept.

use serde_json::Value;

use super::*;

/// Opens `train` for the weights in `model/`, which have `recorded` as their tokenizer if they are a checkpoint's.
fn open(scratch: &Scratch, train: &str, tokenizer: Option<Value>, recorded: Option<TokenizerId>) -> Result<Data> {
    let tokenizer = tokenizer.map(|json| TokenizerSpec::Path(scratch.write("other.json", json.to_string())));
    let model_folder = Some(scratch.path("model"));
    let weights = StartingWeights::Pretrained(recorded);
    Data::open(&DataOptions { tokenizer, model_folder, weights, ..scratch.options(train, 2, 1) })
}

fn changed(change: fn(&mut Value)) -> Option<Value> {
    let mut json = llama_like();
    change(&mut json);
    Some(json)
}

fn with_more_tokens(json: &mut Value) {
    json["model"]["vocab"]["ba"] = json!(17);
    json["model"]["merges"].as_array_mut().unwrap().insert(0, json!(["b", "a"]));
    json["added_tokens"].as_array_mut().unwrap().push(definition::special_token(&json!(18), "QUICK"));
}

fn with_swapped_ids(json: &mut Value) {
    json["model"]["vocab"]["a"] = json!(5);
    json["model"]["vocab"]["b"] = json!(4);
}

#[test]
fn a_tokenizer_may_only_add_tokens_to_the_models() {
    let scratch = Scratch::new();
    scratch.write("model/tokenizer.json", llama_like().to_string());
    let open = |tokenizer| open(&scratch, "mock", tokenizer, None);
    for accepted in [None, Some(llama_like()), changed(with_more_tokens)] {
        open(accepted).unwrap();
    }
    assert_refused(open(changed(with_swapped_ids)), &["other.json", "\"a\" the id 4", "data.replace_tokenizer"]);
    assert_refused(open(changed(|json| json["model"]["merges"].as_array_mut().unwrap().swap(1, 2))), &["merges"]);
    assert_refused(open(changed(|json| json["normalizer"] = Value::Null)), &["splits a text"]);
    scratch.write("model/added_tokens.json", json!({"<think>": 17}).to_string());
    assert_refused(open(Some(llama_like())), &["<think>"]);
}

#[test]
fn a_model_whose_tokenizer_cannot_be_run_still_knows_its_vocabulary() {
    let scratch = Scratch::new();
    let piece = |text: &str| {
        [&[0x0a, text.len() as u8 + 7, 0x0a, text.len() as u8], text.as_bytes(), &[0x15, 0, 0, 0, 0]].concat()
    };
    let model = ["<unk>", "<s>", "</s>", "▁", "a", "b"].map(piece).concat();
    scratch.write("model/tokenizer.model", &model);
    open(&scratch, "mock", Some(llama_like()), None).unwrap();
    assert_refused(open(&scratch, "mock", changed(with_swapped_ids), None), &["\"a\" the id 4"]);

    scratch.write("a.txt", "ab ab");
    let own = TokenizerSpec::Path(scratch.write("own.json", llama_like().to_string()));
    for (spec, is_accepted) in [(own, true), (TokenizerSpec::Bytes, false)] {
        let out = format!("tokens-{is_accepted}");
        crate::testing::prepare(&crate::PrepareOptions {
            out: scratch.path(&out),
            ..scratch.preparing("a.txt", &spec)
        })
        .unwrap();
        assert_eq!(open(&scratch, &out, None, None).is_ok(), is_accepted);
    }
    for length in [0, 1, model.len() - 1] {
        scratch.write("model/tokenizer.model", &model[..length]);
        assert_refused(open(&scratch, "mock", Some(llama_like()), None), &["cannot be compared"]);
    }
}

#[test]
fn a_checkpoint_without_tokenizer_files_goes_by_its_record() {
    let scratch = Scratch::new();
    let recorded = identity(&TokenizerSpec::Path(scratch.write("own.json", llama_like().to_string())));
    let open = |tokenizer| open(&scratch, "mock", tokenizer, Some(recorded.clone()));
    open(changed(with_more_tokens)).unwrap();
    assert_refused(open(changed(with_swapped_ids)), &["\"a\" the id 4"]);
    std::fs::remove_file(scratch.path("own.json")).unwrap();
    open(Some(llama_like())).unwrap();
    assert_refused(open(changed(with_swapped_ids)), &["own.json", "data.replace_tokenizer"]);
}
