//! Ring attention: queries stay, while keys and values go round. Partial results are kept in f32.

use std::rc::Rc;

use primus_rt_collectives::{Group, Pending};
use primus_rt_kernels::ops::{self, Attended, Attention, AttentionInputs, Sequences, Span};
use primus_rt_kernels::{DType, Tensor, padded};

use crate::error::Result;
use crate::parallel::dense_as;
use crate::tokens::ZigzagLayout;

/// All tensors here have a ring rank's two segments, one after the other.
pub(crate) struct Ring {
    pub group: Group,
    pub op: Attention,
    pub runs: ZigzagLayout,
    pub segments: Rc<[Sequences]>,
}

/// One segment of queries, and one of keys that they may see.
struct BlockPair<'a> {
    queries: usize,
    keys: usize,
    span: Span<'a>,
}

impl Ring {
    pub fn forward(&self, inputs: &AttentionInputs) -> Result<Attended> {
        let (device, rows, heads) = (inputs.q.device(), inputs.q.height(), self.op.heads);
        let zeros = |width| Tensor::zeros(device, DType::F32, rows, width);
        let running = Attended { o: zeros(heads * padded(self.op.value_dim))?, log_sum: zeros(heads)? };
        let nothing_seen = Tensor::from_f32(device, DType::F32, 1, heads, &vec![f32::NEG_INFINITY; heads])?;
        ops::add_bias(&nothing_seen, &running.log_sum)?;
        self.circulate(inputs, |block, meetings| {
            meetings.iter().try_for_each(|meeting| {
                Ok(self.op.forward_more(&meeting.inputs(block)?, meeting.span, &meeting.result(&running)?)?)
            })
        })?;
        let o = Tensor::empty(device, inputs.q.dtype(), rows, running.o.width())?;
        ops::copy(&running.o, &o)?;
        Ok(Attended { o, log_sum: running.log_sum })
    }

    /// A block's gradients follow it a step behind, gathering each rank's share, and so end at its home.
    pub fn backward(
        &self,
        inputs: &AttentionInputs,
        out: &Attended,
        d_o: &Tensor,
        grads: &AttentionInputs,
    ) -> Result<()> {
        let zeros = |like: &Tensor| Tensor::zeros(like.device(), DType::F32, like.height(), like.width());
        let (dq, mut following) = (zeros(&inputs.q)?, None);
        self.circulate(inputs, |block, meetings| {
            let sums = AttentionInputs { q: dq.clone(), k: zeros(&block.k)?, v: zeros(&block.v)? };
            for meeting in meetings {
                let (out, d_o) = (meeting.result(out)?, segment(d_o, meeting.queries)?);
                self.op.backward_more(&meeting.inputs(block)?, meeting.span, &out, &d_o, &meeting.inputs(&sums)?)?;
            }
            receive(following.take(), [&sums.k, &sums.v], ops::add)?;
            following = Some(self.pass_on([&sums.k, &sums.v])?);
            Ok(())
        })?;
        ops::copy(&dq, &grads.q)?;
        receive(following, [&grads.k, &grads.v], ops::copy)
    }

    /// Calls `visit` with this rank's q beside each rank's k and v, while the next ones are on their way.
    fn circulate(
        &self,
        own: &AttentionInputs,
        mut visit: impl FnMut(&AttentionInputs, &[BlockPair]) -> Result<()>,
    ) -> Result<()> {
        let (rank, size) = (self.group.rank(), self.group.size());
        let dense = |x: &Tensor| dense_as(x, x.dtype());
        let mut block = AttentionInputs { q: own.q.clone(), k: dense(&own.k)?, v: dense(&own.v)? };
        for hops in 0..size {
            let next = (hops + 1 < size).then(|| self.pass_on([&block.k, &block.v])).transpose()?;
            visit(&block, &self.meetings((rank + size - hops) % size))?;
            for (arrived, slot) in
                next.map(Pending::wait).transpose()?.into_iter().flatten().zip([&mut block.k, &mut block.v])
            {
                *slot = arrived;
            }
        }
        Ok(())
    }

    /// Sends to the next rank, and receives the like from the one before.
    fn pass_on(&self, tensors: [&Tensor; 2]) -> Result<Pending<Vec<Tensor>>> {
        let (rank, size) = (self.group.rank(), self.group.size());
        let sends = tensors.map(|tensor| ((rank + 1) % size, tensor.clone()));
        let receives = tensors.iter().map(|tensor| Ok(((rank + size - 1) % size, tensor.empty_like()?)));
        Ok(self.group.exchange(sends.into(), receives.collect::<Result<_>>()?)?)
    }

    /// Leaves out the keys of `source` that lie after the queries, or wholly before their window.
    fn meetings(&self, source: usize) -> Vec<BlockPair<'_>> {
        let meeting = |[queries, keys]: [usize; 2]| {
            let length = self.segments[queries].length();
            let ahead = self.runs.segment(self.group.rank(), queries).checked_sub(self.runs.segment(source, keys))?;
            let span = Span { queries: &self.segments[queries], offset: ahead * length };
            let in_reach = self.op.window.is_none_or(|window| span.offset + 1 < window + length);
            in_reach.then_some(BlockPair { queries, keys, span })
        };
        [[0, 0], [0, 1], [1, 0], [1, 1]].into_iter().filter_map(meeting).collect()
    }
}

impl BlockPair<'_> {
    fn inputs(&self, AttentionInputs { q, k, v }: &AttentionInputs) -> Result<AttentionInputs> {
        Ok(AttentionInputs { q: segment(q, self.queries)?, k: segment(k, self.keys)?, v: segment(v, self.keys)? })
    }

    fn result(&self, Attended { o, log_sum }: &Attended) -> Result<Attended> {
        Ok(Attended { o: segment(o, self.queries)?, log_sum: segment(log_sum, self.queries)? })
    }
}

fn segment(both: &Tensor, which: usize) -> Result<Tensor> {
    let rows = both.height() / 2;
    Ok(both.rows(which * rows..(which + 1) * rows)?)
}

/// Writes what `pending` brings, if anything, to `targets`.
fn receive(
    pending: Option<Pending<Vec<Tensor>>>,
    targets: [&Tensor; 2],
    write: fn(&Tensor, &Tensor) -> primus_rt_kernels::Result<()>,
) -> Result<()> {
    let arrived = pending.map(Pending::wait).transpose()?.unwrap_or_default();
    Ok(arrived.iter().zip(targets).try_for_each(|(source, target)| write(source, target))?)
}
