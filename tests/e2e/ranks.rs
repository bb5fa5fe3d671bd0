//! Several ranks: their collectives, and how a job ends when one of them fails.

use std::process::Command;
use std::time::Duration;

use primus_rt_collectives::{Axis, Failure, Job, Layout, Mesh, Reduce, run_threads, self_check};
use primus_rt_kernels::{DType, Device, Tensor};

use crate::copies::{Copies, ONE_GPU, as_children, job_of_copies, say};
use crate::support::{Launch, Scratch, assert_close, binary, finish, mpirun};

const CONFIG: &str = r#"
[model]
hidden_size = 32
layers = 1
gdn = { key_dim = 16 }

[data]
train = "mock"
seq_len = 16

[train]
steps = 4
global_batch = 6
device = "cpu"
"#;

/// Known sums over four ranks, and over both ways to pair them.
fn check_groups(mesh: &Mesh, device: &Device) -> Result<(), Failure> {
    let mut layout = Layout::default();
    layout.replicas = 2;
    let rank = mesh.world().rank();
    let paired = mesh.with_layout(layout)?;
    assert_eq!(paired.shard().all_gather_values(&rank)?, [rank & 2, rank | 1]);
    assert_eq!(paired.group(Axis::Replicas).all_gather_values(&rank)?, [rank & 1, rank | 2]);
    for group in [mesh.world(), paired.shard(), paired.group(Axis::Replicas)] {
        self_check(group, device)?;
    }
    Ok(())
}

/// Rank 1 does `fail` while the others wait for it in a collective.
fn fail_on_rank_1(job: Job, device: &Device, fail: fn() -> Result<(), Failure>) -> Result<(), Failure> {
    let mesh = job.join(device)?;
    let sum = || mesh.world().all_reduce(Tensor::zeros(device, DType::F32, 1, 1 << 16)?, Reduce::Sum)?.wait();
    sum()?.to_f32()?;
    if mesh.world().rank() == 1 {
        fail()?;
    }
    // On a GPU an aborted collective still ends, and it is the next one that fails.
    let woken = sum().and_then(|_| mesh.world().barrier());
    say(format!("rank {} got {woken:?}", mesh.world().rank()));
    Ok(woken?)
}

/// A corpus in which only rank 1 of 2 reads a token outside the vocabulary, in its second step. The message
/// names no rank, as it is the same in every layout.
fn scratch_with_a_bad_token() -> (Scratch, [&'static str; 2]) {
    let scratch = Scratch::with_config(CONFIG);
    scratch.write("text.txt", "Something to read. ".repeat(100));
    scratch.run(&["prepare", "text.txt", "--out", "tokens", "--tokenizer", "bytes"]).succeeds();
    let mut tokens = std::fs::read(scratch.path("tokens.bin")).unwrap();
    tokens[2 * (10 * 16 + 5)..][..2].copy_from_slice(&999_u16.to_le_bytes());
    scratch.write("tokens.bin", tokens);
    (scratch, ["data.train=tokens", "data.shuffle=false"])
}

#[test]
fn threads_train_as_one_rank_does() {
    let scratch = Scratch::with_config(CONFIG);
    scratch.train(Launch::Alone, &["output.dir=one"]).succeeds();
    let log = scratch.train(Launch::Ranks(3), &["output.dir=three"]);
    assert_eq!(log.succeeds().says(&["3 ranks"]).stderr.matches("step 2/4").count(), 1);
    assert_close("loss", &scratch.series("three", "loss"), &scratch.series("one", "loss"), 1e-5);
}

#[test]
fn a_bad_token_on_one_thread_ends_the_job() {
    let (scratch, args) = scratch_with_a_bad_token();
    scratch.train(Launch::Ranks(2), &args).exits(1).reports_once("").says(&["tokens.bin", "999"]);
}

#[test]
fn a_panic_in_one_thread_ends_the_job() {
    let failure = run_threads(3, |mesh| {
        assert!(mesh.world().rank() != 1, "out of luck");
        Ok(mesh.world().barrier()?)
    });
    assert_eq!(failure.unwrap_err().to_string(), "rank 1: panicked: out of luck");
}

#[test]
fn processes_report_a_shared_refusal_once() {
    let scratch = Scratch::with_config(CONFIG);
    let job = |args: &[&str]| as_children(&scratch, (0..4).map(|_| scratch.command(Launch::Alone, args)).collect());
    job(&["--config", "run.toml"]).refuses(&["train.global_batch", "6", "4"]).reports_once("");
    job(&["--config", "run.toml", "--fast"]).refuses(&[]).reports_once("unexpected argument '--fast'");
    job(&["init", "new"]).refuses(&["4 copies of `init`"]).reports_once("");
    job(&["--config", "run.toml", "--set", "train.global_batch=4"]).refuses(&["MPI", "--ranks 4"]).reports_once("");
    assert_eq!(scratch.snapshot("").len(), 2, "a refused job leaves nothing");
}

#[test]
fn a_process_that_panics_ends_the_job() {
    let job = job_of_copies("ranks::a_process_that_panics_ends_the_job", Copies::Children(3), |_, rank| {
        assert!(rank != 1, "out of luck");
        loop {
            std::thread::park();
        }
    });
    assert_eq!(job.reports_once("rank 1: panicked: out of luck").code, Some(1));
}

#[test]
fn a_process_that_dies_ends_the_job() {
    let job = job_of_copies("ranks::a_process_that_dies_ends_the_job", Copies::Children(3), |_, rank| {
        if rank == 2 {
            // Time to connect. A rank that dies sooner is named as absent, after the timeout.
            std::thread::sleep(Duration::from_secs(3));
            finish(Command::new("sh").args(["-c", "kill -KILL $PPID"])).succeeds();
        }
        Ok(())
    });
    job.exits(1).reports_once("rank 2: its process ended without a message");
}

#[test]
fn ranks_is_refused_under_a_launcher() {
    let scratch = Scratch::with_config(CONFIG);
    let slurm = [("SLURM_STEP_ID", "0"), ("SLURM_PROCID", "0"), ("SLURM_LOCALID", "0"), ("SLURM_STEP_NUM_TASKS", "1")];
    finish(scratch.command(Launch::Ranks(2), &["--config", "run.toml"]).envs(slurm)).refuses(&["--ranks 2", "srun"]);
}

mod mpi {
    use super::*;

    #[test]
    #[ignore = "needs MPI"]
    fn collectives_give_known_sums() {
        let job = job_of_copies("ranks::mpi::collectives_give_known_sums", Copies::Mpirun(4), |job, _| {
            check_groups(&job.join(&Device::cpu())?, &Device::cpu())
        });
        job.succeeds().says(&["rank 0 is done", "rank 3 is done"]);
    }

    #[test]
    #[ignore = "needs MPI"]
    fn processes_give_the_bits_of_threads() {
        let scratch = Scratch::with_config(CONFIG);
        scratch.train(Launch::Ranks(3), &["output.dir=threads"]).succeeds();
        let log = scratch.train(Launch::Mpirun(3), &["output.dir=processes"]);
        assert_eq!(log.succeeds().stderr.matches("step 2/4").count(), 1);
        for field in ["loss", "grad_norm"] {
            assert_close(field, &scratch.series("processes", field), &scratch.series("threads", field), 0.0);
        }
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_panic_in_one_rank_ends_the_job() {
        let job = job_of_copies("ranks::mpi::a_panic_in_one_rank_ends_the_job", Copies::Mpirun(3), |job, _| {
            fail_on_rank_1(job, &Device::cpu(), || panic!("out of luck"))
        });
        assert_eq!(job.reports_once("rank 1: panicked: out of luck").names_a_wait().code, Some(1));
    }

    #[test]
    #[ignore = "needs MPI"]
    fn an_error_in_one_rank_wakes_the_other() {
        let job = job_of_copies("ranks::mpi::an_error_in_one_rank_wakes_the_other", Copies::Mpirun(2), |job, _| {
            fail_on_rank_1(job, &Device::cpu(), || Err(Failure::new("no disk", false)))
        });
        job.exits(1).reports_once("rank 1: no disk").says(&["rank 0 got Err(Aborted)"]);
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_bad_token_on_one_rank_ends_the_job() {
        let (scratch, args) = scratch_with_a_bad_token();
        scratch.train(Launch::Mpirun(2), &args).exits(1).reports_once("").says(&["tokens.bin", "999"]);
        assert!(scratch.read("runs/run/status.json").contains("failed"));
    }

    #[test]
    #[ignore = "needs MPI"]
    fn a_file_that_one_rank_lacks_names_that_rank() {
        let scratch = Scratch::new();
        scratch.write("0.toml", CONFIG);
        let mut command = mpirun(2);
        command.args(["sh", "-c", r#"exec "$0" --config "$OMPI_COMM_WORLD_RANK.toml""#]).arg(binary());
        finish(command.current_dir(scratch.path(""))).refuses(&["1.toml"]).reports_once("rank 1: ");
    }

    #[test]
    #[ignore = "needs MPI"]
    fn refusals_are_printed_once() {
        let scratch = Scratch::with_config(CONFIG);
        for (args, key) in [(&[][..], "train.global_batch"), (&["train.stpes=1"], "train.stpes"), (&["--ranks=4"], "")]
        {
            let job = scratch.train(Launch::Mpirun(4), args);
            assert!(!job.refuses(&[key]).reports_once("").stderr.contains("error: rank"), "{}", job.stderr);
        }
    }
}

mod gpu {
    use super::*;

    const ON_GPU: &str = "train.device=cuda";

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn collectives_give_known_sums() {
        let job = job_of_copies("ranks::gpu::collectives_give_known_sums", Copies::ChildrenOnOneGpu(4), |job, _| {
            let device = Device::gpu(0)?;
            check_groups(&job.join(&device)?, &device)
        });
        job.succeeds().says(&["rank 0 is done", "rank 3 is done"]);
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_panic_in_one_rank_aborts_the_other() {
        let job =
            job_of_copies("ranks::gpu::a_panic_in_one_rank_aborts_the_other", Copies::ChildrenOnOneGpu(2), |job, _| {
                fail_on_rank_1(job, &Device::gpu(0)?, || panic!("out of luck"))
            });
        assert_eq!(job.reports_once("rank 1: panicked: out of luck").says(&["rank 0 got Err(Aborted)"]).code, Some(1));
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn children_train_as_one_rank_does() {
        let scratch = Scratch::with_config(CONFIG);
        scratch.train(Launch::Alone, &[ON_GPU, "output.dir=one"]).succeeds();
        let args = ["--config", "run.toml", "--set", ON_GPU, "--set", "output.dir=two"];
        finish(scratch.command(Launch::Ranks(2), &args).envs(ONE_GPU).env("NCCL_HOSTID", "test")).succeeds();
        assert_close("loss", &scratch.series("two", "loss"), &scratch.series("one", "loss"), 1e-2);
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn ranks_that_would_share_one_are_refused() {
        let scratch = Scratch::with_config(CONFIG);
        let command = |launch| {
            let mut command = scratch.command(launch, &["--config", "run.toml", "--set", ON_GPU]);
            command.env("CUDA_VISIBLE_DEVICES", "0").env_remove("NCCL_HOSTID");
            command
        };
        finish(&mut command(Launch::Ranks(2))).refuses(&["--ranks 2", "each rank needs a GPU"]);
        let job = as_children(&scratch, vec![command(Launch::Alone), command(Launch::Alone)]);
        job.refuses(&[]).reports_once("ranks 0 and 1 would share one GPU");
    }
}
