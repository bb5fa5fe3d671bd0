//! Training in `fp8` and `mxfp8`.

use std::fs;

use crate::compare::{Run, Setup, check_all, median};
use crate::fixtures::{Fixture, ODD, USUAL};
use crate::support::Launch::{Alone, Ranks};
use crate::support::{RUN, Scratch, assert_close, read_safetensors, relative_error};

const MODES: [&str; 2] = ["precision=fp8", "precision=mxfp8"];
const FROM_RANDOM: &str = "model.init=random steps=2";
const MEDIAN_BOUND: f64 = 0.25;
/// The layouts to test. The odd fixtures have too few heads for the last one.
const LAYOUTS: [&str; 3] = [
    "pp=2 ring=2 schedule=zero-bubble micro_batch=1 zero=2",
    "dp=4 replicas=2 zero=3",
    "tp=2 ulysses=2 recompute=selective",
];

/// The median error of the projections' gradients.
fn projections_error(run: &Run, exact: &Run) -> f64 {
    let mut errors = run.gradient_errors(exact);
    errors.retain(|name, _| exact.gradients[name].shape.len() == 2 && name.contains("proj"));
    median(&errors)
}

fn assert_layouts_are_about_as_exact(models: &[&'static str], device: &str, layouts: &[&str]) {
    check_all(models, 2, |&model| {
        let fixture = Fixture { model, packed: true };
        let plain = Setup::new(FROM_RANDOM);
        let exact = fixture.train(&plain);
        check_all(&MODES, 1, |mode| {
            let alone = plain.and(mode).and(device);
            let one_rank = fixture.train(&alone);
            let error = projections_error(&one_rank, &exact);
            // In bf16 it would be below this range.
            assert!((0.02..MEDIAN_BOUND).contains(&error), "{model}, {mode}: {error}");
            for words in layouts {
                let what = format!("{model}, {mode} {words}");
                fixture.train(&alone.and(words)).assert_about_as_exact(&one_rank, &exact, &what);
            }
        });
    });
}

#[test]
fn usual_fixtures_are_close_to_f32_in_every_layout() {
    assert_layouts_are_about_as_exact(&USUAL, "", &LAYOUTS);
}

#[test]
fn odd_fixtures_are_close_to_f32_in_every_layout() {
    assert_layouts_are_about_as_exact(&ODD, "train.bf16_head=false", &LAYOUTS[..2]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_fixtures_are_close_to_f32() {
    assert_layouts_are_about_as_exact(&["fla-gdn", "llama-odd", "mamba2-odd"], "gpu train.bf16_head=false", &[]);
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_layouts_are_close_to_f32() {
    assert_layouts_are_about_as_exact(&["qwen3-5"], "gpu", &["dp=2 tp=2 zero=3"]);
}

#[test]
fn gradients_under_delayed_scales_are_close_to_f32() {
    // A resumed job dumps its own first step.
    let third_step = |precision: &str| {
        let scratch = Fixture { model: "fla-gdn", packed: false }.scratch();
        let setup = Setup::new("model.init=random steps=3 optimizer.lr=1e-7").and(precision);
        setup.run(&scratch, &["--stop-after", "2"]).succeeds();
        setup.and("output.dump=third.safetensors").run(&scratch, &[]).succeeds();
        (read_safetensors(&scratch.path("third.safetensors")), scratch)
    };
    let (got, scratch) = third_step("precision=fp8");
    let (want, _) = third_step("precision=f32");
    let errors = want.iter().map(|(name, want)| (name.clone(), relative_error(&got[name].values, &want.values)));
    assert!(median(&errors.collect()) < MEDIAN_BOUND);
    assert_eq!(scratch.series(RUN, "saturated_tensors"), [0.0; 3]);
}

#[test]
fn saturation_is_counted_and_named() {
    let scratch = Scratch::with_tiny_run();
    let run = ["train.precision=fp8", "train.steps=2", "optimizer.lr=3.0", "optimizer.warmup_steps=0"];
    scratch.train(Alone, &run).succeeds();
    let counts = scratch.series(RUN, "saturated_tensors");
    assert!(counts[0] == 0.0 && counts[1] > 0.0, "{counts:?}");
    let metrics = scratch.read(&format!("{RUN}/metrics.jsonl"));
    let rows = metrics.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let named = Vec::from_iter(rows.filter_map(|row| Some(row["most_saturated"].as_str()?.to_owned())));
    let is_a_tensor = |name: &str| name.ends_with(".input") || name.ends_with(".output_gradient");
    assert!(matches!(&named[..], [name] if is_a_tensor(name)), "{named:?}");
}

#[test]
fn a_resume_with_a_smaller_batch_clips_nothing() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["train.precision=fp8", "train.steps=1", "train.global_batch=256"]).succeeds();
    let resumed = ["train.precision=fp8", "train.steps=2", "train.global_batch=1", "output.dir=runs/run"];
    scratch.train(Alone, &resumed).succeeds();
    assert_eq!(scratch.series(RUN, "saturated_tensors"), [0.0; 2]);
}

#[test]
fn what_is_kept_in_bf16_has_the_bits_of_bf16() {
    let fixture = Fixture { model: "qwen3-5", packed: false };
    let plain = Setup::new(FROM_RANDOM);
    let want = fixture.train(&plain.and("precision=bf16"));
    for mode in MODES {
        let kept = |words: &str| fixture.train(&plain.and(mode).and("train.bf16_first_layers=1").and(words)) == want;
        assert!(kept("train.bf16_last_layers=3 train.bf16_head=true"), "{mode}");
        assert!(!kept("train.bf16_last_layers=2 train.bf16_head=true"), "{mode}");
        assert!(!kept("train.bf16_last_layers=9 train.bf16_head=false"), "{mode}");
        assert_eq!(kept("train.bf16_last_layers=9"), mode == "precision=mxfp8", "the head's default");
    }
}

#[test]
fn every_micro_batch_adds_its_weight_gradients() {
    let fixture = Fixture { model: "llama", packed: false };
    let plain = Setup::new(FROM_RANDOM);
    for mode in MODES {
        let [whole, cut] = ["micro_batch=4", "micro_batch=1"].map(|words| fixture.train(&plain.and(mode).and(words)));
        // One row less would be an error of about a half.
        let errors = cut.gradient_errors(&whole);
        assert!(errors.values().all(|&error| error < 0.1), "{mode}: {errors:#?}");
    }
}

#[test]
fn a_checkpoint_continues_in_another_precision_and_layout() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["train.steps=8", "train.precision=bf16", "output.dir=unbroken"]).succeeds();
    let jobs = [(Alone, "bf16", "2"), (Ranks(2), "fp8", "4"), (Alone, "fp8", "5"), (Ranks(2), "mxfp8", "8")];
    for (launch, precision, last) in jobs {
        let job =
            scratch.train(launch, &["train.steps=8", &format!("train.precision={precision}"), "--stop-after", last]);
        assert_eq!(job.succeeds().stderr.contains("computed exactly through f32"), precision != "bf16");
    }
    assert_close("loss", &scratch.series(RUN, "loss"), &scratch.series("unbroken", "loss"), 0.02);

    let manifest = fs::read(scratch.path(RUN).join("checkpoints/step-000005/manifest.json")).unwrap();
    let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
    let histories = manifest["contents"]["run"]["statistics"].as_object().unwrap();
    assert!(!histories.is_empty() && histories.values().all(|steps| steps.as_array().unwrap().len() == 3));
}

#[test]
fn verify_passes() {
    for mode in MODES {
        let setup = Setup::new("model.init=random tp=2 pp=2 micro_batch=1").and(mode);
        setup.run(&Fixture { model: "qwen3-5", packed: true }.scratch(), &["verify"]).succeeds();
    }
}
