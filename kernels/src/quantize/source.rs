//! What is quantized: a tensor, or the result of an op that a GPU then never stores.

use std::ops::Range;

use super::BLOCK;
use crate::device::cpu::scalar::exp;
use crate::device::cpu::{fill_rows, read};
use crate::ops::{Norm, halves, swiglu, swiglu_grad};
use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// So that a padded side fits an `int`.
const MOST_SIDE: usize = 1 << 30;

/// A matrix, or the way to compute one. Either gives the same bytes.
#[derive(Clone)]
pub struct Source {
    pub(crate) x: Tensor,
    pub(crate) producer: Producer,
}

#[derive(Clone)]
pub(crate) enum Producer {
    None,
    SwiGlu,
    /// With the gradient of its result.
    SwiGluGrad(Tensor),
    Norm(Normed),
    Softmax(Softmax),
}

/// `(weight_offset + weight) ∘ x`, times each row's scale: an RMS [`Norm`] of one head, with no gate.
#[derive(Clone)]
pub(crate) struct Normed {
    pub scales: Tensor,
    pub weight: Tensor,
    pub weight_offset: f32,
    pub width: usize,
    pub eps: f32,
}

/// `scale · exp(x − log_sum)`, where x's first columns are these `classes`. It is zero in the others, and at each row's target.
#[derive(Clone)]
pub(crate) struct Softmax {
    pub log_sums: Tensor,
    pub targets: Tensor,
    pub scale: f32,
    pub classes: Range<usize>,
}

impl From<Tensor> for Source {
    fn from(x: Tensor) -> Self {
        Self { x, producer: Producer::None }
    }
}

impl Source {
    /// `silu(gate) ∘ up`, where `x` is `gate | up`.
    pub fn swiglu(x: Tensor) -> Self {
        Self { x, producer: Producer::SwiGlu }
    }

    /// The gradient of that `x`, from `dy`.
    pub fn swiglu_grad(x: Tensor, dy: Tensor) -> Self {
        Self { x, producer: Producer::SwiGluGrad(dy) }
    }

    pub(crate) fn shape(&self) -> [usize; 2] {
        if matches!(self.producer, Producer::SwiGlu) { self.half_shape() } else { self.x.shape() }
    }

    pub(crate) fn device(&self) -> &crate::Device {
        self.x.device()
    }

    pub(super) fn check(&self, check: &Check) -> Result<()> {
        let x = &self.x;
        check.floats("x", x, x.shape())?.that(x.width().is_multiple_of(16) && x.is_vectorised(), || {
            format!("x is {x:?}, but its rows must be padded to 16 elements and aligned to 8")
        })?;
        check.that(x.height().max(x.stride()) <= MOST_SIDE, || format!("x is {x:?}, with a side above {MOST_SIDE}"))?;
        let dy = match &self.producer {
            Producer::SwiGlu => None,
            Producer::SwiGluGrad(dy) => Some(dy),
            _ => return Ok(()),
        };
        check.activations(&[("gate", Some(&halves(x)?[0])), ("dy", dy)], self.half_shape()).map(drop)
    }

    /// Whether a copy in bf16 could take the place of what it is computed from, which nothing else can read.
    pub(crate) fn is_disposable(&self) -> bool {
        let is_in_step = matches!(self.producer, Producer::SwiGluGrad(_) | Producer::Softmax(_));
        is_in_step && self.x.dtype() == DType::Bf16 && self.x.is_sole_owner()
    }

    /// The same values, stored if a block of a row would span both halves of SwiGLU's gradient.
    pub(super) fn for_blocks(&self) -> Result<Self> {
        let spans = matches!(self.producer, Producer::SwiGluGrad(_)) && !self.half_shape()[1].is_multiple_of(BLOCK);
        Ok(if spans { self.stored()?.into() } else { self.clone() })
    }

    /// The values, by the producer's own op. Only the CPU has one for the softmax.
    pub(crate) fn stored(&self) -> Result<Tensor> {
        match &self.producer {
            Producer::None => Ok(self.x.clone()),
            Producer::SwiGlu => swiglu(&self.x),
            Producer::SwiGluGrad(dy) => swiglu_grad(&self.x, dy),
            &Producer::Norm(Normed { ref weight, weight_offset, width, eps, .. }) => {
                Norm { weight, weight_offset, width, stored: weight.len(), eps, bias: None, gate: None }
                    .forward(&self.x)
            }
            Producer::Softmax(softmax) => softmax.of(&self.x),
        }
    }

    fn half_shape(&self) -> [usize; 2] {
        [self.x.height(), self.x.width() / 2]
    }
}

impl Softmax {
    fn of(&self, logits: &Tensor) -> Result<Tensor> {
        let (log_sums, targets, classes) = (self.log_sums.to_f32()?, self.targets.to_i32()?, &self.classes);
        let (y, logits) = (logits.empty_like()?, read(logits)?);
        fill_rows(
            [&y],
            #[inline(always)]
            |token, [y]| {
                let (y, padding) = y.split_at_mut(classes.len());
                y.iter_mut()
                    .zip(logits.row(token))
                    .for_each(|(y, logit)| *y = self.scale * exp(logit - log_sums[token]));
                padding.fill(0.0);
                if let Some(target) = usize::try_from(targets[token]).ok().filter(|target| classes.contains(target)) {
                    y[target - classes.start] = 0.0;
                }
            },
        )?;
        Ok(y)
    }
}
