//! A flat buffer's matrices in FP8 with one scale each. The optimizer's kernel writes their bytes.

use primus_rt_collectives::{Group, Pending, Reduce};
use primus_rt_kernels::optim::WeightCopy;
use primus_rt_kernels::quantize::{Fp8Shard, Packing, QuantizedTensor, Sharing, transpose_bytes};
use primus_rt_kernels::{DType, Tensor};

use super::all_gather::Weights;
use super::fp8_all_gather::{Fp8Weights, WeightUse, not_gathered};
use crate::error::Result;
use crate::params::ParamId;

pub(super) struct TensorScaled {
    group: Group,
    /// This rank's shard of the unquantized weights.
    master: Tensor,
    /// The matrices, which fill the buffer back to back.
    matrices: Vec<ParamId>,
    /// The places in this rank's shard at which the matrices start, and at which the last one ends.
    edges: Vec<usize>,
    elements: Weights,
    /// This rank's shard of `elements`, with what it takes to keep their scales right.
    shard: Fp8Shard,
    /// Each matrix's scale, the same on every rank.
    scales: Tensor,
    /// The all-reduce of `scales`, while it is in flight.
    new_scales: Option<Pending<Tensor>>,
    /// The whole buffer with each matrix transposed, if it is kept. Otherwise each backward transposes what it reads.
    transposed: Option<Tensor>,
    /// Whether `transposed` has been written since the weights last changed.
    is_transposed: bool,
}

impl TensorScaled {
    /// Allocates the bytes of `matrices`, of which this rank has the shard `master`.
    pub fn new(matrices: &[ParamId], master: &Tensor, group: &Group, keeps_whole: bool) -> Result<Self> {
        let device = master.device();
        let origin = group.rank() * master.len();
        let ends = matrices.iter().map(|id| id.span().end.saturating_sub(origin).min(master.len()));
        let elements = Weights::new(device, group, DType::U8, master.len(), keeps_whole)?;
        Ok(Self {
            group: group.clone(),
            master: master.clone(),
            matrices: matrices.to_vec(),
            edges: [0].into_iter().chain(ends).collect(),
            shard: Fp8Shard::new(elements.shard())?,
            elements,
            scales: Tensor::zeros(device, DType::F32, 1, matrices.len() * Fp8Shard::SCALE_PITCH)?,
            new_scales: None,
            transposed: None,
            is_transposed: false,
        })
    }

    /// Keeps a transposed copy of the whole buffer, so that one launch serves all of a step's backward passes.
    pub fn keeping_transposed(self) -> Result<Self> {
        let len = self.master.len() * self.group.size();
        Ok(Self { transposed: Some(Tensor::empty(self.master.device(), DType::U8, 1, len)?), ..self })
    }
}

impl Fp8Weights for TensorScaled {
    fn gathered(&mut self, _: WeightUse) -> Vec<&mut Weights> {
        vec![&mut self.elements]
    }

    fn prepare(&mut self, weight_use: WeightUse) -> Result<()> {
        let is_due = !self.is_transposed && weight_use.overlaps(WeightUse::Backward);
        if let Some(transposed) = self.transposed.as_ref().filter(|_| is_due) {
            let shapes = Vec::from_iter(self.matrices.iter().map(|id| id.shape()));
            transpose_bytes(&shapes, self.elements.whole()?, transposed)?;
            self.is_transposed = true;
        }
        Ok(())
    }

    fn operand(&self, id: ParamId, _: WeightUse) -> Result<QuantizedTensor> {
        let index = self.matrices.iter().position(|it| it.span() == id.span()).ok_or_else(|| not_gathered(id))?;
        let scales = self.scales.columns(index * Fp8Shard::SCALE_PITCH..(index + 1) * Fp8Shard::SCALE_PITCH)?;
        let packing = Packing { shape: id.shape(), sharing: Sharing::Whole };
        let operand = packing.operand(&id.view(self.elements.whole()?)?, &scales)?;
        match self.transposed.as_ref().filter(|_| self.is_transposed) {
            Some(transposed) => Ok(operand.with_transposed_bytes(&transposed.columns(id.span())?)?),
            None => Ok(operand),
        }
    }

    fn open_for_update(&mut self) -> Result<Option<WeightCopy>> {
        self.is_transposed = false;
        self.elements.change(|_| Ok(Some(WeightCopy::Fp8(self.shard.clone()))))
    }

    fn start_scales(&mut self) -> Result<()> {
        self.shard.measure(&self.edges, &self.scales)?;
        self.new_scales = Some(self.group.all_reduce(self.scales.clone(), Reduce::Max)?);
        Ok(())
    }

    fn quantize(&mut self) -> Result<()> {
        self.new_scales.take().map(Pending::wait).transpose()?;
        self.elements.change(|_| Ok(self.shard.rescale(&self.master, &self.edges, &self.scales)?))
    }
}
