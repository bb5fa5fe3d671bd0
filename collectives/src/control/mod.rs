//! The control channel: TCP connections from every rank to rank 0, beside the collectives.
//!
//! Over it the ranks find each other, send heartbeats, confirm checkpoints, and agree on how the job ended. So a rank
//! that dies or hangs is named even while the others are stuck in a collective.
//!
//! | On | Part | Does |
//! | --- | --- | --- |
//! | Every rank | `supervisor` | Runs the rank's work on a thread, and ends it with the job. |
//! | | `handle` | Lets that work say what it is doing, and confirm a checkpoint. |
//! | | `client`, `heartbeat` | Send heartbeats, and wait for the job's outcome. |
//! | | `rendezvous`, `connection`, `wire` | Find rank 0, and carry the messages. |
//! | Rank 0 | `server` | Holds the sockets. |
//! | | `coordinator` | Starts the job, and decides its outcome. |
//! | | `watchdog`, `straggler` | Find ranks that are silent, hung or slow. |

mod client;
mod connection;
mod coordinator;
mod handle;
mod heartbeat;
mod names;
mod process;
mod rendezvous;
mod server;
mod straggler;
mod supervisor;
#[cfg(test)]
mod tests;
mod watchdog;
mod wire;

pub use self::handle::{Control, Phase};
pub(crate) use self::process::Process;
pub(crate) use self::supervisor::{Participant, supervise};
pub(crate) use self::wire::DeviceInfo;
