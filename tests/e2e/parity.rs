//! Training against the figures that each model's own library computed in float64: see `tests/fixtures/README.md`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use serde_json::Value;

use crate::support::{Launch, Scratch, Stored, assert_close, read_safetensors, relative_error, repository};

/// A model of each family, with its usual options.
const USUAL: [&str; 8] = ["fla-gdn", "fla-kda", "fla-gdn-attn", "llama", "gpt2", "qwen3-5", "olmo-hybrid", "mamba2"];
/// Smaller ones, with sizes that need padding and with the other options.
const ODD: [&str; 10] = [
    "fla-gdn-odd",
    "fla-kda-odd",
    "fla-gdn-bare",
    "fla-kda-bare",
    "fla-kda-attn-odd",
    "llama-odd",
    "gpt2-odd",
    "qwen3-5-odd",
    "olmo-hybrid-odd",
    "mamba2-odd",
];
/// Enough to cover each kind of parameter in each layout.
const SOME: [&str; 6] = ["fla-gdn", "fla-kda", "fla-kda-odd", "gpt2-odd", "qwen3-5-odd", "mamba2-odd"];

const LOSS_BOUND: f64 = 3e-5;
const NORM_BOUND: f64 = 2e-4;
const GRADIENT_BOUND: f64 = 3e-4;
const LOGITS_BOUND: f64 = 2e-4;
const BF16_LOSS_BOUND: f64 = 0.02;
/// The error of a smaller tensor is too much a matter of chance to compare with another run's.
const LARGE_TENSOR: usize = 256;

const CONFIG: &str = r#"
[data]
seq_len = 160
shuffle = false

[train]
steps = 6
global_batch = 4

[optimizer]
lr = 1e-3
schedule = "constant"

[output]
dump = "gradients.safetensors"
"#;

#[derive(Clone, Copy, Debug)]
struct Fixture {
    model: &'static str,
    packed: bool,
}

/// What a training run wrote.
#[derive(PartialEq)]
struct Run {
    losses: Vec<f64>,
    norms: Vec<f64>,
    targets: Vec<f64>,
    gradients: BTreeMap<String, Stored>,
}

fn fixtures(models: &[&'static str]) -> impl Iterator<Item = Fixture> {
    models.iter().flat_map(|&model| [false, true].map(|packed| Fixture { model, packed }))
}

fn all_fixtures() -> impl Iterator<Item = Fixture> {
    fixtures(&USUAL).chain(fixtures(&ODD))
}

impl Fixture {
    fn folder(self) -> PathBuf {
        repository(&format!("tests/fixtures/models/{}", self.model))
    }

    fn run(self, scratch: &Scratch, launch: Launch, settings: &[&str]) {
        let from = format!("model.from={}", self.folder().display());
        let data = format!("data.train={}", repository("tests/fixtures").join("tokens").display());
        let packed = format!("data.packed={}", self.packed);
        scratch.train(launch, &[&[&*from, &*data, &*packed], settings].concat()).succeeds();
    }

    fn train(self, launch: Launch, settings: &[&str]) -> Run {
        let scratch = Scratch::with_config(CONFIG);
        self.run(&scratch, launch, settings);
        let [losses, norms, targets] = ["loss", "grad_norm", "targets"].map(|field| scratch.series("runs/run", field));
        Run { losses, norms, targets, gradients: read_safetensors(&scratch.path("gradients.safetensors")) }
    }

    /// A field of `expected.json`.
    fn figure(self, field: &str) -> Value {
        let figures: Value = serde_json::from_slice(&fs::read(self.folder().join("expected.json")).unwrap()).unwrap();
        figures[if self.packed { "packed" } else { "plain" }][field].clone()
    }

    fn expected(self) -> Run {
        let [losses, norms, targets] =
            ["loss", "grad_norm", "counted_targets"].map(|field| serde_json::from_value(self.figure(field)).unwrap());
        let file = if self.packed { "expected-packed.safetensors" } else { "expected.safetensors" };
        let mut gradients = read_safetensors(&self.folder().join(file));
        gradients.remove("logits");
        Run { losses, norms, targets, gradients }
    }

    /// Asserts that a run in f32 on the CPU is within the bounds.
    fn check(self, launch: Launch, micro_batch: usize) {
        let what = format!("{self:?}, {launch:?}, micro-batch {micro_batch}");
        let got = self.train(launch, &["train.device=cpu", &format!("train.micro_batch={micro_batch}")]);
        let want = self.expected();
        let errors = got.gradient_errors(&want);
        let (name, worst) = errors.iter().max_by(|a, b| a.1.total_cmp(b.1)).unwrap();
        let ratios: Vec<_> = got.norms.iter().zip(&want.norms).map(|(got, want)| got / want).collect();
        let (loss, norm) = (largest_gap(&got.losses, &want.losses), largest_gap(&ratios, &[1.0; 6]));
        println!("{what}: loss {loss:.1e}, norm {norm:.1e}, gradient {worst:.1e} in {name}");

        assert!(errors.values().all(|&error| error <= GRADIENT_BOUND), "{what}: {errors:#?}");
        assert_eq!(got.targets, want.targets, "{what}");
        assert_close(&format!("{what}: loss"), &got.losses, &want.losses, LOSS_BOUND);
        assert_close(&format!("{what}: norm over the expected"), &ratios, &[1.0; 6], NORM_BOUND);
    }

    /// Asserts that bf16 on the GPU repeats itself, and is at most twice as far off as bf16 on the CPU.
    fn check_on_gpu(self, launch: Launch) {
        let (want, on_gpu) = (self.expected(), || self.train(launch, &["train.device=cuda", "train.precision=bf16"]));
        let (gpu, cpu) = (on_gpu(), self.train(Launch::Alone, &["train.device=cpu", "train.precision=bf16"]));
        let (gpu_errors, cpu_errors) = (gpu.gradient_errors(&want), cpu.gradient_errors(&want));

        let large = want.gradients.iter().filter(|(_, tensor)| tensor.values.len() >= LARGE_TENSOR);
        let mut ratios: BTreeMap<_, _> =
            large.map(|(name, _)| (&**name, gpu_errors[name] / cpu_errors[name])).collect();
        ratios.insert("the median", median(&gpu_errors) / median(&cpu_errors));
        let (name, worst) = ratios.iter().max_by(|a, b| a.1.total_cmp(b.1)).unwrap();
        let (error, median) = (median(&gpu_errors), ratios["the median"]);
        println!(
            "{self:?}, {launch:?}: median error {error:.1e}, {median:.2} of the CPU's; worst {worst:.2} in {name}"
        );

        assert!(ratios.values().all(|&ratio| ratio <= 2.0), "{self:?}: {ratios:#?}");
        assert_close(&format!("{self:?}: loss"), &gpu.losses, &want.losses, BF16_LOSS_BOUND);
        assert!(gpu == on_gpu(), "{self:?}: two runs differ");
    }
}

impl Run {
    /// Each tensor's relative error. Names and shapes must be those of `want`.
    fn gradient_errors(&self, want: &Self) -> BTreeMap<String, f64> {
        let shapes = |run: &Self| run.gradients.iter().map(|(name, t)| (name.clone(), t.shape.clone())).collect();
        let [got_shapes, want_shapes]: [Vec<_>; 2] = [self, want].map(shapes);
        assert_eq!(got_shapes, want_shapes);
        let error = |name: &String| relative_error(&self.gradients[name].values, &want.gradients[name].values);
        want.gradients.keys().map(|name| (name.clone(), error(name))).collect()
    }
}

fn read_logits(file: &Path) -> (Vec<usize>, Vec<f64>) {
    let bytes = fs::read(file).unwrap();
    let logits = SafeTensors::deserialize(&bytes).unwrap().tensor("logits").unwrap();
    let values = logits.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into());
    (logits.shape().to_vec(), values.collect())
}

fn largest_gap(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

fn median(errors: &BTreeMap<String, f64>) -> f64 {
    let mut sorted: Vec<_> = errors.values().copied().collect();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

#[test]
fn one_rank_matches() {
    all_fixtures().for_each(|fixture| fixture.check(Launch::Alone, 4));
}

#[test]
fn any_micro_batch_matches() {
    for micro_batch in [1, 3] {
        fixtures(&SOME).for_each(|fixture| fixture.check(Launch::Alone, micro_batch));
    }
}

#[test]
fn threads_match() {
    for (ranks, micro_batch, models) in [(2, 1, &SOME[..]), (2, 2, &SOME[2..4]), (4, 1, &SOME[..])] {
        fixtures(models).for_each(|fixture| fixture.check(Launch::Ranks(ranks), micro_batch));
    }
}

#[test]
#[ignore = "needs MPI"]
fn mpi_ranks_match() {
    for (ranks, micro_batch) in [(1, 3), (2, 1), (4, 1)] {
        fixtures(&SOME).for_each(|fixture| fixture.check(Launch::Mpirun(ranks), micro_batch));
    }
}

/// The GPU tests measure against this run, so it must not be far off itself.
#[test]
fn bf16_is_about_as_exact_as_the_library_in_bf16() {
    for fixture in all_fixtures() {
        let got = fixture.train(Launch::Alone, &["train.device=cpu", "train.precision=bf16"]);
        let want = fixture.expected();
        let error = median(&got.gradient_errors(&want));
        let library = fixture.figure("bf16_distance").as_f64().unwrap();
        println!("{fixture:?}: the median gradient is off by {error:.1e}, and the library's by {library:.1e}");
        assert!((GRADIENT_BOUND..2.0 * library).contains(&error), "{fixture:?}: {error}, against {library}");
        assert_close(&format!("{fixture:?}: loss"), &got.losses, &want.losses, BF16_LOSS_BOUND);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn one_gpu_rank_is_about_as_exact_as_the_cpu() {
    check_all_on_gpu(Launch::Alone);
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn two_gpu_ranks_are_about_as_exact_as_the_cpu() {
    check_all_on_gpu(Launch::MpirunOnOneGpu(2));
}

/// A few at a time, since starting and compiling take most of a run; and all of them, even after a failure.
fn check_all_on_gpu(launch: Launch) {
    let (all, passes) = (all_fixtures().collect::<Vec<_>>(), |fixture: &Fixture| {
        std::panic::catch_unwind(|| fixture.check_on_gpu(launch)).is_ok()
    });
    let failed: Vec<_> = std::thread::scope(|scope| {
        let spawn = |share| scope.spawn(move || <[Fixture]>::iter(share).filter(|f| !passes(f)).collect::<Vec<_>>());
        let workers: Vec<_> = all.chunks(all.len().div_ceil(3)).map(spawn).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(failed.is_empty(), "{failed:?}");
}

#[test]
fn dumped_activations_end_in_the_librarys_logits() {
    for model in USUAL {
        let (fixture, scratch) = (Fixture { model, packed: false }, Scratch::with_config(CONFIG));
        let settings = ["train.device=cpu", "train.steps=1", "output.dump_activations=activations.safetensors"];
        fixture.run(&scratch, Launch::Alone, &settings);
        let files = [scratch.path("activations.safetensors"), fixture.folder().join("expected.safetensors")];
        let [(got_shape, got), (want_shape, want)] = files.map(|file| read_logits(&file));
        assert_eq!(got_shape, want_shape, "{model}");
        let gap = largest_gap(&got, &want);
        assert!(gap <= LOGITS_BOUND && got.iter().all(|logit| logit.is_finite()), "{model}: {gap}");
    }
}
