//! CPU ranks as the threads of one process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use super::host::{self, Transport};
use crate::{Error, Failure, Mesh, RANK_STACK_BYTES, Result};

/// Runs `body` on `size` CPU ranks, each a thread, and returns their results in rank order.
///
/// When a rank fails or panics, its peers' next collectives return [`Error::Aborted`]. The failure returned is the
/// cause, and names its rank unless every rank gave the same one.
pub fn run_threads<T: Send>(size: usize, body: impl Fn(Mesh) -> Result<T, Failure> + Sync) -> Result<Vec<T>, Failure> {
    let endpoints = Endpoint::connect(size);
    let results: Vec<Result<T, Failure>> = thread::scope(|scope| {
        let spawn = |(rank, endpoint): (usize, &Arc<Endpoint>)| {
            let mesh = Mesh::new(host::world(endpoint.clone(), rank, size));
            let (departure, body) = (Departure(endpoint.clone()), &body);
            thread::Builder::new().name(format!("rank {rank}")).stack_size(RANK_STACK_BYTES).spawn_scoped(scope, || {
                let _departure = departure;
                Failure::catch(|| body(mesh))
            })
        };
        let threads: Vec<_> = endpoints.iter().enumerate().map(spawn).collect();
        threads.into_iter().map(|thread| thread?.join().expect("a rank's panics are caught")).collect()
    });
    let mut failures: Vec<(usize, Failure)> =
        results.iter().enumerate().filter_map(|(rank, result)| Some((rank, result.as_ref().err()?.clone()))).collect();
    failures.sort_by_key(|&(rank, _)| endpoints[rank].woken.load(Ordering::Relaxed));
    Failure::of_job(&failures, size).map_or_else(|| results.into_iter().collect(), Err)
}

/// A rank's ends of a channel to and from every rank.
struct Endpoint {
    /// Emptied when the rank ends, which wakes whoever waits for it.
    to: Mutex<Vec<Sender<Vec<u8>>>>,
    from: Mutex<Vec<Receiver<Vec<u8>>>>,
    /// Whether this rank's failure is only the effect of another's.
    woken: AtomicBool,
}

impl Endpoint {
    fn connect(size: usize) -> Vec<Arc<Self>> {
        let mut senders = vec![Vec::new(); size];
        let mut channel = |source: usize| {
            let (sender, receiver) = mpsc::channel();
            senders[source].push(sender);
            receiver
        };
        let receivers: Vec<Vec<_>> = (0..size).map(|_| (0..size).map(&mut channel).collect()).collect();
        let endpoint = |(to, from)| Self { to: Mutex::new(to), from: Mutex::new(from), woken: AtomicBool::new(false) };
        senders.into_iter().zip(receivers).map(endpoint).map(Arc::new).collect()
    }
}

impl Transport for Endpoint {
    fn swap(&self, peers: &[usize], outgoing: Vec<Vec<u8>>, incoming: &[usize]) -> Result<Vec<Vec<u8>>> {
        let to = self.to.lock().unwrap_or_else(PoisonError::into_inner);
        for (&peer, bytes) in peers.iter().zip(outgoing) {
            to.get(peer).and_then(|sender| sender.send(bytes).ok()).ok_or(Error::Aborted)?;
        }
        let from = self.from.lock().unwrap_or_else(PoisonError::into_inner);
        let receive = |(&peer, &expected): (&usize, &usize)| match from[peer].recv() {
            Ok(bytes) if bytes.len() == expected => Ok(bytes),
            Ok(bytes) => Err(Error::Misuse(format!(
                "rank {peer} sent {} bytes where {expected} were due: the ranks are in different collectives",
                bytes.len()
            ))),
            Err(_) => {
                self.woken.store(true, Ordering::Relaxed);
                Err(Error::Aborted)
            }
        };
        peers.iter().zip(incoming).map(receive).collect()
    }
}

/// Hangs up when a rank ends or its thread fails to start, even if its groups live on.
struct Departure(Arc<Endpoint>);

impl Drop for Departure {
    fn drop(&mut self) {
        self.0.to.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }
}
