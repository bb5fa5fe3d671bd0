//! A part of a rank's shard: consecutive elements of a flat buffer that share an update rule and its hyperparameters.

use std::ops::Range;

use primus_rt_kernels::optim::WeightCopy;
use primus_rt_kernels::{DType, Tensor};

use super::{AdamW, Algorithm, Muon, Update};
use crate::error::Result;
use crate::params::{Parameter, State, Training};
use crate::zero::{BufferId, Ownership, ShardUpdate, ShardedParams, Stored};

/// One part, with its optimizer state.
pub(super) struct Part {
    pub buffer: BufferId,
    /// Whether Muon updates the part. AdamW does otherwise.
    pub is_orthogonalized: bool,
    pub ownership: Ownership,
    /// One f32 row for each state of the part's rule.
    pub states: Vec<(State, Tensor)>,
    /// The part's range in the rank's shard of the buffer.
    in_shard: Range<usize>,
    training: Training,
}

/// The hyperparameters of one update of one part.
#[derive(Clone, Copy)]
pub(super) struct Hyper {
    pub lr: f64,
    pub weight_decay: f64,
    pub update_number: u64,
}

/// What an update reads and writes in a part. All its tensors are rows of one length.
pub(super) struct Slice {
    pub hyper: Hyper,
    pub gradient: Tensor,
    pub master: Tensor,
    /// The copy of `master` that the forward and backward read, if the update must write one.
    pub rounded: Option<WeightCopy>,
    /// The rule's states, in the order in which it names them.
    pub states: Vec<Tensor>,
}

impl Part {
    /// Allocates zeroed state for every trainable part of `shards`, in the order of the buffers and within them.
    pub fn all(shards: &ShardedParams, algorithm: Algorithm) -> Result<Vec<Self>> {
        let rule: fn(&Parameter) -> (Option<Training>, bool) = match algorithm {
            Algorithm::AdamW(_) => |parameter| (parameter.training, false),
            Algorithm::Muon(_) => |parameter| (parameter.training, parameter.is_projection),
        };
        let mut parts = Vec::new();
        for (buffer, whole) in shards.trainable_buffers() {
            for (in_shard, (training, is_orthogonalized)) in whole.runs(rule) {
                let Some(training) = training else { continue };
                let states: &[State] = if is_orthogonalized { &[Muon::STATE] } else { &AdamW::STATES };
                let zeros =
                    |&state: &State| Ok((state, Tensor::zeros(shards.device(), DType::F32, 1, in_shard.len())?));
                let states = states.iter().map(zeros).collect::<Result<_>>()?;
                let ownership = whole.within(in_shard.clone());
                parts.push(Self { buffer, is_orthogonalized, ownership, states, in_shard, training });
            }
        }
        Ok(parts)
    }

    /// The part's range in its flat buffer.
    pub fn in_buffer(&self) -> &Range<usize> {
        self.ownership.range()
    }

    /// The part's states, unless this rank owns nothing in it.
    pub fn stored(&self) -> impl Iterator<Item = (State, Stored)> {
        self.states.iter().filter_map(|(state, tensor)| Some((*state, self.ownership.stored(*state, tensor)?)))
    }

    /// The part's tensors, out of those of its `shard`. `weight_decay` applies unless the part has its own.
    pub fn slice(&self, shard: &ShardUpdate, update: Update, weight_decay: f64) -> Result<Slice> {
        let part = |tensor: &Tensor| tensor.columns(self.in_shard.clone());
        Ok(Slice {
            hyper: Hyper {
                lr: update.lr * self.training.lr_scale,
                weight_decay: self.training.weight_decay.unwrap_or(weight_decay),
                update_number: update.number,
            },
            gradient: part(&shard.gradient)?,
            master: part(&shard.master)?,
            rounded: shard.rounded.as_ref().map(|copy| copy.columns(self.in_shard.clone())).transpose()?,
            states: self.states.iter().map(|(_, tensor)| tensor.clone()).collect(),
        })
    }
}

impl Slice {
    /// A range of the slice's elements.
    pub fn within(&self, range: Range<usize>) -> Result<Self> {
        let part = |tensor: &Tensor| tensor.columns(range.clone());
        Ok(Self {
            hyper: self.hyper,
            gradient: part(&self.gradient)?,
            master: part(&self.master)?,
            rounded: self.rounded.as_ref().map(|copy| copy.columns(range.clone())).transpose()?,
            states: self.states.iter().map(part).collect::<Result<_, _>>()?,
        })
    }
}
