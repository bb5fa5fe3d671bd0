//! Declaring parameters, and packing them into a flat buffer per block and kind.

use std::collections::BTreeMap;
use std::ops::Range;

use primus_rt_kernels::Tensor;

use super::{Axis, Init, Parameter, Region};
use crate::error::Result;

/// Stored tensors and shards start at multiples of this many elements, which every vector load and GEMM accepts.
pub(crate) const ALIGNMENT: usize = 128;

/// Which of a block's buffers a parameter lives in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// An operand of matrix products, in the run's precision.
    Matrix,
    /// Anything else, in f32.
    Small,
}

/// A stored tensor: one parameter, or several stacked so that one op serves them all. It says where, and holds nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParamId {
    pub block: usize,
    pub kind: Kind,
    offset: usize,
    rows: usize,
    columns: usize,
}

impl ParamId {
    /// This tensor in its flat buffer of weights or gradients.
    pub(super) fn view(self, buffer: &Tensor) -> Result<Tensor> {
        Ok(buffer.columns(self.offset..self.offset + self.rows * self.columns)?.reshape(self.rows, self.columns)?)
    }
}

/// The parameters of one flat buffer, in order.
#[derive(Clone, Debug, Default)]
pub(crate) struct BufferLayout {
    pub parameters: Vec<Parameter>,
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

    /// The part `held` of the buffer, cut wherever weight decay turns on or off.
    pub fn decay_ranges(&self, held: &Range<usize>) -> Vec<(Range<usize>, bool)> {
        let alike = self.parameters.chunk_by(|a, b| a.decays == b.decays);
        let ranges = alike.map(|run| {
            let end = run[run.len() - 1].span().end.next_multiple_of(ALIGNMENT);
            (run[0].offset.max(held.start)..end.min(held.end), run[0].decays)
        });
        ranges.filter(|(range, _)| !range.is_empty()).collect()
    }
}

type BlockLayout = BTreeMap<Kind, BufferLayout>;

/// Every parameter of a model. Blocks declare theirs here, one block after another.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layout {
    pub blocks: Vec<BlockLayout>,
}

impl Layout {
    /// Starts the next block. Its matrices and filters start normal, with the deviation `init_std`.
    pub fn block(&mut self, init_std: f64) -> Declare<'_> {
        let block = self.blocks.len();
        self.blocks.push(BlockLayout::default());
        Declare { buffers: &mut self.blocks[block], block, prefix: String::new(), init: Init::Normal(init_std as f32) }
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.blocks.iter().flat_map(BTreeMap::values).flat_map(|buffer| &buffer.parameters)
    }
}

/// Declares parameters of one block under one prefix.
pub(crate) struct Declare<'a> {
    buffers: &'a mut BlockLayout,
    block: usize,
    prefix: String,
    init: Init,
}

impl Declare<'_> {
    /// Names declared through the result start with `name` and a dot.
    pub fn within(&mut self, name: &str) -> Declare<'_> {
        Declare { buffers: self.buffers, block: self.block, prefix: format!("{}{name}.", self.prefix), init: self.init }
    }

    /// The matrices `[rows, columns]` of `parts`, stacked so that one product gives all their outputs side by side.
    pub fn matrix(&mut self, parts: &[(&str, Axis)], columns: Axis) -> ParamId {
        let parts = parts.iter().map(|&(name, rows)| (name, rows, vec![rows.size(), columns.size()]));
        self.stack(Kind::Matrix, parts, columns, self.init, true)
    }

    /// The depthwise filters `[channels, 1, taps]` of `parts`, stacked likewise.
    pub fn filter(&mut self, parts: &[(&str, Axis)], taps: usize) -> ParamId {
        let parts = parts.iter().map(|&(name, channels)| (name, channels, vec![channels.size(), 1, taps]));
        self.stack(Kind::Small, parts, Axis::exact(taps), self.init, true)
    }

    /// A gain, bias or rate, stored as one row. It has no weight decay.
    pub fn vector(&mut self, name: &str, axis: Axis, init: Init) -> ParamId {
        self.stack(Kind::Small, [(name, Axis::exact(1), vec![axis.size()])], axis, init, false)
    }

    fn stack<'n>(
        &mut self,
        kind: Kind,
        parts: impl IntoIterator<Item = (&'n str, Axis, Vec<usize>)>,
        columns: Axis,
        init: Init,
        decays: bool,
    ) -> ParamId {
        let buffer = self.buffers.entry(kind).or_default();
        let mut id = ParamId { block: self.block, kind, offset: buffer.elements(), rows: 0, columns: columns.stored() };
        for (name, rows, shape) in parts {
            let (name, offset) = (format!("{}{name}", self.prefix), id.offset + id.rows * id.columns);
            buffer.parameters.push(Parameter { name, shape, init, decays, rows, columns, offset });
            id.rows += rows.stored();
        }
        id
    }
}
