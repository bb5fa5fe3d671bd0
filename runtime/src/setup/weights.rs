//! The weights that a model starts with.

use primus_rt_collectives::Mesh;
use primus_rt_model::{Algorithm, Model, Optimizer, Pretrained, Region, Stage, State};

use super::base::open_base;
use super::origin::Origin;
use crate::checkpoint::Checkpoint;
use crate::config::Resolved;
use crate::{Error, Result};

/// The source of a model's starting weights.
pub enum Weights {
    /// New random weights.
    Random {
        /// `train.seed`.
        seed: u64,
    },
    /// The weights in a Hugging Face folder.
    Pretrained(Box<Pretrained>),
    /// The weights of another run, with any adapters merged and without its optimizer state.
    Borrowed(Box<Checkpoint>),
    /// The weights of another run, with its optimizer state.
    Continued(Box<Checkpoint>),
    /// The run's own weights, with its optimizer state.
    Resumed(Box<Checkpoint>),
}

impl Weights {
    /// The weights of `origin`, without any optimizer state.
    pub fn of(origin: Origin, model: &Model) -> Result<Self> {
        Ok(match origin {
            Origin::HuggingFace { folder, .. } => Self::Pretrained(Pretrained::open(&folder, model)?.into()),
            Origin::Ours(checkpoint) => {
                open_base(&checkpoint, model, None, Mesh::single().world())?;
                Self::Borrowed(checkpoint)
            }
        })
    }

    /// The checkpoint that the weights are read from, if they come from one.
    pub(crate) fn checkpoint(&self) -> Option<&Checkpoint> {
        match self {
            Self::Borrowed(checkpoint) | Self::Continued(checkpoint) | Self::Resumed(checkpoint) => Some(checkpoint),
            Self::Random { .. } | Self::Pretrained(_) => None,
        }
    }

    /// Sets the weights of the teacher of `stage` to these.
    pub fn load_as_teacher(&self, stage: &mut Stage) -> Result<()> {
        match self {
            &Self::Random { seed } => Ok(stage.initialize_teacher(seed)?),
            stored => stage.load_teacher(|region| stored.read(region)),
        }
    }

    /// The values of `region`, of weights that lie in files.
    pub fn read(&self, region: &Region) -> Result<Vec<f32>> {
        match self {
            Self::Resumed(checkpoint) | Self::Continued(checkpoint) | Self::Borrowed(checkpoint) => {
                checkpoint.read(State::Weights, region)
            }
            Self::Pretrained(pretrained) => Ok(pretrained.read(region)?),
            Self::Random { .. } => Err(Error::failed("internal error: random weights lie in no file")),
        }
    }

    /// Sets the weights and, where training resumes, the running statistics and the state of `optimizer`. A branch
    /// with another algorithm than its checkpoint's keeps the state of zeros.
    pub fn load(&self, stage: &mut Stage, optimizer: Option<&mut Optimizer>) -> Result<()> {
        match self {
            Self::Resumed(checkpoint) | Self::Continued(checkpoint) => {
                stage.shards.load(State::Weights, |region| checkpoint.read_unmerged(region))?;
            }
            Self::Borrowed(checkpoint) => with_new_adapters(stage, |region| checkpoint.read(State::Weights, region))?,
            Self::Pretrained(pretrained) => with_new_adapters(stage, |region| Ok(pretrained.read(region)?))?,
            &Self::Random { seed } => stage.shards.initialize(seed)?,
        }
        if let Self::Resumed(checkpoint) | Self::Continued(checkpoint) = self {
            stage.running_stats_mut().restore(&checkpoint.run().statistics)?;
            if let Some(optimizer) = optimizer.filter(|optimizer| was_trained_by(checkpoint, optimizer.algorithm())) {
                for &state in optimizer.states() {
                    optimizer.load(state, |region| checkpoint.read(state, region))?;
                }
            }
        }
        Ok(())
    }
}

/// Whether `checkpoint` holds the state of `algorithm`. A config that names no optimizer is from before Muon.
pub(crate) fn was_trained_by(checkpoint: &Checkpoint, algorithm: Algorithm) -> bool {
    Resolved::parse(&checkpoint.run().config).text("optimizer.name").unwrap_or("adamw") == algorithm.name()
}

/// Sets the model's own tensors to what `read` gives, and any adapters to their initial values.
fn with_new_adapters(stage: &mut Stage, read: impl Fn(&Region) -> Result<Vec<f32>>) -> Result<()> {
    let adapters = stage.adapters().cloned();
    stage.shards.load(State::Weights, |region| {
        adapters.as_ref().and_then(|adapters| adapters.initial_values(region)).map_or_else(|| read(region), Ok)
    })
}
