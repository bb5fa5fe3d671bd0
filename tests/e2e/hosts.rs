//! Ranks that see other files than rank 0 does, as on a host with a stale cache or a lost mount.

use std::fs;

use crate::support::{Finished, Launch, Scratch, binary, finish, mpirun};

/// The tiny run, with a copy in `apart/`.
fn with_a_copy() -> Scratch {
    let scratch = Scratch::with_tiny_run();
    for name in ["run.toml", "text.jsonl"] {
        scratch.write(&format!("apart/{name}"), scratch.read(name));
    }
    scratch
}

/// Two ranks, of which the second works in `apart/`.
fn train_apart(scratch: &Scratch, args: &[&str]) -> Finished {
    let mut command = mpirun(2);
    command.args(["sh", "-c", r#"[ "$OMPI_COMM_WORLD_RANK" = 0 ] || cd apart; exec "$0" "$@""#]).arg(binary());
    finish(command.args(["--config", "run.toml"]).args(args).current_dir(scratch.path("")))
}

#[test]
#[ignore = "needs MPI"]
fn mpi_ranks_may_read_copies_but_not_another_config_or_other_data() {
    let scratch = with_a_copy();
    let output = format!("output.dir={:?}", scratch.path("out"));
    let cases = [
        ("run.toml", "lr = 0.01", "lr = 0.5", "rank 1: optimizer.lr = 0.5, but rank 0 has 0.01"),
        ("text.jsonl", "7", "8", "rank 1: its data.train or its tokenizer is not rank 0's"),
    ];
    for (name, old, new, message) in cases {
        scratch.write(&format!("apart/{name}"), scratch.read(name).replace(old, new));
        train_apart(&scratch, &["--set", &output]).exits(2).reports_once(message);
        assert!(!scratch.path("out").exists());
        fs::copy(scratch.path(name), scratch.path("apart").join(name)).unwrap();
    }
    train_apart(&scratch, &["--set", &output]).succeeds();
}

#[test]
#[ignore = "needs MPI"]
fn a_checkpoint_that_one_mpi_rank_cannot_see_is_not_called_damaged() {
    let scratch = with_a_copy();
    scratch.train(Launch::Alone, &["--stop-after", "4", "checkpoint.every=2"]).succeeds();
    scratch.train(Launch::Alone, &["--stop-after", "2", "output.dir=apart/runs/run"]).succeeds();
    let before = scratch.snapshot("runs");
    let job = train_apart(&scratch, &[]);
    job.refuses(&["step-000004", "other ranks can"]).reports_once("rank 1: cannot read");
    assert!(scratch.snapshot("runs") == before);
}

#[test]
fn tensor_parallelism_across_nodes_is_warned_of() {
    let scratch = Scratch::with_config(
        "model = { hidden_size = 16, layers = 1, pattern = ['attention'], attention.heads = 2 }
         data = { train = 'mock', seq_len = 8 }
         train = { steps = 1, global_batch = 2, device = 'cpu' }
         parallel = { tp = 2 }",
    );
    let run = |ranks_per_node| scratch.train(Launch::Ranks(4), &["--fresh", ranks_per_node]);
    run("parallel.ranks_per_node=3").succeeds().says(&["parallel.tp = 2: the group of rank 2 lies on 2 hosts"]);
    assert!(!run("parallel.ranks_per_node=2").succeeds().stderr.contains("hosts"));
}
