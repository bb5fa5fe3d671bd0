//! The loss on the validation data.

use std::path::Path;

use primus_rt_collectives::Mesh;
use primus_rt_data::{Batch, Location, ValidationBatch};
use primus_rt_kernels::Device;
use primus_rt_model::Purpose;

use super::micro_batch::MicroBatchChoice;
use super::trainer::Trainer;
use crate::checkpoint::{Checkpoint, Store};
use crate::config::Resolved;
use crate::consensus::Consensus;
use crate::setup::Session;
use crate::{Config, Error, Evaluation, Event, Observer, Registry, Result, SourceEvaluation, output};

/// Measures the validation loss of the run's newest checkpoint, or else of its starting weights. Nothing is written.
pub fn evaluate(config: &Config, device: &Device, mesh: &Mesh, observer: &mut dyn Observer) -> Result<Evaluation> {
    let newest = Store::of_run(config.output_dir()).newest(mesh.world(), observer)?;
    if newest.is_none() {
        let dir = config.output_dir();
        mesh.world().on_rank_0(|| output::read_status(dir).map_or(Ok(()), |status| status.check_never_saved(dir)))?;
    }
    evaluate_from(newest, config, device, mesh, observer)
}

/// As [`evaluate`], for the checkpoint of `step` or else the newest. `output.dir` may also be one checkpoint.
pub fn evaluate_checkpoint(
    config: &Config,
    step: Option<u64>,
    device: &Device,
    mesh: &Mesh,
    observer: &mut dyn Observer,
) -> Result<Evaluation> {
    let checkpoint = Checkpoint::of_run(config.output_dir(), "--step", step, mesh.world(), observer)?;
    evaluate_from(Some(checkpoint), config, device, mesh, observer)
}

/// The config with which `run`, a run's folder or one checkpoint, saved `step` or else its newest checkpoint.
///
/// It is made fit for an evaluation on `ranks` ranks of this host, and then takes the `overrides` of `--set`.
pub fn config_of_run(
    registry: &Registry,
    run: &Path,
    step: Option<u64>,
    ranks: usize,
    overrides: &[String],
) -> Result<Config> {
    let store = Store::of_run(run);
    let steps = store.steps().map_err(Error::refused)?;
    // Any manifest will do for a step that is missing or damaged, which opening the checkpoint reports.
    let candidates = step.into_iter().chain(steps.into_iter().rev()).map(|step| store.folder(step));
    let mut folders = [run.to_owned()].into_iter().chain(candidates);
    let checkpoint = folders.find_map(|folder| Checkpoint::open_unchecked(&folder).ok()).ok_or_else(|| {
        Error::refused(format!("{} holds no checkpoint that can be read; name the output.dir of a run", run.display()))
    })?;
    let mut saved = Resolved::parse(&checkpoint.run().config);
    saved.set("output", toml::Table::new());
    saved.set("output.dir", std::path::absolute(run).map_err(Error::refused)?.to_string_lossy());
    saved.remove("train", "micro_batch");
    if saved.text("train.device") != Some("cpu") {
        saved.remove("train", "device");
    }
    let load = |saved: &Resolved| Config::parse_with(registry, &saved.to_string(), run, overrides);
    // The run's layout may be what lets the model fit, so it stays if these ranks can have it.
    load(&saved).and_then(|config| config.check_ranks(ranks).map(|()| config)).or_else(|_| {
        saved.set("parallel", toml::Table::new());
        load(&saved)
    })
}

/// Evaluates `checkpoint`, or else the config's starting weights.
fn evaluate_from(
    checkpoint: Option<Checkpoint>,
    config: &Config,
    device: &Device,
    mesh: &Mesh,
    observer: &mut dyn Observer,
) -> Result<Evaluation> {
    let session = Session::open(config, device, mesh, Purpose::Evaluate, checkpoint, observer)?;
    let step = session.inputs.carried_on().map_or(0, |checkpoint| checkpoint.run().step);
    let no_data = || Error::refused("there is no validation data; set data.valid, or data.split such as [949, 50, 1]");
    let choice = MicroBatchChoice::new(&session, &first_batch(&session)?.ok_or_else(no_data)?)?;
    if session.inputs.resumed().is_none() {
        let dir = config.output_dir().display();
        observer.observe(Event::Note(&format!("{dir} has no checkpoint: evaluating the starting weights")));
    }
    let evaluation = Trainer::load(&session, choice.micro_batch)
        .and_then(|mut trainer| measure(&session, &mut trainer, step, || false));
    let evaluation = evaluation.map_err(|error| choice.explain(error))?.ok_or_else(no_data)?;
    observer.observe(Event::Evaluation(&evaluation));
    Ok(evaluation)
}

/// The first validation batch, or `None` if there is no validation data. Reading it shows early that the data can be
/// read.
pub(crate) fn first_batch(session: &Session) -> Result<Option<Batch>> {
    let first = session.inputs.data.valid_batches(session.rows(), 1).and_then(|mut batches| batches.next().transpose());
    Ok(session.world().agree_on_input(first.map_err(Error::from))?.map(|first| first.batch))
}

/// Measures the validation loss. Returns `None` if any rank `must_stop` before the end.
///
/// Any error in reading the data is the same refusal on every rank, after which a training job can still save.
pub(crate) fn measure(
    session: &Session,
    trainer: &mut Trainer,
    step: u64,
    must_stop: impl Fn() -> bool,
) -> Result<Option<Evaluation>> {
    let world = session.world();
    let data = &session.inputs.data;
    let most_batches = Some(session.config.eval.batches).filter(|&most| most > 0).unwrap_or(u64::MAX);
    // The summed loss and the number of targets, for each source.
    let mut own = vec![(0.0, 0u64); data.valid_sources().count()];
    for valid in world.agree_on_input(data.valid_batches(session.rows(), most_batches).map_err(Error::refused))? {
        if world.all_gather_values(&must_stop())?.contains(&true) {
            return Ok(None);
        }
        let ValidationBatch { batch, source } = world.agree_on_input(valid.map_err(Error::refused))?;
        let (loss_sum, targets) = &mut own[source];
        *loss_sum += trainer.loss_sum(&batch)?;
        *targets += if session.counts_targets() { batch.counted_targets() as u64 } else { 0 };
    }
    let ranks = world.all_gather_values(&own)?;
    let of_source = |(source, location): (usize, &Location)| {
        let (valid_loss, valid_targets) = mean(ranks.iter().map(|sums| sums[source]));
        SourceEvaluation { path: location.to_string(), valid_loss, valid_targets }
    };
    let valid_sources = data.valid_sources().enumerate().filter(|_| own.len() > 1).map(of_source).collect();
    let (valid_loss, valid_targets) = mean(ranks.iter().flatten().copied());
    Ok(Some(Evaluation { step, valid_loss, valid_targets, valid_sources }))
}

/// The mean loss and the number of targets, from pairs of a summed loss and its number of targets.
fn mean(parts: impl Iterator<Item = (f64, u64)>) -> (f64, u64) {
    let (sums, counts): (Vec<f64>, Vec<u64>) = parts.unzip();
    let targets = counts.iter().sum();
    (sums.iter().sum::<f64>() / targets as f64, targets)
}
