//! GPU ranks, over NCCL or RCCL, which has the same interface.
//!
//! Communicators deadlock unless their kernels start in the same order on all ranks. Where NCCL keeps the host's order
//! itself, each communicator has a stream of its own, so that groups overlap each other as well as the compute stream.
//! Otherwise they all share one.

mod communicator;
mod library;
mod memory;

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{ptr, thread};

use primus_rt_kernels::ops::{COLLECTIVE_CLUSTER, COLLECTIVE_SMS};
use primus_rt_kernels::{Gpu, Stream, Vendor};
use primus_rt_nccl_sys::{self as sys, Api, UniqueId};

use self::communicator::Communicator;
use self::library::check;
pub use self::library::{nccl_name, nccl_version, set_nccl_variables, why_one_queue};
pub use self::memory::Communicators;
use super::{Backend, Session};
use crate::{Error, Result, lock};

/// NCCL on one GPU.
pub(crate) struct Nccl {
    api: Api,
    gpu: Gpu,
    /// The stream of all communicators, if they must share one.
    only_stream: Option<Arc<Stream>>,
    /// The communicators in the order of their creation, which is the same on all ranks.
    channels: Mutex<Vec<Arc<Channel>>>,
    aborted: AtomicBool,
}

/// A communicator and its stream.
struct Channel {
    /// The communicator, locked around every call so that it is not freed in use. An abort or the close empties it.
    comm: Mutex<Option<Comm>>,
    /// The same communicator, for reading its errors while a call is stuck in it. It is emptied first.
    watched: Mutex<Option<Comm>>,
    stream: Arc<Stream>,
}

impl Channel {
    /// Takes the communicator away from every other thread, unless that has been done.
    fn take(&self) -> Option<Comm> {
        lock(&self.watched).take();
        lock(&self.comm).take()
    }
}

/// A live `ncclComm_t`.
struct Comm(sys::Comm);

// SAFETY: NCCL lets any thread use a communicator, one at a time, which its `Channel` ensures. Its errors may be
// read beside any call.
unsafe impl Send for Comm {}

impl Nccl {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let api = library::load(gpu.vendor())?;
        let is_ordered = library::why_unordered(&api, gpu.vendor())?.is_none();
        let only_stream = if is_ordered { None } else { Some(gpu.stream().new_urgent()?.into()) };
        Ok(Self { api, gpu: gpu.clone(), only_stream, channels: Mutex::default(), aborted: AtomicBool::new(false) })
    }

    /// The id that rank 0 makes and every rank passes to [`Self::open`].
    pub fn unique_id(&self) -> Result<Vec<u8>> {
        self.gpu.bind_to_thread()?;
        let mut id = UniqueId([0; _]);
        // SAFETY: `id` is a valid place for the result.
        check(&self.api, "ncclGetUniqueId", unsafe { (self.api.get_unique_id)(&mut id) })?;
        Ok(id.0.to_vec())
    }

    /// Creates the communicator of all `size` ranks, and blocks until they have all called it.
    pub fn open(self, id: &[u8], rank: usize, size: usize) -> Result<(Arc<dyn Backend>, Arc<dyn Session>)> {
        let id = UniqueId(id.try_into().map_err(|_| Error::Transport("rank 0 sent no valid NCCL id".into()))?);
        // NCCL takes the GPU of the thread's current context.
        self.gpu.bind_to_thread()?;
        let mut comm = ptr::null_mut();
        // SAFETY: `comm` is a valid place for the result, the config outlives the call, and NCCL checks the rest.
        let status =
            unsafe { (self.api.comm_init_rank)(&mut comm, size as c_int, id, rank as c_int, &mut self.config()) };
        check(&self.api, "ncclCommInitRankConfig", status)?;
        let nccl = Arc::new(self);
        Ok((Arc::new(nccl.adopt(Comm(comm), rank, size)?), nccl))
    }

    /// The limits of every communicator, since those that are split off inherit them. `NCCL_MAX_CTAS` overrides them.
    ///
    /// Fewer blocks leave more SMs to the kernels that a collective overlaps, and take less memory for each peer.
    /// Blackwell's links are twice as fast as Hopper's, and AMD's need a block for every few GB/s.
    fn config(&self) -> sys::Config {
        let mut config = sys::Config::default();
        if self.gpu.vendor() == Vendor::Nvidia {
            let is_after_hopper = self.gpu.architecture().starts_with("sm_1");
            config.max_blocks = COLLECTIVE_SMS as c_int * if is_after_hopper { 2 } else { 1 };
            config.cluster_size = COLLECTIVE_CLUSTER as c_int;
        }
        config
    }

    fn adopt(self: &Arc<Self>, comm: Comm, rank: usize, size: usize) -> Result<Communicator> {
        let stream = self.only_stream.clone().map_or_else(|| self.gpu.stream().new_urgent().map(Arc::new), Ok)?;
        let channel =
            Arc::new(Channel { watched: Mutex::new(Some(Comm(comm.0))), comm: Mutex::new(Some(comm)), stream });
        lock(&self.channels).push(channel.clone());
        Ok(Communicator { nccl: self.clone(), channel, rank, size, delay: None })
    }

    fn ensure_live(&self) -> Result<()> {
        if self.aborted.load(Ordering::SeqCst) { Err(Error::Aborted) } else { Ok(()) }
    }

    /// Blocks until every collective has ended.
    fn drain(&self) -> Result<()> {
        let channels = lock(&self.channels).clone();
        Ok(channels.iter().try_for_each(|channel| channel.stream.synchronize())?)
    }
}

impl Session for Nccl {
    fn fault(&self) -> Option<String> {
        let channels = lock(&self.channels).clone();
        channels.iter().find_map(|channel| {
            let watched = lock(&channel.watched);
            let mut error = sys::SUCCESS;
            // SAFETY: the lock keeps the communicator alive, and `error` is a valid place for the result.
            unsafe { (self.api.comm_get_async_error)(watched.as_ref()?.0, &mut error) };
            (![sys::SUCCESS, sys::IN_PROGRESS].contains(&error)).then(|| library::describe(&self.api, error))
        })
    }

    fn abort(&self) {
        self.aborted.store(true, Ordering::SeqCst);
        let abort = |channel: &Channel| {
            let Some(Comm(comm)) = channel.take() else { return };
            let _ = self.gpu.bind_to_thread();
            // SAFETY: the communicator is live, and no other thread can reach it any more.
            unsafe { (self.api.comm_abort)(comm) };
        };
        // All at once: an abort waits for its own kernels, which may be queued behind those of another communicator.
        let channels = lock(&self.channels).clone();
        thread::scope(|scope| {
            for channel in &channels {
                if thread::Builder::new().spawn_scoped(scope, || abort(channel)).is_err() {
                    abort(channel);
                }
            }
        });
    }

    fn close(&self) -> Result<()> {
        self.gpu.bind_to_thread()?;
        self.drain()?;
        let channels = lock(&self.channels).clone();
        channels.iter().rev().filter_map(|channel| channel.take()).try_for_each(|Comm(comm)| {
            // SAFETY: the communicator is live, idle, and forgotten here.
            check(&self.api, "ncclCommDestroy", unsafe { (self.api.comm_destroy)(comm) })
        })
    }
}
