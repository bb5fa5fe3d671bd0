use std::fs;
use std::ops::ControlFlow;

use crate::TokenizerSpec::Bytes;
use crate::testing::{Scratch, as_bytes, assert_refused, prepare, prepared};

fn names(scratch: &Scratch) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
    let mut names: Vec<String> = fs::read_dir(scratch.path("")).unwrap().map(name).collect();
    names.sort();
    names
}

#[test]
fn documents_keep_their_order_and_progress_reaches_the_total() {
    let scratch = Scratch::new();
    // More than a batch on a host of any size, and more lengths than the writer reads back at once.
    let texts: Vec<String> = (0..300_000 + 20_000 * rayon::current_num_threads()).map(|row| row.to_string()).collect();
    scratch.write("z.jsonl", texts.iter().map(|text| format!("{{\"text\":\"{text}\"}}\n")).collect::<String>());
    scratch.write("a.txt", "last");
    let mut options = scratch.preparing("z.jsonl", &Bytes);
    options.inputs.push(scratch.path("a.txt"));
    let expected = as_bytes(&texts.iter().map(String::as_str).chain(["last"]).collect::<Vec<_>>());
    assert!(prepared(&options).unwrap() == expected);

    let mut done = Vec::new();
    let totals = super::prepare(&options, |progress| {
        done.push(progress.bytes_done);
        ControlFlow::Continue(())
    });
    let totals = totals.unwrap();
    assert!(done.len() > 1 && done.is_sorted() && done.last() == Some(&totals.bytes_total), "{done:?}");
    assert_eq!((totals.documents as usize, totals.tokens as usize), (expected.len(), expected.concat().len()));
    assert_eq!(names(&scratch), ["a.txt", "out.bin", "out.idx", "out.json", "z.jsonl"]);
}

#[test]
fn no_file_is_ever_replaced() {
    for name in ["out.bin", "out.idx", "out.json"] {
        let scratch = Scratch::new();
        scratch.write("a.txt", "text");
        let options = scratch.preparing("a.txt", &Bytes);
        let raced = super::prepare(&options, |_| {
            scratch.write(name, "mine");
            ControlFlow::Continue(())
        });
        assert!(raced.unwrap_err().to_string().contains(name));
        assert_refused(prepare(&options), &[name, "already exists"]);
        assert_eq!(fs::read(scratch.path(name)).unwrap(), b"mine");
        assert_eq!(names(&scratch), ["a.txt", name]);
    }
}

#[test]
fn an_error_or_a_stop_leaves_nothing_behind() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", "{\"text\": \"fine\"}\n".repeat(200_000) + "{");
    let mut options = scratch.preparing("a.jsonl", &Bytes);
    options.out = scratch.path("new/folder/out");
    assert_refused(prepare(&options), &["a.jsonl, line 200001"]);
    options.inputs = vec![scratch.write("b.txt", "fine")];
    assert!(!super::prepare(&options, |_| ControlFlow::Break(())).unwrap_err().is_refusal());
    assert_eq!(names(&scratch), ["a.jsonl", "b.txt"]);
}

#[test]
fn a_folder_gives_its_text_but_no_card_or_earlier_output() {
    let scratch = Scratch::new();
    scratch.write("set/README.md", "a card");
    scratch.write("set/.cache/lock", "hidden");
    scratch.write("set/data/b.jsonl", "{\"text\": \"b\"}");
    scratch.write("set/a.txt", "a");
    let mut options = scratch.preparing("set", &Bytes);
    options.out = scratch.path("set/first.bin");
    prepare(&options).unwrap();
    assert_eq!(prepared(&scratch.preparing("set", &Bytes)).unwrap(), as_bytes(&["a", "b"]));
    assert_refused(prepare(&scratch.preparing("set/first.bin", &Bytes)), &["already tokenized"]);
    options.out = scratch.path("set/");
    assert_refused(prepare(&options), &["--out", "folder"]);
}
