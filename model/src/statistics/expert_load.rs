//! Expert load: the number of a step's tokens that each expert took, for metrics and for load balancing.

use std::ops::Range;
use std::sync::OnceLock;

use primus_rt_collectives::{Group, Reduce};
use primus_rt_kernels::{DType, Device, Tensor, ops, padded};

use crate::error::Result;
use crate::options::Balancing;
use crate::params::{ParamId, RouterDecl, RouterId};

/// How evenly a step's tokens were spread over the experts, on all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ExpertLoad {
    /// The busiest expert's tokens divided by its layer's mean, in the layer where that ratio is highest.
    pub busiest: f64,
    /// The number of experts, over all layers, that took no token.
    pub idle: u64,
    /// The auxiliary load-balancing loss, if it is on.
    pub aux_loss: Option<f64>,
}

/// The step's counters of tokens per expert, for every router of the model.
pub(crate) struct ExpertLoads {
    pub balancing: Balancing,
    /// Whether routes are fixed: see [`RunningStats::pin_routes`](super::RunningStats::pin_routes).
    pub pinned: bool,
    /// The first micro-batch's pins, if [all are to use them](super::RunningStats::route_evenly).
    pub kept_pins: Option<OnceLock<Tensor>>,
    routers: Vec<RouterDecl>,
    /// A row for each router: its counts, and then its auxiliary loss. Activation checkpointing runs the layers in
    /// reverse, so one sum of the loss over all routers would round differently.
    table: Tensor,
}

impl ExpertLoads {
    /// Zeroed counters, or `None` if there are no routers.
    pub(super) fn new(routers: &[RouterDecl], balancing: Balancing, device: &Device) -> Result<Option<Self>> {
        let Some(most) = routers.iter().map(|router| router.experts).max() else { return Ok(None) };
        let table = Tensor::zeros(device, DType::F32, routers.len(), padded(most + 1))?;
        Ok(Some(Self { balancing, pinned: false, kept_pins: None, routers: routers.to_vec(), table }))
    }

    /// The number of experts behind a router, which is the same in every layer.
    pub fn experts(&self) -> usize {
        self.routers[0].experts
    }

    /// A router's tokens per expert, for a forward pass to add to.
    pub fn counts(&self, RouterId(index): RouterId) -> Result<Tensor> {
        self.cells(index, 0..self.routers[index].experts)
    }

    /// A router's auxiliary loss, for a forward pass to add to.
    pub fn aux_loss(&self, RouterId(index): RouterId) -> Result<Tensor> {
        let experts = self.routers[index].experts;
        self.cells(index, experts..experts + 1)
    }

    pub(super) fn reduce(&self, world: &Group) -> Result<()> {
        Ok(world.all_reduce(self.table.clone(), Reduce::Sum)?.wait().map(drop)?)
    }

    /// What auxiliary-loss-free balancing adds to each router's bias.
    pub(super) fn bias_updates(&self) -> Result<Vec<(ParamId, Tensor)>> {
        let rate = self.balancing.bias_update as f32;
        let mut updates = Vec::new();
        for (index, router) in self.routers.iter().enumerate() {
            let Some(bias) = router.bias.filter(|_| rate > 0.0) else { continue };
            let update = Tensor::zeros(self.table.device(), DType::F32, 1, router.experts)?;
            ops::update_expert_bias(&update, &self.counts(RouterId(index))?, rate)?;
            updates.push((bias, update));
        }
        Ok(updates)
    }

    /// Summarizes the step's counts, and zeroes them for the next step. It waits for the device.
    pub(super) fn end_step(&self) -> Result<ExpertLoad> {
        let table = self.table.to_f32()?;
        self.table.zero()?;
        let mut load = ExpertLoad::default();
        let mut aux_loss = 0.0;
        for (router, row) in self.routers.iter().zip(table.chunks(self.table.width())) {
            let counts = || row[..router.experts].iter().copied().map(f64::from);
            let mean = counts().sum::<f64>() / router.experts as f64;
            load.busiest = counts().map(|count| count / mean).fold(load.busiest, f64::max);
            load.idle += counts().filter(|&count| count == 0.0).count() as u64;
            aux_loss += f64::from(row[router.experts]);
        }
        load.aux_loss = (self.balancing.sequence_weight > 0.0).then_some(aux_loss);
        Ok(load)
    }

    fn cells(&self, row: usize, columns: Range<usize>) -> Result<Tensor> {
        Ok(self.table.rows(row..row + 1)?.columns(columns)?)
    }
}
