//! Opens the sources of a run, and cuts them into training and validation streams.

use std::collections::HashSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::corpus::{Corpus, CorpusId};
use crate::discovery::{self, Found};
use crate::error::refused;
use crate::files;
use crate::megatron::{Prefix, TokenFile};
use crate::record::Record;
use crate::sampling::TokenStream;
use crate::tokenizer::{Tokenizer, TokenizerId};
use crate::{DataOptions, Error, Location, Result, Source, text};

/// How many index entries a run checks at its start, shared evenly among its token files.
const CHECKED_SEQUENCES: usize = 1 << 23;
/// Opening waits for the disk rather than for a core, and a launcher may have bound this rank to one.
const OPENING_THREADS: usize = 16;
const MOCK_VALID_SAMPLES: u64 = 64;

pub(crate) struct Sources {
    /// One for each of `data.train`.
    pub train: Vec<(TokenStream, CorpusId)>,
    pub valid: Vec<TokenStream>,
    /// The run's tokenizer, or else the one that its token files record.
    pub tokenizer_id: Option<TokenizerId>,
}

impl Sources {
    pub fn open(options: &DataOptions, tokenizer: Option<&Tokenizer>, vocab_size: usize) -> Result<Self> {
        let (train, valid) = (find("data.train", &options.train)?, find("data.valid", &options.valid)?);
        let prefixes: Vec<&Prefix> = train.iter().chain(&valid).flat_map(Entry::prefixes).collect();
        let tokenizer_id = agreed_tokenizer(&prefixes, tokenizer)?;
        let pool = ThreadPoolBuilder::new().num_threads(OPENING_THREADS).build();
        let pool = pool.map_err(|cause| Error::Failed(format!("cannot start threads to open the data: {cause}")))?;
        let whole_up_to = CHECKED_SEQUENCES / prefixes.len().max(1);
        let opener = Opener { options, tokenizer, vocab_size, whole_up_to, pool };
        warn_of_validation(options, &train, &valid);

        let mut sources = Self { train: Vec::new(), valid: Vec::new(), tokenizer_id };
        let corpora = opener.open_all(&train)?;
        let splits = opener.in_parallel(&corpora, |corpus| Ok((split(corpus, options)?, corpus.id())))?;
        for ((entry, corpus), ([train, valid], id)) in train.iter().zip(corpora).zip(splits) {
            if train.end - train.start < 2 {
                return Err(refused!(
                    "{entry}: it has {} tokens to train on, and a sample needs two; add text",
                    train.end
                ));
            }
            sources.train.push((TokenStream::new(corpus.clone(), train), id));
            sources.valid.push(TokenStream::new(corpus, valid));
        }
        for corpus in opener.open_all(&valid)? {
            let tokens = if corpus.is_mock() { mock_validation(&corpus, options) } else { 0..corpus.len() };
            sources.valid.push(TokenStream::new(corpus, tokens));
        }
        sources.valid.retain(|stream| stream.len() >= 2);
        match (valid.first(), &options.split) {
            (Some(entry), _) if sources.valid.is_empty() => Err(refused!("{entry}: it has under two tokens; add text")),
            (_, Some(split)) if sources.valid.is_empty() && split[1] > 0.0 => {
                Err(refused!("data.split = {split:?} leaves under two tokens for validation; raise its second share"))
            }
            _ => Ok(sources),
        }
    }
}

/// A source with the key that names it, and its files unless it is mock.
struct Entry<'a> {
    key: &'a str,
    location: &'a Location,
    found: Option<Found>,
}

impl Entry<'_> {
    fn files(&self) -> Vec<PathBuf> {
        match &self.found {
            Some(Found::Text(files)) => files.clone(),
            _ => self.prefixes().iter().map(Prefix::bin).collect(),
        }
    }

    fn prefixes(&self) -> &[Prefix] {
        if let Some(Found::Tokens(prefixes)) = &self.found { prefixes } else { &[] }
    }
}

impl std::fmt::Display for Entry<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} = \"{}\"", self.key, self.location)
    }
}

fn find<'a>(key: &'a str, sources: &'a [Source]) -> Result<Vec<Entry<'a>>> {
    let entry = |Source { location, .. }: &'a Source| {
        let found = match location {
            Location::Mock => None,
            Location::Path(path) => Some(discovery::find(path).map_err(|error| refused!("{key}: {error}"))?),
        };
        Ok(Entry { key, location, found })
    };
    sources.iter().map(entry).collect()
}

fn warn_of_validation(options: &DataOptions, train: &[Entry], valid: &[Entry]) {
    if options.valid.iter().any(|source| source.weight.is_some()) {
        tracing::warn!("the weights in data.valid have no effect: validation counts every token once");
    }
    let held_out: HashSet<_> = valid.iter().flat_map(Entry::files).filter_map(|path| files::identity(&path)).collect();
    let is_held_out = |path: &PathBuf| files::identity(path).is_some_and(|file| held_out.contains(&file));
    if !held_out.is_empty()
        && let Some(path) = train.iter().flat_map(Entry::files).find(is_held_out)
    {
        tracing::warn!(
            "{} is in both data.train and data.valid, so the validation loss is not held out",
            path.display()
        );
    }
}

/// Refuses token files that record another tokenizer than the run's or, if it has none, than each other.
fn agreed_tokenizer(prefixes: &[&Prefix], tokenizer: Option<&Tokenizer>) -> Result<Option<TokenizerId>> {
    let mut first: Option<(PathBuf, TokenizerId)> = None;
    for path in prefixes.iter().map(|prefix| prefix.json()) {
        let Some(Record { tokenizer: recorded, .. }) = Record::read(&path)? else { continue };
        match (tokenizer, &first) {
            (Some(tokenizer), _) => tokenizer.check_record(&recorded, &path)?,
            (None, Some((other_path, other))) if !other.same_as(&recorded) => {
                let (path, other_path) = (path.display(), other_path.display());
                return Err(refused!("{path} records {recorded}, but {other_path} {other}; prepare both alike"));
            }
            (None, _) => _ = first.get_or_insert((path, recorded)),
        }
    }
    Ok(tokenizer.map(|tokenizer| tokenizer.id().clone()).or(first.map(|(_, id)| id)))
}

struct Opener<'a> {
    options: &'a DataOptions,
    tokenizer: Option<&'a Tokenizer>,
    vocab_size: usize,
    whole_up_to: usize,
    pool: ThreadPool,
}

impl Opener<'_> {
    fn open_all(&self, entries: &[Entry]) -> Result<Vec<Arc<Corpus>>> {
        let open = |prefix: &Prefix| {
            let file = TokenFile::open(prefix, self.whole_up_to)?;
            Record::check_length(&prefix.json(), file.len()).map(|()| file)
        };
        let map = |entry: &Entry| self.in_parallel(entry.prefixes(), open);
        entries.iter().zip(self.in_parallel(entries, map)?).map(|(entry, mapped)| self.open(entry, mapped)).collect()
    }

    /// The error is the first in order, so that every rank reports the same one.
    fn in_parallel<T: Sync, U: Send>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> Result<U> + Send + Sync,
    ) -> Result<Vec<U>> {
        self.pool.install(|| items.par_iter().map(work).collect::<Vec<_>>()).into_iter().collect()
    }

    /// `mapped` holds the entry's token files, if it has any.
    fn open(&self, entry: &Entry, mapped: Vec<TokenFile>) -> Result<Arc<Corpus>> {
        let parts = match (&entry.found, self.tokenizer) {
            (None, _) => return Ok(Arc::new(Corpus::mock(self.vocab_size, (self.options.seq_len as u64 / 2).max(2)))),
            (Some(Found::Tokens(_)), _) => mapped,
            (Some(Found::Text(files)), Some(tokenizer)) => {
                let job =
                    text::Job { files, field: &self.options.field, tokenizer, training_vocab: Some(self.vocab_size) };
                vec![job.tokens(self.options.keep_tokens)?]
            }
            (Some(Found::Text(_)), None) => {
                let size = self.vocab_size;
                return Err(refused!(
                    "{entry}: that is text, and the model (vocabulary {size}) comes with no tokenizer; set data.tokenizer"
                ));
            }
        };
        Ok(Arc::new(Corpus::of_parts(parts, self.vocab_size)))
    }
}

/// The training and the validation tokens of a source.
fn split(corpus: &Corpus, options: &DataOptions) -> Result<[Range<u64>; 2]> {
    let Some(shares) = &options.split else { return Ok([0..corpus.len(), 0..0]) };
    if corpus.is_mock() {
        let valid = if shares[1] > 0.0 { mock_validation(corpus, options) } else { 0..0 };
        return Ok([0..corpus.len(), valid]);
    }
    let total: f64 = shares.iter().sum();
    let cut = |share: f64| ((share / total * corpus.len() as f64).round() as u64).min(corpus.len());
    let (train_end, valid_end) = (cut(shares[0]), cut(shares[0] + shares[1]));
    // A cut moves to the nearest edge of a document, unless documents are so few that this would halve a share.
    let held_out = if valid_end > train_end { valid_end } else { corpus.len() } - train_end;
    let snap = |cut: u64| -> Result<u64> {
        let edge = corpus.nearest_boundary(cut)?;
        Ok(if 2 * edge.abs_diff(cut) < train_end.min(held_out) { edge } else { cut })
    };
    let (train_end, valid_end) = (snap(train_end)?, snap(valid_end)?);
    Ok([0..train_end, train_end..valid_end])
}

fn mock_validation(corpus: &Corpus, options: &DataOptions) -> Range<u64> {
    corpus.len() - (MOCK_VALID_SAMPLES * options.seq_len as u64 + 1)..corpus.len()
}

#[cfg(test)]
mod tests;
