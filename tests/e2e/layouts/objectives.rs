//! The z-loss and distillation, against what transformers computed for `tests/fixtures/objectives`.

use std::fs;

use serde_json::Value;

use super::Dice;
use crate::compare::{BF16_LOSS_BOUND, Run, Setup, check_all, median};
use crate::fixtures::Fixture;
use crate::support::{RUN, Scratch, assert_close, read_safetensors, repository};

const CASES: [&str; 5] = ["z-loss", "kl", "mixed", "padded-teacher", "layerwise"];
/// The fixture whose data the cases train on, and whose limits on layouts they share.
const LIKE: Fixture = Fixture { model: "llama-odd", packed: true };

/// An entry of `expected.json`, by its name.
struct Case(&'static str, Value);

impl Case {
    fn new(name: &'static str) -> Self {
        let all = fs::read(repository("tests/fixtures/objectives/expected.json")).unwrap();
        Self(name, serde_json::from_slice::<Value>(&all).unwrap()[name].clone())
    }

    fn scratch(&self) -> Scratch {
        let scratch = LIKE.scratch();
        let mut config = scratch.read("run.toml").replace("steps = 6", "steps = 3");
        let mut distill = String::new();
        for (key, value) in self.1["settings"].as_object().unwrap() {
            let folder = || format!("{:?}", repository(&format!("tests/fixtures/{}", value.as_str().unwrap())));
            match &**key {
                "student" => config = config.replace(&format!("{:?}", LIKE.folder()), &folder()),
                "z_loss" => config = config.replace("[train]", &format!("[train]\nz_loss = {value}")),
                "teacher" => distill += &format!("distill.teacher = {}\n", folder()),
                _ => distill += &format!("distill.{key} = {value}\n"),
            }
        }
        scratch.write("run.toml", distill + &config);
        scratch
    }

    fn series(&self, field: &str) -> Vec<f64> {
        serde_json::from_value(self.1[field].clone()).unwrap()
    }

    fn expected(&self) -> Run {
        let [losses, norms, targets] = ["loss", "grad_norm", "targets"].map(|field| self.series(field));
        let gradients = read_safetensors(&repository(&format!("tests/fixtures/objectives/{}.safetensors", self.0)));
        Run { losses, norms, targets, gradients }
    }

    /// Asserts that the run in `scratch` reports exactly the terms that are on, within `bound` of their size.
    fn check_terms(&self, scratch: &Scratch, bound: f64) {
        for field in ["z_loss", "distill_loss"] {
            match self.series(field) {
                want if want[0] == 0.0 => assert!(scratch.series(RUN, field).is_empty(), "{field}"),
                want => assert_close(field, &scratch.series(RUN, field), &want, bound * want[0].max(1.0)),
            }
        }
    }
}

fn check(cases: &[(&'static str, Setup)]) {
    check_all(cases, 2, |(name, setup)| {
        let case = Case::new(name);
        let scratch = case.scratch();
        setup.train(&scratch).assert_matches(&case.expected(), &format!("{name}, {setup}"));
        case.check_terms(&scratch, 3e-5);
    });
}

#[test]
fn each_objective_matches_pytorch_on_one_rank() {
    check(&CASES.map(|name| (name, Setup::new(""))));
}

#[test]
fn each_objective_matches_pytorch_in_a_random_sample_of_layouts() {
    let mut dice = Dice::new();
    let mut cases = Vec::new();
    for name in CASES {
        let ep = if name == "kl" { 3 } else { 1 };
        cases.push((name, dice.setup(LIKE, 1)));
        cases.push((name, dice.setup(LIKE, ep).and(Setup::STRICT)));
        cases.push((name, Setup::new("dp=2 tp=3 pp=4 zero=3 micro_batch=1 schedule=zero-bubble").and(Setup::STRICT)));
    }
    check(&cases);
}

/// Rounding the GEMMs' operands to FP8 moves these tiny models' gradients by a tenth or so, with any objective.
#[test]
fn each_objective_stays_near_pytorch_in_lower_precisions() {
    let precisions = [("bf16", 0.03), ("fp8", 0.2), ("mxfp8", 0.2)];
    let cases =
        Vec::from_iter(["z-loss", "mixed", "layerwise"].into_iter().flat_map(|name| precisions.map(|p| (name, p))));
    check_all(&cases, 2, |&(name, (precision, bound))| check_rounded(name, &format!("precision={precision}"), bound));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_each_objective_stays_near_pytorch() {
    let precisions = [("bf16", 0.03), ("fp8", 0.2)];
    let cases =
        Vec::from_iter(["z-loss", "mixed", "layerwise"].into_iter().flat_map(|name| precisions.map(|p| (name, p))));
    check_all(&cases, 6, |&(name, (precision, bound))| {
        check_rounded(name, &format!("gpu precision={precision}"), bound)
    });
}

fn check_rounded(name: &'static str, words: &str, bound: f64) {
    let case = Case::new(name);
    let scratch = case.scratch();
    let run = Setup::new(words).train(&scratch);
    let error = median(&run.gradient_errors(&case.expected()));
    println!("{name}, {words}: median error {error:.1e}");
    assert!(error < bound, "{name}, {words}: {error}");
    assert_close("loss", &run.losses, &case.series("loss"), BF16_LOSS_BOUND);
    case.check_terms(&scratch, BF16_LOSS_BOUND);
}
