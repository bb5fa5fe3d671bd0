//! Training: schedules, accumulation, evaluation, and how a run starts and ends.

use std::fs;

use serde_json::{Value, json};

use crate::runs::{checkpoints, evaluated_steps, results, status};
use crate::support::Launch::{Alone, Ranks};
use crate::support::{RUN, Scratch, assert_close, read_safetensors, relative_error, repository};

#[test]
fn a_run_learns_and_writes_its_files() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["train.steps=30"]).succeeds();
    let losses = scratch.series(RUN, "loss");
    assert!((losses[0] - 257f64.ln()).abs() < 0.1 && losses[29] < 3.0, "{losses:?}");
    let line = &scratch.metrics(RUN)[2];
    assert_eq!([&line["step"], &line["targets"], &line["tokens"]], [3, 6 * 20, 3 * 6 * 20]);
    assert!(["grad_norm", "lr", "tokens_per_s", "peak_memory_bytes"].iter().all(|&key| line[key].as_f64() > Some(0.0)));
    assert_eq!(line.get("mfu"), Some(&Value::Null));
    assert_eq!(status(&scratch), json!({ "state": "finished", "step": 30 }));
    assert_eq!(checkpoints(&scratch), ["step-000030"]);
}

#[test]
fn the_resolved_config_gives_the_same_run_from_anywhere() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &[]).succeeds();
    let resolved = scratch.read("runs/run/run.toml");
    for line in [
        "micro_batch = 6",
        "precision = \"f32\"",
        "vocab_size = 257",
        "tokenizer = \"bytes\"",
        "bos = false",
        "eos = \"<|endoftext|>\"",
    ] {
        assert!(resolved.lines().any(|other| other == line), "no {line} in {resolved}");
    }
    let elsewhere = Scratch::with_config(&resolved);
    elsewhere.train(Alone, &["output.dir=again"]).succeeds();
    assert_eq!(results(&elsewhere, "again"), results(&scratch, RUN));
    // The schedule still follows `train.steps`.
    elsewhere.train(Alone, &["output.dir=again", "train.steps=12"]).succeeds();
    assert!(elsewhere.series("again", "lr")[6] > 0.004);
}

#[test]
fn each_schedule_gives_its_rates() {
    let cases = [
        ("constant", [0.004, 0.008, 0.008, 0.008, 0.008, 0.008]),
        ("linear", [0.004, 0.008, 0.006, 0.004, 0.002, 0.002]),
        ("cosine", [0.004, 0.008, 0.0065, 0.0035, 0.002, 0.002]),
        ("wsd", [0.004, 0.008, 0.008, 0.005, 0.002, 0.002]),
    ];
    for (schedule, rates) in cases {
        let scratch = Scratch::with_tiny_run();
        let keys = "lr = 0.008, min_lr = 0.002, warmup_steps = 2, decay_steps = 5, cooldown_steps = 2";
        scratch.train(Alone, &[&format!("optimizer={{ schedule = '{schedule}', {keys} }}")]).succeeds();
        assert_close(schedule, &scratch.series(RUN, "lr"), &rates, 1e-15);
    }
}

#[test]
fn micro_batches_ranks_and_overlap_do_not_change_the_result() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["output.dump=whole.safetensors"]).succeeds();
    let whole = read_safetensors(&scratch.path("whole.safetensors"));
    let cases = [
        (1, "train.micro_batch=4"),
        (2, "train.micro_batch=2"),
        (3, "train.micro_batch=99"),
        (2, "parallel.overlap=false"),
    ];
    for (ranks, setting) in cases {
        scratch.train(Ranks(ranks), &[setting, "output.dir=cut", "output.dump=cut.safetensors", "--fresh"]).succeeds();
        for field in ["loss", "grad_norm", "targets"] {
            assert_close(field, &scratch.series("cut", field), &scratch.series(RUN, field), 1e-4);
        }
        let cut = read_safetensors(&scratch.path("cut.safetensors"));
        assert!(cut.keys().eq(whole.keys()));
        assert!(whole.iter().all(|(name, want)| relative_error(&cut[name].values, &want.values) < 1e-4), "{setting}");
    }
}

#[test]
fn a_step_without_targets_has_no_loss_and_no_nan() {
    let scratch = Scratch::with_tiny_run();
    // Each document is one token, so every target lies in another.
    scratch.write("letters.jsonl", "{\"text\": \"a\"}\n".repeat(200));
    scratch.train(Ranks(2), &["data.train=letters.jsonl", "data.eos=false", "data.packed=true"]).succeeds();
    assert!(scratch.metrics(RUN).iter().all(|line| line.get("loss") == Some(&Value::Null)));
    for field in ["targets", "grad_norm"] {
        assert_eq!(scratch.series(RUN, field), [0.0; 6], "{field}");
    }
}

#[test]
fn evaluation_is_the_same_in_training_and_on_any_ranks() {
    let scratch = Scratch::with_tiny_run();
    let untrained = scratch.eval(Alone, &["data.split=[3, 1]"]);
    assert!(untrained["step"] == 0 && !scratch.path("runs").exists());
    scratch.train(Alone, &["data.split=[3, 1]", "eval.every=4"]).succeeds();
    assert_eq!(evaluated_steps(&scratch), [4, 6]);
    let last = scratch.metrics(RUN).pop().unwrap();
    let loss = |line: &Value| line["valid_loss"].as_f64().unwrap();
    assert!(loss(&last) < loss(&untrained) - 0.3, "{last} after {untrained}");
    assert_eq!(scratch.eval(Alone, &["data.split=[3, 1]"]), last);
    for ranks in [2, 3, 6] {
        let line = scratch.eval(Ranks(ranks), &["data.split=[3, 1]"]);
        assert_eq!(line["valid_targets"], last["valid_targets"]);
        assert_close("valid_loss", &[loss(&line)], &[loss(&last)], 1e-5);
    }
    assert_eq!(scratch.eval(Ranks(2), &["data.split=[3, 1]", "eval.batches=2"])["valid_targets"], 2 * 6 * 20);
}

#[test]
fn old_checkpoints_go_unless_they_are_to_be_kept() {
    let scratch = Scratch::with_tiny_run();
    scratch.write("runs/run/checkpoints/notes.txt", "not ours");
    scratch.train(Ranks(2), &["train.steps=8", "checkpoint={ every_s = 1e-9, keep = 2, keep_every = 3 }"]).succeeds();
    assert_eq!(checkpoints(&scratch), ["notes.txt", "step-000003", "step-000006", "step-000007", "step-000008"]);
}

#[test]
fn a_time_limit_stops_every_rank_with_a_checkpoint() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Ranks(3), &["train.time_limit_s=0.001"]).succeeds().says(&["train.time_limit_s"]);
    assert_eq!(status(&scratch), json!({ "state": "stopped", "step": 1 }));
    assert_eq!(checkpoints(&scratch), ["step-000001"]);
}

#[test]
fn fresh_moves_each_earlier_run_aside() {
    let scratch = Scratch::with_tiny_run();
    for steps in ["train.steps=1", "train.steps=2", "train.steps=3"] {
        scratch.train(Ranks(2), &[steps, "--fresh"]).succeeds();
    }
    assert_eq!(["runs/run.old-1", "runs/run.old-2", RUN].map(|dir| scratch.metrics(dir).len()), [1, 2, 3]);
}

#[test]
fn fresh_leaves_a_folder_that_holds_no_run_where_it_is() {
    let scratch = Scratch::with_tiny_run();
    scratch.write("runs/run/slurm-1.out", "the log of this very job");
    scratch.train(Alone, &["--fresh"]).succeeds();
    assert!(scratch.path("runs/run/slurm-1.out").exists() && !scratch.path("runs/run.old-1").exists());
}

#[test]
fn a_run_starts_from_another_and_then_needs_it_no_more() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Ranks(2), &["output.dir=models/base"]).succeeds();
    let loss = |args: &[&str]| scratch.eval(Alone, &[&["data.valid=text.jsonl"], args].concat())["valid_loss"].clone();
    let trained = loss(&["output.dir=models/base"]);
    assert_eq!(loss(&["model={ from = 'models/base' }"]), trained);
    assert_eq!(loss(&["model={ from = 'models/base/checkpoints/step-000006' }"]), trained);
    assert_eq!(loss(&["model={ from = 'models/base', init = 'random' }"]), loss(&[]));

    scratch.train(Alone, &["model={ from = 'models/base' }", "--stop-after", "2"]).succeeds();
    fs::remove_dir_all(scratch.path("models")).unwrap();
    scratch.train(Alone, &["model={ from = 'models/base' }"]).succeeds();
    assert_eq!(scratch.series(RUN, "step"), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
}

#[test]
fn non_finite_gradients_end_the_job_and_cost_no_good_checkpoint() {
    let scratch = Scratch::with_tiny_run();
    let run = ["checkpoint={ every = 1, keep = 2 }", "train.steps=20"];
    scratch.train(Ranks(2), &[&run[..], &["--stop-after", "2"]].concat()).succeeds();
    // This update leaves weights that are finite, but whose GEMM outputs are not.
    let wild = [&run[..], &["optimizer={ lr = 1e30, schedule = 'constant' }"]].concat();
    scratch.train(Ranks(2), &wild).exits(1).says(&["step 4: the gradient is not finite", "5 steps in a row"]);
    assert_eq!(status(&scratch), json!({ "state": "failed", "step": 8, "saved_step": 3 }));
    assert_eq!(scratch.metrics(RUN)[3].get("grad_norm"), Some(&Value::Null));

    scratch.train(Ranks(2), &[&run[..], &["--stop-after", "5"]].concat()).succeeds();
    assert_eq!(checkpoints(&scratch), ["step-000002", "step-000003", "step-000005"]);
    let folder = |step| scratch.path(&format!("{RUN}/checkpoints/step-00000{step}"));
    let shard = |step| read_safetensors(&folder(step).join("shard-00000.safetensors"));
    assert!(shard(5) == shard(3));

    [3, 5].into_iter().try_for_each(|step| fs::remove_dir_all(folder(step))).unwrap();
    scratch.train(Ranks(2), &run).succeeds();
    assert!(scratch.series(RUN, "loss").iter().all(|loss| loss.is_finite()));
}

#[test]
fn a_run_that_ends_on_non_finite_gradients_fails() {
    let scratch = Scratch::with_tiny_run();
    let wild = "optimizer={ lr = 1e30, schedule = 'constant' }";
    assert!(!scratch.train(Alone, &[wild, "train.steps=1"]).succeeds().stderr.contains("diverged"));
    scratch.train(Alone, &[wild, "--stop-after", "2"]).succeeds().says(&["may have diverged", "since step 2"]);
    // Running it again does not turn the failure into a success.
    for _ in 0..2 {
        scratch.train(Alone, &[wild, "train.steps=3"]).exits(1).says(&["may have diverged", "since step 2"]);
        assert_eq!(status(&scratch), json!({ "state": "failed", "step": 3, "saved_step": 3 }));
    }
    // Nor do stops reset the count.
    scratch.train(Alone, &[wild, "train.steps=9"]).exits(1).says(&["step 6: the gradient is not finite, for 5 steps"]);
}

#[test]
fn a_run_that_died_before_saving_starts_again_and_keeps_its_metrics() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["optimizer={ lr = 1e30, schedule = 'constant' }"]).exits(1);
    let metrics = scratch.read("runs/run/metrics.jsonl");
    scratch.train(Alone, &[]).succeeds().says(&["before its first checkpoint"]);
    assert_eq!((scratch.read("runs/run/metrics.jsonl.old-1"), scratch.metrics(RUN).len()), (metrics, 6));
}

#[test]
fn fresh_keeps_a_link_to_another_file_system() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["output.dir=real"]).succeeds();
    std::os::unix::fs::symlink("real", scratch.path("link")).unwrap();
    scratch.train(Alone, &["output.dir=link", "train.steps=1", "--fresh"]).succeeds();
    assert_eq!(["real.old-1", "real"].map(|dir| scratch.metrics(dir).len()), [6, 1]);
}

#[test]
fn the_first_run_config_trains_on_the_repository() {
    let scratch = Scratch::new();
    let config = repository("configs/first-run.toml");
    scratch.run(&["--config", config.to_str().unwrap(), "--set", "train.device=cpu", "--stop-after", "20"]).succeeds();
    let losses = scratch.series("runs/first-run", "loss");
    assert!(losses[19] < losses[0] - 1.5, "{losses:?}");
}
