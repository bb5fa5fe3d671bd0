//! Context parallelism.

mod ring;
mod state_passing;
mod ulysses;

pub(crate) use self::ring::Ring;
pub(crate) use self::state_passing::Toward;
pub(crate) use self::ulysses::SharedHeads;
