//! The loss on the validation data.

use primus_rt_collectives::Mesh;
use primus_rt_data::Batch;
use primus_rt_kernels::Device;
use primus_rt_model::Purpose;

use super::micro_batch::MicroBatchChoice;
use super::trainer::Trainer;
use crate::checkpoint::Store;
use crate::consensus::Consensus;
use crate::setup::Session;
use crate::{Config, Error, Evaluation, Event, Observer, Result, output};

/// Measures the validation loss of the run's newest checkpoint, or else of its starting weights. Nothing is written.
pub fn evaluate(config: &Config, device: &Device, mesh: &Mesh, observer: &mut dyn Observer) -> Result<Evaluation> {
    let newest = Store::of_run(config.output_dir()).newest(mesh.world(), observer)?;
    if newest.is_none() {
        let dir = config.output_dir();
        mesh.world().on_rank_0(|| output::read_status(dir).map_or(Ok(()), |status| status.check_never_saved(dir)))?;
    }
    let session = Session::open(config, device, mesh, Purpose::Evaluate, newest, observer)?;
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
    let batch = session.inputs.data.valid_batches(session.rows()).and_then(|mut batches| batches.next().transpose());
    session.world().agree_on_input(batch.map_err(Error::from))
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
    let most = session.config.eval.batches;
    let mut loss_sum = 0.0;
    let mut targets = 0;
    let batches = world.agree_on_input(session.inputs.data.valid_batches(session.rows()).map_err(Error::refused))?;
    for batch in batches.take(if most == 0 { usize::MAX } else { most as usize }) {
        if world.all_gather_values(&must_stop())?.contains(&true) {
            return Ok(None);
        }
        let batch = world.agree_on_input(batch.map_err(Error::refused))?;
        loss_sum += trainer.loss_sum(&batch)?;
        targets += if session.counts_targets() { batch.counted_targets() as u64 } else { 0 };
    }
    let (sums, counts): (Vec<f64>, Vec<u64>) = world.all_gather_values(&(loss_sum, targets))?.into_iter().unzip();
    let valid_targets = counts.iter().sum();
    Ok(Some(Evaluation { step, valid_loss: sums.iter().sum::<f64>() / valid_targets as f64, valid_targets }))
}
