//! Scratch corpora and tokenizers for the tests.

use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::megatron::{DescriptorBudget, Prefix, TokenFile, TokenType};
use crate::random::random;
use crate::{Batch, Cursor, Data, DataOptions, PrepareOptions, Progress, Result, Source, TokenizerSpec};

pub struct Scratch(TempDir);

impl Scratch {
    /// The folder's name has a space, and characters that mean something to a glob.
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("data [test] ").tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// Writes token files with one sequence for each document.
    pub fn tokens(&self, prefix: &str, token_type: TokenType, documents: &[Vec<i64>]) {
        let bin = documents.iter().flatten().flat_map(|id| id.to_le_bytes().into_iter().take(token_type.bytes()));
        let lengths: Vec<i32> = documents.iter().map(|document| document.len() as i32).collect();
        self.write(&format!("{prefix}.bin"), bin.collect::<Vec<u8>>());
        self.write(&format!("{prefix}.idx"), RawIndex::new(token_type, lengths).bytes());
    }

    /// Writes documents of these lengths whose ids count up from `first`, so that an id tells where it is from.
    pub fn counting(&self, prefix: &str, first: i64, lengths: &[usize]) {
        let mut ids = first..;
        let documents: Vec<Vec<i64>> = lengths.iter().map(|&len| ids.by_ref().take(len).collect()).collect();
        self.tokens(prefix, TokenType::I32, &documents);
    }

    pub fn source(&self, path: &str, weight: Option<f64>) -> Source {
        Source::new(path, self.0.path(), weight)
    }

    /// Options that read one source in order, with a vocabulary of a million.
    pub fn options(&self, train: &str, seq_len: usize, global_batch: usize) -> DataOptions {
        let options = DataOptions::new(vec![self.source(train, None)], seq_len, global_batch);
        DataOptions { shuffle: false, vocab_size: Some(1_000_000), ..options }
    }

    /// Options that prepare one input as `out`.
    pub fn preparing(&self, input: &str, tokenizer: &TokenizerSpec) -> PrepareOptions {
        PrepareOptions::new(vec![self.path(input)], self.path("out"), tokenizer.clone())
    }
}

/// The three arrays of an `.idx`, for a test to damage.
pub struct RawIndex {
    token_type: TokenType,
    pub lengths: Vec<i32>,
    pub offsets: Vec<i64>,
    pub documents: Vec<i64>,
}

impl RawIndex {
    pub fn new(token_type: TokenType, lengths: Vec<i32>) -> Self {
        let place =
            |next: &mut i64, &len| Some(std::mem::replace(next, *next + i64::from(len) * token_type.bytes() as i64));
        let offsets = lengths.iter().scan(0, place).collect();
        let documents = (0..=lengths.len() as i64).collect();
        Self { token_type, lengths, offsets, documents }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0".to_vec();
        bytes.push(self.token_type as u8);
        bytes.extend([self.lengths.len(), self.documents.len()].into_iter().flat_map(usize::to_le_bytes));
        bytes.extend(self.lengths.iter().flat_map(|len| len.to_le_bytes()));
        bytes.extend(self.offsets.iter().chain(&self.documents).flat_map(|entry| entry.to_le_bytes()));
        bytes
    }
}

/// The first `count` whole batches from `cursor` on, and the cursor after them.
pub fn read_from(options: &DataOptions, cursor: Option<&Cursor>, count: usize) -> Result<(Vec<Batch>, Cursor)> {
    let data = Data::open(options)?;
    let mut batches = Vec::new();
    let mut cursor = cursor.cloned().unwrap_or_else(|| data.start());
    for step in data.train_batches(&cursor, 0..options.global_batch)?.take(count) {
        let (batch, after) = step?;
        batches.push(batch);
        cursor = after;
    }
    Ok((batches, cursor))
}

pub fn read(options: &DataOptions, count: usize) -> Vec<Batch> {
    read_from(options, None, count).unwrap().0
}

/// The first id of each sample.
pub fn firsts(batches: &[Batch], seq_len: usize) -> Vec<i32> {
    batches.iter().flat_map(|batch| batch.tokens.iter().copied().step_by(seq_len)).collect()
}

pub fn prepare(options: &PrepareOptions) -> Result<Progress> {
    crate::prepare(options, |_| ControlFlow::Continue(()))
}

/// The documents that `prepare` writes. Its files are removed again.
pub fn prepared(options: &PrepareOptions) -> Result<Vec<Vec<i64>>> {
    prepare(options)?;
    let prefix = Prefix::new(&options.out);
    let file = TokenFile::open(&prefix, usize::MAX, &DescriptorBudget::new(2))?;
    let mut edges = file.document_starts(0..file.len())?;
    edges.push(file.len());
    let document = |edges: &[u64]| {
        let mut ids = Vec::new();
        file.read(edges[0]..edges[1], &mut ids).unwrap();
        ids
    };
    [prefix.bin(), prefix.idx(), prefix.json()].iter().for_each(|path| fs::remove_file(path).unwrap());
    Ok(edges.windows(2).map(document).collect())
}

/// What the bytes tokenizer makes of these documents.
pub fn as_bytes(documents: &[&str]) -> Vec<Vec<i64>> {
    documents.iter().map(|text| text.bytes().map(i64::from).chain([256]).collect()).collect()
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let error = result.err().expect("it was accepted");
    assert!(error.is_refusal() && words.iter().all(|word| error.to_string().contains(word)), "{words:?}: {error:?}");
}

/// Text with runs of spaces, digits, several scripts and a special token.
pub fn varied_text(bytes: usize) -> String {
    let words = ["ab", "abab", "b", " ", " ", "  ", "\n", "\n\n", ".", ".\n", "'s", "12345", "é", "世界", "</s>"];
    let mut text = String::new();
    let mut index = 0;
    while text.len() < bytes {
        text.push_str(words[random(3, index) as usize % words.len()]);
        index += 1;
    }
    text
}

/// A BPE in the manner of Llama 2's: it marks the start of a text, merges across punctuation, and adds `<s>`.
/// Its ids are `<unk>` 0, `<s>` 1, `</s>` 2, `▁` 3, `a` 4, `b` 5, `ab` 10, `▁ab` 11.
pub fn llama_like() -> Value {
    let merges = [["a", "b"], ["▁", "ab"], ["ab", "ab"], ["▁", "▁"], [".", "\n"], ["ab", ".\n"], ["\n", "\n"]];
    let singles = ["<unk>", "<s>", "</s>", "▁", "a", "b", ".", "\n", "1", "世"].map(String::from);
    let vocab: Value = singles.into_iter().chain(merges.map(|pair| pair.concat())).zip(0..).collect();
    let special = |id: u32, content: &str| {
        json!({"id": id, "content": content, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    let template = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    json!({
        "added_tokens": [special(1, "<s>"), special(2, "</s>")],
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]},
        "post_processor": {"type": "TemplateProcessing", "single": template, "pair": template,
                           "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
        "model": {"type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "vocab": vocab, "merges": merges},
    })
}

/// A byte-level BPE in GPT-2's two files. Its ids are `<|endoftext|>` 0, `Ġ` 1, `a` 2, `b` 3, `ab` 6, `Ġab` 7.
pub fn gpt2_like(scratch: &Scratch) -> TokenizerSpec {
    let tokens = ["<|endoftext|>", "Ġ", "a", "b", "Ċ", ".", "ab", "Ġab", "ĠĠ", "ĊĊ", "'", "s", "'s"];
    let vocab: Value = tokens.into_iter().zip(0..).collect();
    TokenizerSpec::VocabAndMerges {
        vocab: scratch.write("gpt2/vocab.json", vocab.to_string()),
        merges: scratch.write("gpt2/merges.txt", "#version: 0.2\r\na b\r\nĠ ab\r\nĠ Ġ\r\nĊ Ċ\r\n' s\r\n"),
    }
}
