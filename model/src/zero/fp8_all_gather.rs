//! The FP8 all-gather: ranks quantize their shards of the matrices, and gather FP8 bytes in place of bf16.
//!
//! A scale can cover elements of several shards. So after each update the ranks all-reduce the scales, and then each
//! quantizes its own elements. It rounds them to bf16 first, which gives the bits of a rank that holds whole matrices.

use std::ops::Range;

use primus_rt_collectives::{Group, Pending, Reduce};
use primus_rt_kernels::quantize::{MatrixShard, Packing, QuantizedTensor, Sharing};
use primus_rt_kernels::{DType, Tensor};

use super::all_gather::Weights;
use crate::error::{Error, Result};
use crate::options::Fp8Recipe;
use crate::params::{ALIGNMENT, ParamId};

/// The GEMMs that are about to read a unit's matrices. MXFP8 quantizes a matrix differently for each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WeightUse {
    Forward,
    Backward,
    Both,
}

/// A flat buffer's matrices in FP8.
pub(super) struct Fp8Weights {
    group: Group,
    /// This rank's shard of the unquantized weights.
    master: Tensor,
    /// The index of the shard's first element in the buffer.
    origin: usize,
    copies: Vec<Fp8Copy>,
}

/// The matrices quantized in one way: with a scale per tensor, per block of a row, or per block of a column.
struct Fp8Copy {
    serves: WeightUse,
    matrices: Vec<Matrix>,
    elements: Weights,
    scales: Weights,
    /// The all-reduce of the new scales, while it is in flight.
    new_scales: Option<Pending<Tensor>>,
}

struct Matrix {
    id: ParamId,
    packing: Packing,
    /// The range of this matrix's scales among those of the copy.
    scales: Range<usize>,
}

impl Fp8Weights {
    pub fn new(ids: &[ParamId], recipe: Fp8Recipe, master: &Tensor, group: &Group, keeps_whole: bool) -> Result<Self> {
        let kinds: &[_] = match recipe {
            Fp8Recipe::Delayed => &[(Sharing::Whole, WeightUse::Both)],
            Fp8Recipe::Mx => &[(Sharing::RowBlocks, WeightUse::Forward), (Sharing::ColumnBlocks, WeightUse::Backward)],
        };
        let device = master.device();
        let copy = |&(sharing, serves): &(Sharing, WeightUse)| {
            let mut matrices = Vec::new();
            let mut end = 0;
            for &id in ids {
                let packing = Packing { shape: id.shape(), sharing };
                matrices.push(Matrix { id, packing, scales: end..end + packing.scales() });
                end += packing.scales();
            }
            let elements = Weights::new(device, group, DType::U8, master.len(), keeps_whole)?;
            elements.shard().zero()?;
            // One scale for each matrix is not worth an all-gather.
            let keeps_scales = keeps_whole || sharing == Sharing::Whole;
            let scales_per_rank = end.div_ceil(group.size()).next_multiple_of(ALIGNMENT);
            let scales = Weights::new(device, group, sharing.scale_type(), scales_per_rank, keeps_scales)?;
            Ok(Fp8Copy { serves, matrices, elements, scales, new_scales: None })
        };
        let copies = kinds.iter().map(copy).collect::<Result<_>>()?;
        Ok(Self { group: group.clone(), master: master.clone(), origin: group.rank() * master.len(), copies })
    }

    /// The scales and elements that must be all-gathered before the GEMMs of `weight_use`.
    pub fn gathered(&mut self, weight_use: WeightUse) -> impl Iterator<Item = &mut Weights> {
        let copies = self.copies.iter_mut().filter(move |copy| copy.serves.overlaps(weight_use));
        copies.flat_map(|copy| [&mut copy.scales, &mut copy.elements])
    }

    /// The gathered matrix `id` as an operand of FP8 GEMMs.
    pub fn operand(&self, id: ParamId, weight_use: WeightUse) -> Result<QuantizedTensor> {
        let (packing, [elements, scales]) = self.find(id, weight_use)?;
        Ok(packing.operand(&elements, &scales)?)
    }

    /// Measures this rank's shard of the weights, and starts the all-reduce that gives the new scales.
    pub fn start_scales(&mut self) -> Result<()> {
        for copy in &mut self.copies {
            let own = copy.scales.shard();
            let scales = Tensor::zeros(own.device(), own.dtype(), 1, own.len() * self.group.size())?;
            for_each_matrix(&copy.matrices, &self.master, self.origin, |matrix, values, _| {
                Ok(matrix.packing.measure(values, &scales.columns(matrix.scales.clone())?)?)
            })?;
            copy.new_scales = Some(self.group.all_reduce(scales, Reduce::Max)?);
        }
        Ok(())
    }

    /// Quantizes this rank's shard with the scales from [`Self::start_scales`].
    pub fn quantize(&mut self) -> Result<()> {
        for copy in &mut self.copies {
            let Some(scales) = copy.new_scales.take().map(Pending::wait).transpose()? else { continue };
            copy.scales.replace(&scales)?;
            copy.elements.change(|elements| {
                for_each_matrix(&copy.matrices, &self.master, self.origin, |matrix, values, range| {
                    let scales = scales.columns(matrix.scales.clone())?;
                    Ok(matrix.packing.encode(values, &scales, &elements.columns(range)?)?)
                })
            })?;
        }
        Ok(())
    }

    /// The packing of the matrix `id`, with its gathered elements and scales.
    fn find(&self, id: ParamId, weight_use: WeightUse) -> Result<(Packing, [Tensor; 2])> {
        let missing = || Error::Misuse(format!("{id:?} is not gathered in FP8"));
        let copy = self.copies.iter().find(|copy| copy.serves.overlaps(weight_use)).ok_or_else(missing)?;
        let matrix = copy.matrices.iter().find(|matrix| matrix.id.span() == id.span()).ok_or_else(missing)?;
        let scales = copy.scales.whole()?.columns(matrix.scales.clone())?;
        Ok((matrix.packing, [id.view(copy.elements.whole()?)?, scales]))
    }
}

impl WeightUse {
    fn overlaps(self, other: Self) -> bool {
        self == other || [self, other].contains(&Self::Both)
    }
}

/// Calls `work` with the values that `shard` has of each matrix, and their range in the shard.
///
/// The shard starts at element `origin` of the buffer.
fn for_each_matrix(
    matrices: &[Matrix],
    shard: &Tensor,
    origin: usize,
    work: impl Fn(&Matrix, MatrixShard, Range<usize>) -> Result<()>,
) -> Result<()> {
    for matrix in matrices {
        let span = matrix.id.span();
        let start = span.start.max(origin);
        let end = span.end.min(origin + shard.len());
        if start < end {
            let range = start - origin..end - origin;
            work(matrix, MatrixShard { first: start - span.start, values: &shard.columns(range.clone())? }, range)?;
        }
    }
    Ok(())
}
