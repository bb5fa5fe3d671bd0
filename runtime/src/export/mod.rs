//! A checkpoint as a Hugging Face folder, written one tensor at a time.

mod base;
mod folder;
mod settings;
mod weights;

use std::fmt;
use std::path::{Path, PathBuf};

use primus_rt_collectives::Mesh;
use primus_rt_data::Codec;
use primus_rt_model::Export;

use self::base::Base;
use self::folder::Folder;
pub use self::weights::ExportType;
use crate::checkpoint::{Checkpoint, RunState, Store};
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
    /// A Hugging Face folder or hub id of the same architecture, whose names, config and untrained tensors are kept.
    pub base: Option<PathBuf>,
    /// In place of the run's `model.family`. A base has its own.
    pub family: Option<String>,
    /// The most bytes of tensors in one file. A larger tensor gets a file of its own.
    pub shard_bytes: u64,
}

impl ExportOptions {
    /// The required option, with the default of every other.
    pub fn new(out: PathBuf) -> Self {
        Self { out, step: None, dtype: ExportType::F32, base: None, family: None, shard_bytes: 5_000_000_000 }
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
        let how = match self.family.as_str() {
            OWN_FAMILY => ", to be loaded with trust_remote_code=True",
            "gated_deltanet" | "kda" => ", to be loaded after `import fla`; --family primus_rt needs only transformers",
            _ => "",
        };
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
    if let Some(name) = state.model.custom_sublayer() {
        let way_out = "use `eval` or `generate` of the program that trained it, or read the checkpoint's safetensors";
        let problem = format!("its sublayer {name:?} is a program's own, so no library could load an export");
        return Err(Error::refused(format!("{}: {problem}; {way_out}", run.display())));
    }
    let about_base = |cause: Error| Error::refused(format!("--base: {cause}"));
    if options.base.is_some() && options.family.is_some() {
        return Err(Error::refused("--family: an export with --base has the base's family; give one of the two"));
    }
    let base = options.base.as_deref().map(|base| Base::open(base, state)).transpose().map_err(about_base)?;
    let export = &match (&base, options.family.as_deref()) {
        (Some(base), _) => Export::like(&state.model, &base.folder).map_err(|cause| about_base(cause.into()))?,
        (None, None) => Export::new(&state.model, state.family.as_deref())?,
        (None, family) => Export::new(&state.model, family).map_err(|cause| Error::from(cause).about("--family"))?,
    };
    export.notes.iter().for_each(|note| observer.observe(Event::Warning(note)));
    let codec = find_tokenizer(checkpoint, base.as_ref(), observer);

    let folder = Folder::create(&options.out)?;
    weights::write(&folder, checkpoint, export, options)?;
    settings::write(&folder, checkpoint, export, codec.as_ref(), base.as_ref(), options)?;
    if export.family == OWN_FAMILY {
        folder.write(OWN_CODE.0, OWN_CODE.1.as_bytes())?;
    }
    folder.publish()?;
    Ok(Exported { out: options.out.clone(), step: state.step, family: export.family.into() })
}

/// The tokenizer that the run was trained with, from the checkpoint or else the base.
fn find_tokenizer(checkpoint: &Checkpoint, base: Option<&Base>, observer: &mut dyn Observer) -> Option<Codec> {
    let mut warn = |warning: String| observer.observe(Event::Warning(&warning));
    let run = checkpoint.run();
    if let Some(Base { folder, has_other_tokenizer: true }) = base {
        warn(format!("--base: the tokenizer of {} is not the run's, so its files are left out", folder.display()));
    }
    let codec = open_codec(checkpoint.folder(), run);
    match base {
        // Nothing speaks against the base's files, which are copied as they are.
        Some(_) if !run.data.knows_tokenizer() => codec.ok(),
        _ => codec
            .or_else(|cause| base.and_then(|base| open_codec(&base.folder, run).ok()).ok_or(cause))
            .inspect_err(|cause| warn(format!("the export gets no tokenizer: {cause}")))
            .ok(),
    }
}

fn open_codec(folder: &Path, run: &RunState) -> Result<Codec> {
    Ok(Codec::open(folder, run.model.vocab_size(), Some(&run.data))?)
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
