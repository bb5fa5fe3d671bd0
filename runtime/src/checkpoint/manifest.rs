//! `manifest.json`, as `docs/checkpoints.md` specifies it.
//!
//! Every later release must read what this one writes: never rename or remove a field, and give a new one a default.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::{Component, Path};

use primus_rt_data::{CHAT_TEMPLATES, Cursor, FileChecksums};
use primus_rt_model::{Adapters, ModelSpec, Region, State, Statistics};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::base::Base;
use super::boxes::StoredTensor;
use super::file::{Checksum, OpenFile, StoredFile};
use crate::config::{ConfigSource, LrSchedule};
use crate::error::OnFile;
use crate::{Error, Result, files};

pub(super) const FILE: &str = "manifest.json";
pub(super) const FORMAT: &str = "primus-rt checkpoint";
/// The version that is written. Version 1 differs only in the model's spec, which migrates as it is read.
pub(super) const VERSION: u64 = 2;
const MAX_BYTES: u64 = 2 << 30;

/// The outer object of the file. It is the same in every version, so that damage is never mistaken for a newer format.
#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: &'a str,
    /// The checksum of the text of `contents`.
    checksum: Checksum,
    #[serde(borrow)]
    contents: &'a RawValue,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub version: u64,
    pub run: RunState,
    pub files: Vec<StoredFile>,
    /// The tensors, by their [`tensor_name`].
    pub tensors: BTreeMap<String, StoredTensor>,
}

/// All that a run needs in order to resume, besides its tensors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunState {
    /// The number of steps taken.
    pub step: u64,
    /// The number of steps that changed the weights, which the optimizer's bias correction counts.
    pub(crate) updates: u64,
    /// How many of the latest steps in a row were skipped, since their gradient was not finite.
    #[serde(default)]
    pub(crate) skipped_in_a_row: u64,
    pub(crate) tokens: u64,
    /// The model's architecture.
    pub model: ModelSpec,
    /// `model.family`, if it was set.
    #[serde(default)]
    pub family: Option<String>,
    /// The position in the training data. It also identifies the sources, the seed and the tokenizer.
    pub data: Cursor,
    /// Checksums of every token in the token files, as far as they have been read for that.
    #[serde(default, skip_serializing_if = "FileChecksums::is_empty")]
    pub(crate) token_files: FileChecksums,
    /// The last job's config file, and the keys that the first job's command line set. Release 0.1.0 recorded neither.
    #[serde(default)]
    pub(crate) config_source: ConfigSource,
    pub(crate) learning_rate: LrSchedule,
    /// The tokens in one of that schedule's steps, if it follows tokens. It stays when the batch changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) schedule_step_tokens: Option<NonZeroU64>,
    /// The resolved config as TOML, to tell the user what has changed since.
    pub config: String,
    #[serde(default, skip_serializing_if = "Statistics::is_empty")]
    pub(crate) statistics: Statistics,
    /// Where the frozen tensors are, if the run has any. The checkpoint does not hold them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Base>,
    /// The run's LoRA adapters, whose factors are among the tensors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapters: Option<Adapters>,
    /// The checksum of the teacher's weights, in a run that distills.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) teacher: Option<Checksum>,
}

pub(super) fn tensor_name(state: State, region: &Region) -> Result<String> {
    let kind = match state {
        State::Weights => "weights",
        State::Optimizer(name) => name,
        _ => return Err(Error::failed(format!("internal error: checkpoints have no name for {state:?}"))),
    };
    Ok(format!("{kind}/{}", region.name))
}

impl Manifest {
    /// Reads the manifest in `folder`. Damage is a failure, and any other error, such as a newer format, a refusal.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = &folder.join(FILE);
        let file = OpenFile::at(path.clone())?;
        let bytes = file.bytes()?;
        if bytes > MAX_BYTES {
            return Err(too_large()).reading(path);
        }
        let mut text = vec![0; bytes as usize];
        file.read(0, &mut text)?;
        Self::parse(&text, path)
    }

    pub fn parse(text: &[u8], path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }

        let Envelope { format, checksum, contents } = serde_json::from_slice(text).reading(path)?;
        if format != FORMAT || checksum != Checksum::of(contents.get().as_bytes()) {
            return Err("it does not match its checksum").reading(path);
        }
        let unknown = |what| Error::refused(format!("{}: {what}; use the release that wrote it", path.display()));
        let Versioned { version } = serde_json::from_str(contents.get()).reading(path)?;
        if !(1..=VERSION).contains(&version) {
            return Err(unknown(format!("it has format version {version}, and this release reads 1 to {VERSION}")));
        }
        let mut manifest: Self = serde_json::from_str(contents.get()).map_err(|cause| unknown(cause.to_string()))?;
        manifest.index().reading(path)?;
        Ok(manifest)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let path = &folder.join(FILE);
        let contents = &serde_json::value::to_raw_value(self).writing(path)?;
        let envelope = Envelope { format: FORMAT, checksum: Checksum::of(contents.get().as_bytes()), contents };
        let text = serde_json::to_vec(&envelope).writing(path)?;
        if text.len() as u64 > MAX_BYTES {
            return Err(Error::failed(format!("cannot write {}: {}; use fewer ranks", path.display(), too_large())));
        }
        files::replace(path, &text)
    }

    /// Checks that no file name leads out of the folder and no box is out of range, and sorts the boxes for lookup.
    pub fn index(&mut self) -> Result<(), String> {
        for file in &self.files {
            let name = Path::new(&file.name);
            let parts: Vec<_> = name.strip_prefix(CHAT_TEMPLATES).unwrap_or(name).components().collect();
            if !matches!(parts[..], [Component::Normal(_)]) {
                return Err(format!("{:?} is not a file of the checkpoint", file.name));
            }
        }
        if [self.run.step, self.run.updates].iter().any(|&count| i64::try_from(count).is_err()) {
            return Err("its step is out of range".into());
        }
        if self.run.adapters.as_ref().is_some_and(|adapters| adapters.rank == 0) {
            return Err("its adapters have no rank".into());
        }
        self.tensors.iter_mut().try_for_each(|(name, tensor)| {
            tensor.index(&self.files).ok_or_else(|| format!("the boxes of {name} do not make up the tensor"))
        })
    }
}

fn too_large() -> String {
    format!("it is larger than {} GiB", MAX_BYTES >> 30)
}
