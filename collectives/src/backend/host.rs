//! Collectives on CPU tensors, over any transport.
//!
//! Each rank owns a segment and adds up its copies in rank order, so the bits depend on neither timing nor transport.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use half::bf16;
use primus_rt_kernels::{DType, Tensor};

use super::{Backend, Collective, InFlight};
use crate::{Error, Group, Reduce, Result};

/// The most bytes that a rank sends in one round. It bounds the copies in flight, and keeps MPI's counts in an `int`.
const ROUND_BYTES: usize = 1 << 22;

/// Carries bytes between the ranks of a job, in order for each pair of them.
pub(crate) trait Transport: Send + Sync {
    /// Sends `outgoing[i]` to rank `peers[i]`, and returns the `incoming[i]` bytes that it sent here.
    fn swap(&self, peers: &[usize], outgoing: Vec<Vec<u8>>, incoming: &[usize]) -> Result<Vec<Vec<u8>>>;
}

/// All `size` ranks of `transport`.
pub(crate) fn world(transport: Arc<dyn Transport>, rank: usize, size: usize) -> Group {
    Group::new(rank, size, Arc::new(Host { transport, members: (0..size).collect(), rank }))
}

struct Host {
    transport: Arc<dyn Transport>,
    /// Each member's rank in the job.
    members: Vec<usize>,
    rank: usize,
}

impl Host {
    /// For each round, the bytes of each rank's segment that it covers. The last segments may be short or empty.
    fn rounds(&self, bytes: usize, width: usize) -> impl Iterator<Item = Vec<Range<usize>>> {
        let size = self.members.len();
        let segment = (bytes / width).div_ceil(size) * width;
        let piece = ROUND_BYTES.div_ceil(size).next_multiple_of(width);
        (0..segment).step_by(piece).map(move |start| {
            let end = segment.min(start + piece);
            (0..size).map(|rank| bytes.min(rank * segment + start)..bytes.min(rank * segment + end)).collect()
        })
    }

    fn reduce_segments(&self, whole: &mut [u8], dtype: DType, reduce: Reduce) -> Result<()> {
        for pieces in self.rounds(whole.len(), dtype.size()) {
            let own = pieces[self.rank].clone();
            let outgoing = pieces.iter().map(|piece| whole[piece.clone()].to_vec()).collect();
            let copies = self.transport.swap(&self.members, outgoing, &vec![own.len(); pieces.len()])?;
            combine(&mut whole[own], &copies, dtype, reduce)?;
        }
        Ok(())
    }

    fn gather_segments(&self, whole: &mut [u8], width: usize) -> Result<()> {
        for pieces in self.rounds(whole.len(), width) {
            let outgoing = vec![whole[pieces[self.rank].clone()].to_vec(); pieces.len()];
            let lengths: Vec<usize> = pieces.iter().map(Range::len).collect();
            for (piece, bytes) in pieces.into_iter().zip(self.transport.swap(&self.members, outgoing, &lengths)?) {
                whole[piece].copy_from_slice(&bytes);
            }
        }
        Ok(())
    }
}

impl Backend for Host {
    fn start(&self, collective: Collective, whole: &Tensor) -> Result<Option<Box<dyn InFlight>>> {
        if !whole.device().is_cpu() {
            return Err(Error::Misuse(format!("{collective:?} between CPU ranks was given {whole:?}")));
        }
        let dtype = whole.dtype();
        whole.with_bytes_mut(|bytes| match collective {
            Collective::AllReduce(reduce) => {
                self.reduce_segments(bytes, dtype, reduce)?;
                self.gather_segments(bytes, dtype.size())
            }
            Collective::ReduceScatter => self.reduce_segments(bytes, dtype, Reduce::Sum),
            Collective::AllGather => self.gather_segments(bytes, dtype.size()),
        })??;
        Ok(None)
    }

    fn all_gather_host(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let mut whole = bytes.repeat(self.members.len());
        self.gather_segments(&mut whole, 1)?;
        Ok(whole)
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
        _ => return Err(Error::Misuse(format!("{dtype:?} cannot be reduced"))),
    }
    Ok(())
}

/// Folds the `copies`, first to last, as the wider `W`, and rounds once.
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
