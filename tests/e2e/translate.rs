//! The command `translate`, on whole command lines.

use std::fs;

use crate::support::{Finished, Launch, RUN, Scratch, finish, repository};

const GPT_3: &str = "pretrain_gpt.py --num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048 \
    --max-position-embeddings 2048 --attention-backend auto --micro-batch-size 1 --global-batch-size 1536 \
    --rampup-batch-size 16 16 5859375 --train-iters 500000 --weight-decay 0.1 --adam-beta2 0.95 --fp16 \
    --init-method-std 0.006 --lr 6.0e-5 --lr-decay-style cosine --min-lr 6.0e-6 \
    --lr-warmup-fraction .001 --lr-decay-iters 430000 \
    --tensor-model-parallel-size 8 --pipeline-model-parallel-size 16 --data-path 0.7 tokens 0.3 more \
    --vocab-file vocab.json --merge-file merges.txt --split 949,50,1 --log-interval 100 --save-interval 10000 \
    --eval-interval 1000 --eval-iters 10 --save runs/run --load runs/run --tensorboard-dir logs";
const LLAMA_3: &str = "--use-mcore-models --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 \
    --num-attention-heads 32 --group-query-attention --num-query-groups 8 --seq-length 8192 \
    --max-position-embeddings 8192 --position-embedding-type rope --rotary-base 500000 --attention-dropout 0.0 \
    --hidden-dropout 0.0 --swiglu --normalization RMSNorm --untie-embeddings-and-output-weights --disable-bias-linear \
    --micro-batch-size 1 --global-batch-size 128 --train-samples 1953125000 --lr-warmup-samples 3906252 --lr 0.00015 \
    --lr-decay-style cosine --bf16 --context-parallel-size 2 --sequence-parallel --use-distributed-optimizer \
    --overlap-grad-reduce --mock-data --tokenizer-type NullTokenizer --vocab-size 128256 --split 99,1,0";
const DEEPSPEED_LLAMA_2: &str = "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 \
    --num-key-value-heads 32 --seq-length 4096 --max-position-embeddings 4096 --train-iters 250000 --lr 3e-4 \
    --data-path tokens --data-impl mmap --tokenizer-type GPTSentencePieceTokenizer --tokenizer-model llama.model \
    --vocab-size 32000 --no-query-key-layer-scaling --use-rotary-position-embeddings --swiglu --normalization rmsnorm \
    --untie-embeddings-and-output-weights --disable-bias-linear --deepspeed --deepspeed_config=ds.json \
    --ds-sequence-parallel-size 4 --ds-ring-sequence-parallel-size 2 --no-pipeline-parallel";

/// A folder with the files that the command lines name.
fn with_inputs(vocab_size: usize) -> Scratch {
    let scratch = Scratch::new();
    for name in ["tokens.bin", "tokens.idx"] {
        fs::copy(repository("tests/fixtures").join(name), scratch.path(name)).unwrap();
    }
    scratch.write("more", "a few words more, ".repeat(2000));
    let letters = ('!'..='~').chain(['Ġ']).map(String::from).chain(["<|endoftext|>".into()]);
    let tokens = letters.chain((0..).map(|n| format!("word{n}"))).take(vocab_size);
    let vocab: serde_json::Map<_, _> = tokens.zip((0..).map(serde_json::Value::from)).collect();
    scratch.write("vocab.json", serde_json::to_string(&vocab).unwrap());
    scratch.write("merges.txt", "#version: 0.2\n");
    scratch.write("ds.json", r#"{ "train_batch_size": 1024, "bf16": { "enabled": true }, "gradient_clipping": 1 }"#);
    scratch
}

/// Runs `translate` on `flags`, and leaves the config in `run.toml`.
fn translate(scratch: &Scratch, flags: &str) -> Finished {
    let finished = scratch.run(&Vec::from_iter(["translate", "--"].into_iter().chain(flags.split_whitespace())));
    scratch.write("run.toml", &finished.succeeds().stdout);
    finished
}

#[test]
fn published_models_load_with_their_parameter_counts() {
    let scratch = with_inputs(50_257);
    let cases = [
        (GPT_3, 174_604_259_328_u64, "--rampup-batch-size 16 16 5859375"),
        (LLAMA_3, 8_030_261_248, "--overlap-grad-reduce"),
        (DEEPSPEED_LLAMA_2, 6_738_415_616, "--tokenizer-model llama.model"),
    ];
    for (flags, parameters, listed) in cases {
        let finished = translate(&scratch, flags);
        assert!(finished.says(&[listed]).stdout.contains(&format!("#   {listed}: ")), "{}", finished.stdout);
        let mut fetch = scratch.command(Launch::Alone, &["fetch", "--config", "run.toml"]);
        let fetched = finish(fetch.env("HF_HOME", scratch.path("cache")));
        fetched.succeeds().says(&[&format!(" {parameters} parameters")]);
    }
}

#[test]
fn a_shrunk_gpt_3_trains_in_its_layout() {
    let shrunk = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 32 --global-batch-size 4 \
        --train-iters 8 --lr 1e-2 --lr-decay-iters 8 --lr-warmup-fraction 0.25 --tensor-model-parallel-size 2 \
        --pipeline-model-parallel-size 2 --eval-interval 4 --eval-iters 1";
    let scratch = with_inputs(300);
    translate(&scratch, &format!("{GPT_3} {shrunk}")).says(&["--num-layers 96: --num-layers 2 overrides it"]);
    scratch.train(Launch::Ranks(4), &["train.device=cpu"]).succeeds().says(&["tp 2 x pp 2"]);
    let [loss, lr, valid] = ["loss", "lr", "valid_loss"].map(|field| scratch.series(RUN, field));
    assert!(loss[7] < loss[0] - 0.3, "{loss:?}");
    assert_eq!(([lr[0], lr[1], lr[7]], valid.len()), ([5e-3, 1e-2, 6e-6], 2));

    let without_validation = format!("{GPT_3} {shrunk} --eval-iters 0 --train-iters 1 --save other");
    translate(&scratch, &without_validation).says(&["--eval-interval 4: this run has no validation"]);
    scratch.train(Launch::Ranks(4), &["train.device=cpu"]).succeeds();
    assert_eq!(scratch.metrics("other").len(), 1);
}

#[test]
fn a_refusal_prints_no_config() {
    let finished = Scratch::new().run(&["translate", "--", "--hidden-size", "wide"]);
    assert_eq!(finished.refuses(&["--hidden-size wide", "whole number"]).stdout, "");
    let finished = Scratch::new().run(&["translate", "--", "--hybrid-layer-pattern", "M-D-", "--quick-geglu"]);
    assert_eq!(finished.refuses(&["--hybrid-layer-pattern M-D-: ", "--quick-geglu: "]).stdout, "");
}

#[test]
fn a_hybrid_from_an_experiment_file_trains() {
    let scratch = Scratch::new();
    scratch.write("tiny.yaml", "hybrid_override_pattern: M*-M\nhidden_size: ${WIDTH:999}\nnum_attention_heads: 2");
    scratch.write(
        "exp.yaml",
        "modules:\n  pre_trainer:\n    model: tiny.yaml\n    overrides: {mamba_head_dim: 8, mamba_num_groups: 2, \
         mamba_state_dim: 8, seq_length: 16, global_batch_size: 2, train_iters: 50, lr: 1.0e-2, mock_data: true}",
    );
    let mut command = scratch.command(Launch::Alone, &["translate", "exp.yaml", "--train-iters", "2"]);
    scratch.write("run.toml", &finish(command.env("WIDTH", "16")).succeeds().stdout);
    scratch.train(Launch::Alone, &["train.device=cpu"]).succeeds();
    let config = scratch.read("runs/run/run.toml");
    assert!(config.contains("hidden_size = 16") && config.contains(r#"["mamba2", "attention", "mlp", "mamba2"]"#));
    assert_eq!(scratch.series(RUN, "loss").len(), 2);
}
