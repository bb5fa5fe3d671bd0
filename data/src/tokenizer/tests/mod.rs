mod release_0_1_0;
mod transformers;
mod weights;

use serde_json::json;

use super::definition::END_OF_TEXT;
use super::*;
use crate::testing::{Scratch, assert_refused, gpt2_like, llama_like, prepared};
use crate::{Codec, Data, DataOptions};

/// The ids of the document "ab ab".
fn ids(scratch: &Scratch, spec: &TokenizerSpec, [bos, eos]: [Option<&str>; 2]) -> Result<Vec<i64>> {
    scratch.write("a.txt", "ab ab");
    let mut options = scratch.preparing("a.txt", spec);
    [options.bos, options.eos] = [bos, eos].map(|token| token.map(Special::from).unwrap_or_default());
    Ok(prepared(&options)?.concat())
}

fn identity(spec: &TokenizerSpec) -> TokenizerId {
    Tokenizer::load(spec, &Special::Default, &Special::Default).unwrap().id
}

#[test]
fn documents_get_the_tokenizers_own_marks_or_the_users() {
    let scratch = Scratch::new();
    let gpt2 = gpt2_like(&scratch);
    let llama = TokenizerSpec::Path(scratch.write("llama.json", llama_like().to_string()));
    let cases: [(&TokenizerSpec, _, &[i64]); 7] = [
        (&gpt2, [None, None], &[6, 7, 0]),
        (&gpt2, [Some("<|endoftext|>"), Some("false")], &[0, 6, 7]),
        (&llama, [None, None], &[1, 11, 11, 2]),
        (&llama, [Some("false"), Some("<s>")], &[11, 11, 1]),
        (&TokenizerSpec::Bytes, [None, None], &[97, 98, 32, 97, 98, 256]),
        (&TokenizerSpec::Bytes, [Some("<|endoftext|>"), Some("\n")], &[256, 97, 98, 32, 97, 98, 10]),
        (&TokenizerSpec::Path(scratch.path("gpt2")), [None, None], &[6, 7, 0]),
    ];
    for (spec, marks, expected) in cases {
        assert_eq!(ids(&scratch, spec, marks).unwrap(), expected, "{spec} {marks:?}");
    }
    assert_refused(ids(&scratch, &llama, [None, Some("<end>")]), &["--eos", "\"<end>\"", "no such token"]);
}

#[test]
fn the_settings_beside_a_tokenizer_name_its_marks() {
    let scratch = Scratch::new();
    let file =
        TokenizerSpec::Path(scratch.write("t/tokenizer.json", llama_like().to_string().replace("</s>", "<stop>")));
    assert_refused(ids(&scratch, &file, [None, None]), &["no end-of-text token", "--eos"]);
    scratch.write("t/special_tokens_map.json", json!({"eos_token": {"content": "<stop>"}}).to_string());
    assert_eq!(ids(&scratch, &file, [None, None]).unwrap(), [1, 11, 11, 2]);
    scratch
        .write("t/tokenizer_config.json", format!("\u{feff}{}", json!({"eos_token": ".", "added_tokens_decoder": {}})));
    assert_eq!(ids(&scratch, &TokenizerSpec::Path(scratch.path("t")), [None, None]).unwrap(), [1, 11, 11, 6]);
}

#[test]
fn robertas_and_berts_settings_override_their_definitions() {
    let scratch = Scratch::new();
    let vocab = json!({"ab": 0, "\u{120}ab": 1, "AB": 2, "?": 3});
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let bert = json!({"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true});
    let cases = [
        ("RobertaTokenizer", "pre_tokenizer", byte_level, "add_prefix_space", "ab", [0, 1]),
        ("BertTokenizerFast", "normalizer", bert, "do_lower_case", "AB", [2, 0]),
    ];
    for (class, step, in_file, setting, text, ids) in cases {
        let definition = json!({step: in_file, "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "?"}});
        scratch.write("t/tokenizer.json", definition.to_string());
        for (value, id) in [false, true].into_iter().zip(ids) {
            scratch.write("t/tokenizer_config.json", json!({"tokenizer_class": class, setting: value}).to_string());
            let tokenizer = Tokenizer::load(&TokenizerSpec::Path(scratch.path("t")), &Special::Off, &Special::Off);
            assert_eq!(tokenizer.unwrap().encode(text).unwrap(), [id], "{class} {value}");
        }
    }
}

#[test]
fn truncation_padding_and_dropout_are_ignored() {
    let scratch = Scratch::new();
    let mut json = llama_like();
    json["truncation"] = json!({"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0});
    json["padding"] = json!({"strategy": {"Fixed": 9}, "direction": "Left", "pad_to_multiple_of": null,
                             "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"});
    json["model"]["dropout"] = json!(1.0);
    let spec = TokenizerSpec::Path(scratch.write("t.json", json.to_string()));
    assert_eq!(ids(&scratch, &spec, [None, None]).unwrap(), [1, 11, 11, 2]);
}

#[test]
fn the_identity_follows_what_a_tokenizer_does() {
    let scratch = Scratch::new();
    let of = |json: String| identity(&TokenizerSpec::Path(scratch.write("t.json", json)));
    let original = of(llama_like().to_string());
    assert_eq!(original.hash, "bc6cdbbfeb1a016c", "stored files hold this");
    assert!(original.same_as(&of(format!("{:#}", llama_like()))));
    let changes: [fn(&mut serde_json::Value); 3] = [
        |json| json["normalizer"] = json!(null),
        |json| json["model"]["merges"].as_array_mut().unwrap().swap(1, 2),
        |json| json["model"]["vocab"]["z"] = json!(17),
    ];
    for change in changes {
        let mut json = llama_like();
        change(&mut json);
        assert!(!original.same_as(&of(json.to_string())), "{json}");
    }
}

#[test]
fn a_saved_tokenizer_is_the_same_one() {
    let scratch = Scratch::new();
    gpt2_like(&scratch);
    scratch.write("gpt2/tokenizer_config.json", json!({"eos_token": "."}).to_string());
    let options = DataOptions { model_folder: Some(scratch.path("gpt2")), ..scratch.options("mock", 4, 1) };
    Data::open(&options).unwrap().save_tokenizer(&scratch.path("")).unwrap();
    assert!(
        identity(&TokenizerSpec::Path(scratch.path(""))).same_as(&identity(&TokenizerSpec::Path(scratch.path("gpt2"))))
    );
}

#[test]
fn an_export_states_the_model_type_that_an_old_definition_leaves_out() {
    let scratch = Scratch::new();
    let mut json = llama_like();
    json["model"].as_object_mut().unwrap().remove("type").unwrap();
    let spec = TokenizerSpec::Path(scratch.write("t.json", json.to_string()));
    let files = Tokenizer::load(&spec, &Special::Default, &Special::Default).unwrap().export_files();
    let (_, contents) = files.iter().find(|(name, _)| name == "tokenizer.json").unwrap();
    assert_eq!(serde_json::from_slice::<serde_json::Value>(contents).unwrap()["model"]["type"], "BPE");
}

#[test]
fn what_is_no_tokenizer_is_refused() {
    let scratch = Scratch::new();
    scratch.write("folder/config.json", "{}");
    scratch.write("cut.json", &llama_like().to_string()[..50]);
    scratch.write("tokenizer.model", b"\n\x0e\xff");
    scratch.write("pieces/tokenizer.model", b"\n\x03\n\x01a");
    scratch.write("list/tokenizer.json", llama_like().to_string());
    scratch.write("list/tokenizer_config.json", "[]");
    scratch.write("ids/tokenizer.json", llama_like().to_string());
    scratch.write("ids/added_tokens.json", json!({"<a>": "17"}).to_string());
    gpt2_like(&scratch);
    scratch.write("gpt2/tokenizer_config.json", json!({"tokenizer_class": "CLIPTokenizer"}).to_string());
    let cases = [
        ("pieces", "give a tokenizer.json"),
        ("gpt2", "give its tokenizer.json"),
        ("list", "no JSON object"),
        ("ids", "added_tokens.json"),
        ("folder", "has neither"),
        ("folder/config.json", "no valid tokenizer"),
        ("cut.json", "not valid JSON"),
        ("tokenizer.model", "not text"),
        ("folder/missing.json", "cannot read"),
    ];
    for (name, message) in cases {
        assert_refused(
            ids(&scratch, &TokenizerSpec::new(name, &scratch.path("")), [None, None]),
            &["--tokenizer", name, message],
        );
    }
}

#[test]
#[ignore = "needs the network"]
fn gpt2_from_the_network_is_its_vocab_and_merges() {
    let scratch = Scratch::new();
    let id = "openai-community/gpt2";
    let spec = TokenizerSpec::new(id, &scratch.path(""));
    assert_eq!(ids(&scratch, &spec, [None, None]).unwrap(), [397, 450, 50_256]);
    let [vocab, merges] = ["vocab.json", "merges.txt"].map(|name| crate::hub::download(id, name).unwrap().unwrap());
    assert!(identity(&spec).same_as(&identity(&TokenizerSpec::VocabAndMerges { vocab, merges })));
}

/// The codec of a run in whose checkpoint, `saved`, the tokenizer was saved.
fn trained(scratch: &Scratch, spec: &TokenizerSpec, [bos, eos]: [Special; 2]) -> Codec {
    let options = DataOptions { tokenizer: Some(spec.clone()), bos, eos, ..scratch.options("mock", 4, 1) };
    let data = Data::open(&options).unwrap();
    let saved = tempfile::tempdir().unwrap();
    data.save_tokenizer(saved.path()).unwrap();
    Codec::open(saved.path(), data.vocab_size(), Some(&data.start())).unwrap()
}

#[test]
fn a_codecs_files_give_the_tokenizer_and_marks_of_its_run() {
    let scratch = Scratch::new();
    let llama = TokenizerSpec::Path(scratch.write("llama/tokenizer.json", llama_like().to_string()));
    scratch.write("llama/special_tokens_map.json", json!({"bos_token": "<s>", "eos_token": "</s>"}).to_string());
    let cases = [
        (&TokenizerSpec::Bytes, [Special::Default, Special::Default]),
        (&TokenizerSpec::Bytes, [END_OF_TEXT.into(), "\n".into()]),
        (&gpt2_like(&scratch), [END_OF_TEXT.into(), ".".into()]),
        (&llama, [Special::Default, Special::Default]),
        (&llama, [Special::Off, "<s>".into()]),
        (&llama, ["</s>".into(), Special::Default]),
    ];
    for (number, (spec, marks)) in cases.into_iter().enumerate() {
        let codec = trained(&scratch, spec, marks);
        let folder = scratch.path(&format!("out{number}"));
        for (name, contents) in codec.files().unwrap() {
            scratch.write(&format!("out{number}/{name}"), contents);
        }
        let again = Codec::open(&folder, 0, None).unwrap();
        let ids = codec.encode("ab ab.").unwrap();
        assert!(identity(&TokenizerSpec::Path(folder.clone())).same_ids_as(&identity(spec)), "case {number}");
        assert_eq!((again.bos(), again.eos()), (codec.bos(), codec.eos()), "case {number}");
        let theirs = tokenizers::Tokenizer::from_file(folder.join("tokenizer.json")).unwrap();
        let theirs: Vec<_> = theirs.encode("ab ab.", true).unwrap().get_ids().iter().map(|&id| id as i32).collect();
        assert_eq!(theirs, ids, "case {number}");
    }
}

#[test]
fn bytes_as_a_hugging_face_tokenizer_are_the_same_bytes() {
    let pretrained = Pretrained::define(&TokenizerSpec::Bytes).unwrap();
    let text: String = ('\0'..='\u{2fff}').chain(['🙂']).collect();
    assert_eq!(fingerprint(&pretrained), BYTES_HASH);
    assert_eq!(pretrained.encode(&text).unwrap(), text.bytes().map(u32::from).collect::<Vec<_>>());
}

#[test]
fn a_codec_decodes_what_it_can() {
    let scratch = Scratch::new();
    let bytes = Codec::open(&scratch.path(""), 257, None).unwrap();
    assert_eq!(bytes.decode(&[0xc3, 0xa9, 300, -1, 0xc3]).unwrap(), "é\u{fffd}");
    let gpt2 = trained(&scratch, &gpt2_like(&scratch), Default::default());
    assert_eq!(gpt2.decode(&[6, 999, 7]).unwrap(), "ab ab");
    assert_refused(Codec::open(&scratch.path(""), 300, None).map(drop), &["holds no tokenizer"]);
}

#[test]
fn a_run_on_token_files_finds_the_tokenizer_that_they_record() {
    let scratch = Scratch::new();
    let file = scratch.write("t.json", llama_like().to_string());
    let options = DataOptions { tokenizer: Some(TokenizerSpec::Path(file)), ..scratch.options("mock", 4, 1) };
    let cursor = Data::open(&options).unwrap().start();
    let open = || Codec::open(&scratch.path(""), 99, Some(&cursor))?.encode("ab ab");
    assert_eq!(open().unwrap(), [1, 11, 11]);
    scratch.write("t.json", llama_like().to_string().replace("<unk>", "<unknown>"));
    assert_refused(open(), &["t.json is another one"]);
}

#[test]
fn a_start_token_that_only_generation_knows_is_named_but_not_added() {
    let scratch = Scratch::new();
    gpt2_like(&scratch);
    scratch.write("gpt2/generation_config.json", json!({"bos_token_id": 0}).to_string());
    let files = trained(&scratch, &TokenizerSpec::Path(scratch.path("gpt2")), Default::default()).files().unwrap();
    let (_, settings) = files.iter().find(|(name, _)| *name == "tokenizer_config.json").unwrap();
    let expected =
        json!({"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT, "tokenizer_class": "PreTrainedTokenizerFast"});
    assert_eq!(serde_json::from_slice::<serde_json::Value>(settings).unwrap(), expected);
}

#[test]
fn a_text_that_has_its_start_token_gets_no_second_one() {
    let scratch = Scratch::new();
    let llama = TokenizerSpec::Path(scratch.write("llama.json", llama_like().to_string()));
    scratch.write("rendered.txt", "<s>ab");
    assert_eq!(prepared(&scratch.preparing("rendered.txt", &llama)).unwrap(), [[1, 11, 2]]);
    assert_eq!(trained(&scratch, &llama, Default::default()).encode("<s>ab").unwrap(), [1, 11]);
    assert_eq!(ids(&scratch, &TokenizerSpec::Bytes, [Some("a"), None]).unwrap()[..2], [97, 97], "a is ordinary text");
}

#[test]
fn a_post_processors_start_token_is_known_by_its_name() {
    let scratch = Scratch::new();
    let with_start = |ids: &[u32], tokens: &[&str]| {
        let mut json = llama_like();
        json["post_processor"]["special_tokens"]["<s>"] = json!({"id": "<s>", "ids": ids, "tokens": tokens});
        TokenizerSpec::Path(scratch.write("t.json", json.to_string()))
    };
    for stale in [128_000, 4] {
        let spec = with_start(&[stale], &["<s>"]);
        assert_eq!(ids(&scratch, &spec, [None, None]).unwrap(), [1, 11, 11, 2]);
        let exported = trained(&scratch, &spec, Default::default()).files().unwrap();
        let exported = tokenizers::Tokenizer::from_bytes(&exported[0].1).unwrap();
        assert_eq!(exported.encode("ab", true).unwrap().get_ids(), [1, 11]);
    }
    assert_refused(ids(&scratch, &with_start(&[128_000], &["<gone>"]), [None, None]), &["--bos", "<gone>"]);
    let several = with_start(&[1, 0], &["<s>", "<unk>"]);
    assert_refused(ids(&scratch, &several, [None, None]), &["--bos", "<unk>"]);
    assert_eq!(ids(&scratch, &several, [Some("false"), None]).unwrap(), [11, 11, 2]);
}

#[test]
fn a_class_that_would_misread_the_definition_is_neither_applied_nor_exported() {
    let scratch = Scratch::new();
    let files = Tokenizer::load(&gpt2_like(&scratch), &Special::Off, &Special::Off).unwrap().files();
    let mut definition: serde_json::Value = serde_json::from_slice(&files[0].1).unwrap();
    definition["pre_tokenizer"] = definition::split_into_bytes("a", false);
    let spec = TokenizerSpec::Path(scratch.write("t/tokenizer.json", definition.to_string()));
    let split: &[i64] = &[2, 3, 1, 2, 3, 0];
    for (class, start) in [("LlamaTokenizerFast", &[0][..]), ("Qwen2Tokenizer", &[]), ("TokenizersBackend", &[])] {
        let config = json!({"tokenizer_class": class, "add_bos_token": true, "bos_token": END_OF_TEXT,
                            "extra_special_tokens": [END_OF_TEXT]});
        scratch.write("t/tokenizer_config.json", config.to_string());
        assert_eq!(ids(&scratch, &spec, [None, None]).unwrap(), [start, split].concat(), "{class}");
        let exported = trained(&scratch, &spec, Default::default()).files().unwrap();
        let config: serde_json::Value = serde_json::from_slice(&exported[1].1).unwrap();
        assert_eq!(config["tokenizer_class"], "PreTrainedTokenizerFast");
        assert_eq!(config["add_bos_token"], !start.is_empty());
        assert!(config["additional_special_tokens"].is_array() && config.get("extra_special_tokens").is_none());
    }
}

#[test]
fn merges_may_have_any_line_ends_and_stray_spaces() {
    let scratch = Scratch::new();
    let spec = gpt2_like(&scratch);
    scratch.write("gpt2/merges.txt", "#version: 0.2\ra b \r \nĠ ab\r");
    assert_eq!(ids(&scratch, &spec, [None, None]).unwrap(), [6, 7, 0]);
}
