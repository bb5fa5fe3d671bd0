//! Where each parameter lies: a unit (the embedding, a layer or the LM head) has one flat buffer for each kind of
//! parameter, and frozen ones lie apart.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use primus_rt_kernels::Tensor;

use super::{AmaxDecl, ParamGroups, Parameter, Region, RouterDecl};
use crate::error::Result;
use crate::partition::Partition;

/// Stored tensors and shards start at multiples of this many elements, which every vector load and GEMM accepts.
pub(crate) const ALIGNMENT: usize = 128;

/// The kinds of parameter that need separate flat buffers.
///
/// Their collectives start in this order, smallest first: NCCL's launches are ordered, so a call that is queued behind
/// a long one holds up those of other groups too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// A gain, bias, decay rate or convolution filter, in f32.
    Small,
    /// An operand of GEMMs, in the run's precision.
    Matrix,
    /// A matrix that only FP8 GEMMs read, so that ranks can all-gather it in FP8.
    Quantized,
    /// A matrix of a routed expert. Only the ranks that hold the same experts shard these.
    Experts,
}

/// Identifies a flat buffer within its unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BufferKey {
    pub kind: Kind,
    /// Whether all the buffer's parameters are frozen, so that it has no gradients or optimizer state.
    pub frozen: bool,
}

/// The address of a stored tensor: one parameter, or several stacked so that one op serves them all.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParamId {
    pub unit: usize,
    pub buffer: BufferKey,
    pub(super) offset: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

impl ParamId {
    /// The stored rows and columns, padding included.
    pub fn shape(self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    /// The elements of the flat buffer that the tensor takes.
    pub fn span(self) -> Range<usize> {
        self.offset..self.offset + self.rows * self.columns
    }

    /// The address of some of the tensor's rows.
    pub fn rows(self, rows: Range<usize>) -> Self {
        Self { offset: self.offset + rows.start * self.columns, rows: rows.len(), ..self }
    }

    /// A view of this tensor in its flat buffer of weights or gradients.
    pub fn view(self, buffer: &Tensor) -> Result<Tensor> {
        Ok(buffer.columns(self.span())?.reshape(self.rows, self.columns)?)
    }
}

/// The parameters of one flat buffer, in order.
#[derive(Clone, Debug, Default)]
pub(crate) struct BufferLayout {
    pub parameters: Vec<Parameter>,
    /// The stored matrices that FP8 GEMMs read. Each has FP8 scales of its own.
    pub quantized: Vec<ParamId>,
    /// The end of the last stored tensor.
    pub(super) end: usize,
}

impl BufferLayout {
    /// The buffer's length, rounded up to the alignment.
    pub fn elements(&self) -> usize {
        self.end.next_multiple_of(ALIGNMENT)
    }

    /// The rows and columns that each parameter takes in the stored tensor `id`, from top to bottom.
    pub fn blocks(&self, id: ParamId) -> Vec<[Range<usize>; 2]> {
        let block = |Parameter { offset, rows, columns, .. }: &Parameter| {
            let top = (offset - id.offset) / id.columns;
            [top..top + rows.stored(), columns.position(0)..columns.position(columns.size() - 1) + 1]
        };
        self.parameters.iter().filter(|parameter| id.span().contains(&parameter.offset)).map(block).collect()
    }

    /// The runs of rows of the stored tensor `id` that no parameter takes.
    pub fn gaps(&self, id: ParamId) -> Vec<Range<usize>> {
        let blocks = self.blocks(id);
        let starts = [0].into_iter().chain(blocks.iter().map(|[rows, _]| rows.end));
        let ends = blocks.iter().map(|[rows, _]| rows.start).chain([id.rows]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
    }

    /// The regions of tensors that lie in the range `shard` of the buffer.
    pub fn regions(&self, shard: &Range<usize>) -> impl Iterator<Item = (&Parameter, Region)> {
        self.parameters.iter().flat_map(|parameter| parameter.regions(shard).map(move |region| (parameter, region)))
    }

    /// The range `shard` of the buffer, split wherever the parameters' `property` changes.
    pub fn runs<T: PartialEq>(&self, shard: &Range<usize>, property: fn(&Parameter) -> T) -> Vec<(Range<usize>, T)> {
        let firsts: Vec<_> = self.parameters.chunk_by(|a, b| property(a) == property(b)).map(|run| &run[0]).collect();
        let ends = firsts.iter().skip(1).map(|next| next.offset).chain([self.elements()]);
        let run =
            |(first, end): (&&Parameter, usize)| (first.offset.max(shard.start)..end.min(shard.end), property(first));
        firsts.iter().zip(ends).map(run).filter(|(range, _)| !range.is_empty()).collect()
    }
}

/// The flat buffers of one unit.
pub(super) type UnitLayout = BTreeMap<BufferKey, BufferLayout>;

/// The layout of one tensor-parallel rank's piece of every parameter, with one expert-parallel rank's experts.
///
/// All tensor-parallel ranks have the same offsets, even where their pieces differ in size.
#[derive(Clone, Debug)]
pub(crate) struct ParamLayout {
    pub(super) tp: Partition,
    pub(super) ep: Partition,
    pub(super) groups: ParamGroups,
    pub units: Vec<UnitLayout>,
    /// The amax histories of the whole model, in the same order on every rank.
    pub amaxes: Vec<AmaxDecl>,
    /// The routers of the whole model, in the same order on every rank.
    pub routers: Vec<RouterDecl>,
    /// The modules that can take a LoRA adapter: the linear layers, without routers and routed experts.
    pub adaptable: BTreeSet<String>,
}

impl ParamLayout {
    /// An empty layout, in which every parameter will train alike.
    pub fn new(tp: Partition, ep: Partition) -> Self {
        Self {
            tp,
            ep,
            groups: ParamGroups::default(),
            units: Vec::new(),
            amaxes: Vec::new(),
            routers: Vec::new(),
            adaptable: BTreeSet::new(),
        }
    }

    /// Applies `groups` to the parameters that are declared from here on.
    pub fn with_groups(self, groups: &ParamGroups) -> Self {
        Self { groups: groups.clone(), ..self }
    }

    /// All parameters, unit by unit.
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.units.iter().flat_map(BTreeMap::values).flat_map(|buffer| &buffer.parameters)
    }

    /// The parameters of one unit.
    pub fn of_unit(&self, unit: usize) -> impl Iterator<Item = &Parameter> {
        self.units[unit].values().flat_map(|buffer| &buffer.parameters)
    }

    /// One unit's parameters of one kind.
    pub fn of_kind(&self, unit: usize, kind: Kind) -> impl Iterator<Item = &Parameter> {
        self.units[unit].iter().filter(move |(key, _)| key.kind == kind).flat_map(|(_, buffer)| &buffer.parameters)
    }

    /// The number of values in one unit's parameters of one kind, without padding.
    pub fn count(&self, unit: usize, kind: Kind) -> usize {
        self.of_kind(unit, kind).map(Parameter::elements).sum()
    }
}
