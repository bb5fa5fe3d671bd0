//! Ranks as processes that a launcher started: over NCCL on GPUs, and over MPI on CPUs.

use std::env;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use primus_rt_kernels::{Device, Gpu};

use crate::backend::nccl::{Nccl, why_one_queue};
use crate::backend::{Backend, Session};
use crate::control::{DeviceInfo, Participant, Process, supervise};
use crate::{Error, Failure, Mesh, Placement, Result};

/// Runs `body` as this process's rank of a job, and returns when every rank has succeeded or any has failed,
/// panicked, died or stopped. After a failure `body` may still be stuck, so the process should exit at once.
///
/// One rank gives the failure to `report` as soon as it is known, before a launcher can kill the job. So does a rank
/// that cannot reach the others. Ranks on several hosts meet through a file in `shared` or the nearest parent that
/// exists. `timeout` is how long a rank may take to join, be silent, or keep the others waiting.
pub fn run_process<T: Send + 'static>(
    placement: &Placement,
    shared: &Path,
    timeout: Duration,
    report: impl Fn(&Failure),
    body: impl FnOnce(Job) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let own = placement.clone();
    supervise(placement, shared, timeout, report, move |participant| body(Job { placement: own, participant }))
}

/// A rank that has yet to join its peers on a device.
pub struct Job {
    placement: Placement,
    participant: Participant,
}

impl Job {
    /// Joins the other ranks: over NCCL if `device` is a GPU, which never initializes MPI, and else over MPI.
    pub fn join(self, device: &Device) -> Result<Mesh> {
        let _joining = self.participant.control.warm_up();
        let (backend, session) = device.as_gpu().map_or_else(|| self.join_cpus(), |gpu| self.join_gpus(gpu))?;
        let mesh = Mesh::new(self.placement.rank, self.placement.size, backend);
        self.participant.attach(session, mesh.world().monitor(), device.as_gpu())?;
        let one_queue = device.as_gpu().map(|gpu| why_one_queue(gpu.vendor())).transpose()?.flatten();
        mesh.with_control(self.participant.control).with_hosts(Process::own().host)?.with_queues(one_queue.is_some())
    }

    fn join_gpus(&self, gpu: &Gpu) -> Result<(Arc<dyn Backend>, Arc<dyn Session>)> {
        let Placement { rank, size, .. } = self.placement;
        let nccl = Nccl::load(gpu)?;
        let nccl_id = if rank == 0 { nccl.unique_id()? } else { Vec::new() };
        let device = DeviceInfo::Gpu { uuid: gpu.uuid()?, host_id: env::var("NCCL_HOSTID").ok(), nccl_id };
        let DeviceInfo::Gpu { nccl_id, .. } = self.participant.await_peers(device)? else { return Err(Error::Aborted) };
        nccl.open(&nccl_id, rank, size)
    }

    fn join_cpus(&self) -> Result<(Arc<dyn Backend>, Arc<dyn Session>)> {
        let Placement { launcher, size, serves_mpi, .. } = self.placement;
        #[cfg(feature = "mpi")]
        if serves_mpi {
            self.participant.await_peers(DeviceInfo::Cpu)?;
            return crate::backend::mpi::open(self.placement.rank, size);
        }
        let way_out = match (cfg!(feature = "mpi"), serves_mpi) {
            (true, _) => "start them with mpirun or `srun --mpi=pmix`",
            (false, true) => "build primus-rt with `--features mpi`",
            (false, false) => "build primus-rt with `--features mpi` and start it with mpirun or `srun --mpi=pmix`",
        };
        Err(Error::Refused(format!(
            "{launcher} started {size} ranks on the CPU, where processes need MPI; {way_out}, \
             or use `--ranks {size}` without a launcher"
        )))
    }
}
