//! What a rank holds of a model, and what it keeps between the passes.

use std::sync::Arc;

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_kernels::ops::{Element, Quantizer, Rule, Scaling};
use primus_rt_kernels::{DType, Device};

use crate::api::bridge::{self, OpenExchange};
use crate::api::{ContextExchange, Options};
use crate::error::Result;
use crate::named::Named;
use crate::params::ParamGroups;

/// How a [`Stage`](crate::Stage) is built. The mesh says the rest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StageOptions {
    /// The type of matrices and activations.
    pub precision: DType,
    /// How the factors of matrix products are quantized, if they are.
    pub fp8: Option<Fp8Recipe>,
    /// What is not, besides gates.
    pub kept_in_bf16: KeptInBf16,
    /// Whether ranks gather quantized matrices as bytes. It changes no bit.
    pub(crate) packs_weights: bool,
    /// Whether it can train.
    pub purpose: Purpose,
    /// How much of the state is sharded.
    pub zero: Zero,
    /// What the backward computes again.
    pub recompute: Recompute,
    /// The parameters that are frozen, or have a learning rate or weight decay of their own.
    pub groups: ParamGroups,
    /// How the experts' loads are evened out.
    pub balancing: Balancing,
    /// The pipeline rank that runs each block. If it is empty, rank 0 runs them all.
    pub holders: Vec<usize>,
    /// How attention crosses the ranks of the context.
    pub exchange: Exchange,
}

impl StageOptions {
    /// One stage, under ZeRO 1 and without recompute.
    pub fn new(precision: DType, purpose: Purpose) -> Self {
        let (zero, recompute, kept_in_bf16) = (Zero::One, Recompute::None, KeptInBf16::default());
        let (balancing, holders, exchange) = Default::default();
        Self {
            precision,
            fp8: None,
            kept_in_bf16,
            packs_weights: true,
            purpose,
            zero,
            recompute,
            groups: ParamGroups::default(),
            balancing,
            holders,
            exchange,
        }
    }

    pub(crate) fn holder(&self, block: usize) -> usize {
        self.holders.get(block).copied().unwrap_or(0)
    }
}

/// The choice of a context exchange.
#[derive(Clone, Debug)]
pub struct Exchange {
    /// What makes it.
    pub code: Named<OpenExchange>,
    /// The config's `[custom]`.
    pub custom: Options,
}

impl Default for Exchange {
    fn default() -> Self {
        Self { code: bridge::ulysses_ring(), custom: bridge::no_options() }
    }
}

impl Exchange {
    /// This rank's, unless it has whole sequences. Every rank must call it.
    pub fn open(&self, mesh: &Mesh, device: &Device) -> Result<Option<Arc<dyn ContextExchange>>> {
        let open = || (self.code.value)(&bridge::mesh(mesh, device), &self.custom).map_err(bridge::cause);
        (mesh.group(Axis::Context).size() > 1).then(open).transpose()
    }
}

/// Two ways to spread tokens evenly over the experts. Zero turns each off.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Balancing {
    /// What each sequence's imbalance in each layer weighs in the loss: the coefficient over the step's sequences.
    pub sequence_weight: f64,
    /// How far a router's bias moves after each step, down for the experts above the mean and up for those below.
    pub bias_update: f64,
}

/// How products in eight bits are scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fp8Recipe {
    /// A scale for each tensor, and E5M2 for gradients. Those of activations and gradients come from earlier steps.
    Delayed,
    /// MXFP8: E4M3 throughout, with a scale for each 32 values.
    Mx,
}

impl Fp8Recipe {
    /// For a tensor whose scales come from its own values.
    pub(crate) fn quantizer(self) -> Quantizer {
        let scaling = if self == Self::Mx { Scaling::Blocks(Rule::RoundUp) } else { Scaling::Measured };
        Quantizer { element: Element::E4M3, scaling, seen: None }
    }
}

/// The parts of a model whose products are not quantized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeptInBf16 {
    /// So many layers at the start.
    pub first_layers: usize,
    /// So many at the end.
    pub last_layers: usize,
    /// The product that makes the logits.
    pub head: bool,
}

impl KeptInBf16 {
    pub(crate) fn has_layer(self, layer: usize, layers: usize) -> bool {
        layer < self.first_layers || layers - layer <= self.last_layers
    }
}

/// What a stage is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// Weights, gradients and the optimizer's state.
    Train,
    /// Weights alone.
    Evaluate,
}

/// What is sharded among the ranks that hold the same weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zero {
    /// The optimizer's state. Gradients are reduced once per step.
    One,
    /// The matrices' gradients too, which are reduced after each backward.
    Two,
    /// And the matrices, which are gathered for each pass.
    Three,
}

/// What the backward computes again instead of keeping. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recompute {
    /// Nothing.
    None,
    /// The inputs of matrix products, where a norm or an activation function makes them, and what a recurrence reads and keeps.
    Selective,
    /// Each layer, from its input.
    Full,
}
