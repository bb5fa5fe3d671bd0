//! Telling rounding from a fault. `docs/parallelism.md` gives the reasoning.

use std::collections::BTreeMap;

use primus_rt_kernels::DType;
use primus_rt_runtime::config::Precision;
use serde::{Deserialize, Serialize};

/// The smallest bound: a relative error below this always passes.
const LEAST_BOUND: f64 = 3e-4;
/// The number of elements from which a tensor's error varies little from one rounding to another.
const LARGE_TENSOR: usize = 256;
/// A bound as a multiple of the error that rounding causes, for a large tensor and for a small one.
const LARGE_FACTOR: f64 = 3.0;
const SMALL_FACTOR: f64 = 6.0;
/// The cap on a small tensor's wider bound, which keeps it below the error of a lost reduction.
const MOST_FOR_CHANCE: f64 = 0.4;

/// About the relative error that a lost reduction gives a gradient. A wider bound proves little.
const TELLING_BOUND: f64 = 0.5;
/// The noise from which a gradient may consist of rounding errors alone.
const NOISE_OF_ZERO: f64 = 0.5;

/// Whether a layout gives the one-rank result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Every error is within its bound, and the bounds would show a fault.
    Passed,
    /// An error is beyond its bound.
    Failed,
    /// Every error is within its bound, but some bound is too wide to show a fault.
    Inconclusive,
}

/// What [`verify`](super::verify) found, which is also what `verify --json` prints.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verification {
    /// Whether the verdict is [`Verdict::Passed`].
    pub ok: bool,
    /// The outcome of this comparison.
    pub verdict: Verdict,
    /// The layout, in words.
    pub layout: String,
    /// The precision of this comparison: `train.precision`, or a sharper one.
    pub precision: String,
    /// How the step was made smaller than the config's, if it was.
    pub shrunk: Option<String>,
    /// The step's loss.
    pub loss: Comparison,
    /// The norm that clipping goes by, on the rank where it is furthest off.
    pub grad_norm: Comparison,
    /// With experts: the busiest expert's load, from the counts that steer the routers' biases.
    #[serde(default)]
    pub expert_load: Option<Comparison>,
    /// The auxiliary load-balancing loss, if it is on. Its share of the gradients is too small to show a fault there.
    #[serde(default)]
    pub aux_loss: Option<Comparison>,
    /// With Muon: the worst tensor of an update, for which the layout and one rank get the same gradient.
    #[serde(default)]
    pub update: Option<Comparison>,
    /// Each parameter's gradient, the nearest to failing first.
    pub gradients: Vec<Comparison>,
    /// The names of the gradients that are zero but for rounding, as a key bias's is in attention without RoPE. No
    /// precision narrows their bounds, so those do not make the verdict inconclusive.
    #[serde(default)]
    pub zero_gradients: Vec<String>,
    /// The comparisons before this one, which found no fault but could have hidden one.
    pub earlier: Vec<Verification>,
}

/// One result of the layout, against one rank's.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The result's name. A gradient's is its name in `output.dump`.
    pub name: String,
    /// `‖layout − one rank‖ / ‖one rank‖`, or over the whole gradient's norm where one rank has only zeros.
    pub error: f64,
    /// The largest error that rounding explains.
    pub bound: f64,
}

impl Comparison {
    /// Whether the error is finite and within the bound.
    pub fn is_ok(&self) -> bool {
        self.error.is_finite() && self.error <= self.bound
    }

    fn severity(&self) -> f64 {
        if self.error.is_finite() { self.error / self.bound } else { f64::INFINITY }
    }
}

/// The loss, gradients and experts' load of one step.
pub(super) struct Results {
    pub loss: f64,
    /// The whole gradient's norm, as each rank has it.
    pub norms: Vec<f64>,
    pub load: Option<f64>,
    pub aux_loss: Option<f64>,
    pub gradients: BTreeMap<String, Vec<f32>>,
}

/// The relative errors of some [`Results`].
pub(super) struct Deviation {
    loss: f64,
    norm: f64,
    load: Option<f64>,
    aux_loss: Option<f64>,
    gradients: BTreeMap<String, GradientDeviation>,
}

struct GradientDeviation {
    error: f64,
    elements: usize,
    /// The norm of the one-rank gradient, over that of all gradients.
    share: f64,
}

impl Results {
    pub fn deviation_from(self, want: &Self) -> Deviation {
        let whole_norm = want.norms[0];
        let gradients = want.gradients.iter().map(|(name, want)| {
            let error = |got: &Vec<f32>| gradient_error(got, want, whole_norm);
            let error = self.gradients.get(name).map_or(f64::NAN, error);
            (name.clone(), GradientDeviation { error, elements: want.len(), share: norm(want) / whole_norm })
        });
        let norms = self.norms.iter().map(|&norm| relative_error([(norm, whole_norm)]).abs());
        Deviation {
            loss: relative_error([(self.loss, want.loss)]),
            norm: norms.max_by(f64::total_cmp).unwrap_or(f64::NAN),
            load: self.load.zip(want.load).map(|loads| relative_error([loads])),
            aux_loss: self.aux_loss.zip(want.aux_loss).map(|losses| relative_error([losses])),
            gradients: gradients.collect(),
        }
    }
}

impl Verification {
    /// How many gradients rounding alone moves too far for a fault in them to show.
    pub fn noisy_gradients(&self) -> usize {
        count_noisy(&self.gradients, &self.zero_gradients)
    }

    /// Adds the comparison of the optimizer's update, if there is one.
    pub(super) fn with_update(self, update: Option<Comparison>) -> Self {
        let verdict = if update.iter().all(Comparison::is_ok) { self.verdict } else { Verdict::Failed };
        Self { ok: verdict == Verdict::Passed, verdict, update, ..self }
    }

    /// Holds each `error` to a bound. `noise` has the deviations of steps on one rank that differ from the first by
    /// rounding alone. The loss is a mean over `targets`, which evens their noise out.
    pub(super) fn judge(
        layout: String,
        precision: Precision,
        shrunk: Option<String>,
        targets: usize,
        error: &Deviation,
        noise: &[Deviation],
    ) -> Self {
        let noise_in = |name: &String| noise.iter().map(|noise| noise.gradients[name].error).fold(0.0, f64::max);
        let mut all: Vec<_> = error.gradients.keys().map(noise_in).collect();
        all.sort_by(f64::total_cmp);
        let usual = all.get(all.len() / 2).copied().unwrap_or(0.0);
        let compare =
            |name: &str, error, bound: f64| Comparison { name: name.into(), error, bound: bound.max(LEAST_BOUND) };

        let gradients = error.gradients.iter().map(|(name, &GradientDeviation { error, elements, .. })| {
            let noise = noise_in(name).max(usual);
            let for_chance = if elements < LARGE_TENSOR { MOST_FOR_CHANCE.min(SMALL_FACTOR * noise) } else { 0.0 };
            compare(name, error, for_chance.max(LARGE_FACTOR * noise))
        });
        let mut gradients: Vec<_> = gradients.collect();
        gradients.sort_by(|a, b| b.severity().total_cmp(&a.severity()));
        let loss = compare("loss", error.loss, rounding(precision.dtype()).max(usual / (targets as f64).sqrt()));
        let grad_norm = compare("grad_norm", error.norm, LARGE_FACTOR * usual);
        let expert_load = error.load.map(|error| compare("expert_load", error, 0.0));
        let aux_noise = noise.iter().filter_map(|noise| noise.aux_loss).fold(0.0, f64::max);
        let aux_loss = error.aux_loss.map(|error| compare("aux_loss", error, loss.bound.max(SMALL_FACTOR * aux_noise)));
        let scalars = [&loss, &grad_norm].into_iter().chain(&expert_load).chain(&aux_loss);
        let is_zero = |name: &&String| {
            error.gradients[*name].share < rounding(precision.dtype()) && noise_in(name) > NOISE_OF_ZERO
        };
        let zero_gradients: Vec<_> = error.gradients.keys().filter(is_zero).cloned().collect();
        let verdict = if !gradients.iter().chain(scalars).all(Comparison::is_ok) {
            Verdict::Failed
        } else if count_noisy(&gradients, &zero_gradients) > 0 {
            Verdict::Inconclusive
        } else {
            Verdict::Passed
        };
        Self {
            ok: verdict == Verdict::Passed,
            verdict,
            layout,
            precision: precision.name().into(),
            shrunk,
            loss,
            grad_norm,
            expert_load,
            aux_loss,
            update: None,
            gradients,
            zero_gradients,
            earlier: Vec::new(),
        }
    }
}

fn count_noisy(gradients: &[Comparison], zero_gradients: &[String]) -> usize {
    gradients
        .iter()
        .filter(|gradient| gradient.bound > TELLING_BOUND && !zero_gradients.contains(&gradient.name))
        .count()
}

/// The largest relative error of rounding to `dtype`.
pub(super) fn rounding(dtype: DType) -> f64 {
    let epsilon = if dtype == DType::F32 { f32::EPSILON } else { half::bf16::EPSILON.into() };
    f64::from(epsilon) / 2.0
}

/// A tensor's relative error. Where its terms cancel exactly on one rank, a layout may leave their rounding, which is
/// measured against the whole gradient's norm.
fn gradient_error(got: &[f32], want: &[f32], whole_norm: f64) -> f64 {
    if want.iter().any(|&value| value != 0.0) {
        return relative_error(got.iter().zip(want).map(|(&a, &b)| (a.into(), b.into())));
    }
    let left = norm(got);
    if left == 0.0 { 0.0 } else { left / whole_norm }
}

fn norm(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// The relative error of pairs `(got, want)`. It is 0 where they are equal, and not finite if any value is not.
pub(super) fn relative_error(pairs: impl IntoIterator<Item = (f64, f64)>) -> f64 {
    let add = |(error, size), (got, want): (f64, f64)| (error + (got - want) * (got - want), size + want * want);
    let (error, size): (f64, f64) = pairs.into_iter().fold((0.0, 0.0), add);
    if error == 0.0 { 0.0 } else { (error / size).sqrt() }
}
