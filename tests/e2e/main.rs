//! The built binary, end to end.
//!
//! The tests also run on a host without cargo: from the repository's root, with the binary's path in `PRIMUS_RT_BIN`.

mod compare;
mod copies;
mod fixtures;
mod running;
mod runs;
mod support;

mod amd;
mod balancing;
mod branching;
mod budgets;
mod chat;
mod commands;
mod convert;
mod data;
mod distill;
mod evaluation;
mod experts;
mod export;
mod families;
mod fetch;
mod groups;
mod guides;
mod hosts;
mod hybrids;
mod launchers;
mod layouts;
mod library;
mod lora;
mod muon;
mod parity;
mod plan;
mod precision;
mod published;
mod ranks;
mod refusals;
mod rehearse;
mod released;
mod report;
mod resuming;
mod signals;
mod slurm;
mod survival;
mod tensorboard;
mod tokenizers;
mod trace;
mod training;
mod translate;
mod verify;
mod watchdog;
