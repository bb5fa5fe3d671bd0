//! The optimizer: its state, and the update of each rank's shard of the weights.
//!
//! [`Optimizer`] allocates, saves and restores whatever states its [`Algorithm`] names. An elementwise algorithm is one
//! file, such as `adamw.rs`, and one variant of that enum.

mod adamw;
mod clip;

use std::collections::BTreeMap;
use std::ops::Range;

use primus_rt_kernels::{DType, Tensor};

pub use self::adamw::AdamW;
use self::clip::Clip;
pub use self::clip::GradNorm;
use crate::error::{Error, Result};
use crate::params::{Region, State, Training};
use crate::zero::{BufferId, Ownership, ShardUpdate, ShardedParams, Stored};

/// The settings of an [`Optimizer`] that stay the same in every step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OptimizerOptions {
    /// The update rule.
    pub algorithm: Algorithm,
    /// The decoupled weight decay of matrices and filters, unless their parameter group has its own.
    pub weight_decay: f64,
    /// The global norm that gradients are clipped to. Zero turns clipping off.
    pub max_grad_norm: f64,
}

/// An update rule, with its own hyperparameters.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Algorithm {
    /// Adam with decoupled weight decay.
    AdamW(AdamW),
}

impl Algorithm {
    /// The states that the algorithm keeps: one f32 each, for each element of a trainable parameter.
    pub fn states(&self) -> &'static [State] {
        match self {
            Self::AdamW(_) => &AdamW::STATES,
        }
    }

    fn update(&self, slice: &Slice, hyper: Hyper, clip: &Clip) -> Result<()> {
        match self {
            Self::AdamW(adamw) => adamw.update(slice, hyper, clip),
        }
    }
}

/// The settings that change with each update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Update {
    /// The learning rate, before a parameter group's scale.
    pub lr: f64,
    /// The number of this update, from 1. Skipped steps do not count.
    pub number: u64,
}

/// The hyperparameters of one update of one parameter group.
#[derive(Clone, Copy)]
struct Hyper {
    lr: f64,
    weight_decay: f64,
    update_number: u64,
}

/// Consecutive elements of a shard that share their hyperparameters. All its tensors are rows of one length.
struct Slice {
    gradient: Tensor,
    master: Tensor,
    /// The bf16 copy of `master` that the forward and backward read, if there is one.
    rounded: Option<Tensor>,
    /// The algorithm's states, in the order in which it names them.
    states: Vec<Tensor>,
}

/// One rank's shard of the optimizer state (ZeRO 1), and the update that uses it.
pub struct Optimizer {
    options: OptimizerOptions,
    buffers: BTreeMap<BufferId, BufferState>,
}

/// The optimizer state for this rank's shard of one trainable flat buffer.
struct BufferState {
    ownership: Ownership,
    states: Vec<(State, Tensor)>,
}

impl Optimizer {
    /// Allocates zeroed state for the trainable parameters of `shards`.
    pub fn new(shards: &ShardedParams, options: &OptimizerOptions) -> Result<Self> {
        let mut buffers = BTreeMap::new();
        for (id, ownership) in shards.trainable_buffers() {
            let zeros = |&state: &State| Ok((state, Tensor::zeros(shards.device(), DType::F32, 1, ownership.len())?));
            let states = options.algorithm.states().iter().map(zeros).collect::<Result<_>>()?;
            buffers.insert(id, BufferState { ownership: ownership.clone(), states });
        }
        Ok(Self { options: *options, buffers })
    }

    /// Clips the gradients, updates the weights and clears the gradients. It is collective, and does not wait for the
    /// device. If `grad_norm` is not finite, the weights and the optimizer state stay as they are.
    pub fn update(&mut self, shards: &mut ShardedParams, grad_norm: &GradNorm, update: Update) -> Result<()> {
        let clip = Clip { grad_norm, max_norm: self.options.max_grad_norm };
        shards.update_weights(|id, shard| {
            let buffer =
                self.buffers.get(&id).ok_or_else(|| Error::Misuse(format!("{id:?} has no optimizer state")))?;
            for (range, training) in buffer.ownership.runs(|parameter| parameter.training) {
                let Some(training) = training else { continue };
                let slice = buffer.slice(&shard, range)?;
                self.options.algorithm.update(&slice, self.hyper(training, update), &clip)?;
            }
            Ok(())
        })
    }

    /// This rank's optimizer state for one FSDP unit, as it lies on the device.
    pub fn stored(&self, unit: usize) -> Vec<(State, Stored)> {
        let buffers = self.buffers.iter().filter(|(id, _)| id.unit == unit).map(|(_, buffer)| buffer);
        buffers.flat_map(BufferState::stored).collect()
    }

    /// The states that a checkpoint must hold for the optimizer to resume.
    pub fn states(&self) -> &'static [State] {
        self.options.algorithm.states()
    }

    /// Sets one of the [states](Self::states), asking `values` for each trainable region that this rank holds.
    pub fn load<E: From<Error>>(
        &mut self,
        state: State,
        mut values: impl FnMut(&Region) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        if !self.states().contains(&state) {
            return Err(Error::Misuse(format!("the optimizer has no {state:?}")).into());
        }
        for BufferState { ownership, states } in self.buffers.values() {
            for (_, tensor) in states.iter().filter(|(its, tensor)| *its == state && !tensor.device().is_meta()) {
                let shard = ownership.pack(state, |_, region| values(region))?;
                tensor.write_f32(&shard).map_err(Error::from)?;
            }
        }
        Ok(())
    }

    fn hyper(&self, training: Training, update: Update) -> Hyper {
        Hyper {
            lr: update.lr * training.lr_scale,
            weight_decay: training.weight_decay.unwrap_or(self.options.weight_decay),
            update_number: update.number,
        }
    }
}

impl BufferState {
    fn slice(&self, shard: &ShardUpdate, range: Range<usize>) -> Result<Slice> {
        let part = |tensor: &Tensor| tensor.columns(range.clone());
        Ok(Slice {
            gradient: part(shard.gradient)?,
            master: part(shard.master)?,
            rounded: shard.rounded.map(part).transpose()?,
            states: self.states.iter().map(|(_, tensor)| part(tensor)).collect::<Result<_, _>>()?,
        })
    }

    fn stored(&self) -> impl Iterator<Item = (State, Stored)> {
        self.states.iter().filter_map(|(state, tensor)| Some((*state, self.ownership.stored(*state, tensor)?)))
    }
}
