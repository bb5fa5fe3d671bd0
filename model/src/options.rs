//! The options of a stage: precision, ZeRO level, activation checkpointing and load balancing.

use primus_rt_kernels::quantize::{Element, Quantizer, Scaling};
use primus_rt_kernels::{DType, Device};

use crate::params::ParamGroups;

/// How a [`Stage`](crate::Stage) is built. The degrees of parallelism come from its mesh.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StageOptions {
    /// The dtype of weight matrices and activations.
    pub precision: DType,
    /// The FP8 recipe of the GEMMs, if they run in FP8.
    pub fp8: Option<Fp8Recipe>,
    /// The layers that stay out of FP8. The gates of recurrent layers always do.
    pub kept_in_bf16: KeptInBf16,
    /// Lets tests turn the FP8 all-gather off, to show that it changes no bit.
    #[cfg(test)]
    pub(crate) gathers_fp8: bool,
    /// Whether the stage trains or only evaluates.
    pub purpose: Purpose,
    /// The ZeRO level.
    pub zero: Zero,
    /// The activation checkpointing policy.
    pub recompute: Recompute,
    /// The parameters that are frozen, or have a learning rate or weight decay of their own.
    pub groups: ParamGroups,
    /// Whether frozen parameters have f32 master weights too, because checkpoints hold them.
    pub(crate) saves_frozen: bool,
    /// The load balancing of MoE layers.
    pub balancing: Balancing,
    /// The pipeline rank that runs each unit: the embedding, each layer, then the LM head. If the list is empty, rank 0
    /// runs them all.
    pub holders: Vec<usize>,
}

impl StageOptions {
    /// The options of a single stage, under ZeRO 1 and without recompute.
    pub fn new(precision: DType, purpose: Purpose) -> Self {
        Self {
            precision,
            fp8: None,
            kept_in_bf16: KeptInBf16::default(),
            #[cfg(test)]
            gathers_fp8: true,
            purpose,
            zero: Zero::One,
            recompute: Recompute::None,
            groups: ParamGroups::default(),
            saves_frozen: false,
            balancing: Balancing::default(),
            holders: Vec::new(),
        }
    }

    /// The pipeline rank that runs `unit`.
    pub(crate) fn holder(&self, unit: usize) -> usize {
        self.holders.get(unit).copied().unwrap_or(0)
    }
}

/// MoE load balancing, by an auxiliary loss and by a router bias. A value of zero turns either off.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Balancing {
    /// The weight of each sequence's auxiliary loss in each layer: the coefficient divided by the step's sequences.
    pub sequence_weight: f64,
    /// How far a router's bias moves after each step: down for experts above the mean load, and up for those below.
    pub bias_update: f64,
}

/// How the operands of FP8 GEMMs are scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fp8Recipe {
    /// Delayed scaling: one scale for each tensor, which for activations and gradients comes from the amax of earlier
    /// steps. Gradients are E5M2, and all else is E4M3.
    Delayed,
    /// MXFP8: E4M3 throughout, with a scale for each 32 values.
    Mx,
}

impl Fp8Recipe {
    /// Whether Hopper's own FP8 GEMM runs on `device`. Elsewhere routed experts simulate FP8 through bf16.
    pub fn has_hopper_kernels(self, device: &Device) -> bool {
        self.quantizer().has_hopper_kernels(device)
    }

    /// The quantizer for a tensor whose scales come from its own values.
    pub(crate) fn quantizer(self) -> Quantizer {
        let scaling = if self == Self::Mx { Scaling::Mx } else { Scaling::Current };
        Quantizer { element: Element::E4M3, scaling, seen: None }
    }
}

/// The parts of a model whose GEMMs stay out of FP8.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeptInBf16 {
    /// The number of leading layers that stay out of FP8.
    pub first_layers: usize,
    /// The number of trailing layers that stay out of FP8.
    pub last_layers: usize,
    /// Whether the LM head stays out of FP8.
    pub head: bool,
}

impl KeptInBf16 {
    pub(crate) fn has_layer(self, layer: usize, layers: usize) -> bool {
        layer < self.first_layers || layers - layer <= self.last_layers
    }
}

/// Whether a stage trains, which decides what it allocates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// Weights, gradients and the optimizer's state.
    Train,
    /// Weights alone.
    Evaluate,
}

/// The ZeRO level: which state is sharded among the ranks that train the same weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zero {
    /// Shards the optimizer state. Gradients are reduced once per step.
    One,
    /// Also shards the matrices' gradients, which are reduce-scattered after each backward.
    Two,
    /// FSDP: also shards the matrices, which are all-gathered for each pass.
    Three,
}

/// Activation checkpointing: what the backward recomputes instead of saving. All policies give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recompute {
    /// Recomputes nothing.
    None,
    /// Recomputes the GEMM inputs that come from a norm or an activation function, and the recurrent layers'
    /// convolutions and chunk states.
    Selective,
    /// Recomputes each layer from its input, except attention itself, whose output is kept.
    Full,
}
