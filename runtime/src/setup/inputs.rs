//! A run's model, data and starting weights, opened and checked against each other.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use primus_rt_collectives::Group;
use primus_rt_data::{CHAT_TEMPLATE, Cursor, Data, DataOptions, StartingWeights, TokenizerSpec};
use primus_rt_model::{Export, Model, ModelSpec, ParamGroups, Sizes, read_notes};

use super::base::is_checked_as_base;
use super::groups::param_groups;
use super::origin::{Origin, has_other_weights, is_other_model};
use super::tuning;
use super::weights::Weights;
use crate::checkpoint::{Checkpoint, SOURCE_CONFIG};
use crate::config::{BYTES_VOCAB_SIZE, Init, ModelConfig, Resolved};
use crate::consensus::Consensus;
use crate::error::OnFile;
use crate::{Config, Error, Event, Observer, Result};

/// The model, data and weights that a run starts from.
pub struct Inputs {
    /// The model's architecture.
    pub spec: ModelSpec,
    /// The model that `spec` describes, without any tensors.
    pub model: Model,
    /// The model's tensors, as its family's files name and shape them.
    pub(crate) export: Export,
    /// The tensors that train differently from the rest.
    pub(crate) groups: ParamGroups,
    /// The training and validation data.
    pub data: Arc<Data>,
    /// The config's resolved keys, with the model's defaults filled in.
    pub(crate) resolved: Resolved,
    /// Where the starting weights come from.
    pub weights: Weights,
    /// The weights of the teacher, in a run that distills.
    pub teacher: Option<Weights>,
    /// The `config.json` that the model first came from.
    pub(super) source_config: Option<Vec<u8>>,
}

/// The files that a checkpoint keeps beside its tensors, so that it stands alone.
pub(crate) struct Attachments {
    data: Arc<Data>,
    source_config: Option<Vec<u8>>,
}

impl Attachments {
    pub fn write(&self, folder: &Path) -> Result<()> {
        self.data.save_tokenizer(folder)?;
        let path = &folder.join(SOURCE_CONFIG);
        self.source_config.iter().try_for_each(|contents| fs::write(path, contents).writing(path))
    }
}

impl Inputs {
    /// Opens the inputs on every rank. `resumed` is the run's own newest checkpoint, which replaces `model.from`.
    pub fn open(
        config: &Config,
        resumed: Option<Checkpoint>,
        world: &Group,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let inputs = world.agree(match (resumed, &config.model) {
            (Some(checkpoint), _) => Self::resume(config, checkpoint),
            (None, ModelConfig::Sizes(sizes)) => Self::of_sizes(config, sizes, config.data.clone()),
            (None, &ModelConfig::From { ref place, init }) => {
                let origin = Origin::open(place, init, world, observer).map_err(|error| error.about("model.from"))?;
                Self::of_origin(config, origin, init, observer)
            }
        })?;
        if let Some(checkpoint) = inputs.carried_on() {
            tuning::carry_on(config, checkpoint, &inputs.model, &inputs.groups, world)?;
        }
        Ok(inputs)
    }

    pub(crate) fn resumed(&self) -> Option<&Checkpoint> {
        match &self.weights {
            Weights::Resumed(checkpoint) => Some(checkpoint),
            _ => None,
        }
    }

    /// The checkpoint whose step, optimizer state and data position the run takes over: its own, or the one that it
    /// branches from.
    pub(crate) fn carried_on(&self) -> Option<&Checkpoint> {
        match &self.weights {
            Weights::Resumed(checkpoint) | Weights::Continued(checkpoint) => Some(checkpoint),
            _ => None,
        }
    }

    pub(crate) fn attachments(&self) -> Attachments {
        Attachments { data: self.data.clone(), source_config: self.source_config.clone() }
    }

    fn of_sizes(config: &Config, sizes: &Sizes, mut options: DataOptions) -> Result<Self> {
        options.vocab_size = sizes.vocab_size;
        let data = config.shared_data.open(options)?;
        let mut sizes = sizes.clone();
        let mut inputs = Self::with_random_weights(config, sizes.spec(data.vocab_size())?, data)?;
        inputs.resolved.set_all("model", sizes);
        if config.data.tokenizer.is_none() && inputs.spec.vocab_size() == BYTES_VOCAB_SIZE {
            inputs.resolved.set("data.tokenizer", TokenizerSpec::Bytes.to_string());
        }
        Ok(inputs)
    }

    fn of_origin(config: &Config, origin: Origin, init: Init, observer: &mut dyn Observer) -> Result<Self> {
        let mut options = config.data.clone();
        options.model_folder = Some(origin.folder().to_owned());
        let recorded = origin.cursor().and_then(Cursor::tokenizer).cloned();
        options.weights = match init {
            Init::Continue => StartingWeights::Resumed(recorded),
            Init::Pretrained if !options.replace_tokenizer => StartingWeights::Pretrained(recorded),
            Init::Pretrained | Init::Random => StartingWeights::Random,
        };
        let spec = match &origin {
            // A branch keeps the adapters apart from the weights.
            Origin::Ours(checkpoint) if init == Init::Continue => &checkpoint.run().model,
            _ => origin.spec(),
        };
        let mut inputs = Self::of_spec(config, spec, options)?;
        if init == Init::Random {
            inputs.spec = inputs.spec.with_usual_balancing();
        }
        if let Origin::HuggingFace { folder, .. } = &origin {
            read_notes(folder)?.iter().for_each(|note| observer.observe(Event::Note(note)));
        }
        inputs.source_config = read(origin.source_config())?;
        if init != Init::Random {
            inputs.weights = match origin {
                Origin::Ours(checkpoint) if init == Init::Continue => {
                    inputs.data.check_tokenizer(&checkpoint.run().data)?;
                    Weights::Continued(checkpoint)
                }
                origin => Weights::of(origin, &inputs.model)?,
            };
        }
        Ok(inputs)
    }

    fn resume(config: &Config, checkpoint: Checkpoint) -> Result<Self> {
        let saved = checkpoint.run();
        let saved_config = Resolved::parse(&saved.config);
        check_same_branch(config, &saved_config)?;
        let mut options = config.data.clone();
        options.model_folder = Some(checkpoint.folder().to_owned());
        options.weights = StartingWeights::Resumed(saved.data.tokenizer().cloned());
        // The checkpoint's copy stands in for a tokenizer that would need the network, or has gone with `model.from`.
        options.tokenizer.take_if(|tokenizer| {
            let is_here = matches!(tokenizer, TokenizerSpec::Path(path) if path.exists());
            let has_a_copy = matches!(tokenizer, TokenizerSpec::Path(_) | TokenizerSpec::Hub(_));
            has_a_copy && !is_here && saved_config.text("data.tokenizer") == Some(&tokenizer.to_string())
        });
        if let Some(template) = options.chat_template.as_mut().filter(|path| !path.exists()) {
            *template =
                Some(checkpoint.folder().join(CHAT_TEMPLATE)).filter(|copy| copy.exists()).unwrap_or(template.clone());
        }
        // A base has a checksum, so it does not matter what now lies at the earlier `model.from`.
        let names_base = tuning::named_base(config).is_some_and(|folder| is_checked_as_base(&checkpoint, folder));
        let (mut inputs, is_other) = match &config.model {
            ModelConfig::Sizes(sizes) => {
                let inputs = Self::of_sizes(config, sizes, options)?;
                let is_other = !inputs.spec.same_function(&saved.model);
                (inputs, is_other)
            }
            ModelConfig::From { place, init } => (
                Self::of_spec(config, &saved.model, options)?,
                is_other_model(config, place, &checkpoint, &saved_config)?
                    || (!names_base && has_other_weights(place, *init, &saved_config)),
            ),
        };
        inputs.data.check_tokenizer(&saved.data)?;
        if is_other {
            return Err(changed_model(&inputs.resolved, &saved_config, &checkpoint));
        }
        inputs.spec.keep_balancing_of(&saved.model);
        let source_config = read(checkpoint.source_config())?;
        Ok(Self { weights: Weights::Resumed(checkpoint.into()), source_config, ..inputs })
    }

    fn of_spec(config: &Config, spec: &ModelSpec, mut options: DataOptions) -> Result<Self> {
        options.vocab_size = Some(spec.vocab_size());
        Self::with_random_weights(config, spec.clone(), config.shared_data.open(options)?)
    }

    fn with_random_weights(config: &Config, spec: ModelSpec, data: Arc<Data>) -> Result<Self> {
        let spec = adapt_spec(config, spec)?;
        let model = Model::new(&spec)?;
        let mut export = Export::new(&spec, config.family.as_deref())?;
        let weights = Weights::Random { seed: config.data.seed };
        Ok(Self {
            groups: param_groups(config, &model, &mut export)?,
            model,
            export,
            spec,
            data,
            resolved: config.resolved.clone(),
            weights,
            teacher: None,
            source_config: None,
        })
    }
}

/// Applies the config's overrides to `spec`, and refuses a model that cannot take the config's sequence length.
pub fn adapt_spec(config: &Config, spec: ModelSpec) -> Result<ModelSpec> {
    let spec = spec.with_overrides(&config.overrides)?.bind(&config.registry.sublayers);
    let seq_len = config.data.seq_len;
    if let Some(problem) = spec.length_refusal(seq_len) {
        return Err(Error::refused(format!("data.seq_len = {seq_len}: {problem}")));
    }
    Ok(spec)
}

fn read(path: Option<PathBuf>) -> Result<Option<Vec<u8>>> {
    path.map(|path| fs::read(&path).reading(&path)).transpose()
}

/// Refuses a config that branches from another checkpoint than the saved run did, which resuming would ignore. That
/// checkpoint's folder may have moved, so only its name counts.
fn check_same_branch(config: &Config, saved: &Resolved) -> Result<()> {
    let branch_point = |resolved: &Resolved| {
        let from = resolved.text("model.from").filter(|_| resolved.text("model.init") == Some("continue"));
        from.map(|from| Path::new(from).file_name().unwrap_or_default().to_owned())
    };
    match branch_point(&config.resolved) {
        Some(name) if Some(&name) != branch_point(saved).as_ref() => Err(Error::refused(format!(
            "model.init = \"continue\": output.dir = {:?} holds a run that did not branch from {name:?}, and would \
             resume that; give the branch an output.dir of its own",
            config.output_dir()
        ))),
        _ => Ok(()),
    }
}

fn changed_model(now: &Resolved, saved: &Resolved, checkpoint: &Checkpoint) -> Error {
    let mut changes = now.changes_since(saved);
    changes.retain(|change| change.starts_with("model."));
    if changes.is_empty() {
        changes.push(format!("the contents of model.from = {:?} have changed", now.text("model.from").unwrap_or("")));
    }
    Error::refused(format!(
        "the model is not that of {}: {}; change it back, use another output.dir, or start again with --fresh",
        checkpoint.folder().display(),
        changes.join(", ")
    ))
}
