//! Hybrid models: samples, overrides, and dumps of activations.

use std::fs;

use safetensors::SafeTensors;
use serde_json::Value;

use crate::support::Launch::{Alone, Ranks};
use crate::support::{RUN, Scratch, assert_close, repository};

const EVERY_MIXER: &str = "model={ hidden_size = 24, layers = 5, pattern = ['gdn', 'attention', 'mamba2', 'mla', 'kda'], \
                           mlp_size = 40, gdn.key_dim = 12, kda.key_dim = 8, attention = { heads = 2, kv_heads = 1 }, \
                           mamba2 = { head_dim = 12, state_size = 8, groups = 2 }, \
                           mla = { kv_rank = 8, plain_dim = 4, rope_dim = 4, value_dim = 12 } }";

fn assert_recites(device: &str) {
    let scratch = Scratch::with_tiny_run();
    let line = "Naïve café 注 quiz.";
    scratch.write("text.jsonl", format!("{{\"text\": \"{line}\"}}\n").repeat(40));
    scratch.train(Alone, &[EVERY_MIXER, "train.steps=80", &format!("train.device={device}")]).succeeds();
    let sample = |args: &[&str]| {
        scratch.run(&[&["generate", RUN, "--device", device], args].concat()).succeeds().stdout.trim_end().to_owned()
    };
    // It ends by itself, at the end-of-text token.
    assert_eq!(sample(&["--prompt", "Naï", "--temperature", "0"]), line);
    assert_eq!(sample(&["--prompt", "", "--temperature", "0", "--tokens", "4"]), "Naï");

    let hot = |seed| sample(&["--prompt", "N", "--temperature", "3", "--seed", seed]);
    assert_eq!(hot("1"), hot("1"));
    assert_ne!(hot("1"), hot("2"));
}

#[test]
fn a_hybrid_recites_what_it_has_learned() {
    assert_recites("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn a_hybrid_recites_what_it_has_learned_on_the_gpu() {
    assert_recites("cuda");
}

#[test]
fn a_sample_that_cannot_be_made_is_refused() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["model.learned_positions=20"]).succeeds();
    let generate = |model, option| scratch.run(&["generate", model, "--prompt", "The", option]);
    generate(RUN, "--tokens=18").refuses(&["--tokens 18", "at most 20"]);
    generate(RUN, "--temperature=-1").refuses(&["--temperature", "-1"]);
    generate("./nowhere", "--tokens=1").refuses(&["nowhere", "no such folder"]);
    assert_eq!(generate(RUN, "--seed=0").succeeds().stdout, generate(RUN, "--tokens=17").succeeds().stdout);
    scratch.run(&["generate", RUN, "--prompt", &"a".repeat(20)]).refuses(&["--prompt", "at most 20"]);
    scratch.train(Alone, &["model.learned_positions=19", "--fresh"]).refuses(&["data.seq_len = 20", "19 positions"]);
}

#[test]
fn activations_are_the_same_in_any_layout() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &[EVERY_MIXER, "output.dump_activations=one.safetensors"]).succeeds();
    let cut = [EVERY_MIXER, "output.dump_activations=three.safetensors", "output.dir=cut", "train.micro_batch=1"];
    scratch.train(Ranks(3), &cut).succeeds();
    assert_close("loss", &scratch.series("cut", "loss"), &scratch.series(RUN, "loss"), 1e-4);
    let bytes = fs::read(scratch.path("one.safetensors")).unwrap();
    assert!(bytes == fs::read(scratch.path("three.safetensors")).unwrap());

    let dump = SafeTensors::deserialize(&bytes).unwrap();
    let shapes = ["tokens", "embedding", "block.4", "logits"].map(|name| dump.tensor(name).unwrap().shape().to_vec());
    assert_eq!(shapes, [vec![6, 20], vec![6, 20, 24], vec![6, 20, 24], vec![20, 257]]);
    // Equal tokens, in whichever samples, have equal embeddings, and no others do.
    let [tokens, rows] = ["tokens", "embedding"].map(|name| dump.tensor(name).unwrap().data());
    let pairs: Vec<_> = tokens.chunks(4).zip(rows.chunks(4 * 24)).collect();
    assert!(pairs.iter().all(|a| pairs.iter().all(|b| (a.0 == b.0) == (a.1 == b.1))));
}

#[test]
fn rope_overrides_change_the_model_and_hold_for_the_run() {
    let scratch = Scratch::with_tiny_run();
    let from = format!("model={{ from = {:?} }}", repository("tests/fixtures/models/llama"));
    let run = [&from, "data.train=mock", "data.valid=mock"];
    let loss = |extra: &[&str]| scratch.eval(Alone, &[&run, extra].concat())["valid_loss"].clone();
    let losses: [Value; 3] =
        [&[][..], &["model.rope_theta=7"], &["model.rope_scaling={ kind = 'linear', factor = 4 }"]].map(loss);
    assert!(losses[0] != losses[1] && losses[0] != losses[2], "{losses:?}");

    scratch.train(Alone, &[&run[..], &["model.rope_theta=7", "--stop-after", "2"]].concat()).succeeds();
    scratch.train(Alone, &run).refuses(&["model.rope_theta changed from 7.0 to unset"]);
    scratch.train(Alone, &[&run[..], &["model.rope_theta=7", "model.max_length=999"]].concat()).succeeds();
}

#[test]
fn one_config_serves_every_pattern() {
    let scratch = Scratch::with_tiny_run();
    let only_gdn = "model={ hidden_size = 24, layers = 2, pattern = ['gdn'], mlp_size = 40, gdn.key_dim = 12 }";
    scratch.train(Alone, &[only_gdn, "train.steps=2", "output.dir=plain"]).succeeds();
    let others = ["model.attention.heads=2", "model.mla.kv_rank=8", "model.mamba2.head_dim=4", "model.rope_theta=7"];
    let train = |args: &[&str]| scratch.train(Alone, &[&others[..], &["train.steps=2"], args].concat());
    train(&["model.pattern=['gdn']", "--stop-after=1"]).succeeds();
    scratch.run(&["--config", "runs/run/run.toml"]).succeeds();
    assert_eq!(scratch.series("runs/run", "loss"), scratch.series("plain", "loss"));
    train(&["model.pattern=['attention', 'kda']", "output.dir=hybrid"]).succeeds();
    train(&["model.pattern=['gdn']", "model.mla.kv_rnk=8"]).refuses(&["model.mla.kv_rnk", "unknown key"]);
}
