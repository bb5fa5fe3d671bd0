//! The input of the quantize kernel: a tensor, or the result of an op that a GPU then never stores in bf16.

use std::ops::Range;

use super::BLOCK;
use crate::device::cpu::scalar::exp;
use crate::device::cpu::{fill_rows, read};
use crate::ops::{CrossEntropy, MlpActivation, Norm, Permutation};
use crate::validate::Check;
use crate::{DType, Device, Error, Result, Tensor};

/// The most rows or columns, so that the padded number fits an `int`.
const LARGEST_SIDE: usize = 1 << 30;

/// A matrix, or the op that computes one. Either gives the same FP8 bytes.
#[derive(Clone)]
pub struct Source {
    pub(super) x: Tensor,
    pub(super) producer: Producer,
}

/// The op that computes a [`Source`] from its `x`.
#[derive(Clone)]
pub(super) enum Producer {
    None,
    /// The activation of x, with any weights of its rows.
    Activation(MlpActivation, Option<Tensor>),
    /// The gradient of x, from that of such an activation.
    ActivationGrad(MlpActivation, Option<Tensor>, Tensor),
    Norm(Normed),
    Softmax(Softmax),
    /// A copy of each token for each of its experts.
    Permuted(Permutation),
}

/// `(weight_offset + weight) ∘ x`, times each row's scale: an RMS [`Norm`] of one head, with no gate.
#[derive(Clone)]
pub(super) struct Normed {
    pub scales: Tensor,
    pub weight: Tensor,
    pub weight_offset: f32,
    pub width: usize,
    pub eps: f32,
}

/// The cross-entropy's gradient `factor · exp(x − lse)`, where x's first columns are the logits of these `classes`. It
/// is zero in the other columns, and at each row's target.
#[derive(Clone)]
pub(super) struct Softmax {
    /// `[tokens, 2]`: each row's lse and factor.
    pub rows: Tensor,
    pub targets: Tensor,
    pub classes: Range<usize>,
}

impl From<Tensor> for Source {
    fn from(x: Tensor) -> Self {
        Self { x, producer: Producer::None }
    }
}

impl Source {
    /// The `activation` of `z`.
    pub fn activation(activation: MlpActivation, z: Tensor) -> Self {
        Self { x: z, producer: Producer::Activation(activation, None) }
    }

    /// The gradient of `z`, from `dy`, the gradient of its `activation`.
    pub(crate) fn activation_grad(activation: MlpActivation, z: Tensor, dy: Tensor) -> Self {
        Self { x: z, producer: Producer::ActivationGrad(activation, None, dy) }
    }

    /// Multiplies each row of an activation, or of its gradient, by its entry of `weights`: dense f32 `[rows, 1]`.
    pub fn weighted(mut self, weights: Option<&Tensor>) -> Self {
        if let Producer::Activation(_, own) | Producer::ActivationGrad(_, own, _) = &mut self.producer {
            *own = weights.cloned();
        }
        self
    }

    /// The result of [`Permutation::permute`] on `x`.
    pub fn permuted(order: Permutation, x: Tensor) -> Self {
        Self { x, producer: Producer::Permuted(order) }
    }

    /// Returns `x + addend`, and the `norm` of that sum. It must be an RMS norm of one head, with no gate.
    pub fn add_norm(norm: &Norm, x: &Tensor, addend: Option<&Tensor>) -> Result<(Tensor, Self)> {
        let (sum, scales) = norm.add_and_scales(x, addend)?;
        let &Norm { weight, weight_offset, width, eps, .. } = norm;
        let producer = Producer::Norm(Normed { scales, weight: weight.clone(), weight_offset, width, eps });
        Ok((sum.clone(), Self { x: sum, producer }))
    }

    /// As [`CrossEntropy::run`], or as [`CrossEntropy::run_part`] if there is a `part`, but the logits stay and may
    /// have more padding.
    ///
    /// The logits' gradient comes in two terms. This sets `at_targets`, dense f32 `[tokens, 1]`, to each row's entry at
    /// its target, and returns the other entries.
    pub fn cross_entropy_grad(
        loss: CrossEntropy,
        logits: &Tensor,
        part: Option<(usize, &Tensor)>,
        targets: &Tensor,
        total: &Tensor,
        at_targets: &Tensor,
    ) -> Result<Self> {
        loss.gradient_scale.ok_or_else(|| Error::argument("cross_entropy", "there is no gradient"))?;
        let rows = loss.run_without_gradient(logits, part, targets, total, at_targets)?;
        let first = part.map_or(0, |(first, _)| first);
        let softmax = Softmax { rows, targets: targets.clone(), classes: first..first + loss.vocab };
        Ok(Self { x: logits.clone(), producer: Producer::Softmax(softmax) })
    }

    /// Computes the matrix by its op's own kernel. Only the CPU has one for the softmax.
    pub fn stored(&self) -> Result<Tensor> {
        match &self.producer {
            Producer::None => Ok(self.x.clone()),
            Producer::Activation(activation, weights) => activation.weighted_forward(&self.x, weights.as_ref()),
            Producer::ActivationGrad(activation, weights, dy) => {
                activation.weighted_backward(&self.x, weights.as_ref(), dy)
            }
            &Producer::Norm(Normed { ref weight, weight_offset, width, eps, .. }) => {
                Norm { weight, weight_offset, factor: 1.0, width, stored: weight.len(), eps, bias: None, gate: None }
                    .forward(&self.x)
            }
            Producer::Softmax(softmax) => softmax.of(&self.x),
            Producer::Permuted(order) => order.permute(&self.x),
        }
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        match &self.producer {
            Producer::Permuted(order) => [order.rows(), self.x.width()],
            Producer::Activation(activation, _) => [self.x.height(), self.x.width() / activation.parts()],
            _ => self.x.shape(),
        }
    }

    /// How many blocks of columns the kernel computes side by side: two for the gradient of `gate | up`.
    pub(super) fn halves(&self) -> usize {
        if let Producer::ActivationGrad(activation, ..) = self.producer { activation.parts() } else { 1 }
    }

    pub(super) fn device(&self) -> &Device {
        self.x.device()
    }

    pub(super) fn check(&self, check: &Check) -> Result<()> {
        let x = &self.x;
        check.floats("x", x, x.shape())?.that(x.width().is_multiple_of(16) && x.is_vectorized(), || {
            format!("x is {x:?}, but its rows must be padded to 16 elements and aligned to 8")
        })?;
        let fits = x.height().max(x.stride()) <= LARGEST_SIDE;
        check.that(fits, || format!("x is {x:?}, with a side above {LARGEST_SIDE}"))?;
        let (activation, weights, dy) = match &self.producer {
            Producer::Activation(activation, weights) => (activation, weights, None),
            Producer::ActivationGrad(activation, weights, dy) => (activation, weights, Some(dy)),
            Producer::Permuted(order) => {
                check.dense("the permutation", &order.tokens, DType::I32, order.tokens.shape())?;
                return check.floats("x", x, [order.token_count(), x.width()]).map(drop);
            }
            _ => return Ok(()),
        };
        let (gate, _) = activation.split(x)?;
        check.row_weights(weights.as_ref(), x.height())?;
        check.activations(&[("gate", Some(&gate)), ("dy", dy)], gate.shape()).map(drop)
    }

    /// Whether a bf16 copy could overwrite x: it has x's shape, and nothing else can read x.
    pub(super) fn is_disposable(&self) -> bool {
        let is_elementwise = matches!(self.producer, Producer::ActivationGrad(..) | Producer::Softmax(_));
        is_elementwise && self.x.dtype() == DType::Bf16 && self.x.is_sole_owner()
    }

    /// The same values, stored first if an MXFP8 block would span the gradients of `gate` and `up`.
    pub(super) fn for_blocks(&self) -> Result<Self> {
        let spans = self.halves() == 2 && !(self.x.width() / 2).is_multiple_of(BLOCK);
        Ok(if spans { self.stored()?.into() } else { self.clone() })
    }
}

impl Softmax {
    fn of(&self, logits: &Tensor) -> Result<Tensor> {
        let rows = self.rows.to_f32()?;
        let targets = self.targets.to_i32()?;
        let classes = &self.classes;
        let y = logits.empty_like()?;
        let logits = read(logits)?;
        fill_rows(
            [&y],
            #[inline(always)]
            |token, [y]| {
                let (y, padding) = y.split_at_mut(classes.len());
                let [lse, factor] = rows.as_chunks().0[token];
                y.iter_mut().zip(logits.row(token)).for_each(|(y, logit)| *y = factor * exp(logit - lse));
                padding.fill(0.0);
                if let Some(target) = usize::try_from(targets[token]).ok().filter(|target| classes.contains(target)) {
                    y[target - classes.start] = 0.0;
                }
            },
        )?;
        Ok(y)
    }
}
