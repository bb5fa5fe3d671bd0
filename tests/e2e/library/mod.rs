//! The examples, which are programs on the library. `cargo test` builds them, unless it is told which tests to build.

mod together;

use std::fs;

use crate::compare::Setup;
use crate::runs::{checkpoints, shards};
use crate::support::{Launch, RUN, Scratch, assert_close, binary, finish, repository};

/// A folder with the example's config as its `run.toml`, and short documents in place of its data.
fn example(name: &str) -> Scratch {
    let config = fs::read_to_string(repository(&format!("examples/{name}.toml"))).unwrap();
    let scratch = program(name);
    scratch.write("run.toml", config.replace("*.rs", "text.jsonl"));
    scratch
}

fn program(name: &str) -> Scratch {
    let path = binary().with_file_name("examples").join(name);
    assert!(path.exists(), "{} is missing: run `cargo build --release --examples`", path.display());
    Scratch::with_tiny_run().running(path)
}

#[track_caller]
fn assert_verified(scratch: &Scratch, words: &str, layout: &str) {
    let found = Setup::new(words).and(Setup::STRICT).run(scratch, &["verify", "--json"]).succeeds().json();
    assert!(found["ok"] == true && found["layout"].as_str().unwrap().contains(layout), "{words}: {found}");
}

/// The rows of `plan`, with one degree held.
fn planned(scratch: &Scratch, ranks: &str, [key, degree]: [&str; 2]) -> Vec<serde_json::Value> {
    let fixed = format!("parallel.{key}={degree}");
    let rows = scratch.run(&["plan", "--json", "--config", "run.toml", "--ranks", ranks, "--set", &fixed]);
    let rows = rows.succeeds().json().as_array().unwrap().clone();
    assert!(!rows.is_empty() && rows.iter().all(|row| row["memory_bytes"].as_u64() > Some(0)), "{rows:?}");
    rows
}

#[test]
fn each_example_is_short_and_uses_only_the_public_api() {
    let paths = fs::read_dir(repository("examples")).unwrap().map(|entry| entry.unwrap().path());
    let sources: Vec<_> = paths.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect();
    assert_eq!(sources.len(), 4);
    for path in sources {
        let text = fs::read_to_string(&path).unwrap();
        let mut uses = text.lines().filter_map(|line| line.strip_prefix("use "));
        assert!(uses.all(|path| path.starts_with("std::") || path.starts_with("primus_rt::")), "{path:?}");
        assert!(text.lines().count() < 150 && !text.contains("primus_rt_"), "{path:?}");
    }
}

#[test]
fn collectives_run_on_a_mesh_of_ones_own() {
    let own_mesh = program("own_mesh");
    let finished = finish(own_mesh.command(Launch::Alone, &[""; 0]).env("PRIMUS_RT_STRICT", "1"));
    assert_eq!(finished.succeeds().stdout, "all 6 ranks got the right results\n");
}

#[test]
#[ignore = "needs MPI"]
fn mpi_ranks_run_the_examples() {
    let own_mesh = program("own_mesh");
    let on = |ranks| finish(&mut own_mesh.command(Launch::Mpirun(ranks), &[""; 0]));
    assert_eq!(on(4).succeeds().stdout, "all 4 ranks got the right results\n");
    on(3).refuses(&["does not divide the 3 ranks"]);
    assert_verified(&example("two_level_ring"), "mpi ring=4", "two-level exchange");
    let scratch = example("v_schedule");
    let [on_threads, on_mpi] = ["pp=3", "mpi pp=3"].map(|words| Setup::new(words).and("steps=2").train(&scratch));
    on_mpi.assert_matches(&on_threads, "under mpirun");
}

#[test]
fn the_v_schedule_gives_one_ranks_gradients() {
    let scratch = example("v_schedule");
    assert_verified(&scratch, "pp=3", "pp 3, v");
    assert_verified(&scratch, "pp=4 custom.hop_ticks=1 micro_batch=3 model.tie_embeddings=false", "pp 4, v");
    assert_verified(&scratch, "dp=2 pp=2 tp=2 zero=3 recompute=full custom.hop_ticks=6", "pp 2, v");
    Setup::new("pp=5").run(&scratch, &["verify"]).refuses(&["parallel.schedule = \"v\"", "8 stages, not 10", "pp=1"]);
    Setup::new("pp=3 custom.hop_ticks=0").run(&scratch, &[]).refuses(&["custom.hop_ticks = 0: use a number from 1"]);
    Setup::new("pp=3 custom.hop_ticks=two").run(&scratch, &[]).refuses(&["custom.hop_ticks = \"two\": invalid type"]);
    assert!(planned(&scratch, "3", ["pp", "3"]).iter().any(|row| row["parallel"]["schedule"] == "v"));
}

#[test]
fn the_v_schedule_trains_and_resumes_and_the_binary_takes_its_checkpoints() {
    let scratch = example("v_schedule");
    let v = Setup::new("pp=3 output.dump_activations=a.safetensors");
    let stage = "stage 0: embedding, layer 0, layer 5, head";
    v.and("output.dir=unbroken").run(&scratch, &[]).succeeds().says(&[stage]);
    let losses = scratch.series("unbroken", "loss");
    assert!(losses.len() == 20 && losses[19] < losses[0] - 2.0, "{losses:?}");

    v.run(&scratch, &["--stop-after", "13"]).succeeds();
    v.run(&scratch, &[]).succeeds().says(&["resuming"]);
    assert_eq!(checkpoints(&scratch), ["step-000010", "step-000013", "step-000020"]);
    assert_eq!(scratch.series(RUN, "loss"), losses);
    assert!(shards(&scratch, RUN, 20) == shards(&scratch, "unbroken", 20));

    v.and("output.dir=mixed").run(&scratch, &["--stop-after", "18"]).succeeds();
    let scratch = scratch.running(binary());
    v.run(&scratch, &[]).refuses(&["parallel.schedule = \"v\": use \"1f1b\"", "the program that registers it"]);
    Setup::new("pp=1 schedule=1f1b output.dir=mixed").run(&scratch, &[]).succeeds();
    assert_close("on one rank", &scratch.series("mixed", "loss"), &losses, 1e-4);
}

#[test]
fn the_latent_mlp_gives_one_ranks_gradients() {
    let scratch = example("latent_mlp");
    assert_verified(&scratch, "tp=3", "tp 3");
    assert_verified(&scratch, "tp=2 pp=2 ring=2 zero=3 schedule=zero-bubble micro_batch=2", "ZeRO 3");
    assert_verified(&scratch, "dp=2 tp=2 recompute=full precision=bf16", "tp 2");
    assert_verified(&scratch, "dp=2 tp=2 recompute=selective precision=fp8", "tp 2");
    planned(&scratch, "6", ["tp", "3"]);
    let refuses = |words, message: &[&str]| {
        Setup::new(words).run(&scratch, &[]).refuses(message);
    };
    refuses(
        "tp=3 model.custom.latent.size=2",
        &["model.mlp = \"latent\": parallel.tp = 3", "only 2 channels", "parallel.tp=1"],
    );
    refuses("tp=3 model.custom.latent.size=0", &["model.custom.latent: it asks for 0 channels"]);
    refuses("tp=3 model.custom.latent.sise=2", &["model.custom.latent.sise = 2: unknown key", "\"size\""]);
    refuses("tp=3 model.mlp=gelu", &["model.custom.latent = ", "or remove it"]);
}

#[test]
fn a_checkpoint_with_the_latent_mlp_needs_its_program() {
    let scratch = example("latent_mlp");
    let want = Setup::new("tp=1").train(&scratch).losses;
    Setup::new("tp=3").run(&scratch, &["--fresh", "--stop-after", "3"]).succeeds();
    let changed = Setup::new("tp=2 model.custom.latent.size=99");
    changed.run(&scratch, &[]).refuses(&["model.custom.latent.size changed from 100 to 99"]);
    Setup::new("tp=2").run(&scratch, &["--stop-after", "6"]).succeeds();
    assert_close("after a change of layout", &scratch.series(RUN, "loss"), &want[..6], 1e-4);

    let generate = ["generate", RUN, "--prompt", "The", "--tokens", "4", "--device", "cpu"];
    let from = ["model={ from = 'runs/run' }", "parallel.tp=1", "train.device=cpu", "train.steps=1"];
    let branch = [&from[..], &["output.dir=branch"]].concat();
    assert!(scratch.run(&generate).succeeds().stdout.starts_with("The"));
    scratch.run(&["export", RUN, "--out", "out"]).refuses(&["\"latent\"", "no library could load"]);
    scratch.train(Launch::Alone, &[&from[..], &["output.dir=own"]].concat()).succeeds();

    let scratch = scratch.running(binary());
    let before = scratch.snapshot("");
    let lacks = ["the sublayer \"latent\", which this program lacks"];
    scratch.run(&generate).refuses(&lacks);
    scratch.train(Launch::Alone, &branch).refuses(&lacks);
    scratch.train(Launch::Alone, &from).refuses(&lacks);
    Setup::new("tp=3").run(&scratch, &[]).refuses(&["model.mlp = \"latent\"", "the program that registers it"]);
    assert!(scratch.snapshot("") == before);
}

#[test]
fn the_two_level_ring_gives_one_ranks_gradients() {
    let scratch = example("two_level_ring");
    let layout = "two-level exchange";
    assert_verified(&scratch, "ring=6", layout);
    assert_verified(&scratch, "ring=3 custom.node_size=1 model.attention.window=7 data.seq_len=50", layout);
    assert_verified(&scratch, "ring=1 ulysses=2 tp=1 pp=2 data.packed=false", layout);
    assert_verified(&scratch, "ring=4 tp=2 zero=3 recompute=full precision=bf16", layout);
    Setup::new("ring=3").run(&scratch, &["verify"]).refuses(&["\"two-level\": custom.node_size = 2: use a divisor"]);
    planned(&scratch, "6", ["ring", "6"]);
}
