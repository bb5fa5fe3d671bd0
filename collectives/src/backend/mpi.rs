//! CPU ranks as processes, over MPI's point-to-point messages. MPI's own reductions leave the order of a sum open.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use mpi::traits::Communicator;
use mpi::{Threading, ffi};

use super::Session;
use super::host::{self, Transport};
use crate::{Error, Group, Result};

/// How long a waiting rank polls before it starts to sleep, and so lets ranks that share its core catch up.
const SPIN: Duration = Duration::from_micros(200);

/// Initialises MPI, which must agree with the launcher that this is `rank` of `size`.
pub(crate) fn open(rank: usize, size: usize) -> Result<(Group, Arc<dyn Session>)> {
    let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
        .ok_or_else(|| Error::Misuse("MPI is already initialised in this process".into()))?;
    let found = (universe.world().rank() as usize, universe.world().size() as usize);
    // Dropping it would finalise, which waits for every rank: a failed job must not.
    mem::forget(universe);
    if found != (rank, size) {
        return Err(Error::Refused(format!(
            "the launcher started {size} ranks, but MPI sees a job of {}; \
             use the mpirun of the MPI that primus-rt was built with, or srun --mpi=pmix",
            found.1
        )));
    }
    if threading < Threading::Serialized {
        return Err(Error::Refused("this MPI library lacks MPI_THREAD_SERIALIZED; build with one that has it".into()));
    }
    let mpi = Arc::new(Mpi { open: Mutex::new(true), aborted: AtomicBool::new(false) });
    Ok((host::world(mpi.clone(), rank, size), mpi))
}

struct Mpi {
    /// Held around every call. False once finalised.
    open: Mutex<bool>,
    aborted: AtomicBool,
}

impl Mpi {
    /// Polls, because nothing could wake a blocking wait when a peer fails.
    fn complete(&self, requests: &mut [ffi::MPI_Request]) -> Result<()> {
        let start = Instant::now();
        while !self.aborted.load(Ordering::Relaxed) {
            let mut done = 0;
            // SAFETY: the requests are live, their buffers too, and the caller holds the lock.
            unsafe {
                ffi::MPI_Testall(requests.len() as c_int, requests.as_mut_ptr(), &mut done, ffi::RSMPI_STATUSES_IGNORE)
            };
            if done != 0 {
                return Ok(());
            }
            if start.elapsed() < SPIN { thread::yield_now() } else { thread::sleep(Duration::from_micros(20)) }
        }
        Err(Error::Aborted)
    }
}

// MPI's default error handler ends the job, so a call that returns has succeeded.
impl Transport for Mpi {
    fn swap(&self, peers: &[usize], outgoing: Vec<Vec<u8>>, incoming: &[usize]) -> Result<Vec<Vec<u8>>> {
        let open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        if !*open || self.aborted.load(Ordering::Relaxed) {
            return Err(Error::Aborted);
        }
        let mut received: Vec<Vec<u8>> = incoming.iter().map(|&length| vec![0; length]).collect();
        let mut requests = Vec::new();
        for ((&peer, send), receive) in peers.iter().zip(&outgoing).zip(&mut received) {
            let (peer, mut request) = (peer as c_int, MaybeUninit::uninit());
            // SAFETY: each count is its buffer's length, which a round keeps far below 2^31. The buffers are left
            // alone until the requests complete, and leaked if they never do. Each call writes its request.
            unsafe {
                let (byte, world, out) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_COMM_WORLD, request.as_mut_ptr());
                ffi::MPI_Irecv(receive.as_mut_ptr().cast(), receive.len() as c_int, byte, peer, 0, world, out);
                requests.push(out.read());
                ffi::MPI_Isend(send.as_ptr().cast(), send.len() as c_int, byte, peer, 0, world, out);
                requests.push(out.read());
            }
        }
        if let Err(error) = self.complete(&mut requests) {
            mem::forget((outgoing, received));
            return Err(error);
        }
        Ok(received)
    }
}

impl Session for Mpi {
    fn abort(&self) {
        self.aborted.store(true, Ordering::Relaxed);
    }

    fn close(&self) -> Result<()> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        if mem::take(&mut *open) {
            // SAFETY: this thread initialised MPI, no request is pending, and no call follows.
            unsafe { ffi::MPI_Finalize() };
        }
        Ok(())
    }
}
