//! Conversations from files to batches. `tests/fixtures/chat` has the templates, and transformers' ids and targets.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::testing::{Scratch, assert_refused, prepare, read, read_from};
use crate::{Batch, Data, DataOptions, Overlong, PrepareOptions, Result, TokenizerSpec, UNCOUNTED};

/// A template for the tokenizer `bytes`, in which no single token ends a turn.
const PLAIN: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</>\n{% endfor %}\
    {% if add_generation_prompt %}a:{% endif %}";

fn fixture(name: &str) -> PathBuf {
    Path::new("../tests/fixtures/chat").join(name)
}

/// The ids that `prepare` writes, and its targets as a string of 0 and 1.
fn tokenize(input: PathBuf, template: PathBuf, tokenizer: TokenizerSpec) -> Result<(Vec<u16>, String)> {
    let scratch = Scratch::new();
    let options = PrepareOptions::new(vec![input], scratch.path("out"), tokenizer);
    prepare(&PrepareOptions { chat_template: Some(template), ..options })?;
    let ids =
        fs::read(scratch.path("out.bin")).unwrap().as_chunks().0.iter().map(|&id| u16::from_le_bytes(id)).collect();
    Ok((ids, fs::read(scratch.path("out.targets")).unwrap().iter().map(u8::to_string).collect()))
}

/// The text of `rows` under the tokenizer `bytes`, with each run of targets in square brackets and `$` for the end token.
fn marked(template: &str, rows: &str) -> Result<String> {
    let scratch = Scratch::new();
    let input = scratch.write("chats.jsonl", rows);
    let (ids, targets) = tokenize(input, scratch.write("chat.jinja", template), TokenizerSpec::Bytes)?;
    let mark = |(id, target)| match (u8::try_from(id).map_or('$', char::from), target) {
        (c, '1') => format!("[{c}]"),
        (c, _) => c.into(),
    };
    Ok(ids.into_iter().zip(targets.chars()).map(mark).collect::<String>().replace("][", ""))
}

fn chat(question: &str, answer: &str) -> String {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}).to_string()
        + "\n"
}

/// Options for `chats.jsonl`, whose conversations have 14 tokens beside their `answers`.
fn options(scratch: &Scratch, answers: &[usize], seq_len: usize) -> DataOptions {
    let answer = |(row, &len): (usize, &usize)| chat("qq", &char::from(b'A' + row as u8).to_string().repeat(len));
    scratch.write("chats.jsonl", answers.iter().enumerate().map(answer).collect::<String>());
    let chat_template = Some(scratch.write("chat.jinja", PLAIN));
    DataOptions { vocab_size: None, chat_template, ..scratch.options("chats.jsonl", seq_len, 1) }
}

fn targets(batches: &[Batch]) -> String {
    let all = batches.iter().flat_map(|batch| &batch.targets);
    all.filter(|&&id| id != UNCOUNTED).map(|&id| char::from(id as u8)).collect()
}

#[test]
fn json_lines_and_parquet_give_the_ids_and_targets_of_transformers() {
    let cases = fs::read_to_string(fixture("cases.jsonl")).unwrap();
    assert_eq!(cases.lines().count(), 4);
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let name = case["template"].as_str().unwrap();
        // The marks would be ignored, but this shows that nothing needs them.
        let source = fs::read_to_string(fixture(name)).unwrap();
        let unmarked = source.replace(" generation ", " if true ").replace(" endgeneration ", " endif ");
        let scratch = Scratch::new();
        let as_on_windows = scratch.write("chat.jinja", format!("\u{feff}{}", unmarked.replace('\n', "\r\n")));
        for (input, template) in [("rows.jsonl", as_on_windows), ("rows.parquet", fixture(name))] {
            let (ids, targets) = tokenize(fixture(input), template, TokenizerSpec::Path(fixture(""))).unwrap();
            assert_eq!(json!(ids), case["ids"], "{name}, {input}");
            assert_eq!(targets, case["targets"], "{name}, {input}");
        }
    }
}

#[test]
fn every_form_of_row_has_its_targets() {
    let user = json!({"role": "user", "content": "q"});
    let reply = |content: &str| json!({"role": "assistant", "content": content});
    let said = |from: &str, value: &str| json!({"from": from, "value": value});
    let parts = json!([{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]);
    let cases = [
        (json!({"id": 1, "prompt": "q", "messages": [user, reply("x")]}), "u:q</>\na:[x</>]\n"),
        (json!({"text": [user, reply("")], "tools": null}), "u:q</>\na:[</>]\n"),
        (json!({"messages": [user, reply("x")], "tools": "", "chat_template_kwargs": ""}), "u:q</>\na:[x</>]\n"),
        (json!({"messages": [user, {"role": "assistant", "content": "x", "weight": 1.0}]}), "u:q</>\na:[x</>]\n"),
        (json!({"messages": json!([user, reply("x")]).to_string()}), "u:q</>\na:[x</>]\n"),
        (json!({"messages": [user, {"role": "assistant", "content": parts}]}), "u:q</>\na:[xy</>]\n"),
        (json!({"system": "s", "conversations": [said("human", "q"), said("gpt", "x")]}), "s:s</>\nu:q</>\na:[x</>]\n"),
        (json!({"prompt": [user, reply("x"), user], "completion": [reply("y")]}), "u:q</>\na:x</>\nu:q</>\na:[y</>]\n"),
        (
            json!({"messages": [{"role": "assistant", "content": "x", "weight": 0}, reply("y"), user]}),
            "a:x</>\na:[y</>]\nu:q</>\n",
        ),
        (json!({"prompt": "1 + 1 =", "completion": " 2"}), "1 + 1 =[ 2$]"),
        (json!({"prompt": "", "completion": "ab"}), "a[b$]"),
    ];
    for (row, expected) in cases {
        assert_eq!(marked(PLAIN, &format!("\u{feff}\r\n{row}\r\n")).unwrap(), expected, "{row}");
    }
    let calls =
        json!({"conversations": [said("human", "q"), said("function_call", r#"{"name": "f", "arguments": {}}"#)]});
    let template = PLAIN.replace("</>", "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</>");
    assert_eq!(marked(&template, &calls.to_string()).unwrap(), "u:q</>\na:[{\"name\": \"f\", \"arguments\": {}}</>]\n");
}

#[test]
fn a_named_column_that_starts_with_a_reply_completes_the_prompt() {
    let user = |content: &str| json!({"role": "user", "content": content});
    let reply = |content: &str| json!({"role": "assistant", "content": content});
    let cases = [
        (
            json!({"prompt": [user("q"), reply("x"), user("r")], "chosen": [reply("y")]}),
            "u:q</>\na:x</>\nu:r</>\na:y</>",
        ),
        (json!({"prompt": json!([user("q")]).to_string(), "chosen": [reply("y")]}), "u:q</>\na:y</>"),
        (json!({"prompt": "[1]", "chosen": [{"from": "gpt", "value": "y"}]}), "u:[1]</>\na:y</>"),
        (json!({"prompt": "other", "chosen": [user("q"), reply("y")], "messages": [reply("z")]}), "u:q</>\na:y</>"),
        (json!({"prompt": null, "chosen": [reply("y")]}), "a:y</>"),
    ];
    for (row, text) in cases {
        let scratch = Scratch::new();
        let options = DataOptions { field: "chosen".into(), ..options(&scratch, &[], 40) };
        scratch.write("chats.jsonl", row.to_string());
        let batches = read(&options, 1);
        let inputs: String = batches[0].tokens.iter().map(|&id| char::from(id as u8)).collect();
        assert!(inputs.starts_with(text), "{row}: {inputs:?}");
        assert_eq!(targets(&batches), "y</>", "{row}");
    }
}

#[test]
fn arguments_in_json_text_serve_templates_that_take_only_text_or_only_objects() {
    let call = json!({"type": "function", "function": {"name": "f", "arguments": r#"{"x":1}"#}});
    let row = json!({"messages": [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "r"},
        {"role": "assistant", "content": "y"},
    ]});
    // As in DeepSeek-V3's template, the reply to a tool's result has a header of its own.
    let only_text = "{% for m in messages %}{{ m.role[0] ~ ':' if not loop.previtem or loop.previtem.role != 'tool' }}\
        {{ m.content }}{% for call in m.tool_calls %}{{ '' + call.function.arguments }}{% endfor %}\
        {{ '=>' if m.role == 'tool' else '</>' }}{% endfor %}\
        {{ 'a:' if add_generation_prompt and messages[-1].role != 'tool' }}";
    assert_eq!(marked(only_text, &row.to_string()).unwrap(), r#"u:q</>a:[{"x":1}</>]t:r=>[y</>]"#);
    let only_objects =
        "{% for call in m.tool_calls %}{{ call.function.arguments | items | first | join('=') }}{% endfor %}</>";
    let text = marked(&PLAIN.replace("</>", only_objects), &row.to_string()).unwrap();
    assert_eq!(text, "u:q</>\na:[x=1</>]\nt:r</>\na:[y</>]\n");
}

#[test]
fn a_header_may_be_the_role_alone() {
    let template = "{% for m in messages %}{{ m.role }} {{ m.content }}</>{% endfor %}\
        {{ 'assistant ' if add_generation_prompt }}";
    assert_eq!(marked(template, &chat("assistant q", "x")).unwrap(), "user assistant q</>assistant [x</>]");
}

#[test]
fn a_share_that_is_less_than_one_conversation_holds_out_one() {
    let scratch = Scratch::new();
    for split in [vec![95.0, 5.0], vec![998.0, 2.0, 0.0], vec![98.0, 1.0, 1.0]] {
        let options = DataOptions { split: Some(split), ..options(&scratch, &[1; 3], 15) };
        assert_eq!(targets(&read(&options, 3)), "A</>B</>A</>");
        let valid = Data::open(&options).unwrap().valid_batches(0..1, 9).unwrap();
        assert_eq!(targets(&Vec::from_iter(valid.map(|valid| valid.unwrap().batch))), "C</>");
    }
    let alone = DataOptions { split: Some(vec![95.0, 5.0]), ..options(&scratch, &[1], 15) };
    assert_refused(Data::open(&alone), &["data.split", "add data"]);
}

#[test]
fn templates_see_pythons_values() {
    let start = "{{ tools is iterable }} {{ 'a' is sequence }} {{ 1e-5 }} {{ 1e16 | string }} {{ {'b': 1.0, 'a': none} | tojson }} ";
    let text = marked(&format!("{start}{PLAIN}"), &chat("q", "x")).unwrap();
    assert!(text.starts_with("False True 1e-05 1e+16 {\"b\": 1.0, \"a\": null} u:"), "{text}");
}

#[test]
fn templates_strip_what_python_strips() {
    for content in ["m.content | trim", "m.content.strip()", "m.content.lstrip().rstrip()"] {
        let text = marked(&PLAIN.replace("m.content", content), &chat("\x1c q\u{3000}", "\nx\x1f"));
        assert_eq!(text.unwrap(), "u:q</>\na:[x</>]\n", "{content}");
    }
}

#[test]
fn a_reply_that_only_the_next_header_ends_gets_that_token() {
    let scratch = Scratch::new();
    let template = "{% for m in messages %}{{ {'user': '[ASK]', 'assistant': '<|head|>', 'tool': '[RESULT]'}[m.role] }}\
        {{ m.content }}{% for call in m.tool_calls %}{{ call.function.arguments.values() | join }}</call>{% endfor %}\
        {% endfor %}{{ '<|head|>' if add_generation_prompt }}";
    let call =
        json!({"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]});
    let rows = chat("q", "x") + &json!({"messages": [{"role": "user", "content": "q"}, call]}).to_string();
    let input = scratch.write("chats.jsonl", rows);
    let (ids, targets) =
        tokenize(input, scratch.write("chat.jinja", template), TokenizerSpec::Path(fixture(""))).unwrap();
    // 263 is `[ASK]`, and 265 `[RESULT]`.
    assert_eq!((ids[4], ids[9], &*targets), (263, 265, "0001100011"));
}

#[test]
fn a_bad_row_is_refused_with_its_file_and_line() {
    let with = |message: Value| json!({"messages": [{"role": "user", "content": "q"}, message]});
    let cases = [
        (json!({"messages": 3}), "\"messages\" is not a list"),
        (json!({"messages": []}), "no target"),
        (json!({"messages": ["Hi"]}), "message 1 is not an object"),
        (with(json!({"role": "user", "content": "q"})), "no target"),
        (with(json!({"role": "robot", "content": "x"})), "message 2 has the unknown role \"robot\""),
        (with(json!({"content": "x"})), "message 2 has no \"role\""),
        (with(json!({"role": "assistant", "content": null})), "message 2 has no \"content\""),
        (with(json!({"role": "assistant", "content": [{"type": "image"}]})), "not text"),
        (with(json!({"role": "assistant", "tool_calls": [1]})), "malformed tool call"),
        (with(json!({"role": "assistant", "content": "x", "weight": 0.5})), "other than 0 or 1"),
        (with(json!({"role": "assistant", "content": "x", "weight": "0"})), "other than 0 or 1"),
        (json!({"prompt": "q", "completion": 1}), "both text"),
        (json!({"prompt": "", "completion": ""}), "no target"),
        (json!({"prompt": "q"}), "no field \"text\""),
        (json!({"id": 1, "messages": null}), "the field \"messages\" is null"),
        (json!({"prompt": "q", "completion": null}), "the field \"completion\" is null"),
        (json!({"body": "b", "messages": null}), "to one of [\"body\"]"),
        (json!({}), "no field \"text\"; remove the row"),
        (json!({"text": "plain"}), "text follows conversations"),
    ];
    for (row, problem) in cases {
        assert_refused(marked(PLAIN, &format!("{}\n{row}\n", chat("q", "x"))), &["chats.jsonl, line 3: ", problem]);
    }
}

#[test]
fn a_bad_template_is_refused_with_the_row_that_met_it() {
    let on_y = |body: &str| format!("{{% if messages[-1].content == 'y' %}}{body}{{% endif %}}{PLAIN}");
    let endless = "{% for i in range(99999) %}{% set a = 'long' * 99999 %}{% endfor %}";
    let cases = [
        (on_y("{{ raise_exception('not y') }}"), "line 2: the chat template fails in its line 1: not y"),
        (on_y(endless), "line 2: the chat template does not end"),
        (on_y("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "line 2: the chat template fails"),
        (on_y("a:</>"), "line 2: the assistant's replies cannot be found"),
        ("{% for %}".into(), "line 1: the chat template is not valid Jinja"),
        ("{{ messages[0].content }}".into(), "does not write a question and then its answer"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}.".into(), "no header"),
        (PLAIN.replace("</>", ""), "never learn to stop"),
    ];
    let rows = chat("q", "x") + &chat("q", "y").repeat(1000);
    for (template, problem) in cases {
        assert_refused(marked(&template, &rows), &["chats.jsonl, line ", problem]);
    }
    let scratch = Scratch::new();
    let options = DataOptions { chat_template: None, ..options(&scratch, &[1], 20) };
    assert_refused(Data::open(&options), &["chats.jsonl, line 1", "no chat template", "data.chat_template"]);
}

#[test]
fn conversations_are_packed_whole_as_documents_and_an_epoch_has_each_once() {
    let scratch = Scratch::new();
    let options = options(&scratch, &[1, 18, 2], 33);
    let batches = read(&options, 2);
    assert_eq!(targets(&batches), format!("{}</>A</>CC</>", "B".repeat(18)));
    assert_eq!(batches[1].positions, (0..15).chain(0..16).chain(0..2).collect::<Vec<_>>());
    let counted = (0..33).filter(|&at| batches[1].targets[at] != UNCOUNTED);
    assert!(counted.clone().all(|at| batches[1].targets[at] == batches[1].tokens[at + 1]) && counted.count() == 9);

    let options = DataOptions { shuffle: true, split: Some(vec![3.0, 1.0]), ..self::options(&scratch, &[1; 24], 31) };
    let (whole, _) = read_from(&options, None, 18).unwrap();
    let letters = |batches: &[Batch]| {
        let mut letters: Vec<char> = targets(batches).replace("</>", "").chars().collect();
        letters.sort();
        String::from_iter(letters)
    };
    assert!(whole.chunks(9).all(|epoch| letters(epoch) == "ABCDEFGHIJKLMNOPQR") && whole[..9] != whole[9..]);
    let valid = Data::open(&options).unwrap().valid_batches(0..1, 99).unwrap();
    assert_eq!(letters(&Vec::from_iter(valid.map(|valid| valid.unwrap().batch))), "STUVWX");
    let (_, cursor) = read_from(&options, None, 7).unwrap();
    assert_eq!(read_from(&options, Some(&cursor), 11).unwrap().0, whole[7..]);
}

#[test]
fn an_overlong_conversation_is_refused_truncated_or_dropped_also_when_prepared() {
    let scratch = Scratch::new();
    let direct = options(&scratch, &[6, 7], 20);
    let rows = fs::read_to_string(scratch.path("chats.jsonl")).unwrap();
    scratch.write("chats.jsonl", rows + &chat(&"q".repeat(20), "x"));
    let preparing = scratch.preparing("chats.jsonl", &TokenizerSpec::Bytes);
    prepare(&PrepareOptions { chat_template: direct.chat_template.clone(), ..preparing }).unwrap();
    let prepared = DataOptions { train: vec![scratch.source("out", None)], chat_template: None, ..direct.clone() };
    assert_refused(Data::open(&direct), &["chats.jsonl, line 2", "21 tokens", "seq_len = 20", "data.overlong"]);
    assert_refused(Data::open(&prepared), &["chats.jsonl, line 3", "33 tokens", "data.overlong"]);
    for options in [direct, prepared] {
        let read = |overlong, count| targets(&read(&DataOptions { overlong, ..options.clone() }, count));
        assert_eq!(read(Overlong::Drop, 2), "AAAAAA</>AAAAAA</>");
        assert_eq!(read(Overlong::Truncate, 3), "AAAAAA</>BBBBBBB</>AAAAAA</>");
        assert_refused(Data::open(&DataOptions { overlong: Overlong::Drop, seq_len: 9, ..options }), &["drops all 3"]);
    }
}

#[test]
fn prepared_conversations_keep_their_targets_and_their_template() {
    let scratch = Scratch::new();
    let direct = options(&scratch, &[1, 2], 20);
    let preparing = scratch.preparing("chats.jsonl", &TokenizerSpec::Bytes);
    prepare(&PrepareOptions { chat_template: direct.chat_template.clone(), ..preparing }).unwrap();
    let prepared = DataOptions { train: vec![scratch.source("out", None)], chat_template: None, ..direct.clone() };
    let (_, cursor) = read_from(&direct, None, 1).unwrap();
    assert_eq!(targets(&read_from(&prepared, Some(&cursor), 1).unwrap().0), "BB</>");
    Data::open(&prepared).unwrap().save_tokenizer(&scratch.path("saved")).unwrap();
    assert_eq!(fs::read_to_string(scratch.path("saved/chat_template.jinja")).unwrap(), PLAIN);

    let chat_template = Some(scratch.write("other.jinja", PLAIN.replace(':', ">")));
    assert_refused(
        Data::open(&DataOptions { chat_template, ..prepared.clone() }),
        &["out.json", "another chat template"],
    );
    scratch.write("out.targets", [1; 31]);
    assert_refused(read_from(&prepared, Some(&cursor), 1), &["contents of source 1"]);
    scratch.write("out.targets", [1; 30]);
    assert_refused(Data::open(&prepared), &[".targets has 30 bytes"]);
    fs::remove_file(scratch.path("out.targets")).unwrap();
    assert_refused(Data::open(&prepared), &["out.targets is missing"]);
}

#[test]
fn a_resumed_run_keeps_the_date_that_its_template_wrote() {
    let scratch = Scratch::new();
    let options = options(&scratch, &[1], 30);
    scratch.write("chat.jinja", format!("{{{{ strftime_now('%d %b %Y') }}}}{PLAIN}"));
    let mut saved = Data::open(&options).unwrap().start().tokenizer().cloned().unwrap();
    saved.chat.as_mut().unwrap().date.replace("2024-07-26".into()).unwrap();
    let resumed = DataOptions { weights: crate::StartingWeights::Resumed(Some(saved.clone())), ..options };
    let (batches, cursor) = read_from(&resumed, None, 1).unwrap();
    assert_eq!(batches[0].tokens[..11], b"26 Jul 2024".map(i32::from));
    assert_eq!(cursor.tokenizer(), Some(&saved));
}
