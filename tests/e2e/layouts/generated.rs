//! A model whose sizes few degrees divide, against its own run on one rank.

use std::collections::BTreeMap;
use std::fs;

use safetensors::{Dtype, SafeTensors};

use crate::compare::{Setup, check_all};
use crate::support::{RUN, Scratch, Stored, assert_close, read_safetensors, relative_error};

const CONFIG: &str = r#"
data = { train = "text.jsonl", split = [9, 1, 0], seq_len = 43, packed = true }
train = { steps = 2, global_batch = 12 }
optimizer = { lr = 1e-3 }

[model]
hidden_size = 36
layers = 7
pattern = ["gdn", "attention", "kda", "mla", "mamba2"]
mlp_size = 53
init_std = 0.1
gdn = { key_heads = 4, value_heads = 12, key_dim = 6 }
kda = { key_heads = 12, key_dim = 4 }
attention = { heads = 12, kv_heads = 2, head_dim = 6, qk_norm = "head" }
mla = { heads = 12, q_rank = 10, kv_rank = 7, plain_dim = 4, rope_dim = 2, value_dim = 5 }
mamba2 = { heads = 12, head_dim = 3, state_size = 5, groups = 2 }
"#;

const ODD_LAYOUTS: [&str; 16] = [
    "tp=3",
    "tp=12",
    "ulysses=3",
    "ulysses=12",
    "ring=5",
    "dp=3 zero=3",
    "dp=12 replicas=3 zero=2",
    "ring=3 zero=3",
    "pp=3 micro_batch=5",
    "pp=9 micro_batch=3 schedule=zero-bubble",
    "pp=3 micro_batch=3 schedule=interleaved virtual_stages=3",
    "pp=4 micro_batch=6 schedule=interleaved virtual_stages=2",
    "micro_batch=5 schedule=interleaved virtual_stages=3",
    "tp=2 ulysses=3 ring=3 replicas=3 zero=2",
    "dp=2 tp=3 pp=5 micro_batch=1 schedule=zero-bubble zero=3",
    "dp=3 pp=2 ulysses=2 ring=3 replicas=2 micro_batch=3 recompute=full",
];
/// Layouts that between them have each kind of parallelism.
const MIXES: [&str; 3] = [
    "tp=3 pp=2 ring=2 micro_batch=5 schedule=interleaved virtual_stages=3 zero=2",
    "dp=2 pp=3 ulysses=2 micro_batch=2 schedule=zero-bubble zero=3",
    "dp=3 tp=2 ulysses=2 replicas=2",
];

fn scratch() -> Scratch {
    let scratch = Scratch::with_tiny_run();
    scratch.write("run.toml", CONFIG);
    scratch
}

/// The weights of the folder's run.
pub fn exported(scratch: &Scratch) -> BTreeMap<String, Stored> {
    scratch.run(&["export", RUN, "--out", "exported"]).succeeds();
    let weights = read_safetensors(&scratch.path("exported/model.safetensors"));
    fs::remove_dir_all(scratch.path("exported")).unwrap();
    weights
}

#[test]
fn odd_degrees_match_one_rank_in_training_and_evaluation() {
    let alone = scratch();
    let want = Setup::new("").train(&alone);
    let evaluation =
        |scratch: &Scratch| ["valid_loss", "valid_targets", "tokens"].map(|field| scratch.series(RUN, field)).concat();
    let want_evaluation = evaluation(&alone);
    check_all(&ODD_LAYOUTS, 2, |words| {
        let scratch = scratch();
        Setup::new(words).and(Setup::STRICT).train(&scratch).assert_matches(&want, words);
        assert_close(words, &evaluation(&scratch), &want_evaluation, 3e-5);
    });
}

#[test]
fn random_weights_are_the_same_bits_in_every_layout() {
    let start = |words: &str| {
        let scratch = scratch();
        Setup::new(words).and("steps=1 optimizer.lr=0").run(&scratch, &[]).succeeds();
        exported(&scratch)
    };
    let want = start("");
    check_all(&[&MIXES[..], &["tp=12"]].concat(), 2, |words| assert!(start(words) == want, "{words}"));
}

#[test]
fn recompute_and_overlap_change_no_bit() {
    for (words, precision) in [("", "f32"), ("", "bf16"), (MIXES[0], "f32"), (MIXES[1], "bf16")] {
        let setup = Setup::new(words).and(&format!("precision={precision}"));
        let want = setup.train(&scratch());
        for change in ["recompute=selective", "recompute=full overlap=false"] {
            assert!(setup.and(change).train(&scratch()) == want, "{setup} {change}");
        }
    }
}

#[test]
fn eval_and_dumped_activations_match_one_rank() {
    let observe = |words: &str| {
        let scratch = scratch();
        let setup = Setup::new(words).and(Setup::STRICT);
        let line = setup.run(&scratch, &["eval", "--json"]).succeeds().json();
        setup.and("steps=1 output.dump_activations=dump.safetensors").run(&scratch, &[]).succeeds();
        let figures = ["valid_loss", "valid_targets"].map(|field| line[field].as_f64().unwrap());
        (figures, fs::read(scratch.path("dump.safetensors")).unwrap())
    };
    let (want_figures, want) = observe("");
    check_all(&MIXES, 2, |words| {
        let (figures, got) = observe(words);
        assert_close(words, &figures, &want_figures, 3e-5);
        let [got, want] = [&got, &want].map(|bytes| SafeTensors::deserialize(bytes).unwrap());
        assert_eq!((got.len(), want.len()), (10, 10));
        for (name, want) in want.tensors() {
            let got = got.tensor(&name).unwrap();
            let [a, b] =
                [&got, &want].map(|t| Vec::from_iter(t.data().as_chunks().0.iter().map(|&b| f32::from_le_bytes(b))));
            let is_close =
                if want.dtype() == Dtype::F32 { relative_error(&a, &b) < 1e-5 } else { got.data() == want.data() };
            assert!(got.shape() == want.shape() && is_close, "{words}: {name}");
        }
    });
}

#[test]
fn the_log_names_the_layout_and_the_stages() {
    let setup = Setup::new("dp=2 pp=2 tp=2 schedule=interleaved virtual_stages=2 zero=3 replicas=2 steps=1");
    setup.run(&scratch(), &[]).succeeds().says(&[
        "layout: dp 2 x tp 2 x pp 2, interleaved in 2 virtual stages, ZeRO 3 in 2 replicas",
        "stage 0: embedding, layers 0 to 1, layers 4 to 5 (",
        "stage 1: layers 2 to 3, layer 6, head (",
    ]);
}

#[test]
fn the_log_says_when_a_pipeline_idles_for_want_of_a_setting() {
    let cases = [
        ("pp=4 micro_batch=12", "per step: 1, so even stages idle 75% of it; lower train.micro_batch"),
        ("pp=2 micro_batch=3 schedule=interleaved", "idle 20% of it; nothing is interleaved"),
    ];
    for (words, line) in cases {
        Setup::new(words).and("steps=1").run(&scratch(), &[]).succeeds().says(&[line]);
    }
}
