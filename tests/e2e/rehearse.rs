//! `rehearse`.

use serde_json::Value;

use crate::support::Scratch;

const HYBRID: &str = r#"
data = { train = "missing.jsonl", seq_len = 32 }
train = { steps = 6, global_batch = 16, micro_batch = 1, device = "cpu" }

[model]
hidden_size = 32
layers = 2
pattern = ["gdn", "attention"]
mlp = "moe"
gdn = { key_heads = 4, key_dim = 8 }
attention = { heads = 4 }
moe = { experts = 16, top_k = 2, size = 16 }
"#;

/// Nodes of two GPUs, whose links are so slow that they take most of a step.
const SLOW_NODE: &str = "gpus = 2\nlink_gb_per_s = 0.01\nnetwork_gb_per_s = 0.01";

fn rehearse(scratch: &Scratch, options: &str) -> Value {
    let words = ["rehearse", "--config", "run.toml", "--json"].into_iter().chain(options.split_whitespace());
    let finished = scratch.run(&Vec::from_iter(words));
    assert!(!finished.stderr.contains("not finite"), "{options}: {}", finished.stderr);
    finished.succeeds().json()
}

fn every_kind_of_layout_rehearses(device: &str) {
    let scratch = Scratch::with_config(HYBRID);
    scratch.write("node.toml", "gpus = 2");
    let layouts = [
        ("parallel={tp=2,ep=4,zero=3}", 5, ["tp", "ep", "shard"]),
        ("parallel={ulysses=2,ring=2,replicas=2,ep=2}", 0, ["ulysses", "ring", "replicas"]),
        ("parallel={pp=2,zero=2,ep=2}", 15, ["pp", "ep", "shard"]),
    ];
    for (layout, rank, groups) in layouts {
        let options = format!("--ranks 16 --rank {rank} --gpu node.toml --profile --set {layout}");
        let figures = rehearse(&scratch, &format!("{options} --set train.device={device}"));
        let [step_s, compute_s, exposed] = ["step_s", "compute_s", "exposed"].map(|key| figures[key].as_f64().unwrap());
        assert!(compute_s > 0.0 && (exposed - (1.0 - compute_s / step_s)).abs() < 1e-9, "{figures}");
        assert!(figures["simulated"] == true && figures["peak_memory_bytes"].as_u64() > Some(0), "{figures}");
        let collectives = figures["collectives"].to_string();
        assert!(groups.iter().all(|group| collectives.contains(&format!(" on {group},"))), "{layout}: {collectives}");
    }
    assert_eq!(scratch.snapshot("").len(), 3, "a rehearsal writes nothing");
}

#[test]
fn every_kind_of_layout_rehearses_on_the_cpu() {
    every_kind_of_layout_rehearses("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn every_kind_of_layout_rehearses_on_a_gpu() {
    every_kind_of_layout_rehearses("cuda");
}

#[test]
fn an_interleaved_pipeline_in_one_queue_transfers_in_fewer_batches() {
    let scratch = Scratch::with_config(HYBRID);
    let [apart, in_one_queue] = [false, true].map(|one_queue| {
        scratch.write("node.toml", format!("one_queue = {one_queue}"));
        let layout = "parallel={pp=2,schedule='interleaved',virtual_stages=2}";
        let figures = rehearse(&scratch, &format!("--ranks 4 --gpu node.toml --profile --set {layout}"));
        let rows = figures["collectives"].as_array().unwrap().iter();
        let transfers = rows.filter(|row| row["name"].as_str().unwrap().starts_with("exchange on pp"));
        transfers.map(|row| row["calls"].as_u64().unwrap()).sum::<u64>()
    });
    assert!((1..apart).contains(&in_one_queue), "{in_one_queue} against {apart}");
}

/// A simulated collective never ends early, so a busy host cannot make this fail.
#[test]
fn a_step_takes_at_least_as_long_as_its_links() {
    let scratch = Scratch::with_config(HYBRID);
    scratch.write("node.toml", SLOW_NODE);
    let figures = rehearse(&scratch, "--ranks 16 --gpu node.toml");
    let plan = ["plan", "--config", "run.toml", "--json", "--ranks", "16", "--set", "parallel={}"];
    let rows = scratch.run(&plan).succeeds().json();
    let row = rows.as_array().unwrap().iter().find(|row| row["configured"] == true).unwrap();
    let bytes: f64 = row["traffic_bytes"].as_object().unwrap().values().map(|bytes| bytes.as_f64().unwrap()).sum();
    assert!(figures["step_s"].as_f64().unwrap() > bytes / 1e7, "{figures}, {bytes} bytes");
}

#[test]
fn a_job_that_cannot_run_is_refused() {
    let scratch = Scratch::with_config(HYBRID);
    let run = |options: &[&str]| scratch.run(&[&["rehearse", "--config", "run.toml"], options].concat());
    run(&["--ranks", "8", "--rank", "8"]).refuses(&["--rank 8", "0 to 7"]);
    run(&["--ranks", "6"]).refuses(&["train.global_batch = 16"]);
    run(&["--ranks", "8", "--gpu", "h1000"]).refuses(&["h1000", "h100"]);
}
