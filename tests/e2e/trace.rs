//! `output.trace`, and the ranges that a profiler gets.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::Value;

use crate::support::{Launch, RUN, Scratch, finish, repository, with_config};

/// For each rank's title and track, the names of its slices in order.
type Tracks = BTreeMap<(String, String), Vec<String>>;

fn tracks(scratch: &Scratch, step: u64) -> Tracks {
    let trace: Value = serde_json::from_str(&scratch.read(&format!("{RUN}/traces/step-{step:06}.json"))).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let name_of = |kind: &str, id: &str, slice: &Value| {
        let found = events.iter().find(|event| event["name"] == kind && event[id] == slice[id]).unwrap();
        found["args"]["name"].as_str().unwrap().to_owned()
    };
    let mut tracks = Tracks::new();
    let mut ends = BTreeMap::new();
    for slice in events.iter().filter(|event| event["ph"] == "X") {
        let [start, length] = ["ts", "dur"].map(|field| slice[field].as_f64().unwrap());
        let last_end = ends.insert(slice["tid"].as_u64().unwrap(), start + length).unwrap_or(0.0);
        assert!(last_end <= start && length >= 0.0, "{slice} overlaps the slice before it");
        let track = (name_of("process_name", "pid", slice), name_of("thread_name", "tid", slice));
        tracks.entry(track).or_default().push(slice["name"].as_str().unwrap().into());
    }
    tracks
}

fn names<'a>(tracks: &'a Tracks, rank: &str, track: &str) -> Vec<&'a str> {
    let names = tracks.get(&(rank.into(), track.into())).unwrap_or_else(|| panic!("{rank}: {:?}", tracks.keys()));
    names.iter().map(String::as_str).collect()
}

#[test]
fn chosen_steps_show_the_passes_and_collectives_of_every_rank() {
    let traced = Scratch::with_tiny_run();
    let plain = Scratch::with_tiny_run();
    let layout = ["parallel.pp=2", "parallel.zero=3", "train.global_batch=4", "train.micro_batch=1"];
    traced.train(Launch::Ranks(4), &[&layout[..], &["output.trace=[5, 2]"]].concat()).succeeds().says(&["traces"]);
    plain.train(Launch::Ranks(4), &layout).succeeds();
    assert_eq!(traced.series(RUN, "loss"), plain.series(RUN, "loss"));
    assert_eq!(traced.snapshot(&format!("{RUN}/traces")).len(), 1 + 2);

    let tracks = tracks(&traced, 5);
    let passes = ["forward 0 of chunk 0", "forward 1 of chunk 0", "backward 0 of chunk 0", "backward 1 of chunk 0"];
    assert_eq!(names(&tracks, "rank 1, pp 0, dp 1", "passes"), [&passes[..], &["finish gradients", "update"]].concat());
    for rank in ["rank 0, pp 0, dp 0", "rank 1, pp 0, dp 1", "rank 2, pp 1, dp 0", "rank 3, pp 1, dp 1"] {
        assert!(names(&tracks, rank, "pp").iter().any(|name| name.starts_with("exchange")));
        for kind in ["all-gather", "reduce-scatter"] {
            assert!(names(&tracks, rank, "shard").iter().any(|name| name.starts_with(kind)));
        }
    }
}

#[test]
fn a_trace_that_cannot_be_written_does_not_end_the_run() {
    let scratch = Scratch::with_tiny_run();
    scratch.write(&format!("{RUN}/traces"), "a file");
    scratch.train(Launch::Ranks(2), &["output.trace=[2]"]).succeeds().says(&["cannot write", "traces"]);
    assert_eq!(scratch.series(RUN, "loss").len(), 6);
}

#[test]
fn steps_must_be_a_list_counted_from_one() {
    for steps in ["output.trace=[0]", "output.trace=true", "output.trace=[[1, 2]]"] {
        Scratch::with_tiny_run().train(Launch::Alone, &[steps]).refuses(&["output.trace", "[10, 11]"]);
    }
}

#[test]
#[ignore = "needs a GPU, mpirun and NCCL"]
fn gpu_ranks_show_their_kernels_too() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Launch::MpirunOnOneGpu(2), &["train.device=cuda", "parallel.zero=3", "output.trace=[3]"]).succeeds();
    let tracks = tracks(&scratch, 3);
    for rank in ["rank 0, dp 0", "rank 1, dp 1"] {
        assert!(names(&tracks, rank, "kernels").contains(&"delta_scan"));
        assert!(names(&tracks, rank, "passes").contains(&"update"));
        for kind in ["all-gather", "reduce-scatter"] {
            assert!(names(&tracks, rank, "shard").iter().any(|name| name.starts_with(kind)));
        }
    }
}

/// A traced step launches its kernels one by one.
#[test]
#[ignore = "needs a GPU"]
fn gpu_graph_replay_gives_the_bits_of_single_launches() {
    for precision in ["train.precision=bf16", "train.precision=fp8"] {
        let settings = ["train.device=cuda", precision, "train.global_batch=2", "train.micro_batch=1"];
        let traced = Scratch::with_tiny_run();
        let replayed = Scratch::with_tiny_run();
        traced.train(Launch::Alone, &[&settings[..], &["output.trace=[1, 2, 3, 4, 5, 6]"]].concat()).succeeds();
        replayed.train(Launch::Alone, &settings).succeeds();
        for metric in ["loss", "grad_norm"] {
            assert_eq!(traced.series(RUN, metric), replayed.series(RUN, metric));
        }
    }
}

#[test]
fn nvtx_ranges_name_the_step_its_passes_and_their_layers() {
    let scratch = Scratch::with_tiny_run();
    let logger = scratch.path("logger.so");
    finish(Command::new("cc").args(["-shared", "-fPIC", "-o"]).arg(&logger).arg(repository("tests/e2e/nvtx_logger.c")))
        .succeeds();
    let mut command = scratch.command(Launch::Alone, &with_config(&[], &["train.steps=1", "train.micro_batch=6"]));
    let finished = finish(command.env("NVTX_INJECTION64_PATH", logger));
    let mut open = Vec::new();
    let mut ended = Vec::new();
    for line in finished.succeeds().stdout.lines().skip_while(|&line| line != "step 1") {
        if line == "end" {
            ended.push(open.join("/"));
            open.pop();
        } else {
            open.push(line);
        }
    }
    let pass = |name: &str, units: [&str; 4]| {
        let pass = format!("step 1/{name} 0 of chunk 0");
        units.iter().map(|unit| format!("{pass}/{unit}")).chain([pass.clone()]).collect::<Vec<_>>()
    };
    let want = [
        pass("forward", ["embedding", "layer 0", "layer 1", "head"]),
        pass("backward", ["head", "layer 1", "layer 0", "embedding"]),
        ["step 1/finish gradients", "step 1/update", "step 1"].map(String::from).into(),
    ];
    assert_eq!(ended, want.concat());
}
