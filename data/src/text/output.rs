//! Tokenizes batches of documents on every core, and writes them in order.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rayon::prelude::*;

use super::Job;
use super::chunk::Place;
use super::cutter::Piece;
use crate::chat::{Chat, Example};
use crate::corpus::outside_vocabulary;
use crate::megatron::Writer;
use crate::record::{Conversations, Longest};
use crate::{Overlong, Progress, Result};

/// What one thread tokenizes at a time.
pub(super) enum Task {
    Text(Piece),
    /// The columns of a row, as one JSON object.
    Conversation(String, Place),
}

/// Writes a job's tokens, and counts them.
pub(super) struct Output<'a> {
    job: &'a Job<'a>,
    writer: Writer<'a>,
    chat: Chat<'a>,
    marks: [Option<u32>; 2],
    tokens_by_file: Vec<u64>,
    pub progress: Progress,
    longest: Option<Longest>,
}

impl<'a> Output<'a> {
    pub fn new(job: &'a Job<'a>, writer: Writer<'a>, bytes_total: u64) -> Result<Self> {
        Ok(Self {
            job,
            writer,
            chat: Chat::new(job.tokenizer),
            marks: job.tokenizer.document_marks()?,
            tokens_by_file: vec![0; job.files.len()],
            progress: Progress { bytes_total, ..Progress::default() },
            longest: None,
        })
    }

    /// Adds the tokens of `tasks`, each of which comes with its file's index.
    pub fn write(&mut self, tasks: &[(usize, Task)]) -> Result<()> {
        // Only the first error is reported, and a template that never ends takes a while to fail on each row.
        let first_failure = AtomicUsize::new(usize::MAX);
        let encode = |(index, (file, task)): (usize, &(usize, Task))| {
            let encoded = (index < first_failure.load(Relaxed)).then(|| self.encode(*file, task))?;
            Some(encoded.inspect_err(|_| _ = first_failure.fetch_min(index, Relaxed)))
        };
        let encoded: Vec<_> = tasks.par_iter().enumerate().filter_map(encode).collect();
        for (example, (file, task)) in encoded.into_iter().zip(tasks) {
            let Example { ids, is_target } = example?;
            self.check_ids(&ids, *file)?;
            let tokens = ids.len() as u64;
            let ends_document = match task {
                Task::Text(piece) => piece.ends_document,
                Task::Conversation(_, place) => {
                    if self.longest.as_ref().is_none_or(|longest| longest.tokens < tokens) {
                        self.longest = Some(Longest { tokens, place: place.name(&self.job.files[*file]) });
                    }
                    true
                }
            };
            self.writer.push(&ids, ends_document)?;
            self.writer.push_targets(&is_target)?;
            self.tokens_by_file[*file] += tokens;
            self.progress.tokens += tokens;
            self.progress.targets += is_target.iter().filter(|&&is_target| is_target).count() as u64;
            self.progress.documents += u64::from(ends_document);
        }
        Ok(())
    }

    /// Completes the files. Returns the totals and, if the documents were conversations, what is recorded of those.
    pub fn finish(self) -> Result<(Progress, Option<Conversations>)> {
        self.writer.finish()?;
        let chat_template = self.job.tokenizer.chat_template(false).filter(|_| self.chat.has_rendered());
        let targets = self.progress.targets;
        Ok((self.progress, self.longest.map(|longest| Conversations { targets, longest, chat_template })))
    }

    /// The ids of a task. Text has no mask of targets.
    fn encode(&self, file: usize, task: &Task) -> Result<Example> {
        let path = &self.job.files[file];
        match task {
            Task::Text(piece) => {
                Ok(Example { ids: piece.encode(self.job.tokenizer, self.marks, path)?, is_target: Vec::new() })
            }
            Task::Conversation(json, place) => {
                let example = self.chat.encode(json).map_err(|problem| place.fault(path, problem))?;
                match self.job.max_conversation_len.filter(|&most| example.ids.len() > most) {
                    Some(seq_len) => Err(place.fault(path, Overlong::refusal(example.ids.len() as u64, seq_len))),
                    None => Ok(example),
                }
            }
        }
    }

    /// Checks ids here, while their text file is known.
    fn check_ids(&self, ids: &[u32], file: usize) -> Result<()> {
        let Some(vocab_size) = self.job.training_vocab else { return Ok(()) };
        let Some(bad) = ids.iter().position(|&id| id as usize >= vocab_size) else { return Ok(()) };
        let position = self.tokens_by_file[file] + bad as u64;
        Err(outside_vocabulary(&self.job.files[file], position, ids[bad].into(), vocab_size))
    }
}
