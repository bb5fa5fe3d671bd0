//! What version 0.1.0 wrote must open whole: its checkpoints, prepared data and `primus_rt` export.
//!
//! `tests/fixtures/README.md` says how `tests/fixtures/released-0.1.0` was made.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::Launch::{self, Alone, Ranks};
use crate::support::{Finished, Scratch, assert_close, finish, read_safetensors, repository};

/// The stored runs. Each stopped after step 3 of 6.
const RUNS: [&str; 5] = ["hybrid", "fp8", "pretrained", "unbalanced", "large"];
const STORED_STEPS: usize = 3;

fn fixture(name: &str) -> PathBuf {
    repository(&format!("tests/fixtures/released-0.1.0/{name}"))
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A figure that version 0.1.0 gave for one of the runs.
fn expected(run: &str, field: &str) -> Value {
    read_json(&fixture("expected.json"))[run][field].clone()
}

/// A copy of a stored run, in `runs/NAME` of a scratch folder.
struct StoredRun {
    name: &'static str,
    dir: String,
    scratch: Scratch,
}

impl StoredRun {
    fn copy(name: &'static str) -> Self {
        let run = Self { name, dir: format!("runs/{name}"), scratch: Scratch::new() };
        let source = fixture(&run.dir);
        for (path, contents) in run.scratch.snapshot(source.to_str().unwrap()) {
            if path.is_file() {
                run.scratch.write(&format!("{}/{}", run.dir, path.strip_prefix(&source).unwrap().display()), contents);
            }
        }
        if name == "large" {
            run.write_large_source();
        }
        run
    }

    /// Writes 2.2 million tokens, of which version 0.1.0 took only samples for a source's identity.
    fn write_large_source(&self) {
        for part in 0..3 {
            let first = 100_000 * (part + 1);
            self.scratch.write("part.txt", (first..first + 105_000).map(|n| format!("{n} ")).collect::<String>());
            let prefix = format!("large/{part}");
            self.scratch.run(&["prepare", "part.txt", "--out", &prefix, "--tokenizer", "bytes"]).succeeds();
        }
    }

    /// Runs a subcommand on the run's config, with a `--set` for each of `settings`.
    fn command(&self, launch: Launch, subcommand: &[&str], settings: &[&str]) -> Finished {
        let mut command = self.scratch.command(launch, subcommand);
        command.arg("--config").arg(fixture(&format!("{}.toml", self.name)));
        let large_source = (self.name == "large").then_some("data.train=large");
        for setting in large_source.iter().chain(settings) {
            command.args(["--set", setting]);
        }
        finish(&mut command)
    }

    /// How far a loss may be from the stored one. Another CPU sums in another order, which FP8's rounding magnifies.
    fn loss_bound(&self) -> f64 {
        if self.name == "fp8" { 2e-3 } else { 3e-5 }
    }

    /// Asserts that the metrics in `dir` are the expected ones of `run`, less its first `skipped` steps.
    #[track_caller]
    fn assert_metrics(&self, dir: &str, run: &str, skipped: usize) {
        let bounds =
            [("loss", self.loss_bound()), ("grad_norm", 30.0 * self.loss_bound()), ("lr", 1e-12), ("targets", 0.0)];
        for (field, bound) in bounds {
            let want: Vec<f64> = serde_json::from_value(expected(run, field)).unwrap();
            assert_close(&format!("{run}: {field}"), &self.scratch.series(dir, field), &want[skipped..], bound);
        }
    }

    /// Asserts that `eval` with these settings gives the stored checkpoint's validation loss.
    #[track_caller]
    fn assert_valid_loss(&self, settings: &[&str]) {
        let got = self.command(Alone, &["eval", "--json"], settings).succeeds().json()["valid_loss"].as_f64().unwrap();
        let want = expected(self.name, "valid_loss").as_f64().unwrap();
        assert_close(&format!("{}: valid_loss", self.name), &[got], &[want], self.loss_bound());
    }

    /// Asserts that the model in `dir` gives the stored checkpoint's sample.
    #[track_caller]
    fn assert_sample(&self, dir: &str) {
        let args = ["generate", dir, "--prompt", "The square of", "--tokens", "8", "--device", "cpu"];
        assert_eq!(self.scratch.run(&args).succeeds().stdout, expected(self.name, "sample"), "{}", self.name);
    }
}

#[test]
fn stored_runs_resume_to_the_same_losses() {
    for run in RUNS.map(StoredRun::copy) {
        run.command(Ranks(2), &[], &[]).succeeds().says(&["resuming from"]);
        run.assert_metrics(&run.dir, run.name, 0);
    }
}

#[test]
fn a_stored_run_resumes_twice_in_other_layouts() {
    for run in ["hybrid", "unbalanced"].map(StoredRun::copy) {
        run.command(Ranks(4), &["--stop-after", "4"], &["parallel.pp=2", "parallel.ring=2"]).succeeds();
        run.command(Alone, &[], &[]).succeeds();
        run.assert_metrics(&run.dir, run.name, 0);
    }
}

#[test]
fn a_stored_fp8_run_keeps_its_amax_histories() {
    let run = StoredRun::copy("fp8");
    run.command(Ranks(2), &[], &[]).succeeds();
    let [before, after] = [3, 6].map(|step| {
        let manifest = read_json(&run.scratch.path(&format!("runs/fp8/checkpoints/step-{step:06}/manifest.json")));
        let histories = manifest["contents"]["run"]["statistics"].as_object().unwrap().values();
        histories.map(|history| history.as_array().unwrap().clone()).collect::<Vec<_>>()
    });
    assert!(!before.is_empty());
    for history in before {
        assert!(after.iter().any(|later| later.len() == 6 && later.starts_with(&history)), "{history:?} is lost");
    }
}

#[test]
fn a_branch_of_a_stored_run_has_its_losses() {
    for run in RUNS.map(StoredRun::copy) {
        let before = run.scratch.snapshot(&run.dir);
        let parent = format!("model={{ from = '{}', init = 'continue' }}", run.dir);
        run.command(Ranks(2), &[], &[&parent, "output.dir=branch"]).succeeds();
        run.assert_metrics("branch", run.name, STORED_STEPS);
        assert!(run.scratch.snapshot(&run.dir) == before, "{}", run.name);
    }
}

#[test]
fn stored_runs_evaluate_export_and_generate() {
    for run in RUNS.map(StoredRun::copy) {
        run.assert_valid_loss(&[]);
        run.scratch.run(&["export", &run.dir, "--out", "exported"]).succeeds();
        // An export has no amax histories, and so other scales in FP8.
        if run.name != "fp8" {
            run.assert_valid_loss(&["model={ from = 'exported' }", "output.dir=unused"]);
        }
        // That run had token files and no tokenizer.
        if run.name != "pretrained" {
            run.assert_sample(&run.dir);
            run.assert_sample("exported");
        }
    }
}

#[test]
fn the_stored_export_evaluates_generates_and_trains() {
    let run = StoredRun::copy("hybrid");
    let export = fixture("export");
    let from_export = format!("model={{ from = {export:?} }}");
    run.assert_valid_loss(&[&from_export, "output.dir=unused"]);
    run.assert_sample(export.to_str().unwrap());
    run.command(Alone, &[], &[&from_export, "output.dir=tuned"]).succeeds();
    run.assert_metrics("tuned", "export", 0);
}

#[test]
fn the_stored_export_and_its_checkpoint_have_the_same_tensors() {
    let run = StoredRun::copy("hybrid");
    run.scratch.run(&["export", &run.dir, "--out", "exported", "--family", "primus_rt"]).succeeds();
    let [stored, new] = [fixture("export"), run.scratch.path("exported")].map(|folder| {
        let tensors = read_safetensors(&folder.join("model.safetensors")).into_values();
        let mut bits: Vec<Vec<u32>> = tensors.map(|it| it.values.into_iter().map(f32::to_bits).collect()).collect();
        bits.sort();
        bits
    });
    assert!(stored == new && !stored.is_empty());
}
