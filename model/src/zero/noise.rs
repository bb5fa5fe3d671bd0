//! Weights for a rehearsal, which only have to cost what real ones cost.

use primus_rt_kernels::{DType, Tensor, ops};

use super::{ShardedParams, quantize_shards};
use crate::error::Result;
use crate::params::{Init, Kind, Region};

/// The number of values that repeat through a buffer. It is eight times a prime, so rows of any usual width differ.
const PERIOD: usize = 8 * 32_749;

impl ShardedParams {
    /// Fills the weights with random values on the device, far faster than [`initialize`](Self::initialize).
    ///
    /// A simulated all-gather repeats this rank's shard. So all small parameters, be they gains, filters or decay
    /// rates, get values from one range that suits any of them.
    pub fn fill_with_noise(&mut self) -> Result<()> {
        let draw = |init: Init| {
            let values = init.values(0, &Region::whole("noise", &[PERIOD]));
            Tensor::from_f32(&self.device, DType::F32, 1, PERIOD, &values)
        };
        let matrices = draw(Init::Normal(0.02))?;
        let small = draw(Init::LogOfUniform([1.2, 2.0]))?;
        for (key, buffer) in self.units.iter_mut().flatten() {
            buffer.set_weights(|master| repeat(if key.kind == Kind::Small { &small } else { &matrices }, master))?;
        }
        quantize_shards(self.units.iter_mut().flat_map(|unit| unit.values_mut()))
    }
}

/// Fills the row `target` with copies of the row `pattern`, doubling the part that is done.
fn repeat(pattern: &Tensor, target: &Tensor) -> Result<()> {
    let mut done = pattern.len().min(target.len());
    ops::copy(&pattern.columns(0..done)?, &target.columns(0..done)?)?;
    while done < target.len() {
        let next = done.min(target.len() - done);
        ops::copy(&target.columns(0..next)?, &target.columns(done..done + next)?)?;
        done += next;
    }
    Ok(())
}
