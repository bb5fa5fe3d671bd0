//! A run's data, opened and checked.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::file_checksums::StartLimits;
use crate::sampling::{Training, Validation};
use crate::sources::Sources;
use crate::tokenizer::{Tokenizer, TokenizerId};
use crate::{
    Batch, Cursor, DataOptions, Epochs, Error, FileChecksums, FileHasher, Location, Prefetcher, Result, ValidationBatch,
};

/// The training and validation data of a run. Clones share it, so the ranks of one process open it once.
///
/// `rows`, wherever it appears, is the part of `0..global_batch` that this rank reads.
#[derive(Clone)]
pub struct Data {
    pub(crate) training: Arc<Training>,
    validation: Arc<Validation>,
    tokenizer: Option<Arc<Tokenizer>>,
    tokenizer_id: Option<TokenizerId>,
    vocab_size: usize,
}

impl Data {
    /// Checks the options, loads the tokenizer, opens token files and tokenizes text.
    pub fn open(options: &DataOptions) -> Result<Self> {
        options.check()?;
        let tokenizer = options.load_tokenizer()?;
        let model_folder = options.model_folder.as_deref();
        if let Some(tokenizer) = &tokenizer {
            options.weights.check_tokenizer(tokenizer, model_folder, options.vocab_size)?;
        }
        let Sources { train, valid, tokenizer_id, tokenizer, vocab_size } = Sources::open(options, tokenizer)?;
        if let (None, Some(recorded)) = (&tokenizer, &tokenizer_id) {
            options.weights.check_token_files(recorded, model_folder, options.vocab_size)?;
        }
        Ok(Self {
            training: Arc::new(Training::new(train, options)),
            validation: Arc::new(Validation::new(valid, options)),
            tokenizer: tokenizer.map(Arc::new),
            tokenizer_id,
            vocab_size,
        })
    }

    /// The model's vocabulary if the options gave one, else the tokenizer's. Every id read is below it.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The number of tokens in one epoch of all training sources; `None` with mock data, which is endless.
    pub fn train_tokens(&self) -> Option<u64> {
        self.training.tokens()
    }

    /// The epochs that each training source will have had, `steps` after `cursor`. Mock data has no entry.
    pub fn epochs(&self, cursor: &Cursor, steps: u64) -> Vec<Epochs> {
        self.training.epochs(cursor, steps)
    }

    /// How many steps after `cursor` complete this many `epochs` of the training data: negative if it is past them, and
    /// `None` with mock data. An epoch has as many samples as the sources whose weight is not zero.
    pub fn steps_to_epochs(&self, cursor: &Cursor, epochs: f64) -> Option<i128> {
        self.training.steps_to_epochs(cursor, epochs)
    }

    /// Refuses a token file that differs from its `saved` checksum, and starts to hash the tokens that have none yet.
    /// One rank of a job calls it.
    pub fn hash_files(&self, saved: &FileChecksums) -> Result<FileHasher> {
        FileHasher::start(self.training.sources(), self.training.is_packed(), saved, StartLimits::DEFAULT)
    }

    /// The cursor of a new run.
    pub fn start(&self) -> Cursor {
        self.training.start(self.tokenizer_id.clone())
    }

    /// Carries a checkpoint's cursor over to this data. A changed tokenizer, seed or source is refused;
    /// a new mix or `seq_len` applies, and is logged.
    pub fn resume(&self, saved: &Cursor) -> Result<Cursor> {
        self.training.resume(self.start(), saved)
    }

    /// Like [`resume`](Self::resume), for a new run that branches from the checkpoint: its seed and sources may differ.
    pub fn branch(&self, saved: &Cursor) -> Result<Cursor> {
        self.training.branch(self.start(), saved)
    }

    /// The BOS and EOS tokens around each document, if there is a tokenizer and it knows them.
    pub fn marks(&self) -> Option<[Option<&str>; 2]> {
        let tokenizer = self.tokenizer.as_ref().filter(|tokenizer| tokenizer.document_marks().is_ok())?;
        Some(tokenizer.id().mark_tokens())
    }

    /// Refuses a checkpoint whose weights were trained on another tokenizer's ids. All else may differ.
    pub fn check_tokenizer(&self, saved: &Cursor) -> Result<()> {
        self.start().check_tokenizer(saved, TokenizerId::same_ids_as)
    }

    /// Refuses a teacher that has learned another tokenizer's ids, as far as both are known. It lies in `folder` and
    /// has `vocab_size` ids. `trained` is its data position, if it is a checkpoint.
    pub fn check_teacher(&self, folder: &Path, vocab_size: usize, trained: Option<&Cursor>) -> Result<()> {
        let Some(id) = &self.tokenizer_id else { return Ok(()) };
        id.check_teacher(
            self.tokenizer.as_deref(),
            folder,
            trained.and_then(Cursor::tokenizer),
            [vocab_size, self.vocab_size],
        )
    }

    /// Starts a thread that reads the training batches from `cursor` on, each with the cursor after it.
    /// The batches never end, but for an error. `cursor` comes from [`start`](Self::start) or [`resume`](Self::resume).
    pub fn train_batches(&self, cursor: &Cursor, rows: Range<usize>) -> Result<Prefetcher<(Batch, Cursor)>> {
        let training = self.training.clone();
        let mut cursor = self.resume(cursor)?;
        Prefetcher::spawn(std::iter::repeat_with(move || {
            let batch = training.next_batch(&mut cursor, rows.clone())?;
            Ok((batch, cursor.clone()))
        }))
    }

    /// How many global batches cover the validation data once; 0 if there is none.
    pub fn valid_batch_count(&self) -> u64 {
        self.validation.batch_count()
    }

    /// The sources of the validation data, in the order of [`ValidationBatch::source`].
    pub fn valid_sources(&self) -> impl Iterator<Item = &Location> {
        self.validation.locations()
    }

    /// Starts a thread that reads the validation data once, or as many of its samples as fill `most_batches` global
    /// batches. Every rank gets the same number of whole batches: each source's end is padded with targets that do not
    /// count.
    pub fn valid_batches(&self, rows: Range<usize>, most_batches: u64) -> Result<Prefetcher<ValidationBatch>> {
        Prefetcher::spawn(self.validation.clone().batches(rows, most_batches))
    }

    /// Writes the tokenizer's files, if it has any, into an existing folder. As [`DataOptions::model_folder`],
    /// that folder gives the same tokenizer, so a checkpoint that holds them needs no `model.from`.
    pub fn save_tokenizer(&self, folder: &Path) -> Result<()> {
        self.tokenizer.iter().flat_map(|tokenizer| tokenizer.files()).try_for_each(|(name, contents)| {
            let path = folder.join(name);
            let made = std::fs::create_dir_all(crate::files::folder_of(&path));
            made.and_then(|()| std::fs::write(&path, contents)).map_err(|cause| Error::writing(&path, cause))
        })
    }
}
