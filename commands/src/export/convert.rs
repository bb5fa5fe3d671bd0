//! `convert`: a model whose attention has become other mixers, as a Hugging Face folder.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use primus_rt_collectives::Mesh;
use primus_rt_data::Codec;
use primus_rt_model::{Conversion, Export, MixerKind, MixerStart, Model, Region};
use primus_rt_runtime::config::{Init, ModelLocation, mixer_sizes};
use primus_rt_runtime::setup::Weights;
use primus_rt_runtime::setup::origin::{GENERATION, Origin};
use primus_rt_runtime::{Error, Event, Observer, Result};

use super::folder::Folder;
use super::settings::History;
use super::weights::{ExportType, SHARD_BYTES};
use super::{settings, weights};

/// The family that transformers loads with no other library, whatever the mixers. Exports of the model keep it.
const FAMILY: &str = "primus_rt";

/// The options of [`convert`]. Start from [`ConvertOptions::new`] and set the rest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// The mixers' names, which are repeated over the source's attention layers. `attention` keeps a layer.
    pub pattern: Vec<String>,
    /// A new or empty folder.
    pub out: PathBuf,
    /// The new mixers' size keys, each as `KEY=VALUE`.
    pub sizes: Vec<String>,
    /// Whether the new mixers start at random, and not from the attention's projections.
    pub random_mixers: bool,
}

impl ConvertOptions {
    /// The required options, with the default of every other.
    pub fn new(pattern: Vec<String>, out: PathBuf) -> Self {
        Self { pattern, out, sizes: Vec::new(), random_mixers: false }
    }
}

/// The result of [`convert`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Converted {
    /// The folder.
    pub out: PathBuf,
    /// The number of attention layers that have become other mixers.
    pub layers: usize,
    /// The number of the new model's parameters, tied ones counted once.
    pub parameters: u64,
}

impl fmt::Display for Converted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { out, layers, parameters } = self;
        write!(f, "converted {layers} attention layers: {} has {parameters} parameters", out.display())
    }
}

/// Writes `source`, which is anything that `model.from` takes, with other mixers in place of its attention.
///
/// It needs no device, holds one layer at a time, and replaces no file. After an error nothing is left behind.
pub fn convert(source: &str, options: &ConvertOptions, observer: &mut dyn Observer) -> Result<Converted> {
    Folder::check(&options.out)?;
    let pattern = options.pattern.iter().map(|name| mixer_kind(name)).collect::<Result<Vec<_>>>()?;
    let sizes = mixer_sizes(&options.sizes)?;
    let place = ModelLocation::new(source, Path::new(""));
    let origin = Origin::open(&place, Init::Pretrained, Mesh::single().world(), observer)?;
    let start = if options.random_mixers { MixerStart::Random } else { MixerStart::Attention };
    let conversion = Conversion::new(origin.spec(), &pattern, &sizes, start)?;
    let spec = conversion.spec().clone();
    let export = Export::new(&spec, Some(FAMILY))?;
    let mut warn = |warning: String| observer.observe(Event::Warning(&warning));
    if !origin.spec().untrained().is_empty() {
        warn(format!("only the language model is converted, without {}", origin.spec().untrained().join(", ")));
    }
    let codec = Codec::open(origin.folder(), spec.vocab_size(), origin.cursor());
    let codec = codec.inspect_err(|cause| warn(format!("the folder gets no tokenizer: {cause}"))).ok();
    let generation = fs::read(origin.folder().join(GENERATION));
    let cursor = origin.cursor().cloned();
    let history =
        History { vocab_size: spec.vocab_size(), source_config: origin.source_config(), cursor: cursor.as_ref() };
    let source_model = Model::new(origin.spec())?;
    let source_weights = Weights::of(origin, &source_model)?;

    let layers = conversion.changed();
    let conversion = RefCell::new(conversion);
    let read = |whole: &Region| conversion.borrow_mut().read(whole, |whole| source_weights.read(whole));
    let folder = Folder::create(&options.out)?;
    weights::write(&folder, &read, &export, ExportType::F32, SHARD_BYTES)?;
    generation.iter().try_for_each(|contents| folder.write(GENERATION, contents))?;
    settings::write(&folder, history, &export, codec.as_ref(), None, ExportType::F32)?;
    folder.publish()?;
    Ok(Converted { out: options.out.clone(), layers, parameters: Model::new(&spec)?.parameter_count() })
}

fn mixer_kind(name: &str) -> Result<MixerKind> {
    serde_json::from_value(name.trim().to_lowercase().into())
        .map_err(|_| Error::refused(format!("--pattern has {name:?}: use gdn, kda, mamba2, mla or attention")))
}
