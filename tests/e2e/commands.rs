//! The command line: its options, `init`, `bench`, `doctor`, and where output goes.

use std::process::Stdio;

use serde_json::Value;

use crate::support::{Finished, Launch, RUN, Scratch, finish, repository};

const SHORT: [&str; 4] = ["--config", "run.toml", "--set", "train.steps=12"];

fn initialized() -> Scratch {
    let scratch = Scratch::new();
    scratch.run(&["init"]).succeeds();
    scratch
}

fn without_gpus(scratch: &Scratch, launch: Launch, args: &[&str]) -> Finished {
    finish(scratch.command(launch, args).env("CUDA_VISIBLE_DEVICES", ""))
}

#[test]
fn init_writes_a_config_that_trains_and_logs_plain_lines() {
    let scratch = Scratch::new();
    scratch.run(&["init", "new/földer"]).succeeds();
    let run = scratch.run(&["--config", "new/földer/run.toml"]);
    run.succeeds().says(&["step 1/50  loss ", "step 50/50", "tokens/s", " left", "saved step 50"]);
    assert!(run.stdout.is_empty() && !run.stderr.contains(['\r', '\x1b']), "{run:?}");
    assert_eq!(scratch.series("runs/run", "loss").iter().filter(|loss| loss.is_finite()).count(), 50);
}

#[test]
fn init_overwrites_nothing() {
    let scratch = Scratch::with_config("mine");
    scratch.run(&["init"]).refuses(&["run.toml", "already exists"]);
    scratch.run(&["init", "run.toml"]).refuses(&["run.toml", "name another"]);
    assert_eq!(scratch.read("run.toml"), "mine");
}

#[test]
fn prepare_logs_its_totals_and_a_name_that_training_takes() {
    let scratch = initialized();
    scratch.write("a.txt", "abc".repeat(500));
    for out in ["p/a", "p/b.bin"] {
        let log = scratch.run(&["prepare", "a.txt", "--out", out, "--tokenizer", "bytes"]);
        log.succeeds().says(&[&format!("prepared {out} (documents: 1, tokens: 1,501)")]);
        scratch.train(Launch::Alone, &[&format!("data.train={out}"), "train.steps=6", "--fresh"]).succeeds();
    }
}

#[test]
fn a_run_and_its_export_generate_the_same_text() {
    let scratch = Scratch::with_tiny_run();
    assert!(scratch.run(&["fetch", "--config", "run.toml", "--ranks", "2"]).succeeds().stdout.is_empty());
    scratch.train(Launch::Alone, &[]).succeeds();
    assert!(scratch.run(&["export", RUN, "--out", "hf"]).succeeds().stdout.is_empty());
    let sample = |model, seed| {
        let args = ["generate", model, "--prompt", "-The", "--tokens", "30", "--device", "cpu", "--seed", seed];
        scratch.run(&args).succeeds().stdout.clone()
    };
    let text = sample(RUN, "1");
    assert!(text.starts_with("-The") && text.ends_with('\n'), "{text:?}");
    assert_eq!(text, sample("hf", "1"));
    assert_ne!(text, sample(RUN, "2"));
}

#[test]
fn wrong_usage_is_refused() {
    let scratch = initialized();
    let cases: [(&[&str], &str); 11] = [
        (&[], "Usage"),
        (&["--fresh"], "--config"),
        (&["eval"], "--config"),
        (&["evl"], "eval"),
        (&["--config", "run.toml", "--ranks", "0"], "--ranks"),
        (&["--config", "run.toml", "--stop-after", "soon"], "--stop-after"),
        (&["prepare", "a.txt", "--out", "a"], "--tokenizer"),
        (&["export", "runs/run", "--out", "hf", "--dtype", "f64"], "bf16"),
        (&["generate", "runs/run"], "--prompt"),
        (&["fetch", "--config", "none.toml"], "none.toml"),
        (&["bench", "gdn-30m"], "gdn-300m"),
    ];
    for (args, word) in cases {
        assert!(scratch.run(args).refuses(&[word]).stdout.is_empty());
    }
    assert!(scratch.run(&["--help"]).succeeds().stdout.contains("--stop-after"));
    assert_eq!(scratch.run(&["--version"]).succeeds().stdout, concat!("primus-rt ", env!("CARGO_PKG_VERSION"), "\n"));
}

#[test]
fn a_reader_that_has_left_stops_nothing() {
    let scratch = initialized();
    for args in [&SHORT[..], &["--help"]] {
        let writer = std::io::pipe().unwrap().1;
        let mut command = scratch.command(Launch::Alone, args);
        let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert!(status.success(), "{args:?}: {status}");
    }
    assert_eq!(scratch.series("runs/run", "loss").len(), 12);
}

#[test]
fn results_that_cannot_be_written_are_a_failure() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    finish(Scratch::new().command(Launch::Alone, &["--version"]).stdout(Stdio::from(full)))
        .exits(1)
        .says(&["cannot write to standard output"]);
}

#[test]
fn a_requeued_job_ignores_fresh() {
    let scratch = initialized();
    scratch.run(&SHORT).succeeds();
    let mut command = scratch.command(Launch::Alone, &SHORT);
    let again = finish(command.arg("--fresh").env("SLURM_RESTART_COUNT", "1"));
    assert!(!again.succeeds().says(&["requeued"]).stderr.contains("step 1/12"), "{}", again.stderr);
    finish(command.env("SLURM_RESTART_COUNT", "0")).succeeds().says(&["step 1/12"]);
}

#[test]
fn cuda_is_refused_without_its_library_or_a_card() {
    let scratch = initialized();
    let report = without_gpus(&scratch, Launch::Alone, &["doctor", "--json"]).succeeds().json();
    let has_driver = report["libraries"][0]["version"].is_string();
    without_gpus(&scratch, Launch::Alone, &["--config", "run.toml", "--set", "train.device=cuda"]).refuses(&[
        "train.device = \"cuda\"",
        if has_driver { "no GPU is visible" } else { "libcuda" },
        "train.device = \"cpu\"",
    ]);
    without_gpus(&scratch, Launch::Alone, &["generate", ".", "--prompt", "a", "--device", "cuda"])
        .refuses(&["--device cuda", "--device cpu"]);
    assert!(!scratch.path("runs").exists());
}

fn assert_healthy(report: &Value, ranks: usize) {
    let checks = report["checks"].as_array().unwrap();
    assert!(report["ok"] == true && checks.iter().all(|check| check["ok"] == true), "{report:#}");
    let has = |name: &str| checks.iter().any(|check| check["name"].as_str().unwrap().contains(name));
    assert!(has("kda") && has("collectives") && report["ranks"] == ranks, "{report:#}");
}

#[test]
fn doctor_checks_kernels_and_collectives() {
    let scratch = Scratch::new();
    assert_healthy(&without_gpus(&scratch, Launch::Ranks(2), &["doctor", "--json"]).succeeds().json(), 2);
    let text = without_gpus(&scratch, Launch::Alone, &["doctor"]);
    for word in ["CPU", "GPUs", "NVRTC", "cuBLASLt", "NCCL", "MPI", "launcher", "collectives"] {
        assert!(text.succeeds().stdout.contains(word), "no {word} in:\n{}", text.stdout);
    }
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn doctor_checks_two_gpu_ranks() {
    let report =
        finish(&mut Scratch::new().command(Launch::MpirunOnOneGpu(2), &["doctor", "--json"])).succeeds().json();
    assert_healthy(&report, 2);
    assert!(report["gpus"][0]["name"].is_string() && report.to_string().contains("over NCCL"), "{report:#}");
}

#[test]
fn bench_times_the_step_of_any_config_json() {
    let scratch = Scratch::new();
    let sizes = r#""hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2"#;
    scratch.write("a \"model\"/config.json", format!(r#"{{"model_type": "llama", "vocab_size": 64, {sizes}}}"#));
    let cases = ["a \"model\"/config.json", "a \"model\":selective"];
    let batch = ["--seq-len", "16", "--micro-batch", "2", "--micro-batches", "3"];
    let rows = scratch.run(&[&["bench", "--json"], &cases[..], &batch].concat()).succeeds().json();
    for (index, case) in cases.into_iter().enumerate() {
        let number = |field: &str| rows[index][field].as_f64().unwrap_or_else(|| panic!("no {field}: {rows:#}"));
        assert_eq!(rows[index]["case"], case);
        assert_eq!(["parameters", "global_batch", "micro_batch"].map(number), [14_432.0, 6.0, 2.0]);
        assert_eq!(rows[index]["precision"], "f32");
        assert!((number("tokens_per_s") * number("step_ms") / 1e3 - 96.0).abs() < 1e-3, "{rows:#}");
    }
    scratch.run(&["bench", "a \"model\":fp4"]).refuses(&["\"fp4\" is not a variant", "mxfp8"]);
    scratch.run(&["bench", "a \"model\":fp8:packed"]).refuses(&["\"fp8:packed\" is not a variant", "--set"]);
    scratch.write("other/model.json", "{}");
    scratch.run(&["bench", "other/model.json"]).refuses(&["must be named config.json"]);
    scratch.run(&["bench", "other"]).refuses(&["has no config.json"]);
    scratch.run(&["bench", "missing/config.json"]).refuses(&["no such file"]);
    scratch.run(&["bench", "cpu", "--seq-len", "16"]).refuses(&["--seq-len", "config.json"]);
    scratch.run(&["bench", "cpu", "--micro-batch", "0"]).refuses(&["--micro-batch", "0 is not in 1.."]);
    scratch.run(&["bench", "other:"]).refuses(&["is not a variant"]);
}

#[test]
fn bench_checks_every_case_before_it_times_one() {
    let scratch = Scratch::new();
    let [llama, gpt2] = ["llama", "gpt2"].map(|name| repository("tests/fixtures/models").join(name));
    let [llama, gpt2] = [&llama, &gpt2].map(|folder| folder.to_str().unwrap());
    scratch.write("broken/config.json", r#"{"model_type": "llama", "hidden_size": "wide"}"#);
    for (last, cause) in [("broken", "hidden_size"), (gpt2, "data.seq_len"), ("gdn-1b", "a host with a GPU")] {
        let outcome = scratch.run(&["bench", llama, last, "--seq-len", "161"]);
        outcome.refuses(&[last, cause]);
        assert_eq!(outcome.stdout, "", "{last}");
    }
    let outcome = scratch.run(&["bench", &format!("{llama}:fp8"), "--seq-len", "16", "--micro-batches", "2"]);
    let line = &outcome.succeeds().stdout;
    assert!(line.contains("; fp8, 8 x 16 tokens in micro-batches of 4"), "{line}");
}

#[test]
fn bench_refuses_options_that_no_case_uses() {
    let scratch = Scratch::new();
    scratch.run(&["bench", "cpu", "--bytes", "1024"]).refuses(&["--bytes", "collectives"]);
    scratch.run(&["bench", "gdn-seed", "--set", "train.precision=fp8"]).refuses(&["--set", "training step"]);
    scratch.run(&["bench", "--ranks", "2", "--set", "parallel.tp=2"]).refuses(&["--set", "--config"]);
}

#[test]
fn bench_keeps_to_a_models_learned_positions() {
    let case = format!("{}:bf16", repository("tests/fixtures/models/gpt2").display());
    assert_eq!(Scratch::new().run(&["bench", "--json", &case]).succeeds().json()[0]["seq_len"], 160);
}

#[test]
#[ignore = "needs a GPU"]
fn bench_times_kernels_and_steps_on_a_gpu() {
    let rows = Scratch::new().run(&["bench", "kda-seed", "gdn-300m", "--profile", "--json"]).succeeds().json();
    let number = |row: usize, field: &str| rows[row][field].as_f64().unwrap_or_else(|| panic!("no {field}: {rows:#}"));
    assert_eq!([&rows[0]["case"], &rows[1]["case"]], ["kda-seed", "gdn-300m"]);
    assert!(number(0, "forward_ms") > 0.0 && number(0, "forward_backward_ms") > 0.0);
    assert!((number(1, "tokens_per_s") * number(1, "step_ms") / 1e3 / 65_536.0 - 1.0).abs() < 1e-3);
    assert!(rows.as_array().unwrap().iter().all(|row| row["kernels"][0].is_object()), "{rows:#}");
}
