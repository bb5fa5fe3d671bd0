//! Training against the figures that each model's own library computed in float64: see `tests/fixtures/README.md`.

use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use serde_json::Value;

use crate::compare::{BF16_LOSS_BOUND, GRADIENT_BOUND, Setup, check_all, largest_gap, median};
use crate::fixtures::{Fixture, USUAL, USUAL_MOE, all_fixtures, fixtures, moe_fixtures};
use crate::support::{Scratch, assert_close};

/// Fixtures enough to cover each kind of parameter in each layout.
const SOME: [&str; 6] = ["fla-gdn", "fla-kda", "fla-kda-odd", "gpt2-odd", "qwen3-5-odd", "mamba2-odd"];

const LOGITS_BOUND: f64 = 2e-4;

pub fn read_logits(file: &Path) -> (Vec<usize>, Vec<f64>) {
    let bytes = fs::read(file).unwrap();
    let logits = SafeTensors::deserialize(&bytes).unwrap().tensor("logits").unwrap();
    let values = logits.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into());
    (logits.shape().to_vec(), values.collect())
}

#[test]
fn one_rank_matches() {
    all_fixtures().for_each(|fixture| fixture.check(&Setup::new("micro_batch=4")));
}

#[test]
fn moe_fixtures_match_on_one_rank() {
    check_all(&Vec::from_iter(moe_fixtures()), 2, |fixture| fixture.check(&Setup::new("micro_batch=4")));
}

#[test]
fn any_micro_batch_matches() {
    for setup in ["micro_batch=1", "micro_batch=3"].map(Setup::new) {
        fixtures(&SOME).for_each(|fixture| fixture.check(&setup));
    }
}

#[test]
fn threads_match() {
    for (setup, models) in [("dp=2 micro_batch=1", &SOME[..]), ("dp=2 micro_batch=2", &SOME[2..4]), ("dp=4", &SOME[..])]
    {
        fixtures(models).for_each(|fixture| fixture.check(&Setup::new(setup)));
    }
}

#[test]
#[ignore = "needs MPI"]
fn mpi_ranks_match() {
    for setup in ["mpi micro_batch=3", "mpi dp=2 micro_batch=1", "mpi dp=4"].map(Setup::new) {
        fixtures(&SOME).for_each(|fixture| fixture.check(&setup));
    }
}

/// The GPU tests measure against this run, so it must not be far off itself.
#[test]
fn bf16_is_about_as_exact_as_the_library_in_bf16() {
    for fixture in all_fixtures() {
        let got = fixture.train(&Setup::new("precision=bf16"));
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
    check_all_on_gpu(&Setup::new("gpu"));
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn two_gpu_ranks_are_about_as_exact_as_the_cpu() {
    check_all_on_gpu(&Setup::new("gpu dp=2"));
}

/// Asserts that bf16 on the GPU repeats itself, and is at most twice as far off as bf16 on the CPU.
fn check_all_on_gpu(setup: &Setup) {
    // A few at a time, since starting and compiling take most of a run.
    check_all(&Vec::from_iter(all_fixtures()), 3, |fixture| {
        let gpu = fixture.train(setup);
        let cpu = fixture.train(&Setup::new("precision=bf16"));
        gpu.assert_about_as_exact(&cpu, &fixture.expected(), &format!("{fixture:?}, {setup}"));
        assert!(gpu == fixture.train(setup), "{fixture:?}: two runs differ");
    });
}

/// Rounding sends some tokens to other experts, and how many is a matter of chance. So single tensors say little, and
/// the bounds are wider than for dense models. [`with_every_expert`] takes that chance away.
fn check_moe_in_bf16(words: &str, workers: usize) {
    let cases = ["", "dp=2 ep=2"].into_iter().flat_map(|layout| USUAL_MOE.map(|model| (model, layout)));
    check_all(&Vec::from_iter(cases), workers, |&(model, layout)| {
        let fixture = Fixture { model, packed: true };
        let got = fixture.train(&Setup::new(words).and(layout));
        let want = fixture.expected();
        let error = median(&got.gradient_errors(&want));
        let library = fixture.figure("bf16_distance").as_f64().unwrap();
        let loss = largest_gap(&got.losses, &want.losses);
        println!(
            "{model} {layout}: loss off by {loss:.1e}, median gradient by {error:.1e}, the library's by {library:.1e}"
        );
        assert!((GRADIENT_BOUND..3.0 * library).contains(&error), "{model} {layout}: {error}, against {library}");
        assert_close(&format!("{model} {layout}: loss"), &got.losses, &want.losses, 2.0 * BF16_LOSS_BOUND);
    });
}

#[test]
fn moe_fixtures_in_bf16_are_about_as_exact_as_the_library() {
    check_moe_in_bf16("precision=bf16", 2);
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_moe_fixtures_on_one_and_two_ranks_are_about_as_exact_as_the_library() {
    check_moe_in_bf16("gpu", 8);
}

/// The fixture, but each token takes all experts, so that there is no choice for rounding to change.
fn with_every_expert(model: &'static str) -> Scratch {
    let fixture = Fixture { model, packed: true };
    let scratch = fixture.scratch();
    let folder = fixture.folder();
    let mut config: Value = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    let wholes = [
        ("num_experts_per_tok", "n_routed_experts"),
        ("num_experts_per_tok", "num_experts"),
        ("num_experts_per_token", "num_experts"),
        ("topk_group", "n_group"),
    ];
    for (taken, of) in wholes {
        if let Some(all) = config.get(taken).and(config.get(of)).cloned() {
            config[taken] = all;
        }
    }
    scratch.write("model/config.json", config.to_string());
    scratch.write("model/model.safetensors", fs::read(folder.join("model.safetensors")).unwrap());
    scratch.write("run.toml", scratch.read("run.toml").replace(&format!("{folder:?}"), "\"model\""));
    scratch
}

/// Holds `layouts` to the bounds of dense models, against f32 and bf16 on the CPU.
fn check_with_every_expert(layouts: &[&str], workers: usize) {
    let cases = layouts.iter().flat_map(|layout| USUAL_MOE.map(|model| (model, layout)));
    check_all(&Vec::from_iter(cases), workers, |&(model, layout)| {
        let scratch = with_every_expert(model);
        let [exact, peer, got] = ["", "precision=bf16", layout].map(|words| Setup::new(words).train(&scratch));
        let library = Fixture { model, packed: true }.figure("bf16_distance").as_f64().unwrap();
        got.assert_about_as_exact(&peer, &exact, &format!("{model} {layout}"));
        assert!(median(&peer.gradient_errors(&exact)) < library, "{model}");
    });
}

#[test]
fn moe_fixtures_without_choices_meet_the_bounds_of_dense_models() {
    check_with_every_expert(&["precision=bf16 dp=2 ep=2"], 2);
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_moe_fixtures_without_choices_are_about_as_exact_as_the_cpu() {
    check_with_every_expert(&["gpu", "gpu dp=2 ep=2"], 8);
}

#[test]
fn dumped_activations_end_in_the_librarys_logits() {
    for model in USUAL.into_iter().chain(USUAL_MOE).chain(["granite-odd"]) {
        let fixture = Fixture { model, packed: false };
        let scratch = fixture.scratch();
        Setup::new("steps=1 output.dump_activations=activations.safetensors").run(&scratch, &[]).succeeds();
        let files = [scratch.path("activations.safetensors"), fixture.folder().join("expected.safetensors")];
        let [(got_shape, got), (want_shape, want)] = files.map(|file| read_logits(&file));
        assert_eq!(got_shape, want_shape, "{model}");
        let gap = largest_gap(&got, &want);
        assert!(gap <= LOGITS_BOUND && got.iter().all(|logit| logit.is_finite()), "{model}: {gap}");
    }
}
