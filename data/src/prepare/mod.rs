//! Text to Megatron token files.

use std::collections::HashSet;
use std::fs;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use crate::error::refused;
use crate::megatron::Prefix;
use crate::record::Record;
use crate::tokenizer::Tokenizer;
use crate::{Error, Progress, Result, Special, TokenizerSpec, discovery, files, text};

/// What [`prepare`] reads and writes. Start from [`PrepareOptions::new`] and set the rest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PrepareOptions {
    /// Files, folders and globs, in the order of the output. A data set's folder gives its train split.
    pub inputs: Vec<PathBuf>,
    /// The prefix of the files to write: `.bin`, `.idx` and `.json`, and `.targets` for conversations.
    pub out: PathBuf,
    /// The tokenizer.
    pub tokenizer: TokenizerSpec,
    /// The token before each document.
    pub bos: Special,
    /// The token after each document.
    pub eos: Special,
    /// The column that holds the documents of a table.
    pub field: String,
    /// A Jinja file that replaces the tokenizer's chat template.
    pub chat_template: Option<PathBuf>,
}

impl PrepareOptions {
    /// The required options, with the default of every other.
    pub fn new(inputs: Vec<PathBuf>, out: PathBuf, tokenizer: TokenizerSpec) -> Self {
        Self {
            inputs,
            out,
            tokenizer,
            bos: Special::Default,
            eos: Special::Default,
            field: "text".into(),
            chat_template: None,
        }
    }
}

/// Tokenizes the inputs on every core and returns the totals. The outputs appear only when they are whole, and
/// never replace a file.
///
/// `report` is called on this thread after every few megabytes. If it breaks, as on Ctrl-C, the work ends with an
/// error. No error leaves a file behind.
pub fn prepare(options: &PrepareOptions, mut report: impl FnMut(&Progress) -> ControlFlow<()>) -> Result<Progress> {
    let out = output_prefix(&options.out)?;
    let inputs = options.inputs.iter().map(|input| discovery::find_text(input)).collect::<Result<Vec<_>>>()?.concat();
    let mut seen = HashSet::new();
    if let Some(path) = inputs.iter().find(|path| files::identity(path).is_some_and(|file| !seen.insert(file))) {
        tracing::warn!("{} is among the inputs more than once, and is written each time", path.display());
    }
    let tokenizer = Tokenizer::load(&options.tokenizer, &options.bos, &options.eos)?;
    let tokenizer = tokenizer.with_chat_template(options.chat_template.as_deref())?;
    let job = text::Job {
        files: &inputs,
        field: &options.field,
        tokenizer: &tokenizer,
        training_vocab: None,
        max_conversation_len: None,
    };

    let folder = files::folder_of(&options.out);
    let new_folders: Vec<&Path> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    let result = write_outputs(&job, &out, &mut report);
    if result.is_err() {
        new_folders.iter().for_each(|folder| drop(fs::remove_dir(folder)));
    }
    result
}

fn output_prefix(out: &Path) -> Result<Prefix> {
    if out.file_name().is_none() || out.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(refused!(
            "--out {0}: that is a folder; add a name, as in {1}",
            out.display(),
            out.join("tokens").display()
        ));
    }
    let prefix = Prefix::new(out);
    match [prefix.bin(), prefix.idx(), prefix.json(), prefix.targets()]
        .iter()
        .find(|path| path.symlink_metadata().is_ok())
    {
        Some(path) => Err(refused!("{} already exists; remove it, or choose another --out", path.display())),
        None => Ok(prefix),
    }
}

fn write_outputs(job: &text::Job, out: &Prefix, report: &mut text::Report) -> Result<Progress> {
    let mut json = files::draft(&out.json())?;
    let (totals, conversations, mut drafts) = job.run_to_drafts(out, report)?;
    let record = Record::new(job.tokenizer.id(), &totals, conversations);
    let written = writeln!(json, "{:#}", serde_json::json!(record)).and_then(|()| json.as_file().sync_all());
    written.map_err(|cause| Error::writing(&out.json(), cause))?;
    drafts.insert(0, (json, out.json()));

    let mut published = Vec::new();
    for (draft, path) in drafts {
        if let Err(failure) = draft.persist_noclobber(&path) {
            published.iter().for_each(|path| drop(fs::remove_file(path)));
            return Err(Error::writing(&path, failure.error));
        }
        published.push(path);
    }
    Ok(totals)
}

#[cfg(test)]
mod tests;
