//! Declaring parameters, and packing them into a flat buffer per block and kind.

use std::collections::BTreeMap;
use std::ops::Range;

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::Element;

use super::amax::{AmaxId, Tracked};
use super::loads::{Tally, TallyId};
use super::{Axis, Init, Parameter, Region};
use crate::error::Result;
use crate::options::Fp8Recipe;
use crate::share::Share;

/// Stored tensors and shards start at multiples of this many elements, which every vector load and GEMM accepts.
pub(crate) const ALIGNMENT: usize = 128;

/// Which of a block's buffers a parameter lives in. They travel in this order: with NCCL's launches ordered, a call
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
    pub block: usize,
    pub kind: Kind,
    offset: usize,
    rows: usize,
    columns: usize,
}

impl ParamId {
    /// With padding.
    pub fn shape(self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    pub(super) fn span(self) -> Range<usize> {
        self.offset..self.offset + self.rows * self.columns
    }

    /// This tensor in its flat buffer of weights or gradients.
    pub(super) fn view(self, buffer: &Tensor) -> Result<Tensor> {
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

type BlockLayout = BTreeMap<Kind, BufferLayout>;

/// One tensor-parallel rank's piece of every parameter, with one share of the experts. Blocks declare theirs here,
/// one block after another.
///
/// All those ranks have the same offsets, whatever their pieces' sizes.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    tp: Share,
    ep: Share,
    pub blocks: Vec<BlockLayout>,
    /// Those of the whole model, in the same order on every rank.
    pub(super) tracked: Vec<Tracked>,
    pub(super) tallies: Vec<Tally>,
}

impl Layout {
    pub fn new(tp: Share, ep: Share) -> Self {
        Self { tp, ep, blocks: Vec::new(), tracked: Vec::new(), tallies: Vec::new() }
    }

    /// Starts the next block. Its matrices and filters start normal, with the deviation `init_std`.
    pub fn block(&mut self, init_std: f64) -> Declare<'_> {
        let block = self.blocks.len();
        self.blocks.push(BlockLayout::default());
        let (buffers, tracked, tallies) = (&mut self.blocks[block], &mut self.tracked, &mut self.tallies);
        Declare {
            tp: self.tp,
            ep: self.ep,
            fp8: None,
            buffers,
            tracked,
            tallies,
            block,
            prefix: String::new(),
            std: init_std,
        }
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.blocks.iter().flat_map(BTreeMap::values).flat_map(|buffer| &buffer.parameters)
    }
}

/// Declares parameters of one block under one prefix.
pub(crate) struct Declare<'a> {
    /// Whose pieces they are. A parameter with no axis cut by it is whole on each of those ranks.
    pub tp: Share,
    /// Which of the experts it holds.
    pub ep: Share,
    /// How the products of its linear layers are quantized, if they are.
    pub fp8: Option<Fp8Recipe>,
    buffers: &'a mut BlockLayout,
    tracked: &'a mut Vec<Tracked>,
    tallies: &'a mut Vec<Tally>,
    block: usize,
    prefix: String,
    /// The deviation with which its matrices and filters start.
    pub std: f64,
}

/// The name and the size of each module in a stack of them.
pub(crate) type Parts<'a> = &'a [(&'a str, Axis)];

impl Declare<'_> {
    /// Names declared through the result start with `name` and a dot.
    pub fn within(&mut self, name: &str) -> Declare<'_> {
        Declare { prefix: format!("{}{name}.", self.prefix), ..self.with_std(self.std) }
    }

    /// Matrices and filters declared through the result start with this deviation.
    pub fn with_std(&mut self, std: f64) -> Declare<'_> {
        Declare {
            std,
            prefix: self.prefix.clone(),
            buffers: self.buffers,
            tracked: self.tracked,
            tallies: self.tallies,
            ..*self
        }
    }

    /// Each part's `weight` `[rows, columns]`, stacked so that one product gives all their outputs side by side.
    pub fn matrix(&mut self, parts: Parts, columns: Axis) -> ParamId {
        self.weights(Kind::Matrix, parts, columns, &[columns.whole()])
    }

    /// The same, for quantized products alone.
    pub fn quantized_matrix(&mut self, parts: Parts, columns: Axis) -> ParamId {
        let id = self.weights(Kind::Quantized, parts, columns, &[columns.whole()]);
        self.buffer(Kind::Quantized).quantized.push(id);
        id
    }

    /// The same, for grouped products, which are quantized if the block's others are.
    pub fn experts(&mut self, parts: Parts, columns: Axis) -> ParamId {
        let (id, fp8) = (self.weights(Kind::Experts, parts, columns, &[columns.whole()]), self.fp8);
        self.buffer(Kind::Experts).quantized.extend(fp8.map(|_| id));
        id
    }

    /// Each part's depthwise `weight` `[channels, 1, taps]`, stacked likewise.
    pub fn filter(&mut self, parts: Parts, taps: usize) -> ParamId {
        self.weights(Kind::Small, parts, Axis::exact(taps), &[1, taps])
    }

    /// Each part's `bias`, side by side.
    pub fn bias(&mut self, parts: Parts) -> ParamId {
        let mut id = self.start(Kind::Small, 1, 0);
        for &(name, axis) in parts {
            self.push_vector(&format!("{name}.bias"), axis, Init::Constant(0.0), id.offset + id.columns);
            id.columns += axis.stored();
        }
        id
    }

    /// A gain or rate, stored as one row.
    pub fn vector(&mut self, name: &str, axis: Axis, init: Init) -> ParamId {
        let id = self.start(Kind::Small, 1, axis.stored());
        self.push_vector(name, axis, init, id.offset);
        id
    }

    /// The history of the largest magnitude of a tensor that is quantized to `element`.
    pub fn amax(&mut self, name: &str, element: Element) -> AmaxId {
        self.tracked.push(Tracked { name: format!("{}{name}_amax", self.prefix), element });
        AmaxId(self.tracked.len() - 1)
    }

    /// The count of a router's choices in a step, which steers its `bias`.
    pub fn tally(&mut self, experts: usize, bias: Option<ParamId>) -> TallyId {
        self.tallies.push(Tally { experts, bias });
        TallyId(self.tallies.len() - 1)
    }

    fn weights(&mut self, kind: Kind, parts: Parts, columns: Axis, row_shape: &[usize]) -> ParamId {
        let (mut id, init) = (self.start(kind, 0, columns.stored()), Init::Normal(self.std as f32));
        for &(name, rows) in parts {
            let (name, shape) = (format!("{}{name}.weight", self.prefix), [&[rows.whole()], row_shape].concat());
            let offset = id.offset + id.rows * id.columns;
            self.buffer(kind).parameters.push(Parameter { name, shape, init, decays: true, rows, columns, offset });
            id.rows += rows.stored();
        }
        id
    }

    fn push_vector(&mut self, name: &str, columns: Axis, init: Init, offset: usize) {
        let (name, shape, rows) = (format!("{}{name}", self.prefix), vec![columns.whole()], Axis::exact(1));
        self.buffer(Kind::Small).parameters.push(Parameter { name, shape, init, decays: false, rows, columns, offset });
    }

    fn start(&mut self, kind: Kind, rows: usize, columns: usize) -> ParamId {
        ParamId { block: self.block, kind, offset: self.buffer(kind).elements(), rows, columns }
    }

    fn buffer(&mut self, kind: Kind) -> &mut BufferLayout {
        self.buffers.entry(kind).or_default()
    }
}
