//! The `[data]` table, as plain values.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::refused;
use crate::tokenizer::{Special, StartingWeights, Tokenizer, TokenizerSpec};

const MAX_SEQ_LEN: usize = 1 << 24;
const MAX_GLOBAL_BATCH: usize = 1 << 24;
const MAX_SKIPPED_BATCHES: u64 = 1_000_000;

/// What to train on and how to draw samples from it. Start from [`DataOptions::new`] and set the rest.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DataOptions {
    /// `data.train`: one source, or a mix.
    pub train: Vec<Source>,
    /// `data.valid`; empty for none.
    pub valid: Vec<Source>,
    /// `data.split`: the shares of each source for training, validation and (optionally) neither.
    pub split: Option<Vec<f64>>,
    /// `data.tokenizer`; `None` takes the model's.
    pub tokenizer: Option<TokenizerSpec>,
    /// The model's folder. Its tokenizer, if it has one, is the default.
    pub model_folder: Option<PathBuf>,
    /// The weights in `model_folder` that the run starts from, which restrict its tokenizer.
    pub weights: StartingWeights,
    /// `data.replace_tokenizer`: pretrained weights are meant to learn another tokenizer's ids.
    pub replace_tokenizer: bool,
    /// The model's vocabulary, without padding; `None` takes the tokenizer's.
    pub vocab_size: Option<usize>,
    /// `data.bos`: the token before each document.
    pub bos: Special,
    /// `data.eos`: the token after each document.
    pub eos: Special,
    /// `data.field`: the column that holds the documents of a table.
    pub field: String,
    /// `data.chat_template`: a Jinja file that replaces the tokenizer's template.
    pub chat_template: Option<PathBuf>,
    /// `data.overlong`: what becomes of a conversation with more than `seq_len` tokens.
    pub overlong: Overlong,
    /// `data.seq_len`: the number of input tokens in a sample.
    pub seq_len: usize,
    /// `data.shuffle`: whether each epoch has its samples in a new order.
    pub shuffle: bool,
    /// `data.packed`: whether the documents in a sample are masked from each other.
    pub packed: bool,
    /// `data.skip`: first and last batches of each range to skip, counted from 1.
    pub skip: Vec<[u64; 2]>,
    /// `train.global_batch`: the number of samples in a step, over all ranks.
    pub global_batch: usize,
    /// `train.seed`, which selects the order of the samples.
    pub seed: u64,
    /// Whether tokenized text joins the cache, where every later run on the same text finds it.
    pub keep_tokens: bool,
}

impl DataOptions {
    /// The vocabulary size that [`Data`](crate::Data) would have. It may load the tokenizer, and opens no source.
    pub fn vocabulary(&self) -> Result<usize> {
        let of_tokenizer = || Ok(self.load_tokenizer()?.map_or(0, |found| found.vocab_size()));
        self.vocab_size.map_or_else(of_tokenizer, Ok)
    }

    /// The tokenizer that the options name, or else the model's, or else bytes if they fit the vocabulary.
    pub(crate) fn load_tokenizer(&self) -> Result<Option<Tokenizer>> {
        let folder = self.model_folder.as_deref();
        let spec = self.tokenizer.clone().or_else(|| TokenizerSpec::of_model(folder, self.vocab_size));
        let load = |spec| Tokenizer::for_weights(&spec, &self.bos, &self.eos, &self.weights);
        spec.map(|spec| load(spec)?.with_chat_template(self.chat_template.as_deref())).transpose()
    }

    /// The required options, with the default of every other.
    pub fn new(train: Vec<Source>, seq_len: usize, global_batch: usize) -> Self {
        Self {
            train,
            valid: Vec::new(),
            split: None,
            tokenizer: None,
            model_folder: None,
            weights: StartingWeights::Random,
            replace_tokenizer: false,
            vocab_size: None,
            bos: Special::Default,
            eos: Special::Default,
            field: "text".into(),
            chat_template: None,
            overlong: Overlong::Refuse,
            seq_len,
            shuffle: true,
            packed: false,
            skip: Vec::new(),
            global_batch,
            seed: 0,
            keep_tokens: false,
        }
    }

    /// Checks the values without opening a file. The error has a line for each fault.
    pub fn check(&self) -> Result<()> {
        let faults = [
            size_fault("data.seq_len", self.seq_len, MAX_SEQ_LEN),
            size_fault("train.global_batch", self.global_batch, MAX_GLOBAL_BATCH),
            self.vocab_size.and_then(|size| size_fault("model.vocab_size", size, i32::MAX as usize)),
            self.mix_fault(),
            self.split_fault(),
            self.skip_fault(),
        ];
        let faults: Vec<String> = faults.into_iter().flatten().collect();
        if faults.is_empty() { Ok(()) } else { Err(refused!("{}", faults.join("\n"))) }
    }

    fn mix_fault(&self) -> Option<String> {
        let weights: Vec<f64> = self.train.iter().filter_map(|source| source.weight).collect();
        let has_mock = self.train.iter().any(|source| source.location == Location::Mock);
        if self.train.is_empty() {
            Some("data.train = []: there is nothing to train on; name a source, or \"mock\"".into())
        } else if weights.is_empty() && (!has_mock || self.train.len() == 1) {
            None
        } else if weights.len() < self.train.len() {
            let given = weights.len();
            let all = self.train.len();
            let or_none = if has_mock { "\"mock\" has no size to go by" } else { "or to none, to mix by size" };
            Some(format!("data.train: {given} of {all} sources have a weight; give one to each ({or_none})"))
        } else if !are_shares(&weights) {
            Some(format!("data.train has the weights {weights:?}: each must be 0 or more, and one above 0"))
        } else {
            None
        }
    }

    fn split_fault(&self) -> Option<String> {
        let split = self.split.as_ref()?;
        if !self.valid.is_empty() {
            Some(format!("data.split = {split:?}: data.valid is set too; keep one of them"))
        } else if !(2..=3).contains(&split.len()) || !are_shares(split) || split[0] == 0.0 {
            Some(format!(
                "data.split = {split:?}: give the shares for training (above 0), validation and neither, \
                 such as [949, 50, 1]"
            ))
        } else {
            None
        }
    }

    fn skip_fault(&self) -> Option<String> {
        if let Some(range) = self.skip.iter().find(|[first, last]| *first == 0 || first > last) {
            return Some(format!("data.skip has {range:?}: write [first, last], counted from 1, with first <= last"));
        }
        let skipped = self.skip.iter().fold(0, |sum: u64, [first, last]| sum.saturating_add(last - first + 1));
        (skipped > MAX_SKIPPED_BATCHES)
            .then(|| format!("data.skip covers {skipped} batches: skip at most {MAX_SKIPPED_BATCHES}"))
    }
}

fn size_fault(key: &str, value: usize, max: usize) -> Option<String> {
    (value == 0 || value > max).then(|| format!("{key} = {value}: use a value from 1 to {max}"))
}

fn are_shares(values: &[f64]) -> bool {
    values.iter().all(|&value| value >= 0.0) && values.iter().sum::<f64>().is_normal()
}

/// What becomes of a conversation that is longer than a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Overlong {
    /// The run does not start.
    Refuse,
    /// Its first `seq_len` tokens are kept, if a target is among them.
    Truncate,
    /// It is left out.
    Drop,
}

impl Overlong {
    pub(crate) fn refusal(tokens: u64, seq_len: usize) -> String {
        format!(
            "the conversation has {tokens} tokens, more than data.seq_len = {seq_len}; raise that, or set \
             data.overlong to \"truncate\" or \"drop\""
        )
    }
}

/// One entry of `data.train` or `data.valid`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Source {
    /// Where the source's tokens come from.
    pub location: Location,
    /// The source's share of the training tokens, relative to the other weights; `None` goes by size.
    pub weight: Option<f64>,
}

impl Source {
    /// A source as users write it: `mock`, or a path that is relative to `base`.
    pub fn new(text: &str, base: &Path, weight: Option<f64>) -> Self {
        Self { location: if text == "mock" { Location::Mock } else { Location::Path(base.join(text)) }, weight }
    }
}

/// Where a source's tokens come from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// Endless pseudo-random ids.
    Mock,
    /// A `.bin`/`.idx` prefix, an input of [`prepare`](crate::prepare), or a folder or glob of either.
    Path(PathBuf),
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Mock => f.write_str("mock"),
            Self::Path(path) => path.display().fmt(f),
        }
    }
}
