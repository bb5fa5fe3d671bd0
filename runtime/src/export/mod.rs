//! A checkpoint as a Hugging Face folder, written one tensor at a time.

mod folder;
mod settings;
mod weights;

use std::fmt;
use std::path::{Path, PathBuf};

use primus_rt_collectives::Mesh;
use primus_rt_data::Codec;
use primus_rt_model::Export;

use self::folder::Folder;
pub use self::weights::ExportType;
use crate::checkpoint::{Checkpoint, Store};
use crate::{Error, Event, Observer, Result};

const CONFIG: &str = "config.json";
/// The family of the models that no library has, and the code that goes with them.
const OWN_FAMILY: &str = "primus_rt";
const OWN_CODE: (&str, &str) = ("modeling_primus_rt.py", include_str!("modeling_primus_rt.py"));

/// What [`export`] writes. Start from [`ExportOptions::new`] and set the rest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExportOptions {
    /// A new or empty folder.
    pub out: PathBuf,
    /// The checkpoint's step; `None` for the newest that is intact.
    pub step: Option<u64>,
    /// How the trained tensors are stored.
    pub dtype: ExportType,
    /// A Hugging Face folder of the same architecture, whose names, config and untrained tensors are kept.
    pub base: Option<PathBuf>,
    /// The most bytes of tensors in one file. A larger tensor gets a file of its own.
    pub shard_bytes: u64,
}

impl ExportOptions {
    /// The required option, with the default of every other.
    pub fn new(out: PathBuf) -> Self {
        Self { out, step: None, dtype: ExportType::F32, base: None, shard_bytes: 5_000_000_000 }
    }
}

/// What [`export`] has written.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exported {
    /// The folder.
    pub out: PathBuf,
    /// The steps that the weights have been trained for.
    pub step: u64,
    /// The family whose library loads it.
    pub family: String,
}

impl fmt::Display for Exported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = if self.family == OWN_FAMILY { ", to be loaded with trust_remote_code=True" } else { "" };
        write!(f, "exported step {} to {} as {}{how}", self.step, self.out.display(), self.family)
    }
}

/// Writes the weights of `run`, a run's folder or one checkpoint, as a folder that their family's library loads.
///
/// It needs no device, and replaces no file. After an error nothing is left behind.
pub fn export(run: &Path, options: &ExportOptions, observer: &mut dyn Observer) -> Result<Exported> {
    Folder::check(&options.out)?;
    let checkpoint = &open(run, options.step, observer)?;
    let state = checkpoint.run();
    let export = &match &options.base {
        Some(base) => Export::like(&state.model, base).map_err(|cause| Error::refused(format!("--base: {cause}")))?,
        None => Export::new(&state.model, state.family.as_deref())?,
    };
    let codec = Codec::open(checkpoint.folder(), state.model.vocab_size(), Some(&state.data));
    if let (Err(cause), None) = (&codec, &options.base) {
        observer.observe(Event::Warning(&format!("the export gets no tokenizer: {cause}")));
    }

    let folder = Folder::create(&options.out)?;
    weights::write(&folder, checkpoint, export, options)?;
    settings::write(&folder, checkpoint, export, codec.ok().as_ref(), options)?;
    if export.family == OWN_FAMILY {
        folder.write(OWN_CODE.0, OWN_CODE.1.as_bytes())?;
    }
    folder.publish()?;
    Ok(Exported { out: options.out.clone(), step: state.step, family: export.family.into() })
}

fn open(run: &Path, step: Option<u64>, observer: &mut dyn Observer) -> Result<Checkpoint> {
    let (mesh, store) = (Mesh::single(), Store::of_run(run));
    let lacking = |step, steps: &[u64]| {
        Error::refused(format!("--step {step}: {} has no such checkpoint; use one of {steps:?}", run.display()))
    };
    let none = || Error::refused(format!("{} holds no checkpoint; name the output.dir of a run", run.display()));
    let checkpoint = match (step, store.steps().map_err(Error::refused)?) {
        _ if Checkpoint::is_at(run) => Checkpoint::open(run, mesh.world()).map_err(Error::refused)?,
        (_, steps) if steps.is_empty() => return Err(none()),
        (Some(step), steps) if !steps.contains(&step) => return Err(lacking(step, &steps)),
        (Some(step), _) => Checkpoint::open(&store.folder(step), mesh.world()).map_err(Error::refused)?,
        (None, _) => store.newest(mesh.world(), observer)?.ok_or_else(none)?,
    };
    match step {
        Some(step) if step != checkpoint.run().step => Err(lacking(step, &[checkpoint.run().step])),
        _ => Ok(checkpoint),
    }
}
