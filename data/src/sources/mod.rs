//! Opens the sources of a run, and cuts them into training and validation streams.

mod conversations;
mod entry;
mod holdout;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use entry::Entry;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::chat::Chat;
use crate::corpus::Corpus;
use crate::discovery::{Found, Split};
use crate::error::refused;
use crate::identity::Identity;
use crate::megatron::{DescriptorBudget, Prefix, TokenFile};
use crate::record::Record;
use crate::sampling::{TokenStream, TrainingSource};
use crate::tokenizer::{ChatUse, Tokenizer, TokenizerId};
use crate::{DataOptions, Error, Location, Overlong, Result, text};

/// How many index entries a run checks at its start, shared evenly among its token files.
const CHECKED_SEQUENCES: usize = 1 << 23;
/// The number of threads that open files. They wait for the disk, so it does not depend on this rank's cores.
const OPENING_THREADS: usize = 16;

pub(crate) struct Sources {
    /// A source for each entry of `data.train`.
    pub train: Vec<TrainingSource>,
    pub valid: Vec<(Location, TokenStream)>,
    /// The run's tokenizer, or else the one that its token files record.
    pub tokenizer_id: Option<TokenizerId>,
    pub tokenizer: Option<Tokenizer>,
    /// The model's vocabulary if the options gave one, else the tokenizer's.
    pub vocab_size: usize,
}

impl Sources {
    pub fn open(options: &DataOptions, tokenizer: Option<Tokenizer>) -> Result<Self> {
        let train = Entry::find_all("data.train", &options.train, Split::Train)?;
        let valid = Entry::find_all("data.valid", &options.valid, Split::Validation)?;
        entry::check_held_out(&train, &valid)?;
        if options.valid.iter().any(|source| source.weight.is_some()) {
            tracing::warn!("the weights in data.valid have no effect: validation counts every token once");
        }
        let prefixes: Vec<&Prefix> = train.iter().chain(&valid).flat_map(Entry::prefixes).collect();
        let recorded = recorded_tokenizers(&prefixes, tokenizer.as_ref())?;
        let mut tokenizer = tokenizer.map(|tokenizer| tokenizer.for_token_files(&recorded, &options.bos, &options.eos));
        if let Some(tokenizer) = &mut tokenizer {
            conversations::adopt_template(tokenizer, &prefixes, options)?;
        }
        let mut tokenizer_id = tokenizer.as_ref().map(Tokenizer::id).or(recorded.first()).cloned();
        let vocab_size = options.vocab_size.or(tokenizer.as_ref().map(Tokenizer::vocab_size)).unwrap_or_default();
        let opener = Opener::new(options, tokenizer.as_ref(), vocab_size, prefixes.len())?;

        let (train, mut streams): (Vec<_>, Vec<_>) = opener.open_training(&train)?.into_iter().unzip();
        for (entry, corpus) in valid.iter().zip(opener.open_all(&valid)?) {
            let tokens = if corpus.is_mock() { holdout::mock_validation(&corpus, options) } else { 0..corpus.len() };
            streams.push((entry.location.clone(), opener.stream(entry, &corpus, tokens, "validation")?));
        }
        if let Some((tokenizer, id)) = tokenizer.as_ref().zip(tokenizer_id.as_mut())
            && let Some(source) = train.iter().find(|source| source.stream.packing.is_some())
        {
            conversations::show_example(source, tokenizer)?;
            let chat = Chat::new(tokenizer);
            if let Some(warning) = chat.reply_end_warning() {
                tracing::info!("{warning}");
            }
            let reply_ends = chat.reply_ends().iter().filter_map(|end| tokenizer.single_id(end)).collect();
            id.chat = Some(ChatUse { date: tokenizer.shown_chat_date(), reply_ends });
        }
        streams.retain(|(_, stream)| stream.len() >= 2);
        match (valid.first(), &options.split) {
            (Some(entry), _) if streams.is_empty() => Err(refused!("{entry}: it has under two tokens; add text")),
            (_, Some(split)) if streams.is_empty() && split[1] > 0.0 => {
                let way_out = "raise its second share, add data, or set that share to 0";
                Err(refused!("data.split = {split:?} leaves under two tokens for validation; {way_out}"))
            }
            _ => Ok(Self { train, valid: streams, tokenizer_id, tokenizer, vocab_size }),
        }
    }
}

/// The tokenizers that token files record. One that is not the run's or, if it has none, the other files' is refused.
fn recorded_tokenizers(prefixes: &[&Prefix], tokenizer: Option<&Tokenizer>) -> Result<Vec<TokenizerId>> {
    let mut first_path: Option<PathBuf> = None;
    let mut all = Vec::<TokenizerId>::new();
    for path in prefixes.iter().map(|prefix| prefix.json()) {
        let Some(Record { tokenizer: recorded, .. }) = Record::read(&path)? else { continue };
        match (tokenizer, first_path.as_ref().zip(all.first())) {
            (Some(tokenizer), _) => tokenizer.check_record(&recorded, &path)?,
            (None, Some((other_path, other))) if !other.same_as(&recorded) => {
                return Err(refused!(
                    "{} records {recorded}, but {} {other}; prepare both alike",
                    path.display(),
                    other_path.display()
                ));
            }
            (None, _) => {}
        }
        first_path.get_or_insert(path);
        all.push(recorded);
    }
    Ok(all)
}

/// Opens a run's sources on a pool of threads.
struct Opener<'a> {
    options: &'a DataOptions,
    tokenizer: Option<&'a Tokenizer>,
    vocab_size: usize,
    /// An index with up to this many sequences is checked whole.
    whole_up_to: usize,
    descriptors: DescriptorBudget,
    pool: ThreadPool,
}

impl<'a> Opener<'a> {
    fn new(
        options: &'a DataOptions,
        tokenizer: Option<&'a Tokenizer>,
        vocab_size: usize,
        token_files: usize,
    ) -> Result<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(OPENING_THREADS).build();
        let pool = pool.map_err(|cause| Error::Failed(format!("cannot start threads to open the data: {cause}")))?;
        let whole_up_to = CHECKED_SEQUENCES / token_files.max(1);
        Ok(Self { options, tokenizer, vocab_size, whole_up_to, descriptors: DescriptorBudget::of_process(), pool })
    }

    /// Each training source, with the tokens that `data.split` holds out of it for validation.
    fn open_training(&self, entries: &[Entry]) -> Result<Vec<(TrainingSource, (Location, TokenStream))>> {
        let opened: Vec<_> = entries.iter().zip(self.open_all(entries)?).collect();
        let of_token_files = opened.iter().filter(|(entry, _)| !entry.prefixes().is_empty());
        let run_tokens = of_token_files.map(|(_, corpus)| corpus.len()).sum();
        self.in_parallel(&opened, |(entry, corpus)| {
            let [train, valid] = holdout::ranges(corpus, self.options)?;
            if train.end < 2 {
                let tokens = train.end;
                return Err(refused!("{entry}: it has {tokens} tokens to train on, and a sample needs two; add text"));
            }
            // Text is read whole at every start anyway, and its files all end up in one token file.
            let is_text = entry.is_text();
            let source = TrainingSource {
                location: entry.location.clone(),
                stream: self.stream(entry, corpus, train, "training")?,
                identity: Identity::of(corpus, (!is_text).then_some(run_tokens), self.options.packed)?,
                is_text,
            };
            Ok((source, (entry.location.clone(), self.stream(entry, corpus, valid, "validation")?)))
        })
    }

    /// The stream of a corpus's `tokens`, which serve `purpose`.
    fn stream(&self, entry: &Entry, corpus: &Arc<Corpus>, tokens: Range<u64>, purpose: &str) -> Result<TokenStream> {
        if corpus.has_conversations() {
            return conversations::pack(entry, corpus, tokens, self.options, purpose);
        }
        Ok(TokenStream::new(corpus.clone(), tokens))
    }

    fn open_all(&self, entries: &[Entry]) -> Result<Vec<Arc<Corpus>>> {
        let open = |prefix: &Prefix| {
            let file = TokenFile::open(prefix, self.whole_up_to, &self.descriptors)?;
            Record::check_files(prefix, &file).map(|()| file)
        };
        let token_files = self.in_parallel(entries, |entry| self.in_parallel(entry.prefixes(), open))?;
        entries.iter().zip(token_files).map(|(entry, files)| self.open(entry, files)).collect()
    }

    /// Maps `items` on the pool. The error is the first in order, so that every rank reports the same one.
    fn in_parallel<T: Sync, U: Send>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> Result<U> + Send + Sync,
    ) -> Result<Vec<U>> {
        self.pool.install(|| items.par_iter().map(work).collect::<Vec<_>>()).into_iter().collect()
    }

    /// Opens an entry's corpus. `token_files` holds its token files, if it has any.
    fn open(&self, entry: &Entry, token_files: Vec<TokenFile>) -> Result<Arc<Corpus>> {
        let parts = match (&entry.found, self.tokenizer) {
            (None, _) => return Ok(Arc::new(Corpus::mock(self.vocab_size, (self.options.seq_len as u64 / 2).max(2)))),
            (Some(Found::Tokens(_)), _) => token_files,
            (Some(Found::Text(files)), Some(tokenizer)) => {
                let job = text::Job {
                    files,
                    field: &self.options.field,
                    tokenizer,
                    training_vocab: Some(self.vocab_size),
                    max_conversation_len: (self.options.overlong == Overlong::Refuse).then_some(self.options.seq_len),
                };
                vec![job.tokens(self.options.keep_tokens, &self.descriptors)?]
            }
            (Some(Found::Text(_)), None) => {
                let size = self.vocab_size;
                return Err(refused!(
                    "{entry}: that is text, and the model (vocabulary {size}) comes with no tokenizer that can be read; \
                     set data.tokenizer to the model's own tokenizer.json"
                ));
            }
        };
        if parts.iter().any(|part| part.has_conversations() != parts[0].has_conversations()) {
            return Err(refused!("{entry}: it has both text and conversations; list them as two sources"));
        }
        Ok(Arc::new(Corpus::of_parts(parts, self.vocab_size)))
    }
}

#[cfg(test)]
mod tests;
