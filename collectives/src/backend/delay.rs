//! `PRIMUS_RT_DELAY`: delays that expose a missing wait between the compute stream and a communication stream.

use std::str::FromStr;

use crate::{Error, Result};

/// The GPU stream to hold up at every collective, to check that the results do not depend on timing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delay {
    /// Collectives run late, which exposes ops that do not wait for them.
    Communication,
    /// Ops run late, which exposes collectives that do not wait for them.
    Compute,
}

impl FromStr for Delay {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "communication" => Ok(Self::Communication),
            "compute" => Ok(Self::Compute),
            _ => Err(Error::Refused(format!("there is no stream {name:?} to delay; use communication or compute"))),
        }
    }
}
