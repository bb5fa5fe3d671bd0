//! RMS norms that span several heads, which tensor parallelism may have put on different ranks.

use std::sync::Arc;

use primus_rt_collectives::{Axis::Tp, Reduce};
use primus_rt_kernels::ops::{self, SplitNorm};
use primus_rt_kernels::{DType, Tensor};

use super::Norm;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::params::{Declare, Dim};
use crate::spec::NormKind;
use crate::zero::ShardedParams;

/// A norm over each of some equal groups of heads, with a weight per channel.
#[derive(Clone)]
pub(crate) struct WideNorm {
    /// Over one stretch: as much of a group as this rank's heads allow.
    norm: Norm,
    groups: usize,
    /// The group of each stretch, if groups go on on other ranks.
    split: Option<Arc<[usize]>>,
}

impl WideNorm {
    /// `heads` of `size` channels are those of the whole model.
    pub fn new(
        declare: &mut Declare,
        name: &str,
        kind: NormKind,
        [heads, size]: [usize; 2],
        groups: usize,
        eps: f64,
    ) -> Self {
        let (channels, stretches) = (Dim::heads(heads, size).cut(declare.tp), declare.tp.reads(groups));
        let stretch = Dim::heads(channels.size() / size / stretches.len(), size);
        let split = (!groups.is_multiple_of(declare.tp.of)).then(|| stretches.into());
        Self { norm: Norm::new(declare, name, kind, channels, eps).in_stretches(stretch), groups, split }
    }
}

/// What the stretches of all tensor-parallel ranks do together.
struct Split {
    norm: Norm,
    groups: usize,
    stretches: Arc<[usize]>,
}

impl Split {
    /// Heads that several ranks hold count once for each, in the sums and in the width, which leaves the mean as it is.
    fn op<'a>(&self, weight: &'a Tensor, shards: &ShardedParams) -> SplitNorm<'a> {
        let Norm { weight_offset, span, eps, .. } = self.norm;
        let width = span.size() * self.stretches.len() * shards.group(Tp).size() / self.groups;
        SplitNorm { weight, weight_offset, width, stored: span.stored(), eps }
    }

    /// Replaces each stretch's row of `sums` with that of its whole group.
    fn complete(&self, sums: Tensor, shards: &ShardedParams) -> Result<Tensor> {
        let pairs = || self.stretches.iter().enumerate();
        let row = |tensor: &Tensor, index: usize| tensor.rows(index..index + 1);
        let totals = Tensor::zeros(sums.device(), DType::F32, self.groups, sums.width())?;
        pairs().try_for_each(|(stretch, &group)| ops::add(&row(&sums, stretch)?, &row(&totals, group)?))?;
        let totals = shards.group(Tp).all_reduce(totals, Reduce::Sum)?.wait()?;
        pairs().try_for_each(|(stretch, &group)| ops::copy(&row(&totals, group)?, &row(&sums, stretch)?))?;
        Ok(sums)
    }
}

impl Tape<'_> {
    pub fn wide_norm(&mut self, x: Var, &WideNorm { norm, groups, ref split }: &WideNorm) -> Result<Var> {
        let Some(stretches) = split.clone() else { return self.norm(x, None, norm) };
        let (split, weight) = (Split { norm, groups, stretches }, self.shards.weight(norm.weight)?);
        let op = split.op(&weight, self.shards);
        let squares = split.complete(op.squares(&x.value)?, self.shards)?;
        Ok(self.record(op.forward(&x.value, &squares)?, move |backward, dy| {
            let (shards, weight) = (backward.shards, backward.shards.weight(norm.weight)?);
            let op = split.op(&weight, shards);
            let products = split.complete(op.products(&x.value, &dy)?, shards)?;
            Ok(op.backward(
                &x.value,
                &dy,
                [&squares, &products],
                &x.gradient.open()?,
                &shards.gradient(norm.weight)?,
            )?)
        }))
    }
}
