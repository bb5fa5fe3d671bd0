//! How many of a step's tokens each expert took, which steers the routers' biases.

use std::ops::Range;

use primus_rt_collectives::{Group, Reduce};
use primus_rt_kernels::{DType, Device, Tensor, ops, padded};

use crate::error::Result;
use crate::options::Balancing;
use crate::params::{ParamId, RouterDecl, RouterId};

/// How evenly a step's tokens were spread, over all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ExpertLoad {
    /// The tokens of a layer's busiest expert over that layer's mean, in the layer where that is most.
    pub busiest: f64,
    /// The experts of all layers that took no token.
    pub idle: u64,
    /// What balancing added to the loss, if that is on.
    pub aux_loss: Option<f64>,
}

pub(crate) struct ExpertLoads {
    pub balancing: Balancing,
    /// See [`ShardedParams::pin_routes`](crate::ShardedParams::pin_routes).
    pub pinned: bool,
    routers: Vec<RouterDecl>,
    /// A row for each router of the whole model: its counts, and then its balancing loss. Recompute meets the layers
    /// in reverse, so one sum for all of them would round differently.
    table: Tensor,
}

impl ExpertLoads {
    /// There are none without routers.
    pub(crate) fn new(routers: &[RouterDecl], balancing: Balancing, device: &Device) -> Result<Option<Self>> {
        let Some(most) = routers.iter().map(|router| router.experts).max() else { return Ok(None) };
        let table = Tensor::zeros(device, DType::F32, routers.len(), padded(most + 1))?;
        Ok(Some(Self { balancing, pinned: false, routers: routers.to_vec(), table }))
    }

    /// Those of a router. A model's all have as many.
    pub fn experts(&self) -> usize {
        self.routers[0].experts
    }

    /// For a pass to add to.
    pub fn counts(&self, RouterId(index): RouterId) -> Result<Tensor> {
        self.cells(index, 0..self.routers[index].experts)
    }

    /// Likewise.
    pub fn aux_loss(&self, RouterId(index): RouterId) -> Result<Tensor> {
        let experts = self.routers[index].experts;
        self.cells(index, experts..experts + 1)
    }

    pub(crate) fn reduce(&self, world: &Group) -> Result<()> {
        Ok(world.all_reduce(self.table.clone(), Reduce::Sum)?.wait().map(drop)?)
    }

    /// What loss-free balancing adds to each bias.
    pub(crate) fn bias_steps(&self) -> Result<Vec<(ParamId, Tensor)>> {
        let (rate, mut steps) = (self.balancing.bias_update as f32, Vec::new());
        for (index, router) in self.routers.iter().enumerate() {
            let Some(bias) = router.bias.filter(|_| rate > 0.0) else { continue };
            let step = Tensor::zeros(self.table.device(), DType::F32, 1, router.experts)?;
            ops::update_expert_bias(&step, &self.counts(RouterId(index))?, rate)?;
            steps.push((bias, step));
        }
        Ok(steps)
    }

    /// Sums the step up, and starts the next from zero. It waits for the device.
    pub(crate) fn take(&self) -> Result<ExpertLoad> {
        let (table, width, mut load) = (self.table.to_f32()?, self.table.width(), ExpertLoad::default());
        self.table.zero()?;
        let mut aux_loss = 0.0;
        for (router, row) in self.routers.iter().zip(table.chunks(width)) {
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
