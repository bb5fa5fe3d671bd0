//! Starting a rank's work, as a thread or as a process, and giving it its [`Mesh`](crate::Mesh).

mod process;
mod threads;

pub use self::process::{Job, run_process};
pub use self::threads::{run_threads, run_threads_strict};
