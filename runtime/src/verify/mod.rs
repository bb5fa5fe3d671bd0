//! One step in a config's layout, against the same step on one rank.

#[cfg(test)]
mod tests;
mod trial;
mod verdict;

use std::collections::{BTreeMap, HashMap};

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_data::Batch;
use primus_rt_kernels::{DType, Device};
use primus_rt_model::{Purpose, Region, ShardedParams, State};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use self::trial::{Subject, Trial, alone};
pub use self::verdict::{Comparison, Verification};
use self::verdict::{Deviation, Results};
use crate::memory::Plan;
use crate::session::Session;
use crate::together::Together;
use crate::trainer::Trainer;
use crate::weights::Weights;
use crate::workload::Workload;
use crate::{Config, Error, Event, Observer, Result, gather};

/// The steps with nudged weights that measure how far rounding alone moves each gradient.
const PROBES: u64 = 2;
const NUDGED_ONE_IN: u64 = 64;

/// Runs the first step of `config` in its layout and on one rank, and compares every gradient. Nothing is written.
///
/// A step that is too large for one rank is made smaller, and the layout is kept. All ranks get the result.
pub fn verify(config: &Config, device: &Device, mesh: &Mesh, observer: &mut dyn Observer) -> Result<Verification> {
    let session = &Session::open(config, device, mesh, Purpose::Train, None, observer)?;
    let (world, dp) = (session.world(), session.mesh.group(Axis::Dp));
    let mut trial = world.on_lead(|| Trial::choose(session))?;
    trial.spec = trial.spec.bind(&config.registry.sublayers);
    let (subject, shrunk) = (Subject::new(&trial, session)?, trial.changes(session)?);
    let workload = subject.workload(&trial, session);
    let notes = workload.describe().into_iter().chain(shrunk.iter().cloned());
    notes.for_each(|note| observer.observe(Event::Note(&note)));
    if world.size() == 1 {
        observer.observe(Event::Warning("one rank has no layout to test; use --ranks, or the run's launcher"));
    }

    let rows = dp.rank() * trial.sequences..(dp.rank() + 1) * trial.sequences;
    let batch = world.agree_on_input(trial.batch(session, rows))?;
    let targets: usize = dp.all_gather_values(&batch.counted_targets())?.iter().sum();
    if targets == 0 {
        return Err(Error::refused(
            "the first batch has no counted target, and so no gradient to compare; set data.packed = false",
        ));
    }
    let random = Weights::Random { seed: config.data.seed };
    let weights = if trial.spec == session.inputs.spec { &session.inputs.weights } else { &random };
    let got = Stepper::new(workload.clone(), &batch, targets)?.run(|shards| weights.load(shards, Purpose::Evaluate))?;
    // One rank's tensors have other sizes, so it could not use the blocks that the pool has kept.
    device.reset_peak_memory()?;

    world.on_lead(|| {
        let batch = trial.batch(session, 0..dp.size() * trial.sequences)?;
        let one_rank = Stepper::new(alone(&workload), &batch, targets)?;
        let (error, noise) = one_rank.compare(got, weights)?;
        let layout = config.parallel.describe(world.size());
        Ok(Verification::judge(layout, session.precision, shrunk, targets, &error, &noise))
    })
}

/// Takes one step, from whatever weights it is given.
struct Stepper<'a> {
    workload: Workload<'a>,
    plan: Plan,
    batch: &'a Batch,
    targets: usize,
}

impl<'a> Stepper<'a> {
    fn new(workload: Workload<'a>, batch: &'a Batch, targets: usize) -> Result<Self> {
        Ok(Self { plan: Plan::of(&workload, batch)?, workload, batch, targets })
    }

    /// Only the lead gets the gradients.
    fn run(&self, load: impl FnOnce(&mut ShardedParams) -> Result<()>) -> Result<Results> {
        let world = self.workload.mesh.world();
        let step = || {
            let mut trainer = Trainer::new(self.workload.clone(), self.plan.micro_batch)?;
            load(&mut trainer.stage.shards)?;
            trainer.stage.shards.pin_routes();
            let sums = trainer.gradients(self.batch, self.targets as u64)?;
            let [loss, norm_squared] = [sums.loss.to_f32()?[0], sums.norm_squared.to_f32()?[0]].map(f64::from);
            let (losses, norms): (Vec<f64>, _) =
                world.all_gather_values(&(loss, norm_squared.sqrt()))?.into_iter().unzip();
            let mut gradients = BTreeMap::new();
            gather::gradients(world, &trainer.stage.shards, self.workload.export, |tensor, values| {
                gradients.insert(tensor.name.clone(), values);
                Ok(())
            })?;
            let load = trainer.stage.shards.end_step(false)?.experts.map(|load| load.busiest);
            Ok(Results { loss: losses.iter().sum(), norms, load, gradients })
        };
        step().map_err(|error| self.plan.explain(error))
    }

    /// How far `got` is from this one rank's results, and how far those move with each nudge of the weights.
    fn compare(&self, got: Results, weights: &Weights) -> Result<(Deviation, Vec<Deviation>)> {
        let mut start = HashMap::new();
        let want = self.run(|shards| {
            weights.load(shards, Purpose::Evaluate)?;
            for block in 0..shards.units() {
                let tensors = gather::whole(self.workload.mesh.world(), shards.read(block, State::Weights)?)?;
                start.extend(tensors.into_iter().map(|(region, values)| (region.name, values)));
            }
            Ok(())
        })?;
        let error = got.deviation_from(&want);
        let probe = |seed| {
            let nudged = |region: &Region| Ok(nudge(&start[&region.name], region, self.workload.dtype, seed));
            Ok(self.run(|shards| shards.load(State::Weights, nudged))?.deviation_from(&want))
        };
        Ok((error, (0..PROBES).map(probe).collect::<Result<_>>()?))
    }
}

/// A `region` of the tensor `whole`, with a few elements of a matrix moved to a neighbouring value of `dtype`.
///
/// That is less of a change than rounding them was, but enough to make the step's roundings fall differently.
fn nudge(whole: &[f32], region: &Region, dtype: DType, seed: u64) -> Vec<f32> {
    let step = if region.shape.len() > 1 { 1.5 * verdict::rounding(dtype) } else { 0.0 };
    let (seed, width) = (xxh3_64(region.name.as_bytes()) ^ seed, region.shape.last().unwrap_or(&1));
    let indices = region.rows.clone().flat_map(|row| region.columns.clone().map(move |column| row * width + column));
    let moved = |index: usize| match xxh3_64_with_seed(&index.to_le_bytes(), seed) % (2 * NUDGED_ONE_IN) {
        0 => (f64::from(whole[index]) * (1.0 + step)) as f32,
        1 => (f64::from(whole[index]) * (1.0 - step)) as f32,
        _ => whole[index],
    };
    indices.map(moved).collect()
}
