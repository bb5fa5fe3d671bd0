//! Bad input gets one clear message, and changes nothing.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::Value;

use crate::support::Launch::{self, Alone, Ranks};
use crate::support::{RUN, Scratch, repository};

/// Asserts that training is refused with one message that has `words`, and that every file is as it was.
#[track_caller]
fn assert_refused(scratch: &Scratch, launch: Launch, args: &[&str], words: &[&str]) -> String {
    let before = scratch.snapshot("");
    let finished = scratch.train(launch, args);
    finished.refuses(words);
    assert_eq!(finished.stderr.matches("error:").count(), 1, "{}", finished.stderr);
    assert!(scratch.snapshot("") == before, "{args:?} changed a file");
    finished.stderr
}

/// Writes `tokens.bin` and `tokens.idx` from the tiny run's text, as 16-bit ids.
fn prepare(scratch: &Scratch) -> Vec<u8> {
    scratch.run(&["prepare", "text.jsonl", "--out", "tokens", "--tokenizer", "bytes"]).succeeds();
    fs::read(scratch.path("tokens.bin")).unwrap()
}

#[test]
fn a_wrong_key_type_or_size() {
    let scratch = Scratch::with_tiny_run();
    let faults = ["train.stepz=3", "data.seq_len=long", "model.gdn.key_dim=999", "parallel.ep=0"];
    let words = [
        "train.stepz = 3: unknown key; did you mean train.steps?",
        "data.seq_len = \"long\": use a whole number",
        "model.gdn.key_dim = 999: use a number from 1 to 256",
        "parallel.ep = 0: use a whole number from 1",
    ];
    assert_refused(&scratch, Ranks(2), &faults, &words);
}

#[test]
fn a_config_that_is_missing_truncated_or_no_config() {
    let scratch = Scratch::new();
    assert_refused(&scratch, Alone, &[], &["run.toml", "No such file"]);
    let cases: [(&[u8], &str); 4] = [
        (b"[data]\ntrain = \"corp", "run.toml, line 2"),
        (b"\xff\xfe[\0d\0", "save the file as UTF-8"),
        (&vec![b'#'; 5 << 20], "at most 4 MiB"),
        (b"", "train.steps is missing"),
    ];
    for (contents, words) in cases {
        scratch.write("run.toml", contents);
        assert_refused(&scratch, Alone, &[], &[words]);
    }
}

#[test]
fn a_missing_or_truncated_input() {
    let scratch = Scratch::with_tiny_run();
    assert_refused(&scratch, Ranks(2), &["data.train=nowhere"], &["data.train", "nowhere"]);
    assert_refused(&scratch, Alone, &["data.valid=nowhere"], &["data.valid", "nowhere"]);
    assert_refused(&scratch, Ranks(2), &["model={ from = './nowhere' }"], &["model.from", "nowhere", "no such folder"]);
    assert_refused(&scratch, Alone, &["model={ from = 'mistyped' }"], &["model.from", "no such folder", "owner/name"]);
    let tokens = prepare(&scratch);
    scratch.write("tokens.bin", &tokens[..tokens.len() / 2]);
    assert_refused(&scratch, Ranks(2), &["data.train=tokens"], &["tokens.bin"]);
}

#[test]
fn missing_or_truncated_weights_are_never_a_random_start() {
    let scratch = Scratch::with_tiny_run();
    let config = r#"{ "model_type": "gated_deltanet", "vocab_size": 257, "hidden_size": 16, "num_hidden_layers": 1,
                      "num_heads": 1, "head_dim": 8, "intermediate_size": 16 }"#;
    scratch.write("model/config.json", config);
    assert_refused(
        &scratch,
        Ranks(2),
        &["model={ from = 'model' }"],
        &["model.safetensors", "model.init = \"random\""],
    );
    scratch.write("model/model.safetensors", b"\x40\0\0\0\0\0\0\0{\"model.emb");
    assert_refused(&scratch, Alone, &["model={ from = 'model' }"], &["model.safetensors", "truncated"]);
    scratch.train(Alone, &["model={ from = 'model', init = 'random' }"]).succeeds();
}

#[test]
fn a_model_folder_that_is_truncated_unknown_or_at_odds_with_its_config() {
    for family in ["fla-gdn", "fla-kda", "fla-gdn-attn", "llama", "gpt2", "qwen3-5", "olmo-hybrid", "mamba2"] {
        let read = |name| fs::read(repository("tests/fixtures/models").join(family).join(name)).unwrap();
        let config = read("config.json");
        let weights = read("model.safetensors");
        let with = |key: &str, value: Value| {
            let mut config: Value = serde_json::from_slice(&config).unwrap();
            config[key] = value;
            config.to_string().into_bytes()
        };
        let layers = if family == "gpt2" { "n_layer" } else { "num_hidden_layers" };
        let cases: [(&[u8], &[u8], &[&str]); 5] = [
            (&config, &weights[..weights.len() - 1], &["model.safetensors", "truncated"]),
            (&config[..config.len() / 2], &weights, &["config.json", "JSON"]),
            (&with("model_type", "bert".into()), &weights, &["config.json", "model_type", "bert", "llama"]),
            (&with("vocab_size", 999.into()), &weights, &["model.safetensors", "999", "config.json"]),
            (&with(layers, 1.into()), &weights, &["config.json"]),
        ];
        for (config, weights, words) in cases {
            let scratch = Scratch::with_tiny_run();
            scratch.write("model/config.json", config);
            scratch.write("model/model.safetensors", weights);
            assert_refused(&scratch, Alone, &["model={ from = 'model' }", "data.train=mock"], words);
        }
    }
}

#[test]
fn a_family_that_cannot_express_the_model() {
    for family in ["llama", "lama"] {
        assert_refused(
            &Scratch::with_tiny_run(),
            Ranks(2),
            &[&format!("model.family={family}")],
            &["model.family", family],
        );
    }
}

#[test]
fn a_token_outside_the_vocabulary() {
    let scratch = Scratch::with_tiny_run();
    let tokens = prepare(&scratch);
    let corrupt = |place: usize| {
        scratch.write("tokens.bin", [&tokens[..2 * place], &300u16.to_le_bytes(), &tokens[2 * place + 2..]].concat());
    };
    let run = ["data.train=tokens", "data.shuffle=false"];
    corrupt(111);
    let [alone, second_rank] = [Alone, Ranks(2)].map(|launch| {
        let stderr = assert_refused(&scratch, launch, &run, &["tokens.bin", "111", "300", "257"]);
        stderr.lines().last().unwrap().to_owned()
    });
    assert_eq!(alone, second_rank);

    // Met in the third batch, it costs none of the work before it.
    corrupt(333);
    scratch.train(Ranks(2), &run).exits(1).says(&["tokens.bin", "333", "300"]);
    scratch.train(Ranks(2), &[&run[..], &["data.skip=[[3, 3]]"]].concat()).succeeds().says(&["step-000002"]);
    let in_validation = ["data.valid=tokens", "eval.every=4", "output.dir=held"];
    scratch.train(Ranks(2), &in_validation).exits(1).says(&["tokens.bin", "333", "saved step 4"]);
}

#[test]
fn a_batch_that_the_ranks_do_not_divide() {
    assert_refused(&Scratch::with_tiny_run(), Ranks(4), &[], &["train.global_batch = 6", "4 ranks", "4 or 8"]);
}

#[test]
fn a_gpu_that_is_not_there() {
    let scratch = Scratch::with_tiny_run();
    let mut command = scratch.command(Alone, &["--config", "run.toml", "--set", "train.device=cuda"]);
    crate::support::finish(command.env("CUDA_VISIBLE_DEVICES", "")).refuses(&["train.device", "cpu"]);
    assert!(!scratch.path("runs").exists());
}

#[test]
fn a_model_larger_than_the_host() {
    let huge = ["model={ hidden_size = 32768, layers = 1000 }"];
    assert_refused(&Scratch::with_tiny_run(), Ranks(2), &huge, &["out of memory", "GiB", "[model]"]);
}

#[test]
#[ignore = "needs a GPU"]
fn more_than_the_gpu_holds() {
    let scratch = Scratch::with_tiny_run();
    let model = "model={ hidden_size = 2048, layers = 24 }";
    let large = ["train.device=cuda", model, "data.seq_len=4096", "train.global_batch=256", "train.micro_batch=256"];
    assert_refused(&scratch, Alone, &large, &["out of GPU memory", "GiB per GPU", "lower train.micro_batch"]);
    assert_refused(&scratch, Alone, &["train.device=auto", "train.precision=f32"], &["train.precision", "bf16"]);
}

#[test]
fn files_that_are_not_a_runs_own() {
    let scratch = Scratch::with_tiny_run();
    for name in ["run.toml", "metrics.jsonl", "status.json", "checkpoints"] {
        scratch.write(&format!("with-{name}/{name}"), "{}");
        assert_refused(&scratch, Ranks(2), &[&format!("output.dir=with-{name}")], &["output.dir", name]);
    }
    assert_refused(&scratch, Alone, &["output.dir=text.jsonl/run"], &["output.dir", "text.jsonl is not a folder"]);
    assert_refused(&scratch, Alone, &["output.dump=text.jsonl"], &["output.dump", "text.jsonl", "not an earlier dump"]);
    assert_refused(&scratch, Alone, &["output.dump=runs/run/metrics.jsonl"], &["output.dump", "another file"]);
    assert_refused(&scratch, Alone, &["output.dir=.", "--fresh"], &["output.dir", "run.toml is not a run's own"]);
    assert_refused(&scratch, Alone, &["data.train=."], &["output.dir", "read as data"]);
    scratch.train(Alone, &[]).succeeds();
    let own_weights = ["model={ from = 'runs/run' }", "--fresh"];
    assert_refused(&scratch, Alone, &own_weights, &["output.dir", "--fresh would move", "which the run needs"]);
    scratch.train(Alone, &["output.dir=runs"]).succeeds();
    assert_refused(&scratch, Alone, &["output.dir=runs", "--fresh"], &["--fresh would move another run"]);
}

#[test]
fn another_model_tokenizer_seed_or_source_than_the_checkpoints() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["--stop-after", "2"]).succeeds();
    scratch.train(Alone, &["model.layers=3", "output.dir=deeper"]).succeeds();
    assert_refused(&scratch, Ranks(2), &["model.mlp_size=33"], &["model.mlp_size changed from 40 to 33", "--fresh"]);
    assert_refused(&scratch, Alone, &["model={ from = 'deeper' }"], &["model.from", "--fresh"]);
    assert_refused(&scratch, Alone, &["data.eos=false"], &["data.eos", "--fresh"]);
    assert_refused(&scratch, Alone, &["train.seed=1"], &["train.seed = 1", "--fresh"]);
    // Not even `--fresh` acts before the checks have passed.
    assert_refused(&scratch, Alone, &["data.train=nowhere", "--fresh"], &["nowhere"]);
    scratch.write("text.jsonl", scratch.read("text.jsonl").replace('7', "8"));
    assert_refused(&scratch, Alone, &[], &["data.train", "--fresh"]);
}

#[test]
fn a_run_without_an_intact_checkpoint_does_not_start_again() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["--stop-after", "2"]).succeeds();
    let manifest = "runs/run/checkpoints/step-000002/manifest.json";
    scratch.write(manifest, scratch.read(manifest).replace("\"updates\":2", "\"updates\":3"));
    assert_refused(&scratch, Ranks(2), &[], &["step-000002 is damaged", "manifest.json", "--fresh"]);
    fs::remove_dir_all(scratch.path(RUN).join("checkpoints")).unwrap();
    assert_refused(&scratch, Alone, &[], &["saved step 2", "--fresh"]);
    scratch.run(&["eval", "--config", "run.toml", "--set", "data.split=[3, 1]"]).refuses(&["saved step 2"]);
    scratch.write("runs/run/status.json", r#"{ "state": "running", "step": 3, "saved_step": 2 }"#);
    assert_refused(&scratch, Alone, &[], &["saved step 2", "--fresh"]);
}

#[test]
fn a_folder_that_another_job_is_writing() {
    let scratch = Scratch::with_tiny_run();
    let mut command = scratch.command(Alone, &["--config", "run.toml", "--set", "train.steps=1000000"]);
    let mut first = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(first.stderr.take().unwrap()).lines();
    let has_started = log.any(|line| line.unwrap().starts_with("step 1/"));
    let others = [&[][..], &["--fresh"]].map(|args| scratch.train(Alone, args));
    first.kill().and_then(|()| first.wait()).unwrap();
    assert!(has_started);
    for other in others {
        other.refuses(&["output.dir", "another job"]);
    }
    // A killed job leaves no lock.
    scratch.train(Alone, &[]).succeeds();
}

#[test]
fn evaluation_without_validation_data() {
    Scratch::with_tiny_run().run(&["eval", "--config", "run.toml"]).refuses(&["data.valid", "data.split"]);
}
