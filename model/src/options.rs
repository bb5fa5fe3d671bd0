//! What a rank holds of a model, and what it keeps between the passes.

use primus_rt_kernels::DType;

/// How a [`Stage`](crate::Stage) is built. The mesh says the rest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StageOptions {
    /// The type of matrices and activations.
    pub precision: DType,
    /// Whether it can train.
    pub purpose: Purpose,
    /// How much of the state is sharded.
    pub zero: Zero,
    /// What the backward computes again.
    pub recompute: Recompute,
    /// The pipeline rank that runs each block. If it is empty, rank 0 runs them all.
    pub holders: Vec<usize>,
}

impl StageOptions {
    /// One stage, under ZeRO 1 and without recompute.
    pub fn new(precision: DType, purpose: Purpose) -> Self {
        Self { precision, purpose, zero: Zero::One, recompute: Recompute::None, holders: Vec::new() }
    }

    pub(crate) fn holder(&self, block: usize) -> usize {
        self.holders.get(block).copied().unwrap_or(0)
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
    /// The inputs of matrix products, where a norm or an activation function makes them.
    Selective,
    /// Each layer, from its input.
    Full,
}
