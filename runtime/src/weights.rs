//! The weights that a model starts with.

use primus_rt_model::{Model, Pretrained, Purpose, ShardedParams, State};

use crate::Result;
use crate::checkpoint::{Checkpoint, STATES};
use crate::origin::Origin;

pub(crate) enum Weights {
    Random {
        seed: u64,
    },
    Pretrained(Pretrained),
    /// Those of another run, without its optimizer.
    Borrowed(Box<Checkpoint>),
    /// Those of another run, with its optimizer.
    Continued(Box<Checkpoint>),
    Resumed(Box<Checkpoint>),
}

impl Weights {
    pub fn of(origin: Origin, model: &Model) -> Result<Self> {
        Ok(match origin {
            Origin::HuggingFace { folder, .. } => Self::Pretrained(Pretrained::open(&folder, model)?),
            Origin::Ours(checkpoint) => Self::Borrowed(checkpoint),
        })
    }

    /// The checkpoint that the weights are read from, if they come from one.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        match self {
            Self::Borrowed(checkpoint) | Self::Continued(checkpoint) | Self::Resumed(checkpoint) => Some(checkpoint),
            Self::Random { .. } | Self::Pretrained(_) => None,
        }
    }

    /// Sets the weights and, where training resumes, the optimizer's state.
    pub fn load(&self, shards: &mut ShardedParams, purpose: Purpose) -> Result<()> {
        if let Self::Resumed(checkpoint) | Self::Continued(checkpoint) = self {
            shards.restore_statistics(&checkpoint.run().statistics)?;
        }
        let mut restore = |checkpoint: &Checkpoint, states: &[State]| {
            states.iter().try_for_each(|&state| shards.load(state, |region| checkpoint.read(state, region)))
        };
        match self {
            Self::Resumed(checkpoint) | Self::Continued(checkpoint) if purpose == Purpose::Train => {
                restore(checkpoint, &STATES)
            }
            Self::Resumed(checkpoint) | Self::Continued(checkpoint) | Self::Borrowed(checkpoint) => {
                restore(checkpoint, &[State::Weights])
            }
            Self::Pretrained(pretrained) => Ok(shards.load(State::Weights, |region| pretrained.read(region))?),
            &Self::Random { seed } => Ok(shards.initialize(seed)?),
        }
    }
}
