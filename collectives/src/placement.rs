//! Which rank this process is, from the variables that its launcher set.

use std::env;

use xxhash_rust::xxh3::xxh3_128;

use crate::{Error, Result};

/// What started a job's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// A parent that set [`Placement::child_variables`].
    Parent,
    /// `torchrun --no-python`.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// Hydra, the `mpiexec` of MPICH and Intel MPI.
    Mpich,
    /// Slurm's `srun`.
    Slurm,
}

impl std::fmt::Display for Launcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Parent => "--ranks",
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "mpirun",
            Self::Mpich => "mpiexec",
            Self::Slurm => "srun",
        })
    }
}

/// The variables of one launcher.
struct LauncherVariables {
    launcher: Launcher,
    /// A variable that only this launcher sets.
    marker: &'static str,
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    /// The variable with the number of ranks on this host. Slurm's lists every host, so it is a plain number only on
    /// one host.
    local_size: &'static str,
    /// The variables that together identify this job, step and restart.
    identity: &'static [&'static str],
}

/// The launchers, innermost first: the others run inside Slurm jobs, and torchrun under mpirun too.
const LAUNCHERS: [LauncherVariables; 5] = [
    LauncherVariables {
        launcher: Launcher::Parent,
        marker: "PRIMUS_RT_JOB",
        rank: "PRIMUS_RT_RANK",
        size: "PRIMUS_RT_SIZE",
        local_rank: "PRIMUS_RT_RANK",
        local_size: "PRIMUS_RT_SIZE",
        identity: &["PRIMUS_RT_JOB"],
    },
    LauncherVariables {
        launcher: Launcher::Torchrun,
        marker: "TORCHELASTIC_RUN_ID",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
        identity: &["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"],
    },
    LauncherVariables {
        launcher: Launcher::OpenMpi,
        marker: "OMPI_COMM_WORLD_SIZE",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        identity: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"],
    },
    LauncherVariables {
        launcher: Launcher::Mpich,
        marker: "MPI_LOCALRANKID",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
        identity: &[],
    },
    LauncherVariables {
        launcher: Launcher::Slurm,
        marker: "SLURM_STEP_ID",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        identity: &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
    },
];

/// The first of the step ids that Slurm gives its batch, extern and interactive steps. They run a script or a shell,
/// not ranks.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// The most ranks in a job, so that a wrong variable cannot ask for a table of any size.
const MAX_RANKS: usize = 1 << 20;

/// A process's place in a job that a launcher started.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Placement {
    /// The launcher that started the process.
    pub launcher: Launcher,
    /// The process's rank, from 0.
    pub rank: usize,
    /// How many ranks the job has.
    pub size: usize,
    /// The process's index among the ranks of its host.
    pub local_rank: usize,
    pub(crate) one_host: bool,
    /// Whether `MPI_Init` can find the peers. Under `srun` without PMIx it would abort the process.
    pub(crate) serves_mpi: bool,
    /// The job's id: the same on every rank, and different for other jobs.
    pub(crate) key: u128,
}

impl Placement {
    /// This process's place, or `None` if no launcher started it.
    pub fn from_env() -> Result<Option<Self>> {
        Self::read(&|name| env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// The variables that make a child process `rank` of `size` on this host. `job` must be unique to the job.
    pub fn child_variables(job: &str, rank: usize, size: usize) -> [(&'static str, String); 3] {
        let [parent, ..] = LAUNCHERS;
        [(parent.marker, job.into()), (parent.rank, rank.to_string()), (parent.size, size.to_string())]
    }

    /// Which of the `visible` GPUs this rank takes. A rank that a launcher bound to one GPU sees only that one.
    pub fn gpu(&self, visible: usize) -> usize {
        self.local_rank % visible.max(1)
    }

    pub(crate) fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let Some(names) = LAUNCHERS.iter().find(|names| variable(names.marker).is_some()) else { return Ok(None) };
        let LauncherVariables { launcher, marker, .. } = *names;
        let is_step = |step: String| step.parse::<u32>().is_ok_and(|step| step < FIRST_SPECIAL_STEP);
        if launcher == Launcher::Slurm && !variable(marker).is_some_and(is_step) {
            return Ok(None);
        }
        let number = |name: &str, range: std::ops::Range<usize>| {
            let value = variable(name).unwrap_or_default();
            value.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
                Error::Refused(format!(
                    "{name} = {value:?}: under {launcher} it is a number from {} to {}; \
                     unset {marker} if {launcher} did not start this process",
                    range.start,
                    range.end - 1
                ))
            })
        };
        let size = number(names.size, 1..MAX_RANKS + 1)?;
        Ok(Some(Self {
            launcher,
            size,
            rank: number(names.rank, 0..size)?,
            local_rank: number(names.local_rank, 0..size)?,
            one_host: variable(names.local_size) == Some(size.to_string()),
            serves_mpi: match launcher {
                Launcher::OpenMpi | Launcher::Mpich => true,
                Launcher::Slurm => variable("PMIX_RANK").is_some(),
                Launcher::Parent | Launcher::Torchrun => false,
            },
            key: key(names, size, variable),
        }))
    }
}

fn key(names: &LauncherVariables, size: usize, variable: &dyn Fn(&str) -> Option<String>) -> u128 {
    let mut identity: Vec<String> = names.identity.iter().filter_map(|name| variable(name)).collect();
    if identity.is_empty() {
        // The launcher names no job. Two at once with one command in one folder would also share their output.
        identity.push(format!("{:?} {:?}", env::current_dir().ok(), env::args_os()));
    }
    xxh3_128(format!("{} {size} {identity:?}", names.launcher).as_bytes())
}
