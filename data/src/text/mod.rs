//! Text and conversations to token files, for `prepare` and for training on text alike.
//!
//! One thread reads documents and cuts them into pieces, all cores encode a batch of pieces at a time, and the
//! caller's thread writes them in order.

mod cache;
mod chunk;
mod csv;
mod cutter;
mod decoded;
mod input;
mod json;
mod output;
mod parquet;
mod parquet_rows;
mod plain;
mod quotes;
#[cfg(test)]
mod tests;

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::mpsc::sync_channel;
use std::{fs, thread};

use cutter::Cutter;
use output::{Output, Task};
use tempfile::NamedTempFile;

use crate::error::refused;
use crate::megatron::{Prefix, TokenFile, Writer};
use crate::record::Conversations;
use crate::tokenizer::Tokenizer;
use crate::{Error, Result, files};

/// How much text one source may have without `prepare`: every process tokenizes it at every start.
const MAX_TRAINING_BYTES: u64 = 1 << 30;
const BATCH_BYTES_PER_THREAD: usize = 1 << 20;

/// How far [`prepare`](crate::prepare) has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The number of bytes of the input files, as stored, that are done.
    pub bytes_done: u64,
    /// The number of bytes in all input files, as stored.
    pub bytes_total: u64,
    /// The number of documents written.
    pub documents: u64,
    /// The number of tokens written.
    pub tokens: u64,
    /// The number of those tokens that are targets of a conversation.
    pub targets: u64,
}

/// A callback that is told the progress, and breaks to stop the work.
pub(crate) type Report<'a> = dyn FnMut(&Progress) -> ControlFlow<()> + 'a;

/// The text files to tokenize, and how.
pub(crate) struct Job<'a> {
    pub files: &'a [PathBuf],
    pub field: &'a str,
    pub tokenizer: &'a Tokenizer,
    /// The model's vocabulary, if the text is trained on directly.
    pub training_vocab: Option<usize>,
    /// The most tokens that a conversation may have, if a longer one is to be refused.
    pub max_conversation_len: Option<usize>,
}

/// A batch of tasks, each with its file's index, and how many stored bytes had been read by its end.
#[derive(Default)]
struct Tasks {
    tasks: Vec<(usize, Task)>,
    bytes_done: u64,
}

/// Finished files, each with the path that it is to be renamed to.
type Drafts = Vec<(NamedTempFile, PathBuf)>;

impl Job<'_> {
    /// Tokenizes into files that have no name, so that they go when the process does.
    fn run_to_temporary_files(&self) -> Result<TokenFile> {
        let folder = std::env::temp_dir();
        let create = || {
            tempfile::tempfile().map_err(|cause| {
                refused!("cannot keep tokenized text in {}: {cause}; set TMPDIR to a writable folder", folder.display())
            })
        };
        let files = [create()?, create()?, create()?];
        let writer = Writer::new(files.each_ref(), self.tokenizer.vocab_size(), &folder)?;
        self.run(writer, &mut |_| ControlFlow::Continue(()))?;
        TokenFile::temporary(files, &folder)
    }

    /// Tokenizes into hidden files beside `prefix`, and syncs them. The index is the last of them: until it has its
    /// name, no reader takes the files for a corpus.
    pub fn run_to_drafts(
        &self,
        prefix: &Prefix,
        report: &mut Report,
    ) -> Result<(Progress, Option<Conversations>, Drafts)> {
        let path = prefix.bin();
        let bin = files::draft(&path)?;
        let idx = files::draft(&prefix.idx())?;
        let targets = files::draft(&prefix.targets())?;
        let writer =
            Writer::new([&bin, &idx, &targets].map(|draft| draft.as_file()), self.tokenizer.vocab_size(), &path)?;
        let (totals, conversations) = self.run(writer, report)?;
        let targets = conversations.is_some().then(|| (targets, prefix.targets()));
        let drafts: Drafts = targets.into_iter().chain([(bin, path), (idx, prefix.idx())]).collect();
        for (draft, path) in &drafts {
            draft.as_file().sync_all().map_err(|cause| Error::writing(path, cause))?;
        }
        Ok((totals, conversations, drafts))
    }

    fn run(&self, writer: Writer, report: &mut Report) -> Result<(Progress, Option<Conversations>)> {
        let sizes = self.sizes()?;
        let bytes_total = sizes.iter().sum();
        self.check_size(bytes_total)?;
        let mut output = Output::new(self, writer, bytes_total)?;
        let (sender, batches) = sync_channel(1);
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut send = |batch| sender.send(Ok(batch)).map_err(|_| stopped());
                if let Err(error) = self.read(&sizes, &mut send) {
                    // If nobody listens, the writer has an error of its own.
                    let _ = sender.send(Err(error));
                }
            });
            batches.into_iter().try_for_each(|batch| {
                let Tasks { tasks, bytes_done } = batch?;
                output.write(&tasks)?;
                output.progress.bytes_done = bytes_done;
                if report(&output.progress).is_break() { Err(stopped()) } else { Ok(()) }
            })
        })?;
        output.finish()
    }

    fn sizes(&self) -> Result<Vec<u64>> {
        let size =
            |path: &PathBuf| fs::metadata(path).map(|file| file.len()).map_err(|cause| Error::reading(path, cause));
        self.files.iter().map(size).collect()
    }

    fn read(&self, sizes: &[u64], send: &mut dyn FnMut(Tasks) -> Result<()>) -> Result<()> {
        let batch_bytes = BATCH_BYTES_PER_THREAD * rayon::current_num_threads();
        let mut batch = Tasks::default();
        let mut held = 0;
        let mut text_bytes = 0;
        let mut bytes_before = 0;
        let mut has_conversations = None;
        let mut has_hidden_conversations = false;
        for (number, (path, &size)) in self.files.iter().zip(sizes).enumerate() {
            let mut cutter = Cutter::new(self.tokenizer, path);
            input::read(path, self.field, &mut |chunk| {
                text_bytes += chunk.text.len() as u64;
                self.check_size(text_bytes)?;
                batch.bytes_done = bytes_before + chunk.stored_bytes_read.min(size);
                if *has_conversations.get_or_insert(chunk.is_conversation) != chunk.is_conversation {
                    let kinds = if chunk.is_conversation {
                        "a conversation follows text"
                    } else {
                        "text follows conversations"
                    };
                    let way_out = "keep them in files of their own, and list those as two sources in data.train";
                    return Err(chunk.place.fault(path, format!("{kinds} in one source; {way_out}")));
                }
                if chunk.hides_conversation && !std::mem::replace(&mut has_hidden_conversations, true) {
                    tracing::info!(
                        "{} has both text in {:?} and a conversation, and only the text of such rows is read; for the \
                         conversations, set data.field (--field) to \"messages\"",
                        chunk.place.name(path),
                        self.field
                    );
                }
                if chunk.is_conversation {
                    held += chunk.text.len() + size_of::<Task>();
                    batch.tasks.push((number, Task::Conversation(chunk.text.into(), chunk.place)));
                } else {
                    for piece in cutter.push(&chunk)? {
                        held += piece.text.len() + size_of::<Task>();
                        batch.tasks.push((number, Task::Text(piece)));
                    }
                }
                if held < batch_bytes {
                    return Ok(());
                }
                held = 0;
                send(std::mem::take(&mut batch))
            })?;
            bytes_before += size;
        }
        if text_bytes == 0 {
            return Err(refused!("{}: there is no text in it; check the path and data.field (--field)", self.name()));
        }
        send(Tasks { bytes_done: bytes_before, ..batch })
    }

    fn check_size(&self, bytes: u64) -> Result<()> {
        if self.training_vocab.is_none() || bytes <= MAX_TRAINING_BYTES {
            return Ok(());
        }
        Err(refused!(
            "{}: over {} GiB is too much text to tokenize at every start; run `primus-rt prepare` on it once, and \
             train on the prefix that it writes",
            self.name(),
            MAX_TRAINING_BYTES >> 30
        ))
    }

    fn name(&self) -> String {
        let first = self.files.first().map(|path| path.display().to_string()).unwrap_or_default();
        if self.files.len() > 1 { format!("{first} and {} more", self.files.len() - 1) } else { first }
    }
}

fn stopped() -> Error {
    Error::Failed("stopped before the end, so nothing was written".into())
}
