//! Text to token files, for `prepare` and for training on text alike.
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
mod parquet;
mod plain;
mod quotes;
#[cfg(test)]
mod tests;

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, sync_channel};
use std::{fs, thread};

use cutter::{Cutter, Piece};
use rayon::prelude::*;

use crate::corpus::outside_vocabulary;
use crate::error::refused;
use crate::megatron::{TokenFile, Writer};
use crate::tokenizer::Tokenizer;
use crate::{Error, Result};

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
}

/// A batch of pieces to encode, each with its file's index, and how many stored bytes had been read by its end.
#[derive(Default)]
struct Pieces {
    pieces: Vec<(usize, Piece)>,
    bytes_done: u64,
}

impl Job<'_> {
    /// Tokenizes into files that have no name, so that they go when the process does.
    fn run_to_temporary_files(&self) -> Result<TokenFile> {
        let folder = std::env::temp_dir();
        let create = || {
            tempfile::tempfile().map_err(|cause| {
                refused!("cannot keep tokenized text in {}: {cause}; set TMPDIR to a writable folder", folder.display())
            })
        };
        let bin = create()?;
        let idx = create()?;
        self.run(Writer::new(&bin, &idx, self.tokenizer.vocab_size(), &folder)?, &mut |_| ControlFlow::Continue(()))?;
        TokenFile::temporary(bin, idx, &folder)
    }

    pub fn run(&self, mut writer: Writer, report: &mut Report) -> Result<Progress> {
        let sizes = self.sizes()?;
        let mut progress = Progress { bytes_total: sizes.iter().sum(), ..Progress::default() };
        self.check_size(progress.bytes_total)?;
        let (sender, batches) = sync_channel(1);
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut send = |batch| sender.send(Ok(batch)).map_err(|_| stopped());
                if let Err(error) = self.read(&sizes, &mut send) {
                    // If nobody listens, the writer has an error of its own.
                    let _ = sender.send(Err(error));
                }
            });
            self.write(batches, &mut writer, &mut progress, report)
        })?;
        writer.finish()?;
        Ok(progress)
    }

    fn sizes(&self) -> Result<Vec<u64>> {
        let size =
            |path: &PathBuf| fs::metadata(path).map(|file| file.len()).map_err(|cause| Error::reading(path, cause));
        self.files.iter().map(size).collect()
    }

    fn read(&self, sizes: &[u64], send: &mut dyn FnMut(Pieces) -> Result<()>) -> Result<()> {
        let batch_bytes = BATCH_BYTES_PER_THREAD * rayon::current_num_threads();
        let mut batch = Pieces::default();
        let mut held = 0;
        let mut text_bytes = 0;
        let mut bytes_before = 0;
        for (number, (path, &size)) in self.files.iter().zip(sizes).enumerate() {
            let mut cutter = Cutter::new(self.tokenizer, path);
            input::read(path, self.field, &mut |chunk| {
                text_bytes += chunk.text.len() as u64;
                self.check_size(text_bytes)?;
                batch.bytes_done = bytes_before + chunk.stored_bytes_read.min(size);
                for piece in cutter.push(&chunk)? {
                    held += piece.text.len() + size_of::<Piece>();
                    batch.pieces.push((number, piece));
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
        send(Pieces { bytes_done: bytes_before, ..batch })
    }

    fn write(
        &self,
        batches: Receiver<Result<Pieces>>,
        writer: &mut Writer,
        progress: &mut Progress,
        report: &mut Report,
    ) -> Result<()> {
        let marks = self.tokenizer.document_marks()?;
        let mut tokens_by_file = vec![0; self.files.len()];
        for batch in batches {
            let Pieces { pieces, bytes_done } = batch?;
            let encode = |(file, piece): &(usize, Piece)| piece.encode(self.tokenizer, marks, &self.files[*file]);
            let encoded: Vec<_> = pieces.par_iter().map(encode).collect();
            for (ids, (file, piece)) in encoded.into_iter().zip(&pieces) {
                let ids = ids?;
                self.check_ids(&ids, *file, tokens_by_file[*file])?;
                writer.push(&ids, piece.ends_document)?;
                tokens_by_file[*file] += ids.len() as u64;
                progress.tokens += ids.len() as u64;
                progress.documents += u64::from(piece.ends_document);
            }
            progress.bytes_done = bytes_done;
            if report(progress).is_break() {
                return Err(stopped());
            }
        }
        Ok(())
    }

    /// Checks ids here, while their text file is known.
    fn check_ids(&self, ids: &[u32], file: usize, position: u64) -> Result<()> {
        let Some(vocab_size) = self.training_vocab else { return Ok(()) };
        match ids.iter().position(|&id| id as usize >= vocab_size) {
            Some(bad) => Err(outside_vocabulary(&self.files[file], position + bad as u64, ids[bad].into(), vocab_size)),
            None => Ok(()),
        }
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
