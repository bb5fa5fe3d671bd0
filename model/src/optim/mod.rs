//! The optimizer: its state, and the update of each rank's shard of the weights.
//!
//! [`Optimizer`] splits the shard into parts that train alike, and allocates, saves and restores each part's state.

mod adamw;
mod clip;
mod muon;
mod part;

pub use self::adamw::AdamW;
use self::clip::Clip;
pub use self::clip::GradNorm;
pub use self::muon::Muon;
use self::muon::MuonPlan;
use self::part::Part;
use crate::error::{Error, Result};
use crate::params::{Region, State};
use crate::zero::{ShardedParams, Stored};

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
    /// Orthogonalized momentum for the projections inside the layers, and AdamW for the rest.
    Muon(Muon),
}

impl Algorithm {
    /// The algorithm's name, as in `optimizer.name`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::AdamW(_) => "adamw",
            Self::Muon(_) => "muon",
        }
    }

    /// The states that the algorithm keeps, each as one f32 for every element of the parameters that have it.
    pub fn states(&self) -> &'static [State] {
        match self {
            Self::AdamW(_) => &AdamW::STATES,
            Self::Muon(_) => &[AdamW::STATES[0], AdamW::STATES[1], Muon::STATE],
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

/// One rank's shard of the optimizer state (ZeRO 1), and the update that uses it.
pub struct Optimizer {
    options: OptimizerOptions,
    /// The parts, in the order of their buffers.
    parts: Vec<Part>,
    /// The rule for every part that is not orthogonalized.
    adamw: AdamW,
    muon: Option<MuonPlan>,
}

impl Optimizer {
    /// Allocates zeroed state for the trainable parameters of `shards`.
    pub fn new(shards: &ShardedParams, options: &OptimizerOptions) -> Result<Self> {
        let parts = Part::all(shards, options.algorithm)?;
        let (adamw, muon) = match options.algorithm {
            Algorithm::AdamW(adamw) => (adamw, None),
            Algorithm::Muon(muon) => (muon.adamw, Some(MuonPlan::new(muon, shards, &parts))),
        };
        Ok(Self { options: *options, parts, adamw, muon })
    }

    /// Clips the gradients, updates the weights and clears the gradients. It is collective, and does not wait for the
    /// device. If `grad_norm` is not finite, the weights and the optimizer state stay as they are.
    pub fn update(&mut self, shards: &mut ShardedParams, grad_norm: &GradNorm, update: Update) -> Result<()> {
        let OptimizerOptions { weight_decay, max_grad_norm, .. } = self.options;
        let clip = Clip { grad_norm, max_norm: max_grad_norm };
        if let Some(muon) = &self.muon {
            let slice = |part: &Part| part.slice(&shards.open_for_update(part.buffer)?, update, weight_decay);
            muon.update(&self.parts.iter().map(slice).collect::<Result<Vec<_>>>()?, &clip)?;
        }
        shards.update_weights(|id, shard| {
            let mut parts = self.parts.iter().filter(|part| part.buffer == id && !part.is_orthogonalized);
            parts.try_for_each(|part| self.adamw.update(&part.slice(&shard, update, weight_decay)?, &clip))
        })
    }

    /// This rank's optimizer state for one FSDP unit, as it lies on the device.
    pub fn stored(&self, unit: usize) -> Vec<(State, Stored)> {
        self.parts.iter().filter(|part| part.buffer.unit == unit).flat_map(Part::stored).collect()
    }

    /// The update rule.
    pub fn algorithm(&self) -> Algorithm {
        self.options.algorithm
    }

    /// The states that a checkpoint must hold for the optimizer to resume.
    pub fn states(&self) -> &'static [State] {
        self.options.algorithm.states()
    }

    /// Sets one of the [states](Self::states), asking `values` for each region that has it and that this rank holds.
    pub fn load<E: From<Error>>(
        &mut self,
        state: State,
        mut values: impl FnMut(&Region) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        if !self.states().contains(&state) {
            return Err(Error::Misuse(format!("the optimizer has no {state:?}")).into());
        }
        for Part { ownership, states, .. } in &self.parts {
            for (_, tensor) in states.iter().filter(|(its, tensor)| *its == state && !tensor.device().is_meta()) {
                let shard = ownership.pack(state, |_, region| values(region))?;
                tensor.write_f32(&shard).map_err(Error::from)?;
            }
        }
        Ok(())
    }
}
