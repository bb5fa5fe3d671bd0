//! How many of a step's tokens each expert took, which steers the routers' biases.

use std::ops::Range;

use primus_rt_collectives::{Group, Reduce};
use primus_rt_kernels::{DType, Device, Tensor, ops, padded};

use super::ParamId;
use crate::error::Result;
use crate::options::Balancing;

/// The declaration of a router whose choices are counted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tally {
    pub experts: usize,
    pub bias: Option<ParamId>,
}

/// Its place among the declarations.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TallyId(pub(super) usize);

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

pub(crate) struct Loads {
    pub balancing: Balancing,
    /// See [`ShardedParams::pin_routes`](super::ShardedParams::pin_routes).
    pub pinned: bool,
    tallies: Vec<Tally>,
    /// A row for each router of the whole model: its counts, and then its balancing loss. Recompute meets the layers
    /// in reverse, so one sum for all of them would round differently.
    table: Tensor,
}

impl Loads {
    /// There are none without routers.
    pub(super) fn new(tallies: &[Tally], balancing: Balancing, device: &Device) -> Result<Option<Self>> {
        let Some(most) = tallies.iter().map(|tally| tally.experts).max() else { return Ok(None) };
        let table = Tensor::zeros(device, DType::F32, tallies.len(), padded(most + 1))?;
        Ok(Some(Self { balancing, pinned: false, tallies: tallies.to_vec(), table }))
    }

    /// Those of a router. A model's all have as many.
    pub fn experts(&self) -> usize {
        self.tallies[0].experts
    }

    /// For a pass to add to.
    pub fn counts(&self, TallyId(index): TallyId) -> Result<Tensor> {
        self.cells(index, 0..self.tallies[index].experts)
    }

    /// Likewise.
    pub fn aux_loss(&self, TallyId(index): TallyId) -> Result<Tensor> {
        let experts = self.tallies[index].experts;
        self.cells(index, experts..experts + 1)
    }

    pub(super) fn reduce(&self, world: &Group) -> Result<()> {
        Ok(world.all_reduce(self.table.clone(), Reduce::Sum)?.wait().map(drop)?)
    }

    /// What loss-free balancing adds to each bias.
    pub(super) fn bias_steps(&self) -> Result<Vec<(ParamId, Tensor)>> {
        let (rate, mut steps) = (self.balancing.bias_update as f32, Vec::new());
        for (index, tally) in self.tallies.iter().enumerate() {
            let Some(bias) = tally.bias.filter(|_| rate > 0.0) else { continue };
            let step = Tensor::zeros(self.table.device(), DType::F32, 1, tally.experts)?;
            ops::update_expert_bias(&step, &self.counts(TallyId(index))?, rate)?;
            steps.push((bias, step));
        }
        Ok(steps)
    }

    /// Sums the step up, and starts the next from zero. It waits for the device.
    pub(super) fn take(&self) -> Result<ExpertLoad> {
        let (table, width, mut load) = (self.table.to_f32()?, self.table.width(), ExpertLoad::default());
        self.table.zero()?;
        let mut aux_loss = 0.0;
        for (tally, row) in self.tallies.iter().zip(table.chunks(width)) {
            let counts = || row[..tally.experts].iter().copied().map(f64::from);
            let mean = counts().sum::<f64>() / tally.experts as f64;
            load.busiest = counts().map(|count| count / mean).fold(load.busiest, f64::max);
            load.idle += counts().filter(|&count| count == 0.0).count() as u64;
            aux_loss += f64::from(row[tally.experts]);
        }
        load.aux_loss = (self.balancing.sequence_weight > 0.0).then_some(aux_loss);
        Ok(load)
    }

    fn cells(&self, row: usize, columns: Range<usize>) -> Result<Tensor> {
        Ok(self.table.rows(row..row + 1)?.columns(columns)?)
    }
}
