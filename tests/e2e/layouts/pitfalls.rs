//! Inputs on which other trainers have silently depended on the layout.

use std::collections::BTreeMap;

use super::generated::exported;
use crate::compare::{GRADIENT_BOUND, Run, Setup};
use crate::support::{Scratch, Stored, assert_close, relative_error};

const HYBRID: &str = "pattern = ['gdn', 'attention', 'kda', 'mamba2', 'mla'], layers = 5, \
                      gdn = { key_heads = 4, key_dim = 8 }, kda = { key_heads = 4, key_dim = 8 }, \
                      attention = { heads = 4, qk_norm = 'head' }, mamba2 = { heads = 4, head_dim = 8, state_size = 8 }, \
                      mla = { heads = 4, kv_rank = 8, plain_dim = 4, rope_dim = 4, value_dim = 8 }";

/// A run of `model` on one batch of rows, each a list of its documents' lengths.
fn scratch(model: &str, rows: &[&[usize]]) -> Scratch {
    let seq_len = rows[0].iter().sum::<usize>();
    let batch = rows.len();
    let scratch = Scratch::with_config(&format!(
        "model = {{ hidden_size = 32, mlp_size = 48, init_std = 0.1, {model} }}
         data = {{ train = 'text.jsonl', tokenizer = 'bytes', eos = false, seq_len = {seq_len}, packed = true, shuffle = false }}
         train = {{ steps = 3, global_batch = {batch} }}
         optimizer = {{ lr = 1e-3 }}"
    ));
    let mut letters = (0u32..).map(|n| char::from(b'a' + (n * n / 7 % 26) as u8));
    let line = |&length| format!("{{\"text\": \"{}\"}}\n", String::from_iter(letters.by_ref().take(length)));
    scratch.write("text.jsonl", rows.concat().iter().chain(&[1]).map(line).collect::<String>());
    scratch
}

/// Asserts that each layout gives the figures, gradients and final weights of one rank with one micro-batch.
fn assert_equal(scratch: &Scratch, settings: &str, layouts: &[&str]) -> (Run, BTreeMap<String, Stored>) {
    let alone = Setup::new(settings);
    let want = alone.train(scratch);
    let want_weights = exported(scratch);
    for layout in layouts {
        alone.and(layout).train(scratch).assert_matches(&want, layout);
        for (name, got) in exported(scratch) {
            let error = relative_error(&got.values, &want_weights[&name].values);
            assert!(error <= GRADIENT_BOUND, "{layout}: the weights of {name} are off by {error}");
        }
    }
    (want, want_weights)
}

#[test]
fn a_target_weighs_the_same_wherever_it_lands() {
    let one = [&[1; 9][..], &[2], &[1; 5]].concat();
    let nine = [&[10][..], &[1; 6]].concat();
    let (run, _) = assert_equal(&scratch(HYBRID, &[&one]), "steps=1", &["ring=2", "ring=4", "ulysses=2", "ulysses=4"]);
    assert_eq!(run.targets, [1.0]);
    let (run, _) =
        assert_equal(&scratch(HYBRID, &[&one, &nine]), "steps=1", &["dp=2", "micro_batch=1", "pp=2 micro_batch=1"]);
    assert_eq!(run.targets, [10.0]);
}

#[test]
fn the_vocabularys_padding_stays_out_of_the_softmax() {
    let scratch = Scratch::with_config(
        "model = { hidden_size = 32, layers = 1, vocab_size = 127, tie_embeddings = false, gdn.key_dim = 8 }
         data = { train = 'mock', seq_len = 24 }
         train = { steps = 3, global_batch = 2 }",
    );
    for tp in ["tp=1", "tp=2", "tp=4"] {
        let run = Setup::new(tp).and("model.init_std=1e-9 steps=1").train(&scratch);
        assert_close(tp, &run.losses, &[127f64.ln()], 1e-5);
    }
    let (_, weights) = assert_equal(&scratch, "", &["tp=2", "tp=4"]);
    assert_eq!(weights["lm_head.weight"].shape, [127, 32]);
}

#[test]
fn weights_that_each_tp_rank_holds_whole_count_once_in_the_norm() {
    let mla = "layers = 2, pattern = ['mla'], mla = { heads = 4, q_rank = 12, kv_rank = 8, plain_dim = 4, rope_dim = 4, value_dim = 8 }";
    let (run, _) = assert_equal(&scratch(mla, &[&[32], &[32]]), "optimizer.clip=0.1", &["tp=4"]);
    assert!(run.norms.iter().all(|&norm| norm > 0.1), "clipping was not active");
}

#[test]
fn norm_weights_that_heads_share_are_summed_over_tp() {
    assert_equal(&scratch(HYBRID, &[&[24], &[24]]), "steps=20 optimizer.lr=1e-4", &["tp=2"]);
}

#[test]
fn tied_embeddings_are_summed_across_sharded_stages() {
    let scratch = scratch("layers = 2, tie_embeddings = true, gdn.key_dim = 8", &[&[24], &[24], &[24], &[24]]);
    assert_equal(&scratch, "steps=5", &["pp=2 dp=2", "pp=2 dp=2 zero=2 micro_batch=1", "pp=2 dp=2 zero=3"]);
}

#[test]
fn hsdp_keeps_every_micro_batch() {
    let scratch = scratch("layers = 2, gdn.key_dim = 8", &[&[12][..]; 16]);
    let layouts = ["zero=1", "zero=2", "zero=3", "zero=3 overlap=false"]
        .map(|rest| format!("dp=4 replicas=2 micro_batch=1 {rest}"));
    assert_equal(&scratch, "", &layouts.each_ref().map(String::as_str));
}

#[test]
fn kdas_gates_are_right_on_every_context_rank() {
    let scratch =
        scratch("layers = 2, pattern = ['kda'], kda = { key_heads = 4, key_dim = 8, lower_bound = -0.05 }", &[&[256]]);
    assert_equal(&scratch, "", &["ring=2", "ring=4", "ulysses=2", "ulysses=4"]);
}

#[test]
fn packed_documents_may_end_anywhere_among_the_context_ranks() {
    assert_equal(&scratch(HYBRID, &[&[31, 1, 2, 70, 24]]), "", &["ulysses=4", "ring=4", "ulysses=2 ring=2"]);
}
