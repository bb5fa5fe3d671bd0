//! The built binary, end to end.
//!
//! The tests also run on a host without cargo: from the repository's root, with the binary's path in `PRIMUS_RT_BIN`.

mod support;

mod commands;
mod data;
mod export;
mod fetch;
mod hybrids;
mod parity;
mod published;
mod ranks;
mod refusals;
mod training;
