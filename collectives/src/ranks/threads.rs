//! CPU ranks as the threads of one process.

use std::sync::Arc;
use std::thread;

use crate::backend::threads::{self, Mailboxes};
use crate::{Control, Failure, Mesh, RANK_STACK_BYTES, Result};

/// Runs `body` on `size` CPU ranks, each a thread, and returns their results in rank order.
///
/// When a rank fails or panics, collectives that need it return [`Error::Aborted`](crate::Error::Aborted). The failure
/// returned is the cause, and names its rank unless every rank gave the same one. Ranks that all wait for each other,
/// or meet in different collectives, get an error that says so.
pub fn run_threads<T: Send>(size: usize, body: impl Fn(Mesh) -> Result<T, Failure> + Sync) -> Result<Vec<T>, Failure> {
    run(size, false, body)
}

/// As [`run_threads`], but nothing is buffered: a batch of sends and receives ends only when each of its peers is in a
/// batch that mirrors it, and that can end too.
///
/// That is the worst that NCCL may do, so an order of collectives that ends here ends there too.
pub fn run_threads_strict<T: Send>(
    size: usize,
    body: impl Fn(Mesh) -> Result<T, Failure> + Sync,
) -> Result<Vec<T>, Failure> {
    run(size, true, body)
}

fn run<T: Send>(
    size: usize,
    strict: bool,
    body: impl Fn(Mesh) -> Result<T, Failure> + Sync,
) -> Result<Vec<T>, Failure> {
    let mailboxes = Arc::new(Mailboxes::new(size, strict));
    let results: Vec<Result<T, Failure>> = thread::scope(|scope| {
        let spawn = |(rank, control)| {
            let mailboxes = &mailboxes;
            let body = &body;
            let mesh = Mesh::new(rank, size, threads::world(mailboxes.clone(), rank, size));
            let work = move || {
                let result = Failure::catch(|| body(mesh.with_control(control)));
                mailboxes.leave(rank, result.is_ok());
                result
            };
            let builder = thread::Builder::new().name(format!("rank {rank}")).stack_size(RANK_STACK_BYTES);
            builder.spawn_scoped(scope, work).inspect_err(|_| mailboxes.leave(rank, false))
        };
        let handles: Vec<_> = Control::for_threads(size).into_iter().enumerate().map(spawn).collect();
        handles.into_iter().map(|thread| thread?.join().expect("a rank's panics are caught")).collect()
    });
    let mut failures: Vec<(usize, Failure)> =
        results.iter().enumerate().filter_map(|(rank, result)| Some((rank, result.as_ref().err()?.clone()))).collect();
    failures.sort_by_key(|&(rank, _)| mailboxes.was_aborted(rank));
    Failure::of_job(&failures, size).map_or_else(|| results.into_iter().collect(), Err)
}
