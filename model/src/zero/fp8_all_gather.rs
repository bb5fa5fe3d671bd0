//! A buffer's matrices as FP8 bytes, which ranks gather in place of bf16.
//!
//! Scales span shards. So after each update the owners agree on them, and then each encodes its own elements.

use std::ops::Range;

use primus_rt_collectives::{Group, Pending, Reduce};
use primus_rt_kernels::ops::{self, Operand, Packing, Sharing, Stretch};
use primus_rt_kernels::{DType, Tensor};

use super::all_gather::Weights;
use crate::error::{Error, Result};
use crate::options::Fp8Recipe;
use crate::params::{ALIGNMENT, ParamId};

/// The products that read a unit's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WeightUse {
    Forward,
    Backward,
    Both,
}

pub(super) struct Fp8Weights {
    group: Group,
    /// This rank's shard in f32, which starts at element `origin` of the buffer.
    master: Tensor,
    origin: usize,
    copies: Vec<Version>,
}

/// The matrices, packed in one way.
struct Version {
    serves: WeightUse,
    matrices: Vec<Matrix>,
    elements: Weights,
    scales: Weights,
    /// All the scales, on their way from the owners.
    agreeing: Option<Pending<Tensor>>,
}

struct Matrix {
    id: ParamId,
    packing: Packing,
    /// Its own among the copy's.
    scales: Range<usize>,
}

impl Fp8Weights {
    pub fn new(ids: &[ParamId], mode: Fp8Recipe, master: &Tensor, group: &Group, keeps_whole: bool) -> Result<Self> {
        let kinds: &[_] = match mode {
            Fp8Recipe::Delayed => &[(Sharing::Whole, WeightUse::Both)],
            Fp8Recipe::Mx => &[(Sharing::RowBlocks, WeightUse::Forward), (Sharing::ColumnBlocks, WeightUse::Backward)],
        };
        let copy = |&(sharing, serves): &(Sharing, WeightUse)| {
            let (mut matrices, mut end) = (Vec::new(), 0);
            for &id in ids {
                let packing = Packing { shape: id.shape(), sharing };
                matrices.push(Matrix { id, packing, scales: end..end + packing.scales() });
                end += packing.scales();
            }
            let (device, share) = (master.device(), end.div_ceil(group.size()).next_multiple_of(ALIGNMENT));
            let elements = Weights::new(device, group, DType::U8, master.len(), keeps_whole)?;
            elements.shard().zero()?;
            // One scale for each matrix is not worth a gather.
            let keeps_scales = keeps_whole || sharing == Sharing::Whole;
            let scales = Weights::new(device, group, sharing.scale_type(), share, keeps_scales)?;
            Ok(Version { serves, matrices, elements, scales, agreeing: None })
        };
        let copies = kinds.iter().map(copy).collect::<Result<_>>()?;
        Ok(Self { group: group.clone(), master: master.clone(), origin: group.rank() * master.len(), copies })
    }

    /// What has to be gathered for `reading`.
    pub fn parts(&mut self, reading: WeightUse) -> impl Iterator<Item = &mut Weights> {
        self.copies.iter_mut().filter(move |copy| copy.serves.overlaps(reading)).flat_map(Version::parts)
    }

    pub fn operand(&self, id: ParamId, reading: WeightUse) -> Result<Operand> {
        let (packing, [elements, scales]) = self.find(id, reading)?;
        Ok(packing.operand(&elements, &scales)?)
    }

    /// The values that a matrix's bytes stand for.
    pub fn decoded(&self, id: ParamId, reading: WeightUse) -> Result<Tensor> {
        let (packing, [elements, scales]) = self.find(id, reading)?;
        Ok(packing.decoded(&elements, &scales)?)
    }

    /// A matrix's elements and scales.
    fn find(&self, id: ParamId, reading: WeightUse) -> Result<(Packing, [Tensor; 2])> {
        let copy = self.copies.iter().find(|copy| copy.serves.overlaps(reading));
        let found =
            copy.and_then(|copy| Some((copy, copy.matrices.iter().find(|matrix| matrix.id.span() == id.span())?)));
        let (copy, matrix) = found.ok_or_else(|| Error::Misuse(format!("{id:?} is not packed")))?;
        let scales = copy.scales.whole()?.columns(matrix.scales.clone())?;
        Ok((matrix.packing, [id.view(copy.elements.whole()?)?, scales]))
    }

    /// Starts to agree on scales for the master weights as they are now.
    pub fn measure(&mut self) -> Result<()> {
        let rounded = self.rounded()?;
        for copy in &mut self.copies {
            let share = copy.scales.shard();
            let scales = Tensor::zeros(share.device(), share.dtype(), 1, share.len() * self.group.size())?;
            each_stretch(&copy.matrices, &rounded, self.origin, |matrix, own, _| {
                Ok(matrix.packing.measure(own, &scales.columns(matrix.scales.clone())?)?)
            })?;
            copy.agreeing = Some(self.group.all_reduce(scales, Reduce::Max)?);
        }
        Ok(())
    }

    /// Encodes with the scales that were agreed on.
    pub fn encode(&mut self) -> Result<()> {
        let rounded = self.rounded()?;
        for copy in &mut self.copies {
            let Some(scales) = copy.agreeing.take().map(Pending::wait).transpose()? else { continue };
            copy.scales.replace(&scales)?;
            copy.elements.change(|elements| {
                each_stretch(&copy.matrices, &rounded, self.origin, |matrix, own, place| {
                    Ok(matrix.packing.encode(
                        own,
                        &scales.columns(matrix.scales.clone())?,
                        &elements.columns(place)?,
                    )?)
                })
            })?;
        }
        Ok(())
    }

    /// What a gather in bf16 would send. Rounding twice gives the bits of a rank that holds whole matrices.
    fn rounded(&self) -> Result<Tensor> {
        let rounded = Tensor::empty(self.master.device(), DType::Bf16, 1, self.master.len())?;
        ops::copy(&self.master, &rounded)?;
        Ok(rounded)
    }
}

impl Version {
    fn parts(&mut self) -> [&mut Weights; 2] {
        [&mut self.scales, &mut self.elements]
    }
}

impl WeightUse {
    fn overlaps(self, other: Self) -> bool {
        self == other || [self, other].contains(&Self::Both)
    }
}

/// Calls `work` with what `shard`, from element `origin` of the buffer on, has of each matrix, and where in it that is.
fn each_stretch(
    matrices: &[Matrix],
    shard: &Tensor,
    origin: usize,
    work: impl Fn(&Matrix, Stretch, Range<usize>) -> Result<()>,
) -> Result<()> {
    for matrix in matrices {
        let span = matrix.id.span();
        let (start, end) = (span.start.max(origin), span.end.min(origin + shard.len()));
        if start < end {
            let place = start - origin..end - origin;
            work(matrix, Stretch { first: start - span.start, values: &shard.columns(place.clone())? }, place)?;
        }
    }
    Ok(())
}
