//! Ring attention: queries stay on their rank, while keys and values travel round the ring. Partial results are f32.

use std::rc::Rc;

use primus_rt_collectives::{Group, Pending};
use primus_rt_kernels::ops::{self, Attended, Attention, AttentionInputs, Sequences};
use primus_rt_kernels::{DType, Tensor};

use super::blockwise::BlockwiseAttention;
use super::zigzag::ZigzagLayout;
use crate::contiguous::dense_as;
use crate::error::Result;
use crate::partition::Partition;

/// One layer's ring attention. Every tensor holds a ring rank's two zigzag segments of the sequence, one after the
/// other.
pub(crate) struct RingAttention {
    pub group: Group,
    pub op: Attention,
    /// The layout [after Ulysses](ZigzagLayout::after_ulysses).
    pub zigzag: ZigzagLayout,
    /// The document boundaries of this rank's two segments.
    pub segments: Rc<[Sequences]>,
}

impl RingAttention {
    pub fn forward(&self, inputs: &AttentionInputs) -> Result<Attended> {
        let running = BlockwiseAttention::empty_result(self.op, &inputs.q)?;
        self.circulate(inputs, |block, attention| attention.forward(block, &running))?;
        let o = Tensor::empty(inputs.q.device(), inputs.q.dtype(), running.o.height(), running.o.width())?;
        ops::copy(&running.o, &o)?;
        Ok(Attended { o, lse: running.lse })
    }

    /// Writes the gradients of q, k and v to `grads`.
    ///
    /// dk and dv follow their keys round the ring one hop behind. Each rank adds its contribution, and the last hop
    /// brings the sum to the keys' own rank.
    pub fn backward(
        &self,
        inputs: &AttentionInputs,
        out: &Attended,
        d_o: &Tensor,
        grads: &AttentionInputs,
    ) -> Result<()> {
        let zeros = |like: &Tensor| Tensor::zeros(like.device(), DType::F32, like.height(), like.width());
        let dq = zeros(&inputs.q)?;
        let mut incoming = None;
        self.circulate(inputs, |block, attention| {
            let sums = AttentionInputs { q: dq.clone(), k: zeros(&block.k)?, v: zeros(&block.v)? };
            attention.backward(block, out, d_o, &sums)?;
            receive(incoming.take(), [&sums.k, &sums.v], ops::add)?;
            incoming = Some(self.send_to_next([&sums.k, &sums.v])?);
            Ok(())
        })?;
        ops::copy(&dq, &grads.q)?;
        receive(incoming, [&grads.k, &grads.v], ops::copy)
    }

    /// Calls `visit` with this rank's q and each rank's k and v in turn, overlapped with the transfer of the next ones.
    fn circulate(
        &self,
        own: &AttentionInputs,
        mut visit: impl FnMut(&AttentionInputs, &BlockwiseAttention) -> Result<()>,
    ) -> Result<()> {
        let size = self.group.size();
        let dense = |x: &Tensor| dense_as(x, x.dtype());
        let mut block = AttentionInputs { q: own.q.clone(), k: dense(&own.k)?, v: dense(&own.v)? };
        for hops in 0..size {
            let next = (hops + 1 < size).then(|| self.send_to_next([&block.k, &block.v])).transpose()?;
            let source = Partition { rank: (self.group.rank() + size - hops) % size, of: size };
            let keys = ZigzagLayout { ring: source, ..self.zigzag };
            visit(&block, &BlockwiseAttention::new(self.op, self.zigzag, keys, |part| Ok(&self.segments[part]))?)?;
            let arrived = next.map(Pending::wait).transpose()?.unwrap_or_default();
            for (tensor, slot) in arrived.into_iter().zip([&mut block.k, &mut block.v]) {
                *slot = tensor;
            }
        }
        Ok(())
    }

    /// Starts sending `tensors` to the next rank, and receiving tensors of the same shapes from the previous one.
    fn send_to_next(&self, tensors: [&Tensor; 2]) -> Result<Pending<Vec<Tensor>>> {
        let size = self.group.size();
        let next = (self.group.rank() + 1) % size;
        let previous = (self.group.rank() + size - 1) % size;
        let sends = tensors.map(|tensor| (next, tensor.clone()));
        let receives = tensors.iter().map(|tensor| Ok((previous, tensor.empty_like()?)));
        Ok(self.group.exchange(sends.into(), receives.collect::<Result<_>>()?)?)
    }
}

/// Waits for the tensors of `pending`, if there are any, and copies or adds them to `targets` with `write`.
fn receive(
    pending: Option<Pending<Vec<Tensor>>>,
    targets: [&Tensor; 2],
    write: fn(&Tensor, &Tensor) -> primus_rt_kernels::Result<()>,
) -> Result<()> {
    let arrived = pending.map(Pending::wait).transpose()?.unwrap_or_default();
    Ok(arrived.iter().zip(targets).try_for_each(|(source, target)| write(source, target))?)
}
