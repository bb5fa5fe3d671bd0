//! Conversions between the public types and the internal ones, for the other crates. `primus-rt` exports none of this.

use std::sync::Arc;

use primus_rt_collectives as collectives;
use primus_rt_kernels as kernels;
use serde_json::{Map, Value};

use super::attention::CustomExchange;
use super::custom_sublayer::CustomSublayer;
use super::{ContextExchange, Declare, Device, Error, Mesh, Options, Result, Sublayer};
use crate::named::Named;
use crate::nn::{self, UlyssesRing};
use crate::spec::SublayerCode;
use crate::stage::Stage;
use crate::sublayer::BuildCustom;

/// Wraps a user's function that builds a sublayer, for a model's spec to carry.
pub fn sublayer<S: Sublayer + 'static>(
    build: impl Fn(&mut Declare) -> Result<S> + Send + Sync + 'static,
) -> Arc<SublayerCode> {
    let build: BuildCustom =
        Box::new(move |declare, model, spec| Ok(Box::new(CustomSublayer::new(&build, declare, model, spec)?)));
    Arc::new(build)
}

/// Makes one rank's context exchange, given its mesh and the config's `[custom]` table.
pub type OpenExchange = dyn Fn(&Mesh, &Options) -> Result<OpenedExchange> + Send + Sync;

/// One rank's context exchange, built-in or a user's.
pub struct OpenedExchange(Arc<dyn nn::ContextExchange>);

/// Wraps a user's function that opens a context exchange.
pub fn exchange<E: ContextExchange + 'static>(
    open: impl Fn(&Mesh, &Options) -> Result<E> + Send + Sync + 'static,
) -> Arc<OpenExchange> {
    Arc::new(move |mesh, custom| Ok(OpenedExchange(Arc::new(CustomExchange(open(mesh, custom)?)))))
}

/// The default of `parallel.context_exchange`.
pub fn ulysses_ring() -> Named<OpenExchange> {
    Named { name: "ulysses-ring".into(), value: Arc::new(|_, _| Ok(OpenedExchange(Arc::new(UlyssesRing)))) }
}

/// The context exchange that a config has chosen.
#[derive(Clone, Debug)]
pub struct Exchange {
    /// The function that opens the exchange on a rank.
    pub code: Named<OpenExchange>,
    /// The config's `[custom]` table.
    pub custom: Options,
}

impl Default for Exchange {
    fn default() -> Self {
        Self { code: ulysses_ring(), custom: no_options() }
    }
}

impl Exchange {
    /// Opens this rank's exchange, or returns `None` without context parallelism. Every rank must call it.
    pub fn open(&self, ranks: &collectives::Mesh, device: &kernels::Device) -> crate::Result<Option<OpenedExchange>> {
        let open = || (self.code.value)(&mesh(ranks, device), &self.custom).map_err(cause);
        (ranks.group(collectives::Axis::Context).size() > 1).then(open).transpose()
    }

    /// Opens the exchange, and makes `stage` use it. Every rank must call it.
    pub fn install(&self, stage: &mut Stage) -> crate::Result<()> {
        let ctx = stage.ctx();
        if let Some(OpenedExchange(exchange)) = self.open(ctx.mesh, ctx.device)? {
            stage.exchange = exchange;
        }
        Ok(())
    }
}

/// A rank's mesh and device, as a program sees them.
pub fn mesh(mesh: &collectives::Mesh, device: &kernels::Device) -> Mesh {
    Mesh { inner: mesh.clone(), device: Device(device.clone()) }
}

/// The `values` of the config's table `key`.
pub fn options(key: &str, values: Map<String, Value>) -> Options {
    Options::new(key, values)
}

/// An empty `[custom]`.
pub fn no_options() -> Options {
    options("custom", Map::new())
}

/// The internal error inside a public one.
pub fn cause(error: Error) -> crate::Error {
    error.0
}
