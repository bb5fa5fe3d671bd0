//! How the crates above make the public types and take them apart. `primus-rt` exports none of this.

use std::sync::Arc;

use primus_rt_collectives as collectives;
use primus_rt_kernels as kernels;
use serde_json::{Map, Value};

use super::attention::UlyssesRing;
use super::{ContextExchange, Declare, Device, Error, Mesh, Options, Result, Sublayer};
use crate::named::Named;

/// Makes one layer's sublayer.
pub type BuildSublayer = dyn Fn(&mut Declare) -> Result<Box<dyn Sublayer>> + Send + Sync;

/// Makes one rank's context exchange, given `[custom]`.
pub type OpenExchange = dyn Fn(&Mesh, &Options) -> Result<Arc<dyn ContextExchange>> + Send + Sync;

/// The default of `parallel.context_exchange`.
pub fn ulysses_ring() -> Named<OpenExchange> {
    Named { name: "ulysses-ring".into(), value: Arc::new(|_: &Mesh, _: &Options| Ok(Arc::new(UlyssesRing) as _)) }
}

/// A rank's mesh and device, as a program sees them.
pub fn mesh(mesh: &collectives::Mesh, device: &kernels::Device) -> Mesh {
    Mesh { inner: mesh.clone(), device: Device(device.clone()) }
}

/// The `values` of the config's table `key`.
pub fn options(key: &str, values: Map<String, Value>) -> Options {
    Options { key: key.into(), values: Arc::new(values) }
}

/// An empty `[custom]`.
pub fn no_options() -> Options {
    options("custom", Map::new())
}

/// What a program's error holds.
pub fn cause(error: Error) -> crate::Error {
    error.0
}
