//! One group's collectives, and how their stream and the compute stream wait for each other.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use primus_rt_kernels::{DType, Device, Event, Gpu, Tensor};
use primus_rt_nccl_sys::{self as sys, Api, DataType, RedOp};

use super::library::check;
use super::{Channel, Comm, Nccl};
use crate::backend::{Backend, InFlight, Label, Work, bytes_of};
use crate::{Delay, Error, Reduce, Result, lock};

/// How long a [`Delay`] holds up its stream. The host queues hundreds of kernels in that time.
const PAUSE: Duration = Duration::from_millis(3);

/// The back end of one group of GPU ranks.
#[derive(Clone)]
pub(super) struct Communicator {
    pub nccl: Arc<Nccl>,
    pub channel: Arc<Channel>,
    pub rank: usize,
    pub size: usize,
    pub delay: Option<Delay>,
}

impl Communicator {
    /// Runs `call` with the `ncclComm_t`, under a lock that keeps it alive and away from other threads.
    fn with_comm(&self, call: impl FnOnce(&Api, sys::Comm) -> Result<()>) -> Result<()> {
        self.nccl.gpu.bind_to_thread()?;
        self.nccl.ensure_live()?;
        let comm = lock(&self.channel.comm);
        let result = call(&self.nccl.api, comm.as_ref().ok_or(Error::Aborted)?.0);
        self.nccl.ensure_live().and(result)
    }

    /// Queues `work` on this communicator's stream.
    ///
    /// # Safety
    ///
    /// `comm` must be lent by [`Self::with_comm`]. The tensors must be on this GPU, and stay out of the pool until the
    /// compute stream, in whose order the pool reuses them, has been made to follow the work.
    unsafe fn issue(&self, api: &Api, comm: sys::Comm, work: Work) -> Result<()> {
        let stream = self.channel.stream.raw();
        // The address and length of this rank's shard, as NCCL's in-place collectives expect it.
        let own = |whole: &Tensor| start_of(whole).wrapping_byte_add(self.rank * (bytes_of(whole) / self.size));
        let count = |whole: &Tensor| whole.len() / self.size;
        // SAFETY: the tensors are dense, and each count is within its tensor. The caller vouches for the rest.
        unsafe {
            match work {
                Work::AllReduce(whole, reduce) => {
                    let all = start_of(whole);
                    let op = if reduce == Reduce::Sum { RedOp::Sum } else { RedOp::Max };
                    let status = (api.all_reduce)(all, all, whole.len(), type_of(whole)?, op, comm, stream);
                    check(api, "ncclAllReduce", status)
                }
                Work::ReduceScatter(whole) => {
                    let all = start_of(whole);
                    let dtype = type_of(whole)?;
                    let status = (api.reduce_scatter)(all, own(whole), count(whole), dtype, RedOp::Sum, comm, stream);
                    check(api, "ncclReduceScatter", status)
                }
                Work::AllGather(whole) => {
                    let all = start_of(whole);
                    let dtype = type_of(whole)?;
                    check(api, "ncclAllGather", (api.all_gather)(own(whole), all, count(whole), dtype, comm, stream))
                }
                Work::Exchange { sends, receives } => {
                    let send = |(peer, tensor): &(usize, Tensor)| {
                        let from = start_of(tensor);
                        let bytes = bytes_of(tensor);
                        check(api, "ncclSend", (api.send)(from, bytes, DataType::Uint8, *peer as c_int, comm, stream))
                    };
                    let receive = |(peer, tensor): &(usize, Tensor)| {
                        let to = start_of(tensor);
                        let bytes = bytes_of(tensor);
                        check(api, "ncclRecv", (api.recv)(to, bytes, DataType::Uint8, *peer as c_int, comm, stream))
                    };
                    check(api, "ncclGroupStart", (api.group_start)())?;
                    let listed = sends.iter().try_for_each(send).and_then(|()| receives.iter().try_for_each(receive));
                    // The batch is ended after an error too, or this thread's later calls would join it.
                    listed.and(check(api, "ncclGroupEnd", (api.group_end)()))
                }
            }
        }
    }
}

fn start_of(tensor: &Tensor) -> *mut c_void {
    tensor.address() as *mut c_void
}

fn type_of(tensor: &Tensor) -> Result<DataType> {
    match tensor.dtype() {
        DType::F32 => Ok(DataType::Float32),
        DType::Bf16 => Ok(DataType::Bfloat16),
        DType::I32 => Ok(DataType::Int32),
        DType::U8 => Ok(DataType::Uint8),
        other => Err(Error::Misuse(format!("NCCL cannot carry {other:?}"))),
    }
}

impl Backend for Communicator {
    fn start(&self, label: Label, work: Work) -> Result<Option<Arc<dyn InFlight>>> {
        let gpu = &self.nccl.gpu;
        let stream = &self.channel.stream;
        // Another handle to the same card would have a compute stream of its own.
        let is_here = |tensor: &Tensor| tensor.device().as_gpu().is_some_and(|its| ptr::eq(its.stream(), gpu.stream()));
        if let Some(tensor) = work.tensors().into_iter().find(|tensor| !is_here(tensor)) {
            return Err(Error::Misuse(format!("{label} was given {tensor:?}, which is not this rank's GPU")));
        }
        // A receive waits too: the compute stream may still use its memory for the tensor that had it before.
        let due = gpu.stream().record()?;
        stream.wait(&due)?;
        match self.delay {
            Some(Delay::Communication) => stream.pause(PAUSE)?,
            Some(Delay::Compute) => gpu.stream().pause(PAUSE)?,
            None => {}
        }
        // SAFETY: the tensors are on this GPU, and the caller's `Pending` holds them until it has waited for `end`.
        let issue = || self.with_comm(|api, comm| unsafe { self.issue(api, comm, work) });
        gpu.timed_on(stream, label.group(), || work.title(label), issue)?;
        Ok(Some(Arc::new(Running { gpu: gpu.clone(), due, end: stream.record()? })))
    }

    fn split(&self, members: &[usize], rank: usize) -> Result<Arc<dyn Backend>> {
        // NCCL asks that the parent be idle, and it makes calls that wait for the whole device.
        self.nccl.drain()?;
        let color = members[0] as c_int;
        let mut part = ptr::null_mut();
        self.with_comm(|api, parent| {
            // SAFETY: `parent` is lent, `part` is a valid place for the result, and a null config inherits.
            let status = unsafe { (api.comm_split)(parent, color, rank as c_int, &mut part, ptr::null_mut()) };
            check(api, "ncclCommSplit", status)
        })?;
        Ok(Arc::new(Self { delay: self.delay, ..self.nccl.adopt(Comm(part), rank, members.len())? }))
    }

    fn device(&self) -> Device {
        Device::Gpu(self.nccl.gpu.clone())
    }

    /// Fails after an abort, which ends the kernels early and lets their streams go on as if all were well.
    fn check(&self) -> Result<()> {
        self.nccl.ensure_live()
    }

    fn with_delay(&self, delay: Delay) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Self { delay: Some(delay), ..self.clone() }))
    }
}

/// A collective that has been queued on a GPU.
struct Running {
    gpu: Gpu,
    /// The compute stream's event that the collective waits for.
    due: Event,
    /// The event after the collective on its own stream. Waiting for it waits for no later collective.
    end: Event,
}

// A device error reads as no progress here. The rank's own thread reports it.
impl InFlight for Running {
    fn wait(&self) -> Result<()> {
        Ok(self.gpu.stream().wait(&self.end)?)
    }

    fn is_due(&self) -> bool {
        self.due.is_done().unwrap_or(false)
    }

    fn has_ended(&self) -> bool {
        self.end.is_done().unwrap_or(false)
    }
}
