//! Training. [`train`] starts or resumes a run, `run_loop` repeats the step with metrics, evaluations and checkpoints
//! around it, and `step` is the step itself.
//!
//! All checks come before the first write, so a refusal has changed nothing.

mod base;
mod clock;
mod data_loader;
mod evaluation;
mod lr_schedule;
pub mod memory;
pub mod micro_batch;
mod other_run;
mod resume;
mod run_loop;
mod save_thread;
mod saver;
mod step;
mod step_stats;
mod trainer;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use primus_rt_collectives::Mesh;
use primus_rt_data::Epochs;
use primus_rt_kernels::Device;
use primus_rt_model::Purpose;

pub use self::data_loader::{DataLoader, StepBatch};
pub use self::evaluation::{config_of_run, evaluate, evaluate_checkpoint};
pub use self::micro_batch::MicroBatchChoice;
use self::run_loop::{Course, RunLoop};
pub use self::step::{Step, reduce_and_update};
pub use self::step_stats::{StepFlags, StepStats};
pub use self::trainer::Trainer;
use crate::checkpoint::{Checkpoint, RunState};
use crate::config::Budget;
use crate::consensus::Consensus;
use crate::output::{self, FolderState, Phase, RunFolder};
use crate::setup::{Session, consistency, unused_groups};
use crate::{Config, Error, Event, Observer, Result, Start};

/// The options of one job that are not in its config.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainOptions {
    /// A step after which to save and stop, without shortening the learning-rate schedule.
    pub stop_after: Option<u64>,
    /// Whether to move an existing `output.dir` aside instead of resuming it.
    pub fresh: bool,
    /// When `train.time_limit_s` began to run.
    pub started: Instant,
    /// A request to stop. Setting it on any rank, as a signal handler may, makes all ranks save and stop after the same
    /// step.
    pub stop: Arc<AtomicBool>,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self { stop_after: None, fresh: false, started: Instant::now(), stop: Arc::default() }
    }
}

/// How a job ended. In each case there is a checkpoint of `step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The run has reached `train.steps`.
    Finished {
        /// The run's last step.
        step: u64,
    },
    /// The run had reached `train.steps` before this job, which changed nothing.
    AlreadyFinished {
        /// The run's last step.
        step: u64,
    },
    /// The job stopped on request or at its time limit, and the run can be resumed.
    Stopped {
        /// The last step so far.
        step: u64,
    },
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finished { step } => write!(f, "finished at step {step}"),
            Self::AlreadyFinished { step } => write!(
                f,
                "the run is already finished, at step {step}; raise train.steps (or train.tokens or train.epochs) \
                 to continue it, or start again with --fresh"
            ),
            Self::Stopped { step } => write!(f, "stopped after step {step}; the run resumes from its checkpoint"),
        }
    }
}

/// Trains, from the newest checkpoint in `output.dir` if there is one.
pub fn train(
    config: &Config,
    options: &TrainOptions,
    device: &Device,
    mesh: &Mesh,
    observer: &mut dyn Observer,
) -> Result<Outcome> {
    let world = mesh.world();
    consistency::check_config(config, world)?;
    let found = &world.on_rank_0(|| output::check(config, options.fresh, observer))?;
    let newest = resume::checkpoint(config.output_dir(), found, world, observer)?;
    let session = &Session::open(config, device, mesh, Purpose::Train, newest, observer)?;
    let (mut state, steps) = resume::state(session)?;
    consistency::check_data(&state.data, world)?;
    let last_step = options.stop_after.unwrap_or(u64::MAX).min(steps).max(state.step);
    if last_step == state.step {
        world.on_rank_0(|| other_run::check_same_result(session, &state, steps))?;
    } else {
        world.on_rank_0(|| other_run::check_same_run(session, &state))?;
    }
    let file_hasher = world.is_rank_0().then(|| session.inputs.data.hash_files(&state.token_files)).transpose();
    let file_hasher = world.agree_on_input(file_hasher.map_err(Error::from))?;
    let has_finished = found.status.is_some_and(|status| (status.state, status.step) == (Phase::Finished, state.step));
    if has_finished && state.step >= steps {
        if session.inputs.resumed().is_some_and(|checkpoint| checkpoint.run().family != config.family) {
            let family = session.inputs.export.family;
            let warning = format!("a finished run keeps its model.family; use `primus-rt export --family {family}`");
            observer.observe(Event::Warning(&warning));
        }
        return Ok(Outcome::AlreadyFinished { step: state.step });
    }
    world.agree_on_input(output::check_writable(config, found, world.rank()))?;
    let (loader, first) = DataLoader::start(session, &state.data)?;
    evaluation::first_batch(session)?;
    let choice = MicroBatchChoice::new(session, &first.batch)?;
    let warnings = session.placement_warnings()?;
    warnings.iter().chain(&choice.shortage).for_each(|warning| observer.observe(Event::Warning(warning)));
    let mut trainer = Trainer::load(session, choice.micro_batch).map_err(|error| choice.explain(error))?;
    if resume::has_other_batch(session) {
        trainer.stage.running_stats_mut().restore(&Default::default())?;
    }
    let snapshot = saver::reserve(session, &trainer, observer)?;
    state.config = resume::resolve(session, &state, &choice, observer).to_string();

    base::protect(session, &state, observer);
    let folder = open_folder(session, found, &state, observer)?;
    world.on_rank_0(|| other_run::keep_before_change(session, &state, observer))?;
    observer.observe(Event::Start(&Start {
        parameters: session.inputs.model.parameter_count(),
        done_steps: state.step,
        last_step,
        steps,
        global_batch: config.data.global_batch,
        micro_batch: choice.micro_batch,
        seq_len: config.data.seq_len,
        precision: session.precision.name(),
        output_dir: config.output_dir().to_owned(),
    }));
    let workload = session.workload();
    let bubble = workload.describe_bubble(choice.micro_batch)?;
    workload
        .describe()
        .iter()
        .chain(&bubble)
        .chain(&base::describe(session))
        .for_each(|line| observer.observe(Event::Note(line)));
    let unused_groups = unused_groups(config, &session.inputs.groups);
    session.inputs.export.notes.iter().chain(&unused_groups).for_each(|note| observer.observe(Event::Warning(note)));
    if !matches!(config.train.budget, Budget::Steps(_)) {
        observer.observe(Event::Note(&format!("{} ends at step {steps}", config.train.budget)));
    }
    let warmup_steps = state.learning_rate.warmup_steps;
    if state.schedule_step(steps, session.tokens_per_step()) < warmup_steps as f64 {
        let warning = format!("the run ends within optimizer.warmup_steps = {warmup_steps}, below optimizer.lr");
        observer.observe(Event::Warning(&warning));
    }
    let steps_left = steps.saturating_sub(state.step);
    for Epochs { source, tokens, epochs, .. } in session.inputs.data.epochs(&state.data, steps_left) {
        observer.observe(Event::Note(&format!("data.train: {source} has {tokens} tokens: {epochs:.2} epochs")));
    }
    let course = Course { state, steps, file_hasher };
    let run_loop = RunLoop::new(session, (trainer, snapshot), course, folder, options, observer)?;
    run_loop.run(loader, first, last_step).map_err(|error| choice.explain(error))
}

/// Opens `output.dir`, which is a job's first change to the file system. Only rank 0 gets the folder.
fn open_folder(
    session: &Session,
    found: &FolderState,
    state: &RunState,
    observer: &mut dyn Observer,
) -> Result<Option<RunFolder>> {
    let config = session.config;
    let world = session.world();
    // Any rank that is going to refuse the run does so before this.
    world.barrier()?;
    // Every rank has loaded its weights.
    session.inputs.weights.checkpoint().into_iter().for_each(Checkpoint::release);
    session.inputs.teacher.iter().filter_map(|teacher| teacher.checkpoint()).for_each(Checkpoint::release);
    let mut folder = None;
    let is_saved = session.inputs.resumed().is_some();
    let opened =
        world.on_rank_0(|| RunFolder::open(config, found, state, is_saved, observer).map(|new| folder = Some(new)));
    opened.map_err(|error| Error::refused(format!("output.dir = {:?}: {error}", config.output_dir())))?;
    Ok(folder)
}
