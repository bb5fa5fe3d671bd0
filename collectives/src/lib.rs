//! Rank discovery, the mesh and process groups of primus-rt.
//!
//! [`run_threads`] and [`run_process`] start a rank's work and hand it a [`Mesh`], whose [`Group`]s carry the
//! collectives. The work may fail or panic on any rank at any time: the job then ends with one [`Failure`].
//!
//! This crate is a part of `primus-rt`. Only what that crate re-exports is kept stable between releases.

mod backend;
mod connect;
mod control;
mod error;
mod group;
mod layout;
mod mesh;
mod monitor;
mod placement;
mod ranks;
mod self_check;
#[cfg(test)]
mod tests;

pub use backend::links::Links;
pub use backend::nccl::{Communicators, nccl_name, nccl_version, set_nccl_variables, why_one_queue};
pub use backend::rehearsal::Rehearsal;
pub use backend::{Backend, Delay, InFlight, Label, Reduce, Work};
pub use control::{Control, Phase};
pub use error::{Error, Failure, Result};
pub use group::{Group, Pending, Traffic};
pub use layout::{Axis, Layout};
pub use mesh::Mesh;
pub use monitor::{Call, Monitor, Progress};
pub use placement::{Launcher, Placement};
use primus_rt_kernels::lock;
pub use ranks::{Job, run_process, run_threads, run_threads_strict};
pub use self_check::self_check;

/// Whether this build can join CPU processes over MPI.
pub const HAS_MPI: bool = cfg!(feature = "mpi");

/// The stack of a rank's thread: what a process's main thread usually gets.
const RANK_STACK_BYTES: usize = 8 << 20;
