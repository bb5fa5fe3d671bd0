use std::io::Write;
use std::sync::Arc;

use ::parquet::basic::Compression;
use ::parquet::data_type::{ByteArray, ByteArrayType};
use ::parquet::file::properties::WriterProperties;
use ::parquet::file::writer::SerializedFileWriter;
use ::parquet::schema::parser::parse_message_type;

use crate::TokenizerSpec::{self, Bytes};
use crate::testing::{Scratch, as_bytes, assert_refused, gpt2_like, llama_like, prepared, varied_text};
use crate::tokenizer::Tokenizer;
use crate::{Result, Special};

fn documents(name: &str, contents: impl AsRef<[u8]>) -> Result<Vec<Vec<i64>>> {
    let scratch = Scratch::new();
    scratch.write(name, contents);
    prepared(&scratch.preparing(name, &Bytes))
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(text: &str) -> Vec<u8> {
    zstd::encode_all(text.as_bytes(), 1).unwrap()
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

type Strings<'a> = &'a [Option<&'a str>];

fn parquet(column: &str, row_groups: &[Strings], compression: Compression) -> Vec<u8> {
    parquet_of(&[(column, row_groups)], compression)
}

/// A table of strings. Each column has its name, and its rows in each row group.
fn parquet_of(columns: &[(&str, &[Strings])], compression: Compression) -> Vec<u8> {
    let fields: String = columns.iter().map(|(name, _)| format!("optional binary {name} (UTF8); ")).collect();
    let schema = Arc::new(parse_message_type(&format!("message m {{ {fields}}}")).unwrap());
    let properties = Arc::new(WriterProperties::builder().set_compression(compression).build());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, properties).unwrap();
    for index in 0..columns[0].1.len() {
        let mut group = file.next_row_group().unwrap();
        for rows in columns.iter().map(|(_, row_groups)| row_groups[index]) {
            let values: Vec<ByteArray> = rows.iter().flatten().map(|&text| text.into()).collect();
            let levels: Vec<i16> = rows.iter().map(|row| row.is_some().into()).collect();
            let mut column = group.next_column().unwrap().unwrap();
            column.typed::<ByteArrayType>().write_batch(&values, Some(&levels), None).unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    file.into_inner().unwrap()
}

#[test]
fn text_as_people_save_it_gives_the_clean_result() {
    // Lines of an odd length put every kind of character across the edges of the chunks that are read.
    let clean = "é世🙂 \n".repeat(100_000) + "no newline";
    let windows = clean.replace(" \n", " \r\n");
    let cases = [
        ("a.txt", clean.clone().into_bytes()),
        ("a.md", format!("\u{feff}{windows}").into_bytes()),
        ("no extension", "é世🙂 \r\n".bytes().chain(clean.bytes().skip(11)).collect()),
        ("utf16.txt", utf16(&windows)),
        ("a.TXT.GZ", gzip(&clean)),
        ("a.zst", zstd(&windows.replacen("\r\n", "\n", 5))),
    ];
    for (name, contents) in cases {
        assert!(documents(name, contents).unwrap() == as_bytes(&[&clean]), "{name}");
    }
    let blank_lines = "a".to_owned() + &"\r\n".repeat(100_000);
    assert!(documents("a.txt", &blank_lines).unwrap() == as_bytes(&[&blank_lines.replace('\r', "")]));
}

#[test]
fn rows_in_any_format_give_the_same_documents() {
    let [first, rest] = ["{\"id\": 1, \"text\": \"caf\\u00e9\\r\\n\"}\n", "{\"text\": \"\"}\n{\"text\": \"世界\"}"];
    let rows: &[&[_]] = &[&[Some("café\r\n"), Some("")], &[Some("世界")]];
    let cases = [
        ("a.jsonl", [first, rest].concat().into_bytes()),
        ("a.JSON", format!("\u{feff}{first}\n \t\n\u{feff}{rest}\n\n").replace('\n', "\r\n").into_bytes()),
        ("a.ndjson", utf16(&[first, rest].concat())),
        ("a.jsonl.gz", [gzip(first), gzip(rest)].concat()),
        ("a.json.zst", [zstd(first), zstd(rest)].concat()),
        ("no extension", [first, rest].concat().into_bytes()),
        ("rows.dat.gz", gzip(&["\n", first, rest].concat())),
        ("array.json", format!("\u{feff} \n[{first},\n{}]\n", rest.replace('\n', ", ")).into_bytes()),
        ("strings.json.gz", gzip(r#"["café\r\n", "", "世界"]"#)),
        ("a.csv", "id,text\r\n1,\"café\r\n\"\r\n\r\n  \r\n2,\r\n,\r\n3,世界".into()),
        ("one column.CSV.gz", gzip("\u{feff}text\n\"café\r\n\"\n\"\"\n世界\n")),
        ("semicolons.csv", "\"text\";n\n\"café\r\n\";1,5\n;2\n世界;3\n".into()),
        ("a.tsv", utf16("text\tid\n\"café\r\n\"\t1\n\t2\n世界\t3\n")),
        ("000000_0", parquet("text", rows, Compression::SNAPPY)),
        ("a.parquet.gzip", parquet("text", rows, Compression::GZIP(Default::default()))),
        ("snappy.parquet", parquet("text", rows, Compression::SNAPPY)),
        ("zstd.parquet", parquet("text", rows, Compression::ZSTD(Default::default()))),
    ];
    for (name, contents) in cases {
        assert_eq!(documents(name, contents).unwrap(), as_bytes(&["café\r\n", "", "世界"]), "{name}");
    }
}

#[test]
fn what_python_writes_in_other_fields_is_passed_over() {
    let row = r#"{"a": NaN, "b": [-Infinity, "\ud83d", 1e999], "text": "NaN is not Infinity", "c": Infinity}"#;
    assert_eq!(documents("a.jsonl", row).unwrap(), as_bytes(&["NaN is not Infinity"]));
}

#[test]
fn bad_input_is_refused_with_its_file_and_line() {
    let good = "{\"text\": \"a\"}\n\n";
    let cut_short = |bytes: Vec<u8>| bytes[..bytes.len() - 5].to_vec();
    let table = |column, rows| parquet(column, &[&[Some("a")], rows], Compression::UNCOMPRESSED);
    let cases: [(&str, Vec<u8>, &[&str]); 29] = [
        ("a.jsonl", format!("{good}{{\"text\": \"b").into(), &["line 3", "not a JSON object"]),
        ("a.jsonl", format!("{good}{{\"Body\": \"b\"}}").into(), &["line 3", "--field", "[\"Body\"]"]),
        ("a.jsonl", format!("{good}{{\"text\": null}}").into(), &["line 3", "is null"]),
        ("a.json", "{\n  \"text\": \"a\"\n}".into(), &["line 1", "one whole object on each line"]),
        ("a.jsonl", format!("{{\"a\": {}", "[".repeat(100_000)).into(), &["line 1", "EOF while parsing a list"]),
        ("a.jsonl", br#"{"text": "\ud83d"}"#.into(), &["line 1", "not a whole character"]),
        ("a.jsonl", br#"{"text": NaN}"#.into(), &["line 1", "is a number"]),
        ("a.txt", ["ok\n".repeat(50_000).as_bytes(), b"caf\xe9\n"].concat(), &["line 50001", "0xe9", "UTF-8"]),
        ("a.json", r#"[{"text": "a"}, {"body": "b"}]"#.into(), &["row 2", "[\"body\"]"]),
        ("a.json", r#"[{"text": "a"}, 5]"#.into(), &["row 2", "JSON array"]),
        ("a.json", r#"[{"text": "a"}, {"text": "b"}"#.into(), &["JSON array", "EOF"]),
        ("a.json", r#"["a"] ["b"]"#.into(), &["JSON array", "trailing"]),
        ("a.csv", "id,body\n1,a\n".into(), &["CSV", "--field", "[\"id\", \"body\"]"]),
        ("a.csv", "id,text\n1,a\n2,b, c\n".into(), &["row 2", "3 fields", "double quotes"]),
        ("a.tsv", "id\ttext\n1\t\"a\n2\tb\n".into(), &["line 2", "never closed"]),
        ("a.csv", "text\na\n\"say \\\"hi\\\"\"\n".into(), &["line 3", "backslash", "Spark"]),
        ("a.csv", b"text\na\ncaf\xe9\n".into(), &["line 3", "0xe9"]),
        ("a.csv.gz", cut_short(gzip("text\na\n")), &["truncated"]),
        ("a.arrow", "anything".into(), &["Arrow files are not read", "to_parquet"]),
        ("table", b"ARROW1\0\0\xff\xff\xff\xff".into(), &["Arrow files are not read"]),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n".into(), &["git lfs pull"]),
        ("a.snappy.orc", "ORC".into(), &["ORC files are not read"]),
        ("a.json.bz2", "BZh9".into(), &["bzip2 compression"]),
        ("a.txt", b"a\0b\0".into(), &["line 1", "0x00"]),
        ("a.jsonl.gz", cut_short(gzip(good)), &["truncated"]),
        ("a.jsonl.zst", cut_short(zstd(good)), &["truncated"]),
        ("a.parquet", cut_short(table("text", &[Some("b")])), &["the file is whole"]),
        ("a.parquet", table("text", &[Some("b"), None]), &["row 3", "is null"]),
        ("a.parquet", table("body", &[Some("b")]), &["--field", "[\"body\"]"]),
    ];
    for (name, contents, words) in cases {
        assert_refused(documents(name, contents), &[words, &[name]].concat());
    }
}

/// The text of each row of a file, whether it is a conversation, and whether it hides one.
fn rows(name: &str, contents: impl AsRef<[u8]>, field: &str) -> Result<Vec<(String, bool, bool)>> {
    let scratch = Scratch::new();
    let mut rows = Vec::new();
    super::input::read(&scratch.write(name, contents), field, &mut |chunk| {
        rows.push((chunk.text.into(), chunk.is_conversation, chunk.hides_conversation));
        Ok(())
    })?;
    Ok(rows)
}

#[test]
fn text_comes_before_a_conversation_unless_it_is_null() {
    let table = |texts: Strings| {
        parquet_of(
            &[("text", &[&[], texts]), ("messages", &[&[], &[Some("[]"); 2][..texts.len()]])],
            Compression::SNAPPY,
        )
    };
    let title = ("title".to_owned(), false, true);
    let conversation = (r#"{"messages":"[]"}"#.to_owned(), true, false);
    let cases = [
        ("a.jsonl", br#"{"text": "title", "messages": "[]"}"#.into(), vec![title.clone()]),
        ("a.jsonl", br#"{"text": "title", "messages": null}"#.into(), vec![("title".into(), false, false)]),
        ("a.jsonl", br#"{"text": null, "messages": "[]"}"#.into(), vec![conversation.clone()]),
        ("a.csv", "text,messages\ntitle,[]".into(), vec![title.clone()]),
        ("a.parquet", table(&[Some("title")]), vec![title.clone()]),
        ("a.parquet", table(&[None, None]), vec![conversation.clone(); 2]),
        ("a.parquet", table(&[None, Some("title")]), vec![conversation, title]),
    ];
    for (name, contents, expected) in cases {
        assert_eq!(rows(name, contents, "text").unwrap(), expected, "{name}");
    }
}

#[test]
fn conversations_in_csv_are_refused() {
    let json = "messages\n\"[{\"\"role\"\": \"\"user\"\"}]\"";
    let cases = [
        (json, "text"),
        (json, "messages"),
        ("id,chosen\n1,\n2,\"[{'content': 'a', 'role': 'user'}]\"", "chosen"),
        ("prompt;completion\na;b", "text"),
    ];
    for (contents, field) in cases {
        assert_refused(rows("a.csv", contents, field), &["a.csv", "JSON Lines or Parquet"]);
    }
    assert_eq!(rows("a.csv", "messages\nHello", "messages").unwrap(), [("Hello".into(), false, false)]);
}

#[test]
fn a_table_without_any_text_is_refused_as_such() {
    let schema = parse_message_type("message m { required int32 text; repeated binary words (UTF8); }").unwrap();
    let table = SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::default()).unwrap().into_inner().unwrap();
    assert_refused(documents("a.parquet", table), &["a.parquet", "only numbers or lists"]);
}

#[test]
fn no_damage_to_a_parquet_file_ends_the_process() {
    let whole = parquet("text", &[&[Some("first"), Some("second"), Some("first")]], Compression::SNAPPY);
    let scratch = Scratch::new();
    let path = scratch.path("a.parquet");
    let mut refusals = 0;
    for (at, flip) in (0..whole.len()).flat_map(|at| [0x01, 0x02, 0x10, 0xff].map(|flip| (at, flip))) {
        let mut bytes = whole.clone();
        bytes[at] ^= flip;
        scratch.write("a.parquet", bytes);
        refusals +=
            usize::from(super::input::read(&path, "text", &mut |_| Ok(())).is_err_and(|error| error.is_refusal()));
    }
    assert!(refusals > whole.len());
}

/// Prepares a text of many pieces, as a file and as a row, and compares it with the text encoded at once.
fn assert_cutting_is_exact(scratch: &Scratch, spec: &TokenizerSpec) {
    let text = varied_text(1 << 20);
    let tokenizer = Tokenizer::load(spec, &Special::Default, &Special::Default).unwrap();
    let [bos, eos] = tokenizer.document_marks().unwrap();
    let whole: Vec<i64> = bos.into_iter().chain(tokenizer.encode(&text).unwrap()).chain(eos).map(i64::from).collect();
    scratch.write("long/a.txt", &text);
    scratch.write("long/b.jsonl", serde_json::json!({ "text": text }).to_string());
    assert!(prepared(&scratch.preparing("long", spec)).unwrap() == [whole.clone(), whole], "{spec}");
}

#[test]
fn a_long_document_has_the_ids_of_the_whole() {
    let scratch = Scratch::new();
    assert_cutting_is_exact(&scratch, &gpt2_like(&scratch));
    assert_cutting_is_exact(&scratch, &TokenizerSpec::Path(scratch.write("llama.json", llama_like().to_string())));
}

#[test]
#[ignore = "needs the network"]
fn a_long_document_has_the_ids_of_the_whole_with_gpt2_from_the_network() {
    assert_cutting_is_exact(&Scratch::new(), &TokenizerSpec::Hub("openai-community/gpt2".into()));
}

#[test]
fn only_bytes_take_an_endless_word() {
    let scratch = Scratch::new();
    scratch.write("a.txt", "a".repeat(17 << 20));
    assert_refused(prepared(&scratch.preparing("a.txt", &gpt2_like(&scratch))), &["a.txt, line 1", "16 MiB"]);
    assert_eq!(crate::testing::prepare(&scratch.preparing("a.txt", &Bytes)).unwrap().tokens, (17 << 20) + 1);
}

#[test]
fn a_numbered_part_has_the_format_of_the_whole() {
    let row = r#"{"text": "a"}"#;
    for name in ["r.jsonl.1", "r.JSONL-00", "r.jsonlines"] {
        assert_eq!(documents(name, row).unwrap(), as_bytes(&["a"]), "{name}");
    }
    for name in ["r.json5", "r.jsonl.txt", "1"] {
        assert_eq!(documents(name, r#"["a"]"#).unwrap(), as_bytes(&[r#"["a"]"#]), "{name}");
    }
    assert_eq!(documents("r.jsonl.txt", row).unwrap(), as_bytes(&[row]));
    assert_eq!(documents("r.csv.2", "text\na").unwrap(), as_bytes(&["a"]));
}

#[test]
fn text_that_only_starts_like_a_table_stays_whole() {
    for text in ["{ a brace }\nand more", "{\"other\": \"a\"}\n", "PAR1 is a magic number", " \n\n indented"] {
        assert_eq!(documents("a.md", text).unwrap(), as_bytes(&[text]));
    }
}

#[test]
fn a_backslash_in_csv_is_an_ordinary_character() {
    let rows = [r#"text,id"#, r#""C:\",1"#, r#""say \""hi\""",2"#, r#"a \"b,3"#].join("\n");
    assert_eq!(documents("a.csv", rows).unwrap(), as_bytes(&[r"C:\", r#"say \"hi\""#, r#"a \"b"#]));
}
