//! A stand-in for a collective, for rehearsing a job on one GPU: it reads what would be sent, writes what would be
//! received, and holds SMs for as long as the links would take.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use std::time::Duration;

use crate::{DType, Error, Result, Stream, Tensor};

/// The most SMs that one collective holds. NCCL is limited to as many blocks, and GEMMs that overlap it leave them free.
pub const COLLECTIVE_SMS: usize = 16;
/// The size of the clusters in which Hopper runs a collective's blocks. Our GEMMs run in pairs, so they leave pairs.
pub const COLLECTIVE_CLUSTER: usize = 2;

/// The memory traffic of one collective.
pub struct Transfer {
    moves: Vec<Move>,
}

/// Reads all of `source`, and fills `target` with as many copies of it as fit. Without a source it writes noise.
struct Move {
    source: Option<Run>,
    target: Option<Run>,
}

/// The bytes of dense tensors that follow each other in one buffer.
#[derive(Clone)]
struct Run {
    first: Tensor,
    bytes: usize,
}

impl Transfer {
    /// A transfer that reads `sent` and writes `received`, all dense and on one device.
    ///
    /// A received tensor gets the rows of sent ones that have its dtype and width, since zeros would make later kernels
    /// faster than real values do. If there are none, it gets small random numbers if it holds floats.
    pub fn new(sent: &[Tensor], received: &[Tensor]) -> Result<Self> {
        let all = || sent.iter().chain(received);
        let is_apart = |tensor: &Tensor| all().take(1).any(|first| !first.device().shares_memory_with(tensor.device()));
        if let Some(tensor) = all().find(|tensor| !tensor.is_dense() || is_apart(tensor)) {
            return Err(Error::argument("transfer", format!("{tensor:?} has gaps, or is on another device")));
        }
        let sources = runs(sent);
        let mut reads = vec![0; sources.len()];
        let mut moves = Vec::new();
        for target in runs(received) {
            let alike = (0..sources.len()).filter(|&index| sources[index].has_rows_of(&target.first));
            let source = alike.min_by_key(|&index| reads[index]).inspect(|&index| reads[index] += 1);
            if source.is_some() || matches!(target.first.dtype(), DType::F32 | DType::Bf16) {
                moves.push(Move { source: source.map(|index| sources[index].clone()), target: Some(target) });
            }
        }
        let unread = sources.into_iter().zip(reads).filter(|&(_, reads)| reads == 0);
        moves.extend(unread.map(|(source, _)| Move { source: Some(source), target: None }));
        Ok(Self { moves })
    }

    /// Runs the transfer as NCCL would: on at most `sms` SMs, at a steady rate, for `time`. `stream` is the compute
    /// stream by default. The CPU sleeps for that time.
    pub fn run(&self, time: Duration, sms: usize, stream: Option<&Stream>) -> Result<()> {
        match self.moves.first().and_then(Move::tensor).map(Tensor::device) {
            Some(device) if !device.is_cpu() => gpu::run(device, &self.moves, time, sms, stream),
            _ => self.fill().map(|()| std::thread::sleep(time)),
        }
    }

    /// Only writes the received tensors, as fast as the device can, on the compute stream.
    pub fn fill(&self) -> Result<()> {
        let writes = &self.moves[..self.moves.partition_point(|step| step.target.is_some())];
        match writes.first().and_then(Move::tensor).map(Tensor::device) {
            Some(device) if !device.is_cpu() => gpu::fill(device, writes),
            _ => writes.iter().try_for_each(cpu::run),
        }
    }
}

impl Move {
    fn tensor(&self) -> Option<&Tensor> {
        self.source.as_ref().or(self.target.as_ref()).map(|run| &run.first)
    }
}

impl Run {
    fn has_rows_of(&self, tensor: &Tensor) -> bool {
        (self.first.dtype(), self.first.width()) == (tensor.dtype(), tensor.width())
    }

    fn ends_at(&self, tensor: &Tensor) -> bool {
        self.first.shares_buffer_with(tensor) && self.first.byte_offset() + self.bytes == tensor.byte_offset()
    }
}

/// Joins the tensors that follow each other in memory, as the messages of an all-to-all do.
fn runs(tensors: &[Tensor]) -> Vec<Run> {
    let mut runs = Vec::<Run>::new();
    for tensor in tensors.iter().filter(|tensor| !tensor.is_empty()) {
        match runs.iter_mut().rfind(|run| run.has_rows_of(tensor) && run.ends_at(tensor)) {
            Some(run) => run.bytes += tensor.bytes(),
            None => runs.push(Run { first: tensor.clone(), bytes: tensor.bytes() }),
        }
    }
    runs
}
