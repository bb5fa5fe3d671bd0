//! The event files in `output.dir/tensorboard`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use crate::support::{Launch, RUN, Scratch, repository};

/// The steps and values of each tag.
type Scalars = BTreeMap<String, Vec<(u64, f32)>>;

fn scalars_of_metrics(scratch: &Scratch) -> Scalars {
    let mut scalars = Scalars::new();
    for line in scratch.metrics(RUN) {
        for (field, value) in line.as_object().unwrap().iter().filter(|(field, _)| *field != "step") {
            if let Some(value) = value.as_f64() {
                scalars.entry(field.clone()).or_default().push((line["step"].as_u64().unwrap(), value as f32));
            }
        }
    }
    scalars
}

#[test]
#[ignore = "needs Python with tensorboard, in PRIMUS_RT_PYTHON"]
fn python_reads_the_metrics_with_each_step_once() {
    let scratch = Scratch::with_tiny_run();
    let mut python = Command::new(std::env::var_os("PRIMUS_RT_PYTHON").unwrap_or("python3".into()));
    python.arg(repository("tests/e2e/read_events.py")).arg(scratch.path("runs/run/tensorboard"));
    let mut python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut answers = BufReader::new(python.stdout.take().unwrap()).lines();
    let mut train_and_compare = |args: &[&str], steps: usize| {
        let settings = ["data.split=[9, 1]", "eval.every=2", "eval.batches=1", "checkpoint.every=2"];
        scratch.train(Launch::Ranks(2), &[&settings, args].concat()).succeeds();
        writeln!(python.stdin.as_ref().unwrap()).unwrap();
        let views: BTreeMap<String, Scalars> = serde_json::from_str(&answers.next().unwrap().unwrap()).unwrap();
        let want = scalars_of_metrics(&scratch);
        assert_eq!((views.len(), want["loss"].len(), want["valid_loss"].len()), (3, steps, steps / 2));
        views.iter().for_each(|(view, got)| assert_eq!(got, &want, "{view}, after {args:?}"));
    };
    train_and_compare(&["--stop-after", "4"], 4);

    // As if the job had died before step 4 was saved, in the middle of an event.
    fs::remove_dir_all(scratch.path("runs/run/checkpoints/step-000004")).unwrap();
    let events = scratch.path("runs/run/tensorboard").read_dir().unwrap().next().unwrap().unwrap().path();
    let bytes = fs::read(&events).unwrap();
    fs::write(&events, &bytes[..bytes.len() - 5]).unwrap();
    train_and_compare(&["optimizer.lr=0.003", "--stop-after", "3"], 3);
    train_and_compare(&[], 6);

    // As if it had died before any checkpoint.
    fs::remove_dir_all(scratch.path("runs/run/checkpoints")).unwrap();
    scratch.write("runs/run/status.json", r#"{"state": "running", "step": 6}"#);
    train_and_compare(&["train.seed=1", "--stop-after", "2"], 2);
    drop(python.stdin.take());
    let config: serde_json::Value = serde_json::from_str(&answers.next().unwrap().unwrap()).unwrap();
    assert!(config["text"].as_str().unwrap().contains("\n    seed = 1\n"), "{config}");
    assert_eq!(config["hparams"]["optimizer.lr"], 0.01);
    assert_eq!([&config["hparams"]["train.device"], &config["hparams"]["model.pattern"]], ["cpu", r#"["gdn", "kda"]"#]);
    assert!(python.wait().unwrap().success());
}

#[test]
fn what_is_in_the_way_is_left_alone_and_the_run_goes_on() {
    let scratch = Scratch::with_tiny_run();
    let in_the_way = scratch.write("runs/run/tensorboard", "my notes");
    let finished = scratch.train(Launch::Alone, &["--stop-after", "2"]);
    assert_eq!(finished.succeeds().stderr.matches("without TensorBoard").count(), 1, "{}", finished.stderr);
    assert_eq!(scratch.read("runs/run/tensorboard"), "my notes");

    fs::remove_file(in_the_way).unwrap();
    let foreign = "runs/run/tensorboard/events.out.tfevents.1700000000.host";
    scratch.write(foreign, "another program's");
    assert!(!scratch.train(Launch::Alone, &[]).succeeds().stderr.contains("TensorBoard"));
    assert_eq!((scratch.read(foreign).as_str(), scratch.metrics(RUN).len()), ("another program's", 6));
}
