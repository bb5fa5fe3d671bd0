//! Stopping and resuming, in the same layout and in others.

use std::fs;

use serde_json::{Value, json};

use crate::runs::{checkpoints, evaluated_steps, results, shards, status};
use crate::support::Launch::{self, Alone, Ranks};
use crate::support::{RUN, Scratch, assert_close, finish, repository};

/// Saving, evaluating, stopping and resuming must change no bit of a run.
fn assert_interruptions_change_nothing(launch: Launch, setting: &str) {
    let scratch = Scratch::with_tiny_run();
    // Long enough to cross into a second epoch.
    let run = [setting, "train.steps=24", "data.split=[1, 1]", "data.skip=[[5, 6]]", "train.micro_batch=2"];
    scratch.train(launch, &[&run[..], &["output.dir=unbroken"]].concat()).succeeds();
    let busy = [&run[..], &["eval.every=8", "eval.batches=2", "checkpoint.every=5"]].concat();
    for step in [3, 16] {
        scratch.train(launch, &[&busy[..], &["--stop-after", &step.to_string()]].concat()).succeeds();
        assert_eq!(status(&scratch), json!({ "state": "stopped", "step": step }));
    }
    scratch.train(launch, &busy).succeeds();
    assert_eq!(evaluated_steps(&scratch), [8, 16, 24]);
    for field in ["loss", "grad_norm", "lr", "tokens"] {
        assert_eq!(scratch.series(RUN, field), scratch.series("unbroken", field), "{field}");
    }
    assert!(shards(&scratch, RUN, 24) == shards(&scratch, "unbroken", 24));
}

#[test]
fn interruptions_change_no_bit() {
    assert_interruptions_change_nothing(Ranks(2), "train.precision=f32");
    assert_interruptions_change_nothing(Ranks(2), "train.precision=bf16");
    assert_interruptions_change_nothing(Ranks(4), "parallel={ pp = 2, zero = 3 }");
}

#[test]
fn interruptions_change_no_bit_in_fp8() {
    assert_interruptions_change_nothing(Ranks(2), "train.precision=fp8");
    assert_interruptions_change_nothing(Ranks(2), "train.precision=mxfp8");
}

#[test]
fn a_later_epoch_is_shuffled_alike_by_a_resumed_job() {
    let scratch = Scratch::with_tiny_run();
    // With the end of the text, ten samples.
    scratch.write("ten.txt", &scratch.read("text.jsonl")[..200]);
    let run = ["data.train=ten.txt", "train.global_batch=2", "train.steps=20"];
    for args in [&["output.dir=unbroken"][..], &["--stop-after", "13"], &[]] {
        scratch.train(Alone, &[&run, args].concat()).succeeds().says(&["3.98 epochs"]);
    }
    assert_eq!(results(&scratch, RUN), results(&scratch, "unbroken"));
}

#[test]
#[ignore = "needs MPI"]
fn interruptions_change_no_bit_under_mpi() {
    assert_interruptions_change_nothing(Launch::Mpirun(3), "data.packed=true");
}

#[test]
#[ignore = "needs a GPU"]
fn interruptions_change_no_bit_on_the_gpu() {
    assert_interruptions_change_nothing(Alone, "train.device=cuda");
}

#[test]
#[ignore = "needs a GPU"]
fn interruptions_change_no_bit_on_two_ranks_of_the_gpu() {
    assert_interruptions_change_nothing(Launch::MpirunOnOneGpu(2), "train.device=cuda");
}

#[test]
fn an_evaluation_that_a_job_did_not_reach_is_made_up() {
    let scratch = Scratch::with_tiny_run();
    let run = ["data.split=[3, 1]", "eval.every=1", "train.steps=2"];
    scratch.train(Alone, &[&run[..], &["train.time_limit_s=0.001"]].concat()).succeeds();
    assert!(evaluated_steps(&scratch).is_empty());
    // This job makes up the first evaluation, and is stopped in the last one.
    scratch.train(Ranks(2), &[&run[..], &["train.time_limit_s=0.001"]].concat()).succeeds().says(&["in an evaluation"]);
    assert_eq!(status(&scratch), json!({ "state": "stopped", "step": 2 }));
    scratch.train(Alone, &run).succeeds();
    assert_eq!(evaluated_steps(&scratch), [1, 2]);
    assert_eq!(status(&scratch), json!({ "state": "finished", "step": 2 }));
}

#[test]
fn a_checkpoint_of_format_1_resumes() {
    let scratch = Scratch::new();
    let fixture = repository("tests/fixtures/checkpoint-1");
    for name in ["manifest.json", "shard-00000.safetensors", "shard-00001.safetensors"] {
        let name = format!("checkpoints/step-000003/{name}");
        scratch.write(&format!("{RUN}/{name}"), fs::read(fixture.join(&name)).unwrap());
    }
    scratch.run(&["--config", fixture.join("run.toml").to_str().unwrap(), "--ranks", "3"]).succeeds();
    // What the release that wrote the checkpoint went on to give.
    let want: Value = serde_json::from_slice(&fs::read(fixture.join("expected.json")).unwrap()).unwrap();
    for field in ["step", "loss", "grad_norm", "lr", "targets", "tokens"] {
        let want: Vec<f64> = serde_json::from_value(want[field].clone()).unwrap();
        assert_close(field, &scratch.series(RUN, field), &want, 1e-5);
    }
}

#[test]
fn a_hub_model_and_its_tokenizer_are_not_needed_to_resume() {
    let scratch = Scratch::with_tiny_run();
    let commit = "a".repeat(40);
    let put = |name: &str, contents: &[u8]| scratch.write(&format!("hub/models--some--model/{name}"), contents);
    put("refs/main", commit.as_bytes());
    for name in ["config.json", "model.safetensors"] {
        put(
            &format!("snapshots/{commit}/{name}"),
            &fs::read(repository("tests/fixtures/models/fla-gdn").join(name)).unwrap(),
        );
    }
    let vocab = json!({ "?": 0, "The": 1, "square": 2, "<|endoftext|>": 3 });
    let tokenizer = json!({
        "pre_tokenizer": { "type": "Whitespace" },
        "model": { "type": "WordLevel", "vocab": vocab, "unk_token": "?" },
    });
    put(&format!("snapshots/{commit}/tokenizer.json"), tokenizer.to_string().as_bytes());
    let train = |args: &[&str]| {
        let mut command =
            scratch.command(Ranks(2), &["--config", "run.toml", "--set", "model={ from = 'some/model' }"]);
        finish(command.args(args).env("HF_HUB_CACHE", scratch.path("hub")).env("HF_HUB_OFFLINE", "1"))
    };
    train(&["--set", "output.dir=unbroken"]).succeeds();
    train(&["--set", "data.tokenizer=some/model", "--stop-after", "2"]).succeeds();
    fs::remove_dir_all(scratch.path("hub")).unwrap();
    train(&["--set", "model.from=other/model"]).refuses(&["model.from changed", "--fresh"]);
    train(&["--set", "data.tokenizer=some/model", "--stop-after", "4"]).succeeds();
    train(&[]).succeeds();
    assert_eq!(results(&scratch, RUN), results(&scratch, "unbroken"));
}

#[test]
fn a_run_resumes_on_any_number_of_ranks() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["data.packed=true", "output.dir=unbroken"]).succeeds();
    for (ranks, stop) in [(3, "2"), (1, "3"), (6, "4"), (2, "6")] {
        scratch.train(Ranks(ranks), &["data.packed=true", "--stop-after", stop]).succeeds();
    }
    for field in ["step", "targets", "loss", "grad_norm"] {
        assert_close(field, &scratch.series(RUN, field), &scratch.series("unbroken", field), 1e-4);
    }
}

#[test]
fn each_layout_resumes_the_one_before() {
    let scratch = Scratch::with_tiny_run();
    let model = "model={ hidden_size = 24, layers = 4, pattern = ['gdn', 'attention', 'kda', 'mamba2'], mlp_size = 42, \
                 tie_embeddings = true, gdn = { key_heads = 1, value_heads = 2, key_dim = 12 }, \
                 kda = { key_heads = 2, key_dim = 8 }, attention = { heads = 4, kv_heads = 1 }, \
                 mamba2 = { heads = 2, head_dim = 12, state_size = 8 } }";
    let run = [model, "train.global_batch=12", "train.steps=16", "data.packed=true", "optimizer.lr=0.003"];
    scratch.train(Alone, &[&run[..], &["output.dir=unbroken"]].concat()).succeeds();
    let layouts = [
        (4, "{ replicas = 2 }"),
        (1, "{}"),
        (3, "{}"),
        (4, "{ tp = 2, pp = 2 }"),
        (6, "{ tp = 2, zero = 3 }"),
        (4, "{ ring = 2, ulysses = 2, zero = 2 }"),
        (6, "{ pp = 3, replicas = 2 }"),
        (2, "{ tp = 2 }"),
    ];
    for ((ranks, layout), leg) in layouts.into_iter().zip(1..) {
        let layout = format!("parallel={layout}");
        let stop = (2 * leg).to_string();
        scratch.train(Ranks(ranks), &[&run[..], &[&layout, "--stop-after", &stop]].concat()).succeeds();
    }
    for field in ["step", "targets", "lr", "loss", "grad_norm"] {
        assert_close(field, &scratch.series(RUN, field), &scratch.series("unbroken", field), 1e-4);
    }
}

#[test]
fn a_finished_run_says_so_and_continues_only_with_more_steps() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["output.dump=runs/first.safetensors"]).succeeds();
    let before = scratch.snapshot("runs");
    let dump = scratch.snapshot("runs/first.safetensors");
    scratch.train(Alone, &[]).succeeds().says(&["already finished"]);
    assert!(scratch.snapshot("runs") == before);
    let longer = scratch.train(Alone, &["train.steps=8", "output.dump=runs/first.safetensors"]);
    longer.succeeds().says(&["train.steps changed from 6 to 8"]);
    scratch.train(Alone, &["train.steps=8", "output.dir=unbroken"]).succeeds();
    assert_eq!(scratch.series(RUN, "lr")[6..], scratch.series("unbroken", "lr")[6..]);
    assert!(scratch.snapshot("runs/first.safetensors") == dump);
}

#[test]
fn a_schedule_with_its_own_length_keeps_it_when_the_run_is_extended() {
    let scratch = Scratch::with_tiny_run();
    for steps in ["train.steps=2", "train.steps=4"] {
        scratch.train(Alone, &[steps, "optimizer.decay_steps=2"]).succeeds();
    }
    assert_eq!(scratch.series(RUN, "lr")[1..], [0.001; 3]);
}

#[test]
fn a_finished_run_is_not_the_result_of_another_config() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["train.steps=2"]).succeeds();
    let before = scratch.snapshot("runs");
    let deciding = [
        "optimizer.lr=0.02",
        "optimizer.betas=[0.8, 0.9]",
        "train.steps=1",
        "train.global_batch=4",
        "train.precision=bf16",
        "model.init_std=0.01",
        "data.seq_len=10",
        "data.packed=true",
        "data.train=[{ path = 'text.jsonl', weight = 1 }, { path = 'mock', weight = 1 }]",
    ];
    for setting in deciding {
        let key = setting.split('=').next().unwrap();
        let words = [&format!("{key} = "), "already reached step 2", "another output.dir", "--fresh"];
        scratch.train(Ranks(2), &["train.steps=2", setting]).refuses(&words);
    }
    fs::copy(scratch.path("text.jsonl"), scratch.path("moved.jsonl")).unwrap();
    let neutral = ["data.train=moved.jsonl", "parallel.zero=3", "train.micro_batch=1", "checkpoint.keep=9"];
    scratch.train(Ranks(2), &[&["train.steps=2"], &neutral[..]].concat()).succeeds().says(&["already finished"]);
    assert!(scratch.snapshot("runs") == before);
}

#[test]
fn a_run_at_its_stop_is_not_the_result_of_another_config() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["--stop-after=2"]).succeeds();
    let before = scratch.snapshot("runs");
    for stop in ["--stop-after=1", "--stop-after=2"] {
        let words = ["optimizer.lr = 0.02", "another output.dir", "raise --stop-after above 2"];
        scratch.train(Ranks(2), &[stop, "optimizer.lr=0.02"]).refuses(&words);
    }
    assert!(scratch.snapshot("runs") == before);
    scratch.train(Ranks(2), &["--stop-after=2"]).succeeds();
    scratch.train(Alone, &["--stop-after=3", "optimizer.lr=0.02"]).succeeds().says(&["optimizer.lr changed"]);
}

#[test]
fn an_unfinished_run_is_not_continued_by_another_config_or_point_of_a_sweep() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["optimizer.lr=0.02", "--stop-after=1"]).succeeds();
    let before = scratch.snapshot("runs");
    let words = ["optimizer.lr = ", "where the run had 0.02", "another output.dir", "--set output.dir="];
    scratch.train(Ranks(2), &["optimizer.lr=0.03"]).refuses(&words);
    scratch.train(Alone, &[]).refuses(&words);
    let edited = scratch.read("run.toml").replace("lr = 0.01", "lr = 0.02, clip = 0.5");
    scratch.write("b/run.toml", edited.replace("text.jsonl", "../text.jsonl"));
    scratch.run(&["--config", "b/run.toml"]).refuses(&["holds a run of", "optimizer.clip = 0.5"]);
    assert!(scratch.snapshot("runs") == before);

    scratch.write("run.toml", edited);
    scratch.train(Alone, &["train.steps=9", "--stop-after=2"]).succeeds().says(&["optimizer.clip changed"]);
    scratch.run(&["--config", "b/run.toml", "--stop-after=3"]).succeeds();
    let named = scratch.train(Alone, &["optimizer.lr=0.03", "output.dir=runs/run", "--stop-after=4"]);
    named.succeeds().says(&["optimizer.lr changed"]);
    scratch.write("runs/run/run.toml", scratch.read("runs/run/run.toml").replace("lr = 0.03", "lr = 0.04"));
    scratch.run(&["--config", "runs/run/run.toml"]).succeeds().says(&["optimizer.lr changed", "finished at step 6"]);
}

#[test]
fn a_change_that_may_be_another_experiment_costs_the_earlier_one_no_checkpoint() {
    let scratch = Scratch::with_tiny_run();
    let train = |args: &[&str]| scratch.train(Ranks(2), &[&["checkpoint.keep=1"], args].concat());
    train(&["--stop-after=1"]).succeeds();
    train(&["train.steps=7", "--stop-after=2"]).succeeds();
    train(&["optimizer.lr=0.02", "--stop-after=3"]).succeeds().says(&["step-000002 is the last checkpoint"]);
    train(&["optimizer.lr=0.02", "--stop-after=4"]).succeeds();
    train(&["optimizer.lr=0.03", "output.dir=runs/run"]).succeeds();
    assert_eq!(checkpoints(&scratch), ["step-000002", "step-000006"]);
}

#[test]
fn a_teacher_that_has_trained_on_is_refused_and_its_earlier_checkpoint_is_not() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["output.dir=teacher"]).succeeds();
    scratch.train(Alone, &["distill.teacher=teacher", "--stop-after=1"]).succeeds();
    scratch.train(Alone, &["output.dir=teacher", "train.steps=7"]).succeeds();
    scratch.train(Ranks(2), &["distill.teacher=teacher"]).refuses(&["distill.teacher", "has other weights"]);
    scratch.train(Ranks(2), &["distill.teacher=teacher/checkpoints/step-000006"]).succeeds();
}

#[test]
fn a_stopped_run_can_be_ended_at_its_step_but_not_before_it() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["--stop-after", "3"]).succeeds();
    scratch.train(Alone, &["train.steps=2"]).refuses(&["train.steps = 2", "reached step 3"]);
    scratch
        .train(Alone, &["train.steps=3", "optimizer.lr=0.02"])
        .refuses(&["optimizer.lr = 0.02, where the run had 0.01"]);
    scratch.train(Alone, &["train.steps=3"]).succeeds().says(&["finished at step 3"]);
    scratch.train(Alone, &["train.steps=3"]).succeeds().says(&["already finished"]);
}

#[test]
fn milestones_outlast_a_resume_without_keep_every() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["checkpoint={ keep = 1, keep_every = 2 }", "--stop-after", "5"]).succeeds();
    assert_eq!(checkpoints(&scratch), ["step-000002", "step-000004", "step-000005"]);
    scratch.train(Ranks(2), &["checkpoint={ keep = 1, every = 1 }", "train.steps=7"]).succeeds();
    assert_eq!(checkpoints(&scratch), ["step-000002", "step-000004", "step-000007"]);
}

#[test]
fn a_damaged_checkpoint_gives_way_to_the_one_before() {
    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    let damages: [Damage; 3] = [
        |bytes| Some([&bytes[..bytes.len() - 1], &[bytes[bytes.len() - 1] ^ 1]].concat()),
        |bytes| Some(bytes[..bytes.len() / 2].to_vec()),
        |_| None,
    ];
    for damage in damages {
        let scratch = Scratch::with_tiny_run();
        scratch.train(Ranks(2), &["checkpoint.every=4"]).succeeds();
        let want = results(&scratch, RUN);
        let shard = scratch.path("runs/run/checkpoints/step-000006/shard-00001.safetensors");
        damage(fs::read(&shard).unwrap())
            .map_or_else(|| fs::remove_file(&shard), |bytes| fs::write(&shard, bytes))
            .unwrap();
        scratch.write("runs/run/checkpoints/step-000007.partial/shard-00000.safetensors", "of a save that was killed");
        scratch.train(Ranks(2), &[]).succeeds().says(&["step-000006 is damaged", "shard-00001", "using step-000004"]);
        assert_eq!(results(&scratch, RUN), want);
        assert_eq!(checkpoints(&scratch), ["step-000004", "step-000006", "step-000006.damaged-1"]);
    }
}
