//! Running one config in several ways, and comparing what the runs wrote.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{RefUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::{Finished, Launch, RUN, Scratch, Stored, assert_close, finish, read_safetensors, relative_error};

const LOSS_BOUND: f64 = 3e-5;
const NORM_BOUND: f64 = 2e-4;
pub const GRADIENT_BOUND: f64 = 3e-4;
pub const BF16_LOSS_BOUND: f64 = 0.02;
/// The error of a smaller tensor is too much a matter of chance to compare with another run's.
const LARGE_TENSOR: usize = 256;

/// A way to run a config, in words such as "dp=2 tp=2 schedule=zero-bubble micro_batch=1".
///
/// A key without a table is one of `[parallel]` or `[train]`, and the degrees multiply to the number of ranks. Those
/// are CPU threads, unless there is the word `mpi` or `gpu`. A key in capitals is an environment variable.
#[derive(Clone, Debug)]
pub struct Setup(String);

impl Setup {
    /// The word that makes the thread back end block in every collective, and buffer nothing.
    pub const STRICT: &str = "PRIMUS_RT_STRICT=1";

    pub fn new(words: &str) -> Self {
        Self(words.into())
    }

    pub fn and(&self, words: &str) -> Self {
        Self(format!("{self} {words}"))
    }

    /// Runs the binary with `args`, and the folder's `run.toml`.
    pub fn run(&self, scratch: &Scratch, args: &[&str]) -> Finished {
        let has = |word| self.0.split_whitespace().any(|other| other == word);
        let pairs = || self.0.split_whitespace().filter_map(|word| word.split_once('='));
        let degrees = pairs().filter(|(key, _)| ["dp", "tp", "pp", "ulysses", "ring"].contains(key));
        let launch = match degrees.map(|(_, degree)| degree.parse::<usize>().unwrap()).product() {
            ranks if has("mpi") => Launch::Mpirun(ranks),
            1 => Launch::Alone,
            ranks if has("gpu") => Launch::MpirunOnOneGpu(ranks),
            ranks => Launch::Ranks(ranks),
        };
        let mut command = scratch.command(launch, &[args, &["--config", "run.toml"]].concat());
        command.args(["--set", if has("gpu") { "train.device=cuda" } else { "train.device=cpu" }]);
        for (key, value) in pairs().filter(|&(key, _)| key != "dp") {
            match key {
                _ if key.starts_with(char::is_uppercase) => command.env(key, value),
                _ if key.contains('.') => command.args(["--set", &format!("{key}={value}")]),
                "steps" | "global_batch" | "micro_batch" | "precision" | "recompute" => {
                    command.args(["--set", &format!("train.{key}={value}")])
                }
                _ => command.args(["--set", &format!("parallel.{key}={value}")]),
            };
        }
        finish(&mut command)
    }

    /// Trains from the start.
    pub fn train(&self, scratch: &Scratch) -> Run {
        let finished = self.run(scratch, &["--fresh", "--set", "output.dump=gradients.safetensors"]);
        assert!(finished.code == Some(0), "{self}: {}", finished.stderr);
        let [losses, norms, targets] = ["loss", "grad_norm", "targets"].map(|field| scratch.series(RUN, field));
        Run { losses, norms, targets, gradients: read_safetensors(&scratch.path("gradients.safetensors")) }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a training run wrote.
#[derive(PartialEq)]
pub struct Run {
    pub losses: Vec<f64>,
    pub norms: Vec<f64>,
    pub targets: Vec<f64>,
    pub gradients: BTreeMap<String, Stored>,
}

impl Run {
    /// Asserts that this run is within the bounds of f32.
    #[track_caller]
    pub fn assert_matches(&self, want: &Self, what: &str) {
        let mut errors = self.gradient_errors(want);
        let (name, worst) = errors.iter().max_by(|a, b| a.1.total_cmp(b.1)).unwrap();
        let ratios: Vec<_> = self.norms.iter().zip(&want.norms).map(|(got, want)| got / want).collect();
        let ones = vec![1.0; want.norms.len()];
        let loss = largest_gap(&self.losses, &want.losses);
        let norm = largest_gap(&ratios, &ones);
        println!("{what}: loss {loss:.1e}, norm {norm:.1e}, gradient {worst:.1e} in {name}");

        errors.retain(|_, error| !(..=GRADIENT_BOUND).contains(error));
        assert!(errors.is_empty(), "{what}: {errors:#?}");
        assert_eq!(self.targets, want.targets, "{what}");
        assert_close(&format!("{what}: loss"), &self.losses, &want.losses, LOSS_BOUND);
        assert_close(&format!("{what}: norm over the expected"), &ratios, &ones, NORM_BOUND);
    }

    /// Asserts that in each large tensor, and in the median, it is at most twice as far from `exact` as `peer` is.
    #[track_caller]
    pub fn assert_about_as_exact(&self, peer: &Self, exact: &Self, what: &str) {
        let errors = self.gradient_errors(exact);
        let peers = peer.gradient_errors(exact);
        let large = exact.gradients.iter().filter(|(_, tensor)| tensor.values.len() >= LARGE_TENSOR);
        let mut ratios: BTreeMap<_, _> = large.map(|(name, _)| (&**name, errors[name] / peers[name])).collect();
        ratios.insert("the median", median(&errors) / median(&peers));
        let (name, worst) = ratios.iter().max_by(|a, b| a.1.total_cmp(b.1)).unwrap();
        let error = median(&errors);
        let median = ratios["the median"];
        println!("{what}: median error {error:.1e}, {median:.2} of its peer's; worst {worst:.2} in {name}");

        ratios.retain(|_, ratio| !(..=2.0).contains(ratio));
        assert!(ratios.is_empty(), "{what}: {ratios:#?}");
        assert_close(&format!("{what}: loss"), &self.losses, &exact.losses[..self.losses.len()], BF16_LOSS_BOUND);
    }

    /// Each tensor's relative error. Names and shapes must be those of `want`.
    pub fn gradient_errors(&self, want: &Self) -> BTreeMap<String, f64> {
        let shapes = |run: &Self| run.gradients.iter().map(|(name, t)| (name.clone(), t.shape.clone())).collect();
        let [got_shapes, want_shapes]: [Vec<_>; 2] = [self, want].map(shapes);
        assert_eq!(got_shapes, want_shapes);
        let error = |name: &String| relative_error(&self.gradients[name].values, &want.gradients[name].values);
        want.gradients.keys().map(|name| (name.clone(), error(name))).collect()
    }
}

pub fn largest_gap(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

pub fn median(errors: &BTreeMap<String, f64>) -> f64 {
    let mut sorted: Vec<_> = errors.values().copied().collect();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

/// Checks `workers` cases at a time, and all of them even after a failure.
pub fn check_all<T: fmt::Debug + Sync + RefUnwindSafe>(
    cases: &[T],
    workers: usize,
    check: impl Fn(&T) + Sync + RefUnwindSafe,
) {
    let next = AtomicUsize::new(0);
    let work = || {
        let taken = std::iter::from_fn(|| cases.get(next.fetch_add(1, Ordering::Relaxed)));
        taken.filter(|case| catch_unwind(|| check(case)).is_err()).collect::<Vec<_>>()
    };
    let failed: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(failed.is_empty() && !cases.is_empty(), "{} of {} failed: {failed:#?}", failed.len(), cases.len());
}
