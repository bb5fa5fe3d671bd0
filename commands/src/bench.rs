//! The step cases of `bench`, which time whole training steps of a recipe or of any Hugging Face model.

use std::path::{self, Path};
use std::time::Instant;

use primus_rt_collectives::Mesh;
use primus_rt_kernels::{Device, KernelTime};
use primus_rt_model::{Purpose, Update, read_spec};
use primus_rt_runtime::config::Precision;
use primus_rt_runtime::setup::Session;
use primus_rt_runtime::train::{DataLoader, MicroBatchChoice, Step, StepFlags, Trainer};
use primus_rt_runtime::{Config, Error, Event, Result};
use serde::{Serialize, Serializer};
use serde_json::json;

/// The built-in [`StepCase`]s: a recipe, and after a colon a variant of it.
pub const STEP_CASES: [&str; 19] = [
    "gdn-300m",
    "kda-300m",
    "gdn-1b",
    "kda-1b",
    "gdn-300m:fp8",
    "kda-300m:fp8",
    "gdn-1b:fp8",
    "kda-1b:fp8",
    "gdn-300m:mxfp8",
    "kda-300m:mxfp8",
    "gdn-1b:mxfp8",
    "kda-1b:mxfp8",
    "gdn-300m:selective",
    "kda-300m:selective",
    "gdn-1b:selective",
    "kda-1b:selective",
    "gdn-300m:packed",
    "gdn-300m:long",
    CPU_CASE,
];
/// The case that runs on the host's cores, whatever the device, and on each rank alone.
const CPU_CASE: &str = "cpu";

/// Each recipe's name and text, and the sequences that a rank takes per step.
///
/// The GPU's are links into `configs/`, since a package can include only files under its own folder.
const RECIPES: [(&str, &str, usize); 5] = [
    ("gdn-300m", include_str!("../recipes/gdn-300m.toml"), 32),
    ("kda-300m", include_str!("../recipes/kda-300m.toml"), 32),
    ("gdn-1b", include_str!("../recipes/gdn-1b.toml"), 16),
    ("kda-1b", include_str!("../recipes/kda-1b.toml"), 16),
    (CPU_CASE, include_str!("../recipes/cpu.toml"), 4),
];
/// What may follow a model's folder after a colon.
const MODEL_VARIANTS: [&str; 5] = ["bf16", "fp8", "mxfp8", "selective", "packed"];
/// The config of a case that is a model's folder, before `model.from` and the batch are set.
const MODEL_RECIPE: &str = r#"
model = { init = "random" }
data = { train = "mock" }
train = { steps = 100 }
"#;
const DEFAULT_SEQ_LEN: usize = 2048;
const DEFAULT_MICRO_BATCH: usize = 4;
const WARM_UP_STEPS: usize = 3;
const TIMED_STEPS: usize = 12;

/// Each rank's batch in a case that is a model's folder. A recipe has its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BenchBatch {
    /// The tokens of a sequence. The default is 2,048, or the most that the model takes.
    pub seq_len: Option<usize>,
    /// The sequences of a micro-batch. The default is 4.
    pub micro_batch: Option<usize>,
    /// The micro-batches that each rank adds to a step. The default is 1.
    pub micro_batches: Option<usize>,
}

/// The speed of a whole step: forward, backward, clipping and the optimizer's update.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepBench {
    /// The name of the [`StepCase`].
    pub case: String,
    /// The number of the model's parameters.
    pub parameters: u64,
    /// The precision of the step, which is the device's default unless the case names one.
    pub precision: Precision,
    /// The sequences of a step, over all ranks.
    pub global_batch: usize,
    /// The sequences of a micro-batch.
    pub micro_batch: usize,
    /// The tokens of a sequence.
    pub seq_len: usize,
    /// The median time of a step, by the wall clock.
    pub step_ms: f64,
    /// The whole job's speed in that step.
    pub tokens_per_s: f64,
    /// Model FLOPs utilization: the model's FLOPs as a share of the devices' peak, where that is known.
    pub mfu: Option<f64>,
    /// The most memory that any rank's tensors took.
    pub peak_memory_bytes: u64,
    /// The kernels of one more step, slowest first, if a profile was asked for.
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "kernels_as_json")]
    pub kernels: Vec<KernelTime>,
}

/// Writes a profile as `bench --json` does, for `serialize_with`.
pub fn kernels_as_json<S: Serializer>(kernels: &[KernelTime], serializer: S) -> Result<S::Ok, S::Error> {
    let row = |KernelTime { name, launches, ms, .. }: &_| json!({ "name": name, "launches": launches, "ms": ms });
    serializer.collect_seq(kernels.iter().map(row))
}

/// The folder and variant of a case that names a Hugging Face `config.json` or its folder, such as `my/model:fp8`.
///
/// It is `None` if the case names no file or folder at all.
pub fn model_case(case: &str) -> Result<Option<(&Path, &str)>> {
    let cuts = case.rmatch_indices(':').map(|(at, _)| (&case[..at], &case[at + 1..]));
    let mut readings = [(case, "")].into_iter().chain(cuts).map(|(path, variant)| (Path::new(path), variant));
    let Some((path, variant)) = readings.find(|(path, _)| path.exists()) else { return Ok(None) };
    if path.as_os_str() != case && !MODEL_VARIANTS.contains(&variant) {
        let known = MODEL_VARIANTS.join(", ");
        return Err(Error::refused(format!(
            "{variant:?} is not a variant; name one of {known}, and use --set for more"
        )));
    }
    let folder = path.parent().filter(|_| path.ends_with("config.json")).unwrap_or(path);
    if !folder.join("config.json").is_file() {
        let problem = if path.is_dir() { "has no config.json" } else { "must be named config.json" };
        return Err(Error::refused(format!("{} {problem}", path.display())));
    }
    Ok(Some((folder, variant)))
}

/// A whole training step to time: one of [`STEP_CASES`], or a [`model_case`].
pub struct StepCase {
    name: String,
    config: Config,
    device: Device,
    mesh: Mesh,
}

impl StepCase {
    /// Reads and checks the case, without building its model. Every rank must call it.
    ///
    /// `settings` are values of `--set`, which change the case's config.
    pub fn new(name: &str, batch: BenchBatch, settings: &[String], device: &Device, mesh: &Mesh) -> Result<Self> {
        let (device, mesh) =
            if name == CPU_CASE { (Device::cpu(), Mesh::single()) } else { (device.clone(), mesh.clone()) };
        let config = config_of(name, batch, settings, &device, mesh.world().size())?;
        let case = Self { name: name.to_owned(), config, device, mesh };
        case.session()?;
        Ok(case)
    }

    /// Trains the model from random weights on mock data for some steps, and times them. No file is written.
    pub fn run(&self, profile: bool) -> Result<StepBench> {
        self.device.reset_peak_memory()?;
        let session = self.session()?;
        let (mut loader, first) = DataLoader::start(&session, &session.inputs.data.start())?;
        let choice = MicroBatchChoice::new(&session, &first.batch)?;
        time_steps(&self.name, profile, &session, &choice, &mut loader).map_err(|error| choice.explain(error))
    }

    fn session(&self) -> Result<Session<'_>> {
        Session::open(&self.config, &self.device, &self.mesh, Purpose::Train, None, &mut |_: Event| {})
    }
}

fn config_of(case: &str, batch: BenchBatch, settings: &[String], device: &Device, ranks: usize) -> Result<Config> {
    let (name, variant) = case.split_once(':').unwrap_or((case, ""));
    let recipe = RECIPES.into_iter().find(|&(known, ..)| known == name && STEP_CASES.contains(&case));
    if let Some((_, recipe, sequences)) = recipe {
        if device.is_cpu() && case != CPU_CASE {
            let way_out = "run it on a host with a GPU";
            return Err(Error::refused(format!("the case {case} would take hours on a CPU; {way_out}")));
        }
        // `long` has the same tokens, as one sequence.
        let sequences = if variant == "long" { 1 } else { sequences };
        return Config::parse(recipe, Path::new(name), &[&overrides(variant, sequences, ranks), settings].concat());
    }
    let known = STEP_CASES.join(", ");
    let unknown = || Error::refused(format!("there is no step case {case:?}; use a config.json, or one of {known}"));
    let (folder, variant) = model_case(case)?.ok_or_else(unknown)?;
    // A relative path could be taken for a hub id.
    let folder = path::absolute(Path::new(".").join(folder)).map_err(|_| unknown())?;
    let micro_batches = batch.micro_batches.unwrap_or(1).saturating_mul(ranks);
    let mut overrides = overrides(variant, batch.micro_batch.unwrap_or(DEFAULT_MICRO_BATCH), micro_batches);
    let most = read_spec(&folder)?.max_length().unwrap_or(usize::MAX);
    overrides.push(format!("model.from={}", json!(folder.to_string_lossy())));
    overrides.push(format!("data.seq_len={}", batch.seq_len.unwrap_or(DEFAULT_SEQ_LEN.min(most))));
    Config::parse(MODEL_RECIPE, Path::new("bench"), &[&overrides, settings].concat())
}

/// The `--set` values for a variant, whose step is `micro_batches` of `sequences` over all ranks.
fn overrides(variant: &str, sequences: usize, micro_batches: usize) -> Vec<String> {
    let setting = match variant {
        "bf16" | "fp8" | "mxfp8" => Some(format!("train.precision={variant}")),
        "selective" => Some("train.recompute=selective".into()),
        "packed" => Some("data.packed=true".into()),
        "long" => Some("data.seq_len=65536".into()),
        _ => None,
    };
    let global_batch = sequences.saturating_mul(micro_batches);
    let batch = [format!("train.global_batch={global_batch}"), format!("train.micro_batch={sequences}")];
    batch.into_iter().chain(setting).collect()
}

fn time_steps(
    case: &str,
    profile: bool,
    session: &Session,
    choice: &MicroBatchChoice,
    loader: &mut DataLoader,
) -> Result<StepBench> {
    let mut trainer = Trainer::load(session, choice.micro_batch)?;
    let mut update = Update { lr: session.config.optimizer.lr, number: 0 };
    let mut step = || {
        update.number += 1;
        let batch = &loader.read()?.batch;
        let targets = session.tokens_per_step();
        let stats = trainer.step(&Step { batch, targets, update, flags: StepFlags::default() }, |_| Ok(()))?;
        // The update of such a step is skipped, and GEMMs on NaN run faster.
        let broken = || Error::failed(format!("{case}: the gradient of step {} is not finite", update.number));
        stats.grad_norm.is_finite().then_some(()).ok_or_else(broken)
    };
    let mut seconds = Vec::new();
    for _ in 0..WARM_UP_STEPS + TIMED_STEPS {
        let began = Instant::now();
        step()?;
        seconds.push(began.elapsed().as_secs_f64());
    }
    let seconds = median(&mut seconds[WARM_UP_STEPS..]);
    let tokens_per_s = session.tokens_per_step() as f64 / seconds;
    let peak_memory_bytes =
        session.world().all_gather_values(&session.device.peak_memory())?.into_iter().fold(0, u64::max);
    let kernels = if profile { session.device.profile(&mut step)? } else { Vec::new() };
    Ok(StepBench {
        case: case.to_owned(),
        parameters: session.inputs.model.parameter_count(),
        precision: session.precision,
        global_batch: session.config.data.global_batch,
        micro_batch: choice.micro_batch,
        seq_len: session.config.data.seq_len,
        step_ms: seconds * 1e3,
        tokens_per_s,
        mfu: session.mfu(tokens_per_s),
        peak_memory_bytes,
        kernels,
    })
}

pub(crate) fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dry_run(case: &str) -> StepBench {
        StepCase::new(case, BenchBatch::default(), &[], &Device::meta(), &Mesh::single()).unwrap().run(false).unwrap()
    }

    #[test]
    fn recipes_step_with_their_published_parameter_counts() {
        for (case, parameters) in STEP_CASES.into_iter().zip([307_767_232, 303_549_280, 1_203_441_152, 1_175_153_920]) {
            let bench = dry_run(case);
            assert_eq!(bench.parameters, parameters, "{case}");
            assert!((18 * parameters..78 << 30).contains(&bench.peak_memory_bytes), "{bench:?}");
        }
    }

    #[test]
    fn fp8_takes_about_the_memory_of_bf16_and_selective_recompute_less() {
        let bytes = |case| dry_run(case).peak_memory_bytes as f64;
        for (case, (plain, variant)) in STEP_CASES.into_iter().filter_map(|case| Some((case, case.split_once(':')?))) {
            let own = bytes(case);
            let share = bytes(case) / bytes(plain);
            println!("{case}: {:.1} GiB, {share:.3}", own / f64::from(1 << 30));
            assert!(share <= if variant == "selective" { 0.78 } else { 1.05 }, "{case}: {share}");
            assert!(share != 1.0 || variant == "packed", "{case} changes nothing");
        }
    }
}
