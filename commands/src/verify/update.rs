//! Compares a Muon update in the layout with one on one rank, since Muon sends matrices between ranks.
//!
//! Both start from zero weights and take the same made-up gradient: orthogonalizing would magnify the differences in
//! rounding between two real ones.

use std::collections::BTreeMap;

use primus_rt_kernels::DType;
use primus_rt_model::{Algorithm, Region, State, Update};
use primus_rt_runtime::output::gather;
use primus_rt_runtime::setup::Workload;
use primus_rt_runtime::train::Trainer;
use primus_rt_runtime::{Consensus, Result};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::trial::on_one_rank;
use super::verdict::{Comparison, relative_error};

/// The errors that the iteration's rounding explains. Orthogonalizing the halves of a matrix apart gives far more.
const F32_BOUND: f64 = 1e-3;
const BF16_BOUND: f64 = 0.1;

/// The error of the tensor whose update is furthest off, if the optimizer is Muon. Every rank must call it.
pub(super) fn compare(workload: &Workload, micro_batch: usize) -> Result<Option<Comparison>> {
    if !matches!(workload.optimizer.algorithm, Algorithm::Muon(_)) {
        return Ok(None);
    }
    let got = updated_weights(workload.clone(), micro_batch)?;
    workload.device.reset_peak_memory()?;
    workload.mesh.world().on_rank_0(|| {
        let want = updated_weights(on_one_rank(workload), 1)?;
        let errors = got.values().zip(want.values()).map(|(got, want)| {
            relative_error(got.iter().zip(want).map(|(&got, &want)| (got.into(), want.into()))).abs()
        });
        let error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
        let bound = if workload.dtype == DType::F32 { F32_BOUND } else { BF16_BOUND };
        Ok(Some(Comparison { name: "update".into(), error, bound }))
    })
}

/// On rank 0, every tensor after the update.
fn updated_weights(workload: Workload, micro_batch: usize) -> Result<BTreeMap<String, Vec<f32>>> {
    let world = workload.mesh.world().clone();
    let Trainer { mut stage, optimizer, .. } = Trainer::new(workload, micro_batch)?;
    stage.shards.load(State::Weights, |region| Result::<_>::Ok(vec![0.0; region.elements()]))?;
    let grad_norm = stage.reduce_gradients()?;
    stage.shards.load(State::Gradient, |region| Result::<_>::Ok(made_up_gradient(region)))?;
    if let Some(mut optimizer) = optimizer {
        optimizer.update(&mut stage.shards, &grad_norm, Update { lr: 1.0, number: 1 })?;
    }
    let mut weights = BTreeMap::new();
    for unit in 0..stage.shards.units() {
        let tensors = gather::whole(&world, stage.shards.read(unit, State::Weights)?)?;
        weights.extend(tensors.into_iter().map(|(region, values)| (region.name, values)));
    }
    Ok(weights)
}

/// Values in ±1 that follow from the tensor's name and each element's place in it.
fn made_up_gradient(region: &Region) -> Vec<f32> {
    let seed = xxh3_64(region.name.as_bytes());
    let value = |row: usize, column: usize| {
        xxh3_64_with_seed(&(row << 32 | column).to_le_bytes(), seed) as i32 as f32 / i32::MAX as f32
    };
    region.rows.clone().flat_map(|row| region.columns.clone().map(move |column| value(row, column))).collect()
}
