//! Collectives on CPU tensors, over any transport.
//!
//! Each rank owns a segment of the tensor and adds up all ranks' copies of it in rank order, so the bits depend on
//! neither timing nor transport.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use half::bf16;
use primus_rt_kernels::{DType, Tensor};

use super::{Backend, InFlight, Label, Work, bytes_of};
use crate::{Error, Reduce, Result};

/// The most bytes that a rank sends in one round. It bounds the copies in flight.
const ROUND_BYTES: usize = 1 << 22;

/// Carries bytes between the ranks of a job. Messages between one pair of ranks, along one axis, arrive in order.
pub(crate) trait Transport: Send + Sync {
    /// Sends each of `outgoing` to its rank, and returns a message for each rank and length of `incoming`. It may block
    /// until what it sends has been received.
    fn swap(&self, label: Label, outgoing: Vec<(usize, Vec<u8>)>, incoming: &[(usize, usize)]) -> Result<Vec<Vec<u8>>>;
}

/// The back end of the group of all `size` ranks of `transport`.
pub(crate) fn world(transport: Arc<dyn Transport>, rank: usize, size: usize) -> Arc<dyn Backend> {
    Arc::new(Host { transport, members: (0..size).collect(), rank })
}

struct Host {
    transport: Arc<dyn Transport>,
    /// Each member's rank in the job.
    members: Vec<usize>,
    rank: usize,
}

impl Host {
    /// For each round, the bytes of each rank's segment that it covers. The last segments may be short or empty.
    fn rounds(&self, whole: &Tensor) -> impl Iterator<Item = Vec<Range<usize>>> {
        let size = self.members.len();
        let bytes = bytes_of(whole);
        let width = whole.dtype().size();
        let segment = whole.len().div_ceil(size) * width;
        let piece = ROUND_BYTES.div_ceil(size).next_multiple_of(width);
        (0..segment).step_by(piece).map(move |start| {
            let end = segment.min(start + piece);
            (0..size).map(|rank| bytes.min(rank * segment + start)..bytes.min(rank * segment + end)).collect()
        })
    }

    /// Pairs each member's rank in the job with an item.
    fn for_members<T>(&self, items: impl IntoIterator<Item = T>) -> Vec<(usize, T)> {
        self.members.iter().copied().zip(items).collect()
    }

    fn reduce_segments(&self, label: Label, whole: &Tensor, reduce: Reduce) -> Result<()> {
        whole.with_bytes_mut(|bytes| {
            for pieces in self.rounds(whole) {
                let own = pieces[self.rank].clone();
                let outgoing = self.for_members(pieces.into_iter().map(|piece| bytes[piece].to_vec()));
                let copies = self.transport.swap(label, outgoing, &self.for_members(iter::repeat(own.len())))?;
                combine(&mut bytes[own], &copies, whole.dtype(), reduce)?;
            }
            Ok(())
        })?
    }

    fn gather_segments(&self, label: Label, whole: &Tensor) -> Result<()> {
        whole.with_bytes_mut(|bytes| {
            for pieces in self.rounds(whole) {
                let outgoing = self.for_members(iter::repeat(bytes[pieces[self.rank].clone()].to_vec()));
                let received =
                    self.transport.swap(label, outgoing, &self.for_members(pieces.iter().map(Range::len)))?;
                pieces.into_iter().zip(received).for_each(|(piece, received)| bytes[piece].copy_from_slice(&received));
            }
            Ok(())
        })?
    }

    fn exchange(&self, label: Label, sends: &[(usize, Tensor)], receives: &[(usize, Tensor)]) -> Result<()> {
        let copy = |(peer, tensor): &(usize, Tensor)| Ok((self.members[*peer], tensor.with_bytes(<[u8]>::to_vec)?));
        let outgoing = sends.iter().map(copy).collect::<Result<_>>()?;
        let incoming: Vec<_> = receives.iter().map(|(peer, tensor)| (self.members[*peer], bytes_of(tensor))).collect();
        for ((_, tensor), received) in receives.iter().zip(self.transport.swap(label, outgoing, &incoming)?) {
            tensor.with_bytes_mut(|bytes| bytes.copy_from_slice(&received))?;
        }
        Ok(())
    }
}

impl Backend for Host {
    fn start(&self, label: Label, work: Work) -> Result<Option<Arc<dyn InFlight>>> {
        if let Some(tensor) = work.tensors().into_iter().find(|tensor| !tensor.device().is_cpu()) {
            return Err(Error::Misuse(format!("{label} between CPU ranks was given {tensor:?}")));
        }
        let carry_out = || match work {
            Work::AllReduce(whole, reduce) => {
                self.reduce_segments(label, whole, reduce)?;
                self.gather_segments(label, whole)
            }
            Work::ReduceScatter(whole) => self.reduce_segments(label, whole, Reduce::Sum),
            Work::AllGather(whole) => self.gather_segments(label, whole),
            Work::Exchange { sends, receives } => self.exchange(label, sends, receives),
        };
        work.tensors()[0].device().timed(label.group(), || work.title(label), carry_out).map(|()| None)
    }

    fn split(&self, members: &[usize], rank: usize) -> Result<Arc<dyn Backend>> {
        let members = members.iter().map(|&member| self.members[member]).collect();
        Ok(Arc::new(Self { transport: self.transport.clone(), members, rank }))
    }
}

fn combine(result: &mut [u8], copies: &[Vec<u8>], dtype: DType, reduce: Reduce) -> Result<()> {
    match (dtype, reduce) {
        (DType::F32, Reduce::Sum) => fold(result, copies, |x: f32| x, |a, b| a + b, |x| x),
        (DType::F32, Reduce::Max) => fold(result, copies, |x: f32| x, f32::max, |x| x),
        (DType::Bf16, Reduce::Sum) => fold(result, copies, bf16::to_f32, |a, b| a + b, bf16::from_f32),
        (DType::Bf16, Reduce::Max) => fold(result, copies, bf16::to_f32, f32::max, bf16::from_f32),
        (DType::I32, Reduce::Sum) => fold(result, copies, |x: i32| x, i32::wrapping_add, |x| x),
        (DType::I32, Reduce::Max) => fold(result, copies, |x: i32| x, i32::max, |x| x),
        (DType::U8, Reduce::Max) => fold(result, copies, |x: u8| x, u8::max, |x| x),
        _ => return Err(Error::Misuse(format!("{dtype:?} cannot be reduced"))),
    }
    Ok(())
}

/// Reduces the `copies` in order, in the wider type `W`, and rounds once at the end.
fn fold<T: Pod, W: Copy>(
    result: &mut [u8],
    copies: &[Vec<u8>],
    widen: impl Fn(T) -> W,
    op: impl Fn(W, W) -> W,
    narrow: impl Fn(W) -> T,
) {
    let read = |bytes: &[u8]| widen(bytemuck::pod_read_unaligned(bytes));
    let mut totals: Vec<W> = copies[0].chunks_exact(size_of::<T>()).map(read).collect();
    for copy in &copies[1..] {
        for (total, bytes) in totals.iter_mut().zip(copy.chunks_exact(size_of::<T>())) {
            *total = op(*total, read(bytes));
        }
    }
    for (bytes, total) in result.chunks_exact_mut(size_of::<T>()).zip(totals) {
        bytes.copy_from_slice(bytemuck::bytes_of(&narrow(total)));
    }
}
