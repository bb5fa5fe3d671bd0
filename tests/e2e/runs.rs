//! Reading a run's folder.

use std::collections::BTreeMap;
use std::fs;

use serde_json::Value;

use crate::support::{RUN, Scratch};

/// The fields of the metrics that do not depend on the clock.
pub fn results(scratch: &Scratch, dir: &str) -> Vec<Value> {
    let mut lines = scratch.metrics(dir);
    for line in lines.iter_mut().filter_map(Value::as_object_mut) {
        line.retain(|field, _| !["tokens_per_s", "mfu", "peak_memory_bytes"].contains(&field.as_str()));
    }
    lines
}

pub fn status(scratch: &Scratch) -> Value {
    serde_json::from_str(&scratch.read("runs/run/status.json")).unwrap()
}

/// The names in `checkpoints/`, sorted.
pub fn checkpoints(scratch: &Scratch) -> Vec<String> {
    let entries = fs::read_dir(scratch.path("runs/run/checkpoints")).into_iter().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The bytes of each shard of one checkpoint.
pub fn shards(scratch: &Scratch, dir: &str, step: u64) -> BTreeMap<String, Vec<u8>> {
    let files = scratch.snapshot(&format!("{dir}/checkpoints/step-{step:06}")).into_iter();
    let named = files.map(|(path, bytes)| (path.file_name().unwrap().display().to_string(), bytes));
    let shards: BTreeMap<_, _> = named.filter(|(name, _)| name.ends_with(".safetensors")).collect();
    assert!(!shards.is_empty(), "{dir} has no checkpoint of step {step}");
    shards
}

pub fn evaluated_steps(scratch: &Scratch) -> Vec<Value> {
    let evaluations = scratch.metrics(RUN).into_iter().filter(|line| line.get("valid_loss").is_some());
    evaluations.map(|line| line["step"].clone()).collect()
}
