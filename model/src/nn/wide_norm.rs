//! RMSNorm over groups of several heads, which tensor parallelism may have put on different ranks.

use std::sync::Arc;

use primus_rt_collectives::{Axis::Tp, Reduce};
use primus_rt_kernels::ops::{self, Activation, SplitNorm};
use primus_rt_kernels::{DType, Tensor};

use super::linear::Linear;
use super::linear_input::LinearInput;
use super::norm::Norm;
use crate::autograd::{Ctx, Saved, Tape, Var};
use crate::error::Result;
use crate::params::{Declare, Dim};
use crate::spec::NormKind;

/// An RMSNorm over each of several equal groups of heads, with a weight for each channel.
///
/// This rank's channels are divided into equal *slices*, each of which lies within one group.
#[derive(Clone)]
pub(crate) struct WideNorm {
    /// The norm whose span is one slice.
    norm: Norm,
    groups: usize,
    /// The group of each slice, if some groups continue on other ranks.
    slice_groups: Option<Arc<[usize]>>,
}

impl WideNorm {
    /// Declares the norm for `heads` of `size` channels, counted before tensor parallelism.
    pub fn new(
        declare: &mut Declare,
        name: &str,
        kind: NormKind,
        [heads, size]: [usize; 2],
        groups: usize,
        eps: f64,
    ) -> Self {
        let channels = Dim::heads(heads, size).cut(declare.tp);
        let slice_groups = declare.tp.heads_read(groups);
        let slice = Dim::heads(channels.size() / size / slice_groups.len(), size);
        let slice_groups = (!groups.is_multiple_of(declare.tp.of)).then(|| slice_groups.into());
        Self { norm: Norm::new(declare, name, kind, channels, eps).with_span(slice), groups, slice_groups }
    }
}

/// A [`WideNorm`] whose groups span tensor-parallel ranks, so that its sums need an all-reduce.
struct ShardedNorm {
    norm: Norm,
    groups: usize,
    slice_groups: Arc<[usize]>,
}

impl ShardedNorm {
    /// The kernel's arguments. A head that several ranks hold counts once for each, both in the sum and in the width,
    /// which leaves the mean unchanged.
    fn op<'a>(&self, ctx: Ctx, weight: &'a Tensor) -> SplitNorm<'a> {
        let Norm { weight_offset, span, eps, .. } = self.norm;
        let width = span.size() * self.slice_groups.len() * ctx.group(Tp).size() / self.groups;
        SplitNorm { weight, weight_offset, width, stored: span.stored(), eps }
    }

    /// Replaces each slice's row of `sums` with the total of its group over all ranks.
    fn all_reduce(&self, ctx: Ctx, sums: Tensor) -> Result<Tensor> {
        let row = |tensor: &Tensor, index: usize| tensor.rows(index..index + 1);
        let totals = Tensor::zeros(sums.device(), DType::F32, self.groups, sums.width())?;
        for (slice, &group) in self.slice_groups.iter().enumerate() {
            ops::add(&row(&sums, slice)?, &row(&totals, group)?)?;
        }
        let totals = ctx.group(Tp).all_reduce(totals, Reduce::Sum)?.wait()?;
        for (slice, &group) in self.slice_groups.iter().enumerate() {
            ops::copy(&row(&totals, group)?, &row(&sums, slice)?)?;
        }
        Ok(sums)
    }
}

impl Tape<'_> {
    /// Mamba2's output norm: [`Self::wide_norm`] of `x ∘ silu(z)`, which is never stored if no group spans ranks.
    /// Only the `linear` layer may read it.
    pub fn gated_wide_norm(&mut self, x: Var, z: Var, wide: &WideNorm, linear: Linear) -> Result<LinearInput> {
        if wide.slice_groups.is_none() {
            return self.norm_for(x, Some((z, Activation::Silu)), wide.norm.with_gated_input(), Some(linear));
        }
        let gated = self.activate(Activation::Silu, z, Some(x))?;
        self.wide_norm(gated, wide).map(LinearInput::from)
    }

    /// Normalizes each group of heads of `x`.
    pub fn wide_norm(&mut self, x: Var, &WideNorm { norm, groups, ref slice_groups }: &WideNorm) -> Result<Var> {
        let Some(slice_groups) = slice_groups.clone() else { return self.norm(x, None, norm) };
        let sharded = ShardedNorm { norm, groups, slice_groups };
        let weight = self.ctx.params.weight(norm.weight)?;
        let op = sharded.op(self.ctx, &weight);
        let squares = sharded.all_reduce(self.ctx, op.squares(&x.value)?)?;
        let y = op.forward(&x.value, &squares)?;
        let (x, dx) = x.keep();
        let squares = Saved::keep(squares);
        Ok(self.record(y, move |backward, dy| {
            let ctx = backward.ctx;
            let x = x.take(ctx)?;
            let weight = ctx.params.weight(norm.weight)?;
            let op = sharded.op(ctx, &weight);
            let dots = sharded.all_reduce(ctx, op.products(&x, &dy)?)?;
            Ok(op.backward(
                &x,
                &dy,
                [&squares.take(ctx)?, &dots],
                &dx.open()?,
                &ctx.gradient_or_scratch(norm.weight)?,
            )?)
        }))
    }
}
