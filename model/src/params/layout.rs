//! Where each parameter lies: one flat buffer per unit and kind.

use std::collections::BTreeMap;
use std::ops::Range;

use primus_rt_kernels::Tensor;

use super::{AmaxDecl, Parameter, Region, RouterDecl};
use crate::error::Result;
use crate::partition::Partition;

/// Stored tensors and shards start at multiples of this many elements, which every vector load and GEMM accepts.
pub(crate) const ALIGNMENT: usize = 128;

/// Which of a unit's buffers a parameter lives in. They travel in this order: with NCCL's launches ordered, a call
/// that is queued behind a long one holds up those of other groups too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// A gain, bias, rate or filter, in f32.
    Small,
    /// An operand of matrix products, in the run's precision.
    Matrix,
    /// A matrix that only quantized products read, so that ranks can gather it as bytes.
    Quantized,
    /// A matrix of a routed expert. Only the ranks that hold the same experts shard these.
    Experts,
}

/// A stored tensor: one parameter, or several stacked so that one op serves them all. It says where, and holds nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParamId {
    pub unit: usize,
    pub kind: Kind,
    pub(super) offset: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

impl ParamId {
    /// With padding.
    pub fn shape(self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    pub(crate) fn span(self) -> Range<usize> {
        self.offset..self.offset + self.rows * self.columns
    }

    /// This tensor in its flat buffer of weights or gradients.
    pub(crate) fn view(self, buffer: &Tensor) -> Result<Tensor> {
        Ok(buffer.columns(self.span())?.reshape(self.rows, self.columns)?)
    }
}

/// The parameters of one flat buffer, in order.
#[derive(Clone, Debug, Default)]
pub(crate) struct BufferLayout {
    pub parameters: Vec<Parameter>,
    /// The stacks that they make, in a buffer of quantized matrices.
    pub quantized: Vec<ParamId>,
}

impl BufferLayout {
    /// Its length, aligned.
    pub fn elements(&self) -> usize {
        self.parameters.last().map_or(0, |last| last.span().end.next_multiple_of(ALIGNMENT))
    }

    /// What lies in the part `held` of the buffer.
    pub fn regions(&self, held: &Range<usize>) -> impl Iterator<Item = (&Parameter, Region)> {
        self.parameters.iter().flat_map(|parameter| parameter.regions(held).map(move |region| (parameter, region)))
    }

    /// The part `held` of the buffer, cut wherever the parameters' `property` changes.
    pub fn runs<T: PartialEq>(&self, held: &Range<usize>, property: fn(&Parameter) -> T) -> Vec<(Range<usize>, T)> {
        let firsts: Vec<_> = self.parameters.chunk_by(|a, b| property(a) == property(b)).map(|run| &run[0]).collect();
        let ends = firsts.iter().skip(1).map(|next| next.offset).chain([self.elements()]);
        let run =
            |(first, end): (&&Parameter, usize)| (first.offset.max(held.start)..end.min(held.end), property(first));
        firsts.iter().zip(ends).map(run).filter(|(range, _)| !range.is_empty()).collect()
    }
}

pub(super) type UnitLayout = BTreeMap<Kind, BufferLayout>;

/// One tensor-parallel rank's piece of every parameter, with one share of the experts. Blocks declare theirs here,
/// one unit after another.
///
/// All those ranks have the same offsets, whatever their pieces' sizes.
#[derive(Clone, Debug)]
pub(crate) struct ParamLayout {
    pub(super) tp: Partition,
    pub(super) ep: Partition,
    pub units: Vec<UnitLayout>,
    /// Those of the whole model, in the same order on every rank.
    pub(crate) amaxes: Vec<AmaxDecl>,
    pub(crate) routers: Vec<RouterDecl>,
}

impl ParamLayout {
    pub fn new(tp: Partition, ep: Partition) -> Self {
        Self { tp, ep, units: Vec::new(), amaxes: Vec::new(), routers: Vec::new() }
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.units.iter().flat_map(BTreeMap::values).flat_map(|buffer| &buffer.parameters)
    }
}
