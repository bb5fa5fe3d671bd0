//! A checkpoint as a Hugging Face folder, written one tensor at a time.

mod base;
mod folder;
mod settings;
mod tokenizer;
mod untrained;
mod weights;

use std::fmt;
use std::path::{Path, PathBuf};

use primus_rt_collectives::Mesh;
use primus_rt_model::Export;
use primus_rt_runtime::checkpoint::{Checkpoint, Store};
use primus_rt_runtime::config::Resolved;
use primus_rt_runtime::{Error, Event, Observer, Result};

use self::base::Base;
use self::folder::Folder;
pub use self::weights::ExportType;

/// The options of [`export`]. Start from [`ExportOptions::new`] and set the rest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExportOptions {
    /// A new or empty folder.
    pub out: PathBuf,
    /// The checkpoint's step; `None` for the newest that is intact.
    pub step: Option<u64>,
    /// The element type of the trained tensors.
    pub dtype: ExportType,
    /// A Hugging Face folder or hub id of the same architecture, whose names, config and untrained tensors are kept.
    /// The default is the run's own source, if that has untrained tensors.
    pub base: Option<PathBuf>,
    /// The family to export as, in place of the run's `model.family`. A base has its own.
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

/// The result of [`export`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exported {
    /// The folder.
    pub out: PathBuf,
    /// The number of steps that the weights have been trained for.
    pub step: u64,
    /// The family whose library loads the export.
    pub family: String,
    how_to_load: Option<&'static str>,
}

impl fmt::Display for Exported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = self.how_to_load.map(|how| format!(", to be loaded {how}")).unwrap_or_default();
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
    let (base, export) = choose_form(checkpoint, options, observer)?;
    export.notes.iter().for_each(|note| observer.observe(Event::Warning(note)));
    let codec = tokenizer::find(checkpoint, base.as_ref(), observer);

    let folder = Folder::create(&options.out)?;
    weights::write(&folder, checkpoint, &export, options.dtype, options.shard_bytes)?;
    settings::write(&folder, checkpoint, &export, codec.as_ref(), base.as_ref(), options.dtype)?;
    if let Some((name, code)) = export.code {
        folder.write(name, code.as_bytes())?;
    }
    folder.publish()?;
    Ok(Exported {
        out: options.out.clone(),
        step: state.step,
        family: export.family.into(),
        how_to_load: export.how_to_load,
    })
}

/// The export's config and tensors, and the base that they are modelled on, if any.
fn choose_form(
    checkpoint: &Checkpoint,
    options: &ExportOptions,
    observer: &mut dyn Observer,
) -> Result<(Option<Base>, Export)> {
    let run = checkpoint.run();
    let mut export = match (options.base.as_deref(), options.family.as_deref()) {
        (Some(_), Some(_)) => {
            return Err(Error::refused("--family: an export with --base has the base's family; give one of the two"));
        }
        (Some(name), None) => {
            let about_base = |cause: Error| Error::refused(format!("--base: {cause}"));
            let base = Base::open(name, run).map_err(about_base)?;
            let export = Export::like(&run.model, &base.folder).map_err(|cause| about_base(cause.into()))?;
            return Ok((Some(base), export));
        }
        (None, None) => Export::new(&run.model, run.family.as_deref())?,
        (None, family) => Export::new(&run.model, family).map_err(|cause| Error::from(cause).about("--family"))?,
    };
    if let Some((source, modelled)) = untrained::keep(checkpoint, export.family, observer) {
        return Ok((Some(source), modelled));
    }
    export.cover_length(Resolved::parse(&run.config).get("data.seq_len").unwrap_or(0));
    Ok((None, export))
}

fn open(run: &Path, step: Option<u64>, observer: &mut dyn Observer) -> Result<Checkpoint> {
    let mesh = Mesh::single();
    let store = Store::of_run(run);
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
