//! A checkpoint as a Hugging Face folder, written one tensor at a time.

mod adapter;
mod base;
mod convert;
mod folder;
mod settings;
mod tokenizer;
mod untrained;
mod weights;

use std::fmt;
use std::path::{Path, PathBuf};

use primus_rt_collectives::Mesh;
use primus_rt_model::{Export, Model};
use primus_rt_runtime::checkpoint::{BaseSource, Checkpoint};
use primus_rt_runtime::config::Resolved;
use primus_rt_runtime::setup::open_base;
use primus_rt_runtime::{Error, Event, Observer, Result};

use self::base::Base;
pub use self::convert::{ConvertOptions, Converted, convert};
use self::folder::Folder;
use self::settings::History;
pub use self::weights::ExportType;
use self::weights::Weights;

/// The options of [`export`]. Start from [`ExportOptions::new`] and set the rest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExportOptions {
    /// A new or empty folder.
    pub out: PathBuf,
    /// The checkpoint's step; `None` for the newest that is intact.
    pub step: Option<u64>,
    /// The steps whose checkpoints to average, in place of `step`. Everything but the weights is the latest one's.
    pub average: Vec<u64>,
    /// The element type of the trained tensors.
    pub dtype: ExportType,
    /// A Hugging Face folder or hub id of the same architecture, whose names, config and untrained tensors are kept.
    /// The default is the run's own source, if that has untrained tensors.
    ///
    /// A run with frozen tensors reads them from here. If it started from another run, this may be that run's new place.
    pub base: Option<PathBuf>,
    /// The family to export as, in place of the run's `model.family`. A base has its own.
    pub family: Option<String>,
    /// The most bytes of tensors in one file. A larger tensor gets a file of its own.
    pub shard_bytes: u64,
    /// Whether to write a LoRA run's adapters alone, for PEFT. Otherwise they are merged into the weights.
    pub adapter: bool,
}

impl ExportOptions {
    /// The required option, with the default of every other.
    pub fn new(out: PathBuf) -> Self {
        Self {
            out,
            step: None,
            average: Vec::new(),
            dtype: ExportType::F32,
            base: None,
            family: None,
            shard_bytes: weights::SHARD_BYTES,
            adapter: false,
        }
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
    averaged: Vec<u64>,
    how_to_load: Option<&'static str>,
}

impl fmt::Display for Exported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = self.how_to_load.map(|how| format!(", to be loaded {how}")).unwrap_or_default();
        let what = match &self.averaged[..] {
            [] | [_] => format!("step {}", self.step),
            steps => format!("the mean of steps {steps:?}"),
        };
        write!(f, "exported {what} to {} as {}{how}", self.out.display(), self.family)
    }
}

/// Writes the weights of `run`, a run's folder or one checkpoint, as a folder that their family's library loads.
///
/// It needs no device, and replaces no file. After an error nothing is left behind.
pub fn export(run: &Path, options: &ExportOptions, observer: &mut dyn Observer) -> Result<Exported> {
    Folder::check(&options.out)?;
    let checkpoints = &open(run, options, observer)?;
    let checkpoint = &checkpoints[checkpoints.len() - 1];
    let state = checkpoint.run();
    if let Some(name) = state.model.custom_sublayer() {
        let way_out = "use `eval` or `generate` of the program that trained it, or read the checkpoint's safetensors";
        let problem = format!("its sublayer {name:?} is a program's own, so no library could load an export");
        return Err(Error::refused(format!("{}: {problem}; {way_out}", run.display())));
    }
    let moved_run = options.base.as_deref().filter(|name| base::is_run(name));
    if let Some(name) = moved_run
        && !matches!(checkpoint.base().map(|base| base.source), Some(BaseSource::Checkpoint { .. }))
    {
        let problem = format!("it is a run or a checkpoint, and {} reads no tensors from one", run.display());
        return Err(Error::refused(format!("--base {name:?}: {problem}; name a Hugging Face folder or a hub id")));
    }
    let about_base = |cause: Error| Error::refused(format!("--base: {cause}"));
    let published = options.base.as_deref().filter(|_| moved_run.is_none());
    let base = published.map(|name| Base::open(name, state).map_err(about_base)).transpose()?;
    if base.is_some() && options.family.is_some() {
        return Err(Error::refused("--family: an export with --base has the base's family; give one of the two"));
    }
    let moved_to = base.as_ref().map(|base| &*base.folder).or(moved_run);
    if moved_to.is_some() || !options.adapter {
        let model = Model::new(&state.model)?;
        checkpoints
            .iter()
            .try_for_each(|checkpoint| open_base(checkpoint, &model, moved_to, Mesh::single().world()))?;
    }
    if options.adapter {
        return export_adapter(checkpoint, options, observer);
    }
    let (base, mut export) = choose_form(checkpoint, base, options, observer)?;
    let weights = Weights { checkpoints, query_scales: export.restate_yarn(&state.model) };
    export.notes.iter().for_each(|note| observer.observe(Event::Warning(note)));
    let codec = tokenizer::find(checkpoint, base.as_ref(), observer);

    let folder = Folder::create(&options.out)?;
    weights::write(&folder, &|whole| weights.read(whole), &export, options.dtype, options.shard_bytes)?;
    let history = History {
        vocab_size: state.model.vocab_size(),
        source_config: checkpoint.source_config(),
        cursor: Some(&state.data),
    };
    settings::write(&folder, history, &export, codec.as_ref(), base.as_ref(), options.dtype)?;
    folder.publish()?;
    Ok(Exported {
        out: options.out.clone(),
        step: state.step,
        family: export.family.into(),
        averaged: options.average.clone(),
        how_to_load: export.how_to_load,
    })
}

fn export_adapter(checkpoint: &Checkpoint, options: &ExportOptions, observer: &mut dyn Observer) -> Result<Exported> {
    if !options.average.is_empty() {
        return Err(Error::refused("--average: the mean of several adapters has a higher rank; leave --adapter out"));
    }
    let (adapter, family) = adapter::describe(checkpoint, options.family.as_deref(), observer)?;
    adapter::check_reply_ends(checkpoint, observer);
    let codec = tokenizer::find(checkpoint, None, observer);
    let folder = Folder::create(&options.out)?;
    adapter::write(&folder, checkpoint, &adapter, codec.as_ref(), options.dtype)?;
    folder.publish()?;
    let step = checkpoint.run().step;
    Ok(Exported {
        out: options.out.clone(),
        step,
        family: family.into(),
        averaged: Vec::new(),
        how_to_load: Some("with PEFT, on its base"),
    })
}

/// The export's config and tensors, and the base that they are modelled on, if any. `base` is the one that was asked for.
fn choose_form(
    checkpoint: &Checkpoint,
    base: Option<Base>,
    options: &ExportOptions,
    observer: &mut dyn Observer,
) -> Result<(Option<Base>, Export)> {
    let run = checkpoint.run();
    let model = checkpoint.merged_model();
    let mut export = match (base, options.family.as_deref()) {
        (Some(base), _) => {
            let export =
                Export::like(model, &base.folder).map_err(|cause| Error::refused(format!("--base: {cause}")))?;
            return Ok((Some(base), export));
        }
        (None, None) => Export::new(model, run.family.as_deref())?,
        (None, family) => Export::new(model, family).map_err(|cause| Error::from(cause).about("--family"))?,
    };
    if let Some((source, modelled)) = untrained::keep(checkpoint, export.family, observer) {
        return Ok((Some(source), modelled));
    }
    export.cover_length(Resolved::parse(&run.config).get("data.seq_len").unwrap_or(0));
    Ok((None, export))
}

/// The checkpoints whose weights are exported, oldest first. There is at least one.
fn open(run: &Path, options: &ExportOptions, observer: &mut dyn Observer) -> Result<Vec<Checkpoint>> {
    let mesh = Mesh::single();
    let mut open = |option, step| Checkpoint::of_run(run, option, step, mesh.world(), observer);
    let mut steps = options.average.clone();
    steps.sort_unstable();
    if let Some(twice) = steps.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(Error::refused(format!("--average has step {} twice; name each step once", twice[0])));
    }
    match options.step {
        step if steps.is_empty() => Ok(vec![open("--step", step)?]),
        Some(_) => Err(Error::refused("--average names its own steps; leave --step out")),
        None => steps.into_iter().map(|step| open("--average", Some(step))).collect(),
    }
}
