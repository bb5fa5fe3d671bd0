//! What training minimizes, and the sums in which its terms are reported.

use primus_rt_kernels::ops::CrossEntropy;
use primus_rt_kernels::{DType, Device, Tensor};

use crate::error::Result;
use crate::spec::ModelSpec;

/// The terms that training adds to the cross-entropy, or puts in its place.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Objective {
    /// The coefficient of each target's squared log-sum-exp.
    pub z_loss: f64,
    /// Learning from a teacher.
    pub distillation: Option<Distillation>,
}

/// How a model learns from a frozen teacher.
#[derive(Clone, Debug, PartialEq)]
pub struct Distillation {
    /// The teacher's architecture. The two models are compared on the ids that both have.
    pub teacher: ModelSpec,
    /// The weight of the KL divergence. The cross-entropy has the rest.
    pub weight: f64,
    /// What both models' logits are divided by.
    pub temperature: f64,
    /// Whether only the mixers that differ from the teacher's train, each on the teacher's input and output.
    pub layerwise: bool,
}

/// The terms of an [`Objective`], each summed over targets.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Losses {
    /// The cross-entropy, without its weight.
    pub cross_entropy: f64,
    /// The z-loss, with its coefficient.
    pub z_loss: f64,
    /// The KL divergence without its weight, or the layerwise distances.
    pub distillation: f64,
}

impl Losses {
    /// The number of terms.
    pub const TERMS: usize = 3;

    /// A row of zeros with one f32 for each term, in the order of the fields, for forward passes to add to.
    pub fn zeros(device: &Device) -> Result<Tensor> {
        Ok(Tensor::zeros(device, DType::F32, 1, Self::TERMS)?)
    }

    /// Adds such a row.
    pub fn add(&mut self, row: [f32; Self::TERMS]) {
        let [cross_entropy, z_loss, distillation] = row.map(f64::from);
        self.cross_entropy += cross_entropy;
        self.z_loss += z_loss;
        self.distillation += distillation;
    }
}

/// A row of [`Losses::zeros`]. It may end after the last term that is in use.
#[derive(Clone, Copy)]
pub(crate) struct LossSums<'a>(pub &'a Tensor);

impl LossSums<'_> {
    /// The sums of the terms of `op`.
    pub fn of(self, op: CrossEntropy) -> Result<Tensor> {
        Ok(self.0.columns(0..op.terms())?)
    }

    pub fn distillation(self) -> Result<Tensor> {
        Ok(self.0.columns(2..3)?)
    }
}
