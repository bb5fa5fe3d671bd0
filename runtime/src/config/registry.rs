//! The schedules, context exchanges and sublayers that a config can name.

use std::sync::Arc;

use primus_rt_model::api::bridge::{self, OpenExchange};
use primus_rt_model::api::{self, ContextExchange, Declare, Mesh, Options, Sublayer};
use primus_rt_model::{Named, SublayerCode};

use crate::pipeline::{Schedule, ScheduleKind};

/// The parts that a config can name. The default registry has the built-in ones.
///
/// Adding a part under a name that is taken, in any letter case, replaces the earlier part.
#[derive(Clone, Debug)]
pub struct Registry {
    pub(crate) schedules: Vec<Named<dyn Schedule>>,
    pub(crate) exchanges: Vec<Named<OpenExchange>>,
    /// A program's own sublayers. The built-in ones are not listed, since they are part of a model's stored form.
    pub sublayers: Vec<Named<SublayerCode>>,
}

impl Default for Registry {
    fn default() -> Self {
        let schedules = ScheduleKind::ALL.map(Named::from).into();
        Self { schedules, exchanges: vec![bridge::ulysses_ring()], sublayers: Vec::new() }
    }
}

impl Registry {
    /// Adds a value of `parallel.schedule`.
    pub fn add_schedule(&mut self, name: &str, schedule: impl Schedule + 'static) {
        add(&mut self.schedules, name, Arc::new(schedule));
    }

    /// Adds a value of `parallel.context_exchange`.
    pub fn add_exchange<E: ContextExchange + 'static>(
        &mut self,
        name: &str,
        open: impl Fn(&Mesh, &Options) -> api::Result<E> + Send + Sync + 'static,
    ) {
        add(&mut self.exchanges, name, bridge::exchange(open));
    }

    /// Adds a value of `model.mlp` and of the entries of `model.pattern`.
    pub fn add_sublayer<S: Sublayer + 'static>(
        &mut self,
        name: &str,
        build: impl Fn(&mut Declare) -> api::Result<S> + Send + Sync + 'static,
    ) {
        add(&mut self.sublayers, name, bridge::sublayer(build));
    }
}

fn add<T: ?Sized>(all: &mut Vec<Named<T>>, name: &str, value: Arc<T>) {
    let new = Named { name: name.into(), value };
    match all.iter_mut().find(|known| known.is_called(name)) {
        Some(known) => *known = new,
        None => all.push(new),
    }
}
