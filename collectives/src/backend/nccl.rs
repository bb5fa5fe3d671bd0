//! GPU ranks, over NCCL.
//!
//! All of a process's communicators use one stream beside the compute stream, so their kernels run in the order in
//! which they were issued. That is what keeps several communicators from deadlocking on any version of NCCL.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use primus_rt_kernels::{DType, Device, Event, Gpu, Stream, Tensor};
use primus_rt_nccl_sys::{self as sys, Api, DataType, RedOp, UniqueId};

use super::{Backend, Collective, InFlight, Session};
use crate::{Error, Group, Reduce, Result};

/// The version of the NCCL that GPU ranks would use, or why there is none.
pub fn nccl_version() -> Result<String> {
    let (api, mut code) = (load()?, 0);
    // SAFETY: `code` is a valid place for the result.
    check(&api, "ncclGetVersion", unsafe { (api.get_version)(&mut code) })?;
    Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
}

fn load() -> Result<Api> {
    // SAFETY: these are NCCL's own file names.
    unsafe { Api::load(sys::NCCL) }.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        Error::Refused(format!(
            "{} cannot be loaded ({cause}), and several GPU ranks need it; \
             install NCCL 2.18 or later and add its folder to LD_LIBRARY_PATH",
            sys::NCCL[0]
        ))
    })
}

fn check(api: &Api, call: &str, status: sys::Status) -> Result<()> {
    if status == sys::SUCCESS {
        return Ok(());
    }
    // SAFETY: both return C strings that NCCL keeps, and the second ignores its communicator.
    let [kind, detail] = unsafe {
        [(api.get_error_string)(status), (api.get_last_error)(ptr::null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    Err(Error::Transport(format!(
        "{call} failed with status {status}, {kind}: {}. NCCL_DEBUG=INFO shows more. If each rank is bound to one GPU, \
         let it see all of its host's, as with `srun --gpu-bind=none`",
        detail.trim()
    )))
}

/// A live `ncclComm_t`.
#[derive(Clone, Copy)]
struct Comm(sys::Comm);

// SAFETY: NCCL lets any thread use a communicator, one at a time, which `Nccl::comms` ensures.
unsafe impl Send for Comm {}

/// NCCL on one GPU.
pub(crate) struct Nccl {
    api: Api,
    gpu: Gpu,
    stream: Stream,
    /// Held around every call on a communicator, so none is freed while in use. Emptied by an abort or the close.
    comms: Mutex<Vec<Comm>>,
}

impl Nccl {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        Ok(Self { api: load()?, gpu: gpu.clone(), stream: gpu.new_stream()?, comms: Mutex::default() })
    }

    /// What rank 0 makes and every rank passes to [`Self::open`].
    pub fn unique_id(&self) -> Result<Vec<u8>> {
        self.gpu.bind_to_thread()?;
        let mut id = UniqueId([0; _]);
        // SAFETY: `id` is a valid place for the result.
        check(&self.api, "ncclGetUniqueId", unsafe { (self.api.get_unique_id)(&mut id) })?;
        Ok(id.0.to_vec())
    }

    /// Blocks until all `size` ranks have called it.
    pub fn open(self, id: &[u8], rank: usize, size: usize) -> Result<(Group, Arc<dyn Session>)> {
        let id = UniqueId(id.try_into().map_err(|_| Error::Transport("rank 0 sent no valid NCCL id".into()))?);
        // NCCL takes the GPU of the thread's current context.
        self.gpu.bind_to_thread()?;
        let mut comm = ptr::null_mut();
        // SAFETY: `comm` is a valid place for the result, and NCCL checks the rest.
        let status = unsafe { (self.api.comm_init_rank)(&mut comm, size as c_int, id, rank as c_int) };
        check(&self.api, "ncclCommInitRank", status)?;
        self.comms().push(Comm(comm));
        let nccl = Arc::new(self);
        Ok((Group::new(rank, size, Arc::new(Communicator { nccl: nccl.clone(), index: 0, rank, size })), nccl))
    }

    fn comms(&self) -> MutexGuard<'_, Vec<Comm>> {
        self.comms.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Session for Nccl {
    fn abort(&self) {
        let comms = std::mem::take(&mut *self.comms());
        let _ = self.gpu.bind_to_thread();
        for Comm(comm) in comms {
            // SAFETY: the communicator is live, and no other thread can reach it any more.
            unsafe { (self.api.comm_abort)(comm) };
        }
    }

    fn close(&self) -> Result<()> {
        self.gpu.bind_to_thread()?;
        self.stream.synchronize()?;
        self.comms().drain(..).rev().try_for_each(|Comm(comm)| {
            // SAFETY: the communicator is live, idle, and forgotten here.
            check(&self.api, "ncclCommDestroy", unsafe { (self.api.comm_destroy)(comm) })
        })
    }
}

struct Communicator {
    nccl: Arc<Nccl>,
    /// Its place in `nccl.comms`.
    index: usize,
    rank: usize,
    size: usize,
}

impl Communicator {
    fn live(&self, comms: &[Comm]) -> Result<sys::Comm> {
        comms.get(self.index).map(|comm| comm.0).ok_or(Error::Aborted)
    }

    /// Queues `collective` on the communication stream.
    fn issue(&self, collective: Collective, whole: &Tensor) -> Result<()> {
        let Nccl { api, gpu, stream, .. } = &*self.nccl;
        let dtype = match whole.dtype() {
            DType::F32 => DataType::Float32,
            DType::Bf16 => DataType::Bfloat16,
            DType::I32 => DataType::Int32,
            other => return Err(Error::Misuse(format!("NCCL cannot carry {other:?}"))),
        };
        let count = whole.len() / self.size;
        let all = whole.address() as *mut c_void;
        let own = all.wrapping_byte_add(self.rank * count * whole.dtype().size());
        gpu.bind_to_thread()?;
        let comms = self.nccl.comms();
        let (comm, stream) = (self.live(&comms)?, stream.raw());
        // SAFETY: `whole` is dense and on this GPU, and `own` is where nccl.h puts a rank's shard for work in place.
        // The caller's `Pending` keeps the memory until the compute stream, in whose order the pool reuses it, has
        // been made to follow this one. The lock keeps `comm` alive and to this thread.
        let (call, status) = unsafe {
            match collective {
                Collective::AllReduce(reduce) => {
                    let op = match reduce {
                        Reduce::Sum => RedOp::Sum,
                        Reduce::Max => RedOp::Max,
                    };
                    ("ncclAllReduce", (api.all_reduce)(all, all, whole.len(), dtype, op, comm, stream))
                }
                Collective::ReduceScatter => {
                    ("ncclReduceScatter", (api.reduce_scatter)(all, own, count, dtype, RedOp::Sum, comm, stream))
                }
                Collective::AllGather => ("ncclAllGather", (api.all_gather)(own, all, count, dtype, comm, stream)),
            }
        };
        check(api, call, status)
    }
}

impl Backend for Communicator {
    fn start(&self, collective: Collective, whole: &Tensor) -> Result<Option<Box<dyn InFlight>>> {
        let Nccl { gpu, stream, .. } = &*self.nccl;
        // Another handle to the same card would have a compute stream of its own.
        if whole.device().as_gpu().is_none_or(|other| other.stream().raw() != gpu.stream().raw()) {
            return Err(Error::Misuse(format!("{collective:?} was given {whole:?}, which is not this rank's GPU")));
        }
        stream.wait(&gpu.stream().record()?)?;
        self.issue(collective, whole)?;
        Ok(Some(Box::new(Running { gpu: gpu.clone(), end: stream.record()? })))
    }

    fn all_gather_host(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let words: Vec<i32> = bytemuck::pod_collect_to_vec(&bytes.repeat(self.size));
        let whole = Tensor::from_i32(&Device::Gpu(self.nccl.gpu.clone()), &words)?;
        self.start(Collective::AllGather, &whole)?.map_or(Ok(()), InFlight::wait)?;
        let words = whole.to_i32()?;
        // An abort ends the kernel early, which leaves this rank's own bytes in every slot.
        self.live(&self.nccl.comms())?;
        Ok(bytemuck::pod_collect_to_vec(&words))
    }

    fn split(&self, members: &[usize], rank: usize) -> Result<Arc<dyn Backend>> {
        let Nccl { api, gpu, stream, .. } = &*self.nccl;
        gpu.bind_to_thread()?;
        // NCCL asks that the parent be idle.
        stream.synchronize()?;
        let mut comms = self.nccl.comms();
        let (parent, color, mut part) = (self.live(&comms)?, members[0] as c_int, ptr::null_mut());
        // SAFETY: the lock keeps `parent` alive, `part` is a valid place for the result, and a null config inherits.
        let status = unsafe { (api.comm_split)(parent, color, rank as c_int, &mut part, ptr::null_mut()) };
        check(api, "ncclCommSplit", status)?;
        comms.push(Comm(part));
        Ok(Arc::new(Self { nccl: self.nccl.clone(), index: comms.len() - 1, rank, size: members.len() }))
    }
}

struct Running {
    gpu: Gpu,
    end: Event,
}

impl InFlight for Running {
    fn wait(self: Box<Self>) -> Result<()> {
        Ok(self.gpu.stream().wait(&self.end)?)
    }
}
