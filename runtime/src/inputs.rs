//! A run's model, data and starting weights, opened and checked against each other.

use std::sync::Arc;

use primus_rt_collectives::Group;
use primus_rt_data::{Data, DataOptions, TokenizerSpec};
use primus_rt_model::{Model, ModelSpec, Pretrained, Purpose, Shards, Sizes, State};

use crate::checkpoint::{Checkpoint, STATES};
use crate::config::{BYTES_VOCAB_SIZE, Init, ModelConfig, Resolved};
use crate::origin::{Origin, is_other_model};
use crate::together::Together;
use crate::{Config, Error, Observer, Result};

pub(crate) struct Inputs {
    pub spec: ModelSpec,
    pub model: Model,
    pub data: Arc<Data>,
    /// The config's, with the model's defaults.
    pub resolved: Resolved,
    weights: Weights,
}

enum Weights {
    Random {
        seed: u64,
    },
    Pretrained(Pretrained),
    /// Those of another run, without its optimizer.
    Borrowed(Box<Checkpoint>),
    Resumed(Box<Checkpoint>),
}

impl Inputs {
    /// `resumed` is the run's own newest checkpoint, which takes the place of `model.from`.
    pub fn open(
        config: &Config,
        resumed: Option<Checkpoint>,
        world: &Group,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        world.agree(match (resumed, &config.model) {
            (Some(checkpoint), _) => Self::resume(config, checkpoint),
            (None, ModelConfig::Sizes(sizes)) => Self::of_sizes(config, sizes, config.data.clone()),
            (None, &ModelConfig::From { ref place, init }) => {
                Self::of_origin(config, Origin::open(place, init, world, observer)?, init)
            }
        })
    }

    pub fn resumed(&self) -> Option<&Checkpoint> {
        match &self.weights {
            Weights::Resumed(checkpoint) => Some(checkpoint),
            _ => None,
        }
    }

    /// Sets the starting weights and, where training resumes, the optimizer's state.
    pub fn load(&self, shards: &mut Shards, purpose: Purpose) -> Result<()> {
        let mut restore = |checkpoint: &Checkpoint, states: &[State]| {
            states.iter().try_for_each(|&state| shards.load(state, |region| checkpoint.read(state, region)))
        };
        match &self.weights {
            Weights::Resumed(checkpoint) if purpose == Purpose::Train => restore(checkpoint, &STATES),
            Weights::Resumed(checkpoint) | Weights::Borrowed(checkpoint) => restore(checkpoint, &[State::Weights]),
            Weights::Pretrained(pretrained) => Ok(shards.load(State::Weights, |region| pretrained.read(region))?),
            &Weights::Random { seed } => Ok(shards.initialize(seed)?),
        }
    }

    fn of_sizes(config: &Config, sizes: &Sizes, mut options: DataOptions) -> Result<Self> {
        options.vocab_size = sizes.vocab_size;
        let (data, mut sizes) = (config.shared_data.open(options)?, sizes.clone());
        let mut inputs = Self::with_random_weights(config, sizes.spec(data.vocab_size())?, data)?;
        inputs.resolved.set_all("model", sizes);
        if config.data.tokenizer.is_none() && inputs.spec.vocab_size() == BYTES_VOCAB_SIZE {
            inputs.resolved.set("data.tokenizer", TokenizerSpec::Bytes.to_string());
        }
        Ok(inputs)
    }

    fn of_origin(config: &Config, origin: Origin, init: Init) -> Result<Self> {
        let mut options = config.data.clone();
        options.model_folder = Some(origin.folder().to_owned());
        let mut inputs = Self::of_spec(config, origin.spec(), options)?;
        match origin {
            _ if init == Init::Random => {}
            Origin::HuggingFace { folder, .. } => {
                inputs.weights = Weights::Pretrained(Pretrained::open(&folder, &inputs.model)?);
            }
            Origin::Ours(checkpoint) => {
                inputs.data.check_tokenizer(&checkpoint.run().data)?;
                inputs.weights = Weights::Borrowed(checkpoint);
            }
        }
        Ok(inputs)
    }

    fn resume(config: &Config, checkpoint: Checkpoint) -> Result<Self> {
        let (saved, saved_config) = (checkpoint.run(), Resolved::parse(&checkpoint.run().config));
        let mut options = config.data.clone();
        options.model_folder = Some(checkpoint.folder().to_owned());
        // The checkpoint's copy stands in for a tokenizer that would need the network, or has gone with `model.from`.
        options.tokenizer.take_if(|tokenizer| {
            let is_here = matches!(tokenizer, TokenizerSpec::Path(path) if path.exists());
            let has_a_copy = matches!(tokenizer, TokenizerSpec::Path(_) | TokenizerSpec::Hub(_));
            has_a_copy && !is_here && saved_config.text("data.tokenizer") == Some(&tokenizer.to_string())
        });
        let (inputs, is_other) = match &config.model {
            ModelConfig::Sizes(sizes) => {
                let inputs = Self::of_sizes(config, sizes, options)?;
                let is_other = inputs.spec != saved.model;
                (inputs, is_other)
            }
            ModelConfig::From { place, .. } => {
                (Self::of_spec(config, &saved.model, options)?, is_other_model(place, &saved.model, &saved_config)?)
            }
        };
        inputs.data.check_tokenizer(&saved.data)?;
        if is_other {
            return Err(changed_model(&inputs.resolved, &saved_config, &checkpoint));
        }
        Ok(Self { weights: Weights::Resumed(checkpoint.into()), ..inputs })
    }

    fn of_spec(config: &Config, spec: &ModelSpec, mut options: DataOptions) -> Result<Self> {
        options.vocab_size = Some(spec.vocab_size());
        Self::with_random_weights(config, spec.clone(), config.shared_data.open(options)?)
    }

    fn with_random_weights(config: &Config, spec: ModelSpec, data: Arc<Data>) -> Result<Self> {
        let weights = Weights::Random { seed: config.data.seed };
        Ok(Self { model: Model::new(&spec)?, spec, data, resolved: config.resolved.clone(), weights })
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
