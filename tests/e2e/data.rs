//! Token files, text and `prepare`, through the binary.

mod changes;
mod foreign;

use std::fs::{self, File};
use std::process::Command;

use crate::support::{Launch, Scratch, binary, finish, repository};

const CONFIG: &str = r#"
[model]
hidden_size = 32
layers = 1
pattern = ["gdn"]
mlp_size = 32

[model.gdn]
key_dim = 16

[data]
train = "text"
seq_len = 32

[train]
steps = 4
global_batch = 4
device = "cpu"
"#;

/// A folder whose `text/` holds a text file and forty rows of JSON Lines.
fn with_text() -> Scratch {
    let scratch = Scratch::with_config(CONFIG);
    scratch.write("text/a.txt", "To be, or not to be.\n".repeat(10));
    let rows = (0..40).map(|row| format!("{{\"text\": \"{row} squared is {}\"}}\n", row * row));
    scratch.write("text/b.jsonl", rows.collect::<String>());
    scratch
}

/// The `.idx` of `documents` documents, each one sequence of `len` tokens of 2 or 4 bytes.
fn index(documents: u64, len: u32, width: u64) -> Vec<u8> {
    let mut bytes = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0".to_vec();
    bytes.push(if width == 2 { 8 } else { 4 });
    bytes.extend([documents, documents + 1].into_iter().flat_map(u64::to_le_bytes));
    bytes.extend((0..documents).flat_map(|_| len.to_le_bytes()));
    let offsets = (0..documents).map(|document| width * document * u64::from(len));
    bytes.extend(offsets.chain(0..=documents).flat_map(u64::to_le_bytes));
    bytes
}

#[test]
fn prepared_text_trains_as_the_text_does() {
    let scratch = with_text();
    let prepare = ["prepare", "text", "--out", "corpus/tokens", "--tokenizer", "bytes"];
    scratch.run(&prepare).succeeds().says(&["documents: 41,"]);
    for (source, dir) in [("data.train=text", "output.dir=direct"), ("data.train=corpus/tokens", "output.dir=prepared")]
    {
        scratch.train(Launch::Alone, &[source, dir, "data.packed=true", "data.split=[8, 2, 0]"]).succeeds();
    }
    for (field, lines) in [("loss", 4), ("targets", 4), ("valid_loss", 1), ("valid_targets", 1)] {
        let direct = scratch.series("direct", field);
        assert_eq!((direct.len(), direct), (lines, scratch.series("prepared", field)), "{field}");
    }

    let before = scratch.snapshot("corpus");
    scratch.run(&prepare).refuses(&["corpus/tokens.bin", "already exists"]);
    assert_eq!(scratch.snapshot("corpus"), before);
    scratch.train(Launch::Alone, &["data.train=corpus", "data.eos=false"]).refuses(&["tokens.json", "data.eos"]);
}

#[test]
fn prepare_names_a_bad_line_and_leaves_nothing() {
    let scratch = with_text();
    scratch.write("text/c.jsonl", "{\"text\": \"fine\"}\n{\"body\": \"not so\"}\n");
    let before = scratch.snapshot("");
    let prepare = scratch.run(&["prepare", "text", "--out", "corpus/tokens", "--tokenizer", "bytes"]);
    prepare.refuses(&["c.jsonl, line 2", "--field", "body"]);
    assert_eq!(scratch.snapshot(""), before);
}

#[test]
fn validation_counts_every_target_once_on_any_ranks() {
    let scratch = with_text();
    let tokens = 10 * "To be, or not to be.\n".len() + 1;
    for launch in [Launch::Alone, Launch::Ranks(4)] {
        assert_eq!(scratch.eval(launch, &["data.valid=text/a*.txt"])["valid_targets"], tokens - 1, "{launch:?}");
    }
}

/// Writes the pair `name`, of ten documents whose ids each take `width` bytes.
fn write_tokens(scratch: &Scratch, name: &str, width: usize, id_at: impl Fn(i32) -> i32) {
    let bytes = (0..1000).flat_map(|position| id_at(position).to_le_bytes().into_iter().take(width));
    scratch.write(&format!("{name}.bin"), bytes.collect::<Vec<u8>>());
    scratch.write(&format!("{name}.idx"), index(10, 100, width as u64));
}

#[test]
fn an_id_outside_the_vocabulary_gets_the_same_error_in_every_layout() {
    let scratch = Scratch::with_config(CONFIG);
    // The vocabulary is stored padded to more than 100.
    for (width, id) in [(2, 100), (4, -1)] {
        write_tokens(&scratch, "t", width, |position| if position == 100 { id } else { 99 });
        let errors = [(1, "parallel.tp=1"), (4, "parallel.tp=1"), (2, "parallel.tp=2")].map(|(ranks, tp)| {
            let args = ["data.train=t", "data.shuffle=false", "model.vocab_size=100", "model.gdn.key_heads=2", tp];
            let run = scratch.train(Launch::Ranks(ranks), &args);
            run.refuses(&["t.bin", "position 100", &format!("id {id},"), "vocabulary of 100"]);
            run.stderr.lines().last().unwrap().to_owned()
        });
        assert!(errors.iter().all(|error| *error == errors[0]), "{errors:?}");
    }
}

#[test]
fn the_same_ids_give_the_same_run_in_either_type_under_any_spelling_of_their_prefix() {
    let scratch = Scratch::with_config(CONFIG);
    write_tokens(&scratch, "my data/短", 2, |position| position * 7 % 257);
    write_tokens(&scratch, "my data/wide", 4, |position| position * 7 % 257);
    let losses = ["短", "短.bin", "wide.idx"].map(|name| {
        scratch
            .train(Launch::Alone, &[&format!("data.train=my data/{name}"), "output.dir=my run", "--fresh"])
            .succeeds();
        scratch.series("my run", "loss")
    });
    assert!(losses.iter().all(|run| run.len() == 4 && *run == losses[0]), "{losses:?}");
}

#[test]
fn a_trillion_tokens_in_a_thousand_parts_need_few_descriptors_and_little_memory() {
    let scratch = Scratch::with_config(CONFIG);
    let parts: Vec<String> = (0..1000).map(|part| format!("corpus/{part:04}")).collect();
    let shared_index = scratch.write("index", index(100_000, 10_000, 2));
    fs::create_dir(scratch.path("corpus")).unwrap();
    for part in &parts {
        fs::hard_link(&shared_index, scratch.path(&format!("{part}.idx"))).unwrap();
        File::create(scratch.path(&format!("{part}.bin"))).unwrap().set_len(2_000_000_000).unwrap();
    }
    for (dir, train) in [("folder", "corpus".into()), ("mix", format!("{parts:?}"))] {
        let mut command = Command::new("sh");
        command.args(["-c", r#"ulimit -n 1024 && ulimit -d 1000000 && exec "$0" "$@""#]).arg(binary());
        // Stacks count towards the limit, so it would otherwise depend on the host's cores.
        command.env("RAYON_NUM_THREADS", "4").current_dir(scratch.path("")).args(["--config", "run.toml"]);
        let train = format!("data.train={train}");
        let output = format!("output.dir={dir}");
        for setting in [&train, &output, "data.packed=true", "data.split=[949, 50, 1]", "eval.batches=1"] {
            command.args(["--set", setting]);
        }
        finish(&mut command).succeeds();
        assert_eq!(scratch.series(dir, "loss").len(), 4);
    }
}

#[test]
fn megatrons_own_files_have_the_index_that_prepare_writes() {
    // The fixture comes from Megatron's builder. Text whose documents have its lengths must give its index.
    let megatron = fs::read(repository("tests/fixtures/tokens.idx")).unwrap();
    let sequences = usize::from_le_bytes(megatron[18..26].try_into().unwrap());
    let lengths = megatron[34..].as_chunks().0[..sequences].iter().map(|&len| u32::from_le_bytes(len) as usize);
    let scratch = Scratch::new();
    scratch.write(
        "a.jsonl",
        lengths.map(|len| format!("{{\"text\": \"{}\"}}\n", "x".repeat(len - 1))).collect::<String>(),
    );
    scratch.run(&["prepare", "a.jsonl", "--out", "t", "--tokenizer", "bytes"]).succeeds();
    assert!(fs::read(scratch.path("t.idx")).unwrap() == megatron);
}

#[test]
fn a_page_that_the_parquet_library_panics_on_is_only_refused() {
    let damaged = repository("tests/e2e/damaged.parquet");
    let prepare = ["prepare", damaged.to_str().unwrap(), "--out", "tokens", "--tokenizer", "bytes"];
    Scratch::new().run(&prepare).refuses(&["damaged.parquet", "it is damaged"]);
}

#[test]
fn likely_mistakes_in_the_data_get_a_warning() {
    let scratch = with_text();
    scratch.write("rows.dat", scratch.read("text/b.jsonl"));
    let prepare = ["prepare", "rows.dat", "./rows.dat", "--out", "tokens", "--tokenizer", "bytes"];
    scratch.run(&prepare).succeeds().says(&["rows.dat looks like JSON Lines", "documents: 80,", "more than once"]);
    scratch.train(Launch::Alone, &["data.valid=text/a.txt"]).succeeds().says(&["a.txt is in both data.train and"]);
    scratch.train(Launch::Alone, &["data.split=[9, 1]", "train.steps=5"]).succeeds().says(&["were trained on"]);
}

#[test]
fn the_log_gives_the_epochs_of_each_source() {
    let scratch = Scratch::with_config(CONFIG);
    write_tokens(&scratch, "large", 2, |position| position % 257);
    scratch.write("small.txt", "x".repeat(15));
    let mix = r#"data.train=[{ path = "large", weight = 1 }, { path = "small.txt", weight = 1 }]"#;
    let says = ["large has 1000 tokens: 0.26 epochs", "small.txt has 16 tokens: 16.00 epochs"];
    scratch.train(Launch::Alone, &[mix]).succeeds().says(&says);
}
