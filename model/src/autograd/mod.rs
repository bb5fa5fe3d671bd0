//! Reverse-mode autograd. A forward is written once; each op in it records its own backward on a [`Tape`].
//!
//! A recorded step owns the activations that it [`Saved`], and names weights only by
//! [`ParamId`](crate::params::ParamId). So memory is released as the backward goes, and FSDP can free the weights
//! between the passes. A collective is an op like any other, whose backward is its transpose.
//!
//! This module knows no layer. The ops are in `nn` and `parallel`, as methods of the tape.

mod backward;
mod checkpoint;
mod collective;
mod ctx;
mod custom;
mod pipelined_norm;
mod prefetch;
mod replay;
mod residual;
mod saved;
mod tape;
mod var;

pub(crate) use self::backward::{Backward, Recording, WeightSteps};
pub(crate) use self::collective::{Collective, PendingVar, WaitForGradient, WaitForOutput};
pub(crate) use self::ctx::Ctx;
pub(crate) use self::pipelined_norm::{Gathering, PipelinedNorm};
pub(crate) use self::residual::{Residual, ResidualGradWriter};
pub(crate) use self::saved::Saved;
pub(crate) use self::tape::Tape;
pub(crate) use self::var::{GradReader, GradWriter, Var};
