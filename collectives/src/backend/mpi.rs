//! CPU ranks as processes, over MPI's point-to-point messages. MPI's own reductions leave the order of a sum open.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use mpi::traits::Communicator;
use mpi::{Threading, ffi};

use super::host::{self, Transport};
use super::{Backend, Label, Session};
use crate::{Error, Result, lock};

/// How long a waiting rank polls before it starts to sleep, and so lets ranks that share its core catch up.
const SPIN: Duration = Duration::from_micros(200);
/// The most bytes in one MPI message, whose count is an `int`. The pieces of a longer one arrive in order.
const PIECE_BYTES: usize = 1 << 22;

/// Initializes MPI, which must agree with the launcher that this is `rank` of `size`.
pub(crate) fn open(rank: usize, size: usize) -> Result<(Arc<dyn Backend>, Arc<dyn Session>)> {
    let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
        .ok_or_else(|| Error::Misuse("MPI is already initialized in this process".into()))?;
    let found = (universe.world().rank() as usize, universe.world().size() as usize);
    // Dropping it would call `MPI_Finalize`, which waits for every rank: a failed job must not.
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
    /// Whether MPI is usable. It is locked around every call, and false after `MPI_Finalize`.
    open: Mutex<bool>,
    aborted: AtomicBool,
}

impl Mpi {
    /// Waits for `requests` by polling, because nothing could wake a blocking wait when a peer fails.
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
    fn swap(&self, label: Label, outgoing: Vec<(usize, Vec<u8>)>, incoming: &[(usize, usize)]) -> Result<Vec<Vec<u8>>> {
        let open = lock(&self.open);
        if !*open || self.aborted.load(Ordering::Relaxed) {
            return Err(Error::Aborted);
        }
        let tag = label.axis.map_or(0, |axis| axis as c_int + 1);
        let mut requests = Vec::new();
        let mut received: Vec<Vec<u8>> = incoming.iter().map(|&(_, length)| vec![0; length]).collect();
        // SAFETY: each count is its piece's length. The buffers are left alone until the requests complete, and leaked
        // if they never do. Each call writes its request.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            let world = ffi::RSMPI_COMM_WORLD;
            let mut request = MaybeUninit::uninit();
            for (&(peer, _), bytes) in incoming.iter().zip(&mut received) {
                for piece in bytes.chunks_mut(PIECE_BYTES) {
                    let to = piece.as_mut_ptr().cast();
                    let count = piece.len() as c_int;
                    ffi::MPI_Irecv(to, count, byte, peer as c_int, tag, world, request.as_mut_ptr());
                    requests.push(request.assume_init_read());
                }
            }
            for (peer, bytes) in &outgoing {
                for piece in bytes.chunks(PIECE_BYTES) {
                    let from = piece.as_ptr().cast();
                    let count = piece.len() as c_int;
                    ffi::MPI_Isend(from, count, byte, *peer as c_int, tag, world, request.as_mut_ptr());
                    requests.push(request.assume_init_read());
                }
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
        let mut open = lock(&self.open);
        if mem::take(&mut *open) {
            // SAFETY: this thread initialized MPI, no request is pending, and no call follows.
            unsafe { ffi::MPI_Finalize() };
        }
        Ok(())
    }
}
