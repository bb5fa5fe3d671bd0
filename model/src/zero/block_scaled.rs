//! A flat buffer's matrices in MXFP8: one copy with blocks along the rows, and one with blocks along the columns.

use std::ops::Range;

use primus_rt_collectives::{Group, Pending, Reduce};
use primus_rt_kernels::quantize::{MatrixShard, Packing, QuantizedTensor, Sharing};
use primus_rt_kernels::{DType, Tensor};

use super::all_gather::Weights;
use super::fp8_all_gather::{Fp8Weights, WeightUse, not_gathered};
use crate::error::Result;
use crate::params::{ALIGNMENT, ParamId};

pub(super) struct BlockScaled {
    group: Group,
    /// This rank's shard of the unquantized weights.
    master: Tensor,
    /// The index of the shard's first element in the buffer.
    origin: usize,
    copies: [Fp8Copy; 2],
}

/// The matrices quantized for one direction.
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

impl BlockScaled {
    /// Allocates both copies of the matrices `ids`, of which this rank has the shard `master`.
    pub fn new(ids: &[ParamId], master: &Tensor, group: &Group, keeps_whole: bool) -> Result<Self> {
        let device = master.device();
        let copy = |sharing: Sharing, serves: WeightUse| -> Result<_> {
            let mut matrices = Vec::new();
            let mut end = 0;
            for &id in ids {
                let packing = Packing { shape: id.shape(), sharing };
                matrices.push(Matrix { id, packing, scales: end..end + packing.scales() });
                end += packing.scales();
            }
            let elements = Weights::new(device, group, DType::U8, master.len(), keeps_whole)?;
            elements.shard().zero()?;
            let scales_per_rank = end.div_ceil(group.size()).next_multiple_of(ALIGNMENT);
            let scales = Weights::new(device, group, DType::U8, scales_per_rank, keeps_whole)?;
            Ok(Fp8Copy { serves, matrices, elements, scales, new_scales: None })
        };
        let copies = [copy(Sharing::RowBlocks, WeightUse::Forward)?, copy(Sharing::ColumnBlocks, WeightUse::Backward)?];
        Ok(Self { group: group.clone(), master: master.clone(), origin: group.rank() * master.len(), copies })
    }
}

impl Fp8Weights for BlockScaled {
    fn gathered(&mut self, weight_use: WeightUse) -> Vec<&mut Weights> {
        let copies = self.copies.iter_mut().filter(|copy| copy.serves.overlaps(weight_use));
        copies.flat_map(|copy| [&mut copy.scales, &mut copy.elements]).collect()
    }

    fn operand(&self, id: ParamId, weight_use: WeightUse) -> Result<QuantizedTensor> {
        let copy = self.copies.iter().find(|copy| copy.serves.overlaps(weight_use)).ok_or_else(|| not_gathered(id))?;
        let matrix = copy.matrices.iter().find(|it| it.id.span() == id.span()).ok_or_else(|| not_gathered(id))?;
        let scales = copy.scales.whole()?.columns(matrix.scales.clone())?;
        Ok(matrix.packing.operand(&id.view(copy.elements.whole()?)?, &scales)?)
    }

    fn start_scales(&mut self) -> Result<()> {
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

    fn quantize(&mut self) -> Result<()> {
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
