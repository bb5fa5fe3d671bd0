//! The published checkpoint that an export is modelled on: where it is, and which of its files an export gets.

use std::fs;
use std::path::{Path, PathBuf};

use primus_rt_data::{CHAT_TEMPLATES, Codec, TOKENIZER_FILES, hub};
use primus_rt_runtime::checkpoint::{Checkpoint, RunState, Store};
use primus_rt_runtime::config::{Init, ModelLocation};
use primus_rt_runtime::setup::origin;
use primus_rt_runtime::{Error, OnFile, Result};

use super::folder::{CONFIG, Folder};
use super::weights;

/// The file name endings of a base's tokenizer, processors, chat templates and code.
const ENDINGS: [&str; 6] = [".json", ".jinja", ".txt", ".model", ".tiktoken", ".py"];
/// The name prefixes of a base's licence files.
const TERMS: [&str; 4] = ["LICENSE", "LICENCE", "NOTICE", "USE_POLICY"];
/// The name endings of a tokenizer's files, beside the files that training reads.
const TOKENIZER_ENDINGS: [&str; 4] = [".model", ".tiktoken", "added_tokens.json", "vocab.txt"];
/// The files that are downloaded from the hub beside the model and its tokenizer.
const HUB_FILES: [&str; 4] =
    ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json", "LICENSE"];

pub(super) struct Base {
    pub folder: PathBuf,
    /// Whether the run is known to have had other ids than the base's tokenizer gives.
    pub has_other_tokenizer: bool,
}

impl Base {
    /// Opens the base `name`, which is a folder or a hub id.
    pub fn open(name: &Path, run: &RunState) -> Result<Self> {
        let folder = match name.to_str().map(|name| ModelLocation::new(name, Path::new(""))) {
            Some(ModelLocation::Hub(id)) => {
                let folder = origin::download(&id, Init::Pretrained)?;
                hub::with_repository(&id, |repository| {
                    HUB_FILES.iter().chain(TOKENIZER_FILES).try_for_each(|file| repository.download(file).map(drop))
                })?;
                folder
            }
            _ if name.is_dir() => name.into(),
            _ => return Err(Error::refused(format!("{name:?}: {}", origin::NO_FOLDER))),
        };
        let has_other_tokenizer = run.data.knows_tokenizer() && open_codec(&folder, run).is_err();
        Ok(Self { folder, has_other_tokenizer })
    }

    pub fn copy_settings(&self, out: &Folder) -> Result<()> {
        for inner in ["", CHAT_TEMPLATES].map(Path::new).into_iter().filter(|inner| self.folder.join(inner).is_dir()) {
            let folder = &self.folder.join(inner);
            for entry in fs::read_dir(folder).reading(folder)? {
                let name = inner.join(entry.reading(folder)?.file_name());
                let path = self.folder.join(&name);
                if self.gives(&name.to_string_lossy()) && path.is_file() {
                    out.write(name, &fs::read(&path).reading(&path)?)?;
                }
            }
        }
        Ok(())
    }

    fn gives(&self, name: &str) -> bool {
        let ends_in = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
        if TOKENIZER_FILES.contains(&name) || name.starts_with(CHAT_TEMPLATES) || ends_in(&TOKENIZER_ENDINGS) {
            return !self.has_other_tokenizer;
        }
        let is_terms = TERMS.iter().any(|start| name.to_uppercase().starts_with(start));
        is_terms || (ends_in(&ENDINGS) && !name.ends_with(weights::INDEX_ENDING))
    }
}

/// Whether `folder` is a run or a checkpoint, and no Hugging Face folder.
pub(super) fn is_run(folder: &Path) -> bool {
    let has_checkpoints = Store::of_run(folder).steps().is_ok_and(|steps| !steps.is_empty());
    (has_checkpoints || Checkpoint::is_at(folder)) && !folder.join(CONFIG).exists()
}

/// The tokenizer in `folder`, if it is the one that `run` was trained with.
pub(super) fn open_codec(folder: &Path, run: &RunState) -> Result<Codec> {
    Ok(Codec::open(folder, run.model.vocab_size(), Some(&run.data))?)
}
