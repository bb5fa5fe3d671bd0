//! Starting or resuming a run. All checks come first, so a refusal has changed nothing.

mod feed;
mod job;

use std::fmt;
use std::time::Instant;

use primus_rt_collectives::Mesh;
use primus_rt_kernels::Device;
use primus_rt_model::Purpose;

pub(crate) use self::feed::Feed;
use self::job::Job;
use crate::checkpoint::{RunState, Store};
use crate::config::Resolved;
use crate::memory::Plan;
use crate::output::{self, Phase, RunFolder};
use crate::session::Session;
use crate::together::Together;
use crate::{Config, DeviceChoice, Error, Event, Observer, Result, Start, evaluation};

/// What the command line adds to a config.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainOptions {
    /// Save and stop after this step, without shortening the schedule.
    pub stop_after: Option<u64>,
    /// Move an existing `output.dir` aside instead of resuming it.
    pub fresh: bool,
    /// When `train.time_limit_s` began to run.
    pub started: Instant,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self { stop_after: None, fresh: false, started: Instant::now() }
    }
}

/// How a job ended. In each case there is a checkpoint of `step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The run has reached `train.steps`.
    Finished {
        /// Its last step.
        step: u64,
    },
    /// It had done so before this job, which changed nothing.
    AlreadyFinished {
        /// Its last step.
        step: u64,
    },
    /// It stopped on request or at its time limit, and can be resumed.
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
                "the run is already finished, at step {step}; raise train.steps to continue it, or start again with --fresh"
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
    let status = world.on_lead(|| output::check(config, options.fresh))?;
    let newest = if options.fresh { None } else { Store::of_run(config.output_dir()).newest(world, observer)? };
    if let (None, Some(status)) = (&newest, status) {
        status.check_never_saved(config.output_dir())?;
        let dir = config.output_dir().display();
        observer
            .observe(Event::Warning(&format!("the run in {dir} ended before its first checkpoint: starting again")));
    }
    let session = &Session::open(config, device, mesh, Purpose::Train, newest, observer)?;
    let mut state = starting_state(session)?;
    let has_finished = status.is_some_and(|status| (status.state, status.step) == (Phase::Finished, state.step));
    if has_finished && state.step >= config.train.steps {
        if session.inputs.resumed().is_some_and(|checkpoint| checkpoint.run().family != config.family) {
            let family = session.inputs.export.family;
            let warning = format!("a finished run keeps its model.family; use `primus-rt export --family {family}`");
            observer.observe(Event::Warning(&warning));
        }
        return Ok(Outcome::AlreadyFinished { step: state.step });
    }
    let (feed, first) = Feed::start(session, &state.data)?;
    evaluation::first_batch(session)?;
    let plan = Plan::new(session, &first.batch)?;
    let trainer = session.trainer(&plan).map_err(|error| plan.explain(error))?;
    state.config = resolve(session, &state, &plan, observer).to_string();

    let folder = open_folder(session, options, &state, observer)?;
    let last_step = options.stop_after.unwrap_or(u64::MAX).min(config.train.steps).max(state.step);
    observer.observe(Event::Start(&Start {
        parameters: session.inputs.model.parameter_count(),
        done_steps: state.step,
        last_step,
        steps: config.train.steps,
        global_batch: config.data.global_batch,
        micro_batch: plan.micro_batch,
        seq_len: config.data.seq_len,
        precision: session.precision.name(),
        output_dir: config.output_dir().to_owned(),
    }));
    session.inputs.export.notes.iter().for_each(|note| observer.observe(Event::Warning(note)));
    if let Some(tokens) = session.inputs.data.train_tokens() {
        let epochs = config.train.steps as f64 * session.tokens_per_step() as f64 / tokens as f64;
        observer.observe(Event::Note(&format!("the training data has {tokens} tokens: {epochs:.2} epochs")));
    }
    let job = Job::new(session, trainer, state, folder, options.started, observer)?;
    job.run(feed, first, last_step).map_err(|error| plan.explain(error))
}

/// Its `config` is still to be filled in.
fn starting_state(session: &Session) -> Result<RunState> {
    let Session { config, inputs, .. } = session;
    Ok(match inputs.resumed().map(|checkpoint| checkpoint.run()) {
        Some(saved) => RunState {
            model: inputs.spec.clone(),
            family: config.family.clone(),
            data: inputs.data.resume(&saved.data)?,
            learning_rate: config.optimizer.learning_rate(saved.learning_rate.decay_steps),
            ..saved.clone()
        },
        None => RunState {
            step: 0,
            updates: 0,
            tokens: 0,
            model: inputs.spec.clone(),
            family: config.family.clone(),
            data: inputs.data.start(),
            learning_rate: config.optimizer.learning_rate(config.train.steps),
            config: String::new(),
        },
    })
}

/// Fills in the last defaults, and logs how the config differs from that of the checkpoint.
fn resolve(session: &Session, state: &RunState, plan: &Plan, observer: &mut dyn Observer) -> Resolved {
    let mut resolved = session.inputs.resolved.clone();
    resolved.set("train.micro_batch", session.config.train.micro_batch.unwrap_or(plan.micro_batch));
    resolved.set("train.precision", session.precision);
    resolved.set("train.device", if session.device.is_cpu() { DeviceChoice::Cpu } else { DeviceChoice::Cuda });
    resolved.set_all("optimizer", state.learning_rate);
    if let Some(checkpoint) = session.inputs.resumed() {
        observer.observe(Event::Note(&format!("resuming from {}", checkpoint.folder().display())));
        for change in resolved.changes_since(&Resolved::parse(&checkpoint.run().config)) {
            observer.observe(Event::Note(&change));
        }
    }
    resolved
}

/// The first change to the file system. Only the lead gets the folder.
fn open_folder(
    session: &Session,
    options: &TrainOptions,
    state: &RunState,
    observer: &mut dyn Observer,
) -> Result<Option<RunFolder>> {
    let (config, world) = (session.config, session.world());
    // Any rank that is going to refuse the run does so before this.
    world.barrier()?;
    let aside = || Ok(output::move_aside(config.output_dir())?.map(|aside| aside.display().to_string()));
    if options.fresh
        && let Some(aside) = world.on_lead(aside).map_err(Error::refused)?
    {
        observer.observe(Event::Note(&format!("moved what output.dir held to {aside}")));
    }
    let (mut folder, saved_step) = (None, session.inputs.resumed().map(|_| state.step));
    let opened = world.on_lead(|| RunFolder::open(config, &state.config, saved_step).map(|new| folder = Some(new)));
    opened.map_err(|error| Error::refused(format!("output.dir = {:?}: {error}", config.output_dir())))?;
    Ok(folder)
}
