//! `verify`: compares one step in a config's layout with the same step on one rank.

#[cfg(test)]
mod tests;
mod trial;
mod update;
mod verdict;

use std::collections::{BTreeMap, HashMap};

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_data::Batch;
use primus_rt_kernels::{DType, Device};
use primus_rt_model::{Purpose, Region, Stage, State};
use primus_rt_runtime::config::Precision;
use primus_rt_runtime::output::gather;
use primus_rt_runtime::setup::{Session, Weights, Workload};
use primus_rt_runtime::train::{MicroBatchChoice, Trainer};
use primus_rt_runtime::{Config, Consensus, Error, Event, Observer, Result};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use self::trial::{Trial, TrialModel, on_one_rank};
pub use self::verdict::{Comparison, Verdict, Verification};
use self::verdict::{Deviation, Results};

/// The number of steps with nudged weights that measure how far rounding alone moves each gradient.
const PROBES: u64 = 2;
const NUDGED_ONE_IN: u64 = 64;

/// Runs the first step of `config` in its layout and on one rank, and compares every gradient. Nothing is written.
///
/// A step that is too large for one rank is made smaller, and the layout is kept. While rounding could hide a fault,
/// the comparison is repeated in a sharper precision, and then with a smaller model. All ranks get the result.
pub fn verify(config: &Config, device: &Device, mesh: &Mesh, observer: &mut dyn Observer) -> Result<Verification> {
    let session = Session::open(config, device, mesh, Purpose::Train, None, observer)?;
    if session.world().size() == 1 {
        observer.observe(Event::Warning("one rank has no layout to test; use --ranks, or the run's launcher"));
    }
    let sharpest = if device.is_cpu() { Precision::F32 } else { Precision::Bf16 };
    compare_until_decided(session, sharpest, observer)
}

/// Repeats the comparison until it can decide. `sharpest` is the device's most exact precision.
fn compare_until_decided(
    mut session: Session,
    sharpest: Precision,
    observer: &mut dyn Observer,
) -> Result<Verification> {
    let mut spec = session.inputs.spec.clone();
    let mut earlier = Vec::new();
    loop {
        let trial = Trial::choose(&session, spec.clone())?;
        let found = compare(&session, &trial, observer)?;
        let smaller = trial.spec.smaller(session.config.parallel.holders().len());
        let next = match (found.verdict, smaller) {
            (Verdict::Inconclusive, _) if session.precision != sharpest => {
                session.precision = if session.precision.fp8().is_some() { Precision::Bf16 } else { sharpest };
                Some(format!("in {}", session.precision.name()))
            }
            // Fewer layers magnify rounding less, and the ranks' own kernels and links are still the ones tested.
            (Verdict::Inconclusive, Some(smaller)) => {
                spec = smaller;
                Some("with a smaller model".into())
            }
            _ => None,
        };
        let Some(next) = next else { return Ok(Verification { earlier, ..found }) };
        observer.observe(Event::Note(&format!(
            "in {}, rounding could hide a fault in {} of {} gradients; comparing again {next}",
            found.precision,
            found.noisy_gradients(),
            found.gradients.len()
        )));
        earlier.push(found);
    }
}

/// Compares the trial's step in the config's layout with the same step on rank 0 alone.
fn compare(session: &Session, trial: &Trial, observer: &mut dyn Observer) -> Result<Verification> {
    let world = session.world();
    let dp = session.mesh.group(Axis::Dp);
    let model = TrialModel::new(trial, session)?;
    let shrunk = trial.changes(session)?;
    let workload = model.workload(trial, session);
    let notes = workload.describe().into_iter().chain(shrunk.iter().cloned());
    notes.for_each(|note| observer.observe(Event::Note(&note)));

    let rows = dp.rank() * trial.sequences..(dp.rank() + 1) * trial.sequences;
    let batch = world.agree_on_input(trial.batch(session, rows))?;
    let targets: usize = dp.all_gather_values(&batch.counted_targets())?.iter().sum();
    if targets == 0 {
        return Err(Error::refused(
            "the first batch has no counted target, and so no gradient to compare; set data.packed = false",
        ));
    }
    let random = Weights::Random { seed: session.config.data.seed };
    let weights = if trial.spec == session.inputs.spec { &session.inputs.weights } else { &random };
    let random_teacher = Weights::Random { seed: !session.config.data.seed };
    let teacher =
        session.inputs.teacher.as_ref().filter(|_| trial.spec == session.inputs.spec).unwrap_or(&random_teacher);
    // Each step's tensors have other sizes than the one before, so it could not use the memory that the pool has kept.
    session.device.reset_peak_memory()?;
    let in_layout = Stepper::new(workload.clone(), &batch, targets, teacher)?;
    let got = in_layout.run(|stage| weights.load(stage, None))?;
    session.device.reset_peak_memory()?;
    let update = update::compare(&workload, in_layout.choice.micro_batch)?;
    session.device.reset_peak_memory()?;

    world.on_rank_0(|| {
        let batch = trial.batch(session, 0..dp.size() * trial.sequences)?;
        let one_rank = Stepper::new(on_one_rank(&workload), &batch, targets, teacher)?;
        let (error, noise) = one_rank.compare(got, weights)?;
        let layout = session.config.parallel.describe(world.size());
        Ok(Verification::judge(layout, session.precision, shrunk, targets, &error, &noise).with_update(update))
    })
}

/// Takes one step, from whatever weights it is given.
struct Stepper<'a> {
    workload: Workload<'a>,
    choice: MicroBatchChoice,
    batch: &'a Batch,
    targets: usize,
    /// The weights of the teacher, if the model has one.
    teacher: &'a Weights,
}

impl<'a> Stepper<'a> {
    fn new(workload: Workload<'a>, batch: &'a Batch, targets: usize, teacher: &'a Weights) -> Result<Self> {
        Ok(Self { choice: MicroBatchChoice::of(&workload, batch)?, workload, batch, targets, teacher })
    }

    /// Runs the step from the weights that `load` sets. Only rank 0's results have the gradients.
    fn run(&self, load: impl FnOnce(&mut Stage) -> Result<()>) -> Result<Results> {
        let world = self.workload.mesh.world();
        let step = || {
            let mut trainer = Trainer::new(self.workload.clone(), self.choice.micro_batch)?;
            load(&mut trainer.stage)?;
            self.teacher.load_as_teacher(&mut trainer.stage)?;
            trainer.stage.running_stats_mut().pin_routes();
            let loss = trainer.forward_and_backward(self.batch, self.targets as u64)?;
            let grad_norm = trainer.stage.reduce_gradients()?;
            let [loss, norm_squared] = [loss.to_f32()?[0], grad_norm.squared().to_f32()?[0]].map(f64::from);
            let (losses, norms): (Vec<f64>, _) =
                world.all_gather_values(&(loss, norm_squared.sqrt()))?.into_iter().unzip();
            let mut gradients = BTreeMap::new();
            gather::gradients(world, &trainer.stage.shards, self.workload.export, |tensor, values| {
                gradients.insert(tensor.name.clone(), values);
                Ok(())
            })?;
            let experts = trainer.stage.end_step(false)?.experts;
            let load = experts.map(|experts| experts.busiest);
            let aux_loss = experts.and_then(|experts| experts.aux_loss);
            Ok(Results { loss: losses.iter().sum(), norms, load, aux_loss, gradients })
        };
        step().map_err(|error| self.choice.explain(error))
    }

    /// How far `got` is from this one rank's results, and how far those move with each nudge of the weights.
    fn compare(&self, got: Results, weights: &Weights) -> Result<(Deviation, Vec<Deviation>)> {
        let mut start = HashMap::new();
        let want = self.run(|stage| {
            weights.load(stage, None)?;
            for unit in 0..stage.shards.units() {
                let tensors = gather::whole(self.workload.mesh.world(), stage.shards.read(unit, State::Weights)?)?;
                start.extend(tensors.into_iter().map(|(region, values)| (region.name, values)));
            }
            Ok(())
        })?;
        let error = got.deviation_from(&want);
        let probe = |seed| {
            let nudged = |region: &Region| Ok(nudge(&start[&region.name], region, self.workload.dtype, seed));
            Ok(self.run(|stage| stage.shards.load(State::Weights, nudged))?.deviation_from(&want))
        };
        Ok((error, (0..PROBES).map(probe).collect::<Result<_>>()?))
    }
}

/// A `region` of the tensor `whole`, with a few elements of a matrix moved to a neighbouring value of `dtype`.
///
/// That is less of a change than rounding them was, but enough to make the step's roundings fall differently.
fn nudge(whole: &[f32], region: &Region, dtype: DType, seed: u64) -> Vec<f32> {
    let step = if region.shape.len() > 1 { 1.5 * verdict::rounding(dtype) } else { 0.0 };
    let seed = xxh3_64(region.name.as_bytes()) ^ seed;
    let width = region.shape.last().unwrap_or(&1);
    let indices = region.rows.clone().flat_map(|row| region.columns.clone().map(move |column| row * width + column));
    let moved = |index: usize| match xxh3_64_with_seed(&index.to_le_bytes(), seed) % (2 * NUDGED_ONE_IN) {
        0 => (f64::from(whole[index]) * (1.0 + step)) as f32,
        1 => (f64::from(whole[index]) * (1.0 - step)) as f32,
        _ => whole[index],
    };
    indices.map(moved).collect()
}
