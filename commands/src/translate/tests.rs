use toml::Value;

use super::*;

mod experiments;

const BASE: &str = "--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 512 \
                    --global-batch-size 64 --lr 1e-4 --bf16 --vocab-size 1000";

/// `BASE` and then `flags`, with `--train-iters 1000` and mock data unless they say otherwise.
fn of(flags: &str) -> Result<Translation> {
    let steps = if flags.contains("--train-samples") { "" } else { "--train-iters 1000" };
    let data = if flags.contains("data-") { "" } else { "--mock-data" };
    translate(&Vec::from_iter(format!("{BASE} {steps} {data} {flags}").split_whitespace().map(String::from)))
}

/// `keys` has `KEY=VALUE` pairs between semicolons. An empty value stands for an absent key.
#[track_caller]
fn assert_keys(translation: &Translation, keys: &str) {
    let config = Resolved::parse(&translation.to_string());
    for (key, value) in keys.split("; ").map(|pair| pair.split_once('=').unwrap()) {
        assert_eq!(config.get::<Value>(key), value.parse().ok(), "{key} in:\n{translation}");
    }
}

#[test]
fn megatrons_defaults_are_written_or_listed() {
    let translation = of("").unwrap();
    assert_keys(
        &translation,
        "model.mlp='gelu'; model.mlp_size=4096; model.mlp_bias=true; model.attention.bias=true; model.norm='layer'; \
         model.norm_eps=1e-5; model.learned_positions=512; model.tie_embeddings=true; model.scale_output_init=true; \
         train.seed=1234; optimizer.schedule='linear'; optimizer.min_lr=0.0; optimizer.weight_decay=0.01; \
         optimizer.betas=[0.9, 0.999]; optimizer.clip=1.0; optimizer.decay_steps=1000; eval.every=",
    );
    let listed: Vec<_> = translation.lost.iter().map(|entry| entry.split(" (Megatron's default)").next()).collect();
    assert_eq!(
        listed,
        ["--make-vocab-size-divisible-by 128", "--hidden-dropout 0.1", "--attention-dropout 0.1"].map(Some)
    );
}

#[test]
fn flags_become_keys_and_are_not_listed() {
    let cases: [(&str, &str); _] = [
        ("--swiglu", "model.mlp='swiglu'; model.mlp_size=2688"),
        (
            "--swiglu --disable-bias-linear --num-experts 8 --moe-router-pre-softmax",
            "model.mlp='moe'; model.moe.experts=8; model.moe.size=2688; model.moe.top_k=2; model.moe.normalize=false",
        ),
        (
            "--swiglu --disable-bias-linear --num-experts 64 --moe-ffn-hidden-size 128 --moe-router-topk 8 \
             --moe-layer-freq ([0]*3+[1]*21) --moe-router-score-function sigmoid --moe-router-num-groups 8 \
             --moe-router-group-topk 4 --moe-router-topk-scaling-factor 2.5 --moe-router-enable-expert-bias \
             --moe-shared-expert-intermediate-size 256 --moe-router-load-balancing-type seq_aux_loss \
             --moe-aux-loss-coeff 1e-4",
            "model.moe.size=128; model.moe.dense_layers=3; model.moe.router='sigmoid'; model.moe.groups=8; \
             model.moe.top_groups=4; model.moe.scale=2.5; model.moe.normalize=true; model.moe.shared_size=256; \
             moe.aux_loss=1e-4; moe.bias_update=1e-3",
        ),
        (
            "--swiglu --disable-bias-linear --num-experts 8 --deepspeed",
            "model.moe.top_k=1; model.moe.normalize=false; model.moe.every=2; moe.aux_loss=0.1",
        ),
        (
            "--swiglu --disable-bias-linear --num-experts 8 --topk 2 --expert-interval 1 --moe-loss-coeff 0.01 \
             --moe-expert-parallel-size 4 --disable-moe-token-dropping",
            "model.moe.top_k=2; model.moe.normalize=true; model.moe.every=1; moe.aux_loss=0.01; parallel.ep=4",
        ),
        (
            "--swiglu --disable-bias-linear --num-experts 8 --expert-model-parallel-size 4 --moe-aux-loss-coeff 1e-2",
            "model.moe.top_k=2; model.moe.every=; parallel.ep=4; moe.aux_loss=0.01",
        ),
        ("--fp8-format hybrid", "train.precision='fp8'; train.bf16_head=true; train.bf16_first_layers="),
        (
            "--fp8-format e4m3 --fp8-recipe mxfp8 --fp8-output-proj --first-last-layers-bf16 \
             --num-layers-at-end-in-bf16 3",
            "train.precision='mxfp8'; train.bf16_head=false; train.bf16_first_layers=1; train.bf16_last_layers=3",
        ),
        ("--hidden_size=1024 --lr=0.0001 --min-lr=1e-6", "model.hidden_size=1024; optimizer.min_lr=1e-6"),
        ("--group-query-attention", "model.attention.kv_heads=1"),
        ("--num-key-value-heads 4 --window-size 127,0", "model.attention.kv_heads=4; model.attention.window=128"),
        ("--normalization rmsnorm --apply-layernorm-1p --qk-layernorm", "model.norm='rms_plus_one'"),
        (
            "--use-rotary-position-embeddings --rotary-percent 0.25",
            "model.attention.rope_dim=16; model.learned_positions=",
        ),
        ("--no-position-embedding", "model.attention.rope_dim=0; model.learned_positions="),
        (
            "--position-embedding-type rope --rotary-base 500000 --use-rope-scaling",
            "model.rope_theta=5e5; model.rope_scaling={ kind = 'llama3', original_length = 8192, factor = 8.0 }",
        ),
        (
            "--multi-latent-attention --q-lora-rank 96 --position-embedding-type rope --rotary-scaling-factor 40",
            "model.pattern=['mla']; model.mla.q_rank=96; model.mla.kv_rank=32; model.rope_scaling.kind='yarn'",
        ),
        ("--lr-decay-iters 800 --lr-warmup-fraction .01", "optimizer.decay_steps=800; optimizer.warmup_steps=8"),
        ("--train-samples 6500 --lr-warmup-samples 640", "train.steps=101; optimizer.warmup_steps=10"),
        ("--train-tokens 327681 --lr-warmup-tokens 65536", "train.steps=11; optimizer.warmup_steps=2"),
        ("--lr-decay-style WSD --lr-wsd-decay-iters 50 --lr-wsd-decay-style linear", "optimizer.cooldown_steps=50"),
        ("--num-experts 8", "moe.aux_loss=0.0; moe.bias_update=0.0"),
        ("--num-experts 8 --moe-router-score-function sigmoid", "moe.aux_loss=0.0; moe.bias_update=0.0"),
        ("--data-path a", "data.train='a'; data.split=[969.0, 30.0, 1.0]; eval.every=; eval.batches=100"),
        ("--data-path 3 a 1 b", "data.train=[{ path = 'a', weight = 3.0 }, { path = 'b', weight = 1.0 }]"),
        ("--data-path a mock --split 100,0,0", "data.train=[{ path = 'a' }, { path = './mock' }]; eval.every="),
        ("--data-path a --split 90/10 --eval-iters 0", "data.split=[90.0, 0.0, 10.0]; eval.batches="),
        ("--train-data-path 1 a --valid-data-path 1 b --eval-interval 5", "data.valid='b'; data.split=; eval.every=5"),
        ("--vocab-file v.json --merge-file m.txt", "data.tokenizer={ vocab = 'v.json', merges = 'm.txt' }"),
        ("--tokenizer-type HFTokenizer --tokenizer-model a/b", "data.tokenizer='a/b'"),
        ("--reset-position-ids --reset-attention-mask --eod-mask-loss", "data.packed=true"),
        ("--save out --save-interval 20", "output.dir='out'; checkpoint.every=20; checkpoint.keep_every=20"),
        ("--exit-duration-in-mins 2 --recompute-activations", "train.time_limit_s=120; train.recompute='selective'"),
        ("--exit-duration-in-mins 30000000", "train.time_limit_s=960000000"),
        ("--recompute-granularity full --recompute-method uniform --recompute-num-layers 1", "train.recompute='full'"),
        ("--checkpoint-activations --zero-stage 3.0", "train.recompute='full'; parallel.zero=3"),
        (
            "--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 2",
            "parallel.pp=4; parallel.schedule='interleaved'; parallel.virtual_stages=3",
        ),
        ("--pipeline-model-parallel-size 2 --enable-zbh1-pipeline", "parallel.schedule='zero-bubble'"),
        ("--ds-sequence-parallel-size 8 --ds-ring-sequence-parallel-size 2", "parallel.ulysses=4; parallel.ring=2"),
        ("--ds-sequence-parallel-size 4", "parallel.ulysses=4; parallel.ring="),
        ("--context-parallel-size 4", "parallel.ulysses=; parallel.ring=4"),
        ("--context-parallel-size 4 --cp-comm-type a2a", "parallel.ulysses=4; parallel.ring="),
        (
            "--context-parallel-size 8 --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 4 2",
            "parallel.ulysses=4; parallel.ring=2",
        ),
        ("--use-distributed-optimizer --num-distributed-optimizer-instances 4", "parallel.zero=1; parallel.replicas=4"),
        ("--use-megatron-fsdp", "parallel.zero=3"),
        ("--disable-bias-linear --add-qkv-bias", "model.attention.bias=true; model.attention.output_bias=false"),
        (
            "--window-size 7,0 --window-attn-skip-freq [1,0]*12",
            &format!("model.attention.windows={:?}", [8, 0].repeat(12)),
        ),
        (
            "--position-embedding-type rope --rotary-base 5 --no-rope-freq 3",
            &format!("model.rope_theta=; model.attention.rope_thetas={:?}", [5.0, 5.0, 0.0].repeat(8)),
        ),
        ("--squared-relu --num-experts 8 --moe-latent-size 64", "model.moe.mlp='relu2'; model.moe.latent_size=64"),
        (
            "--optimizer dist_muon --muon-nesterov --muon-extra-scale-factor 0.2 --muon-num-ns-steps 5",
            "optimizer.name='muon'; optimizer.momentum=0.9",
        ),
        ("--z-loss-weight 1e-4", "train.z_loss=1e-4"),
        (
            "--swiglu --lora-rank 8 --lora-target-modules linear_proj",
            "lora={ rank = 8, alpha = 32.0, targets = ['o_proj'] }",
        ),
        ("--lora-rank 4 --lora-target-modules linear_qkv linear_fc2", "lora.targets=['c_attn', 'mlp.c_proj']"),
        ("--lora-rank 4 --lora-target-modules linear_proj linear_fc1", "lora.targets=['attn.c_proj', 'c_fc']"),
        (
            "--squared-relu --position-embedding-type rope --lora-rank 4 --lora-target-modules linear_qkv linear_fc1",
            "lora.targets=['q_proj', 'k_proj', 'v_proj', 'up_proj']",
        ),
        ("--decoupled-lr 4e-4", "optimizer.groups=[{ match = 'transformer.wte.weight', lr_scale = 4.0 }]"),
    ];
    for (flags, keys) in cases {
        let translation = of(flags).unwrap();
        assert_keys(&translation, keys);
        let is_given = |entry: &String| flags.split(' ').any(|word| word.starts_with("--") && entry.starts_with(word));
        let is_clean = translation.refused.is_empty() && translation.needless.is_empty();
        assert!(is_clean && !translation.lost.iter().any(is_given), "{flags}:\n{translation}");
    }
}

#[test]
fn hybrids_give_their_patterns() {
    let cases = [
        (
            "--hybrid-override-pattern M-M-*-M-|M-M-*-M- --mamba-state-dim 16",
            "model.layers=8; model.pattern=['mamba2', 'mamba2', 'attention', 'mamba2']; model.mlp='gelu'; \
             model.mamba2={ head_dim = 64, state_size = 16, groups = 8, conv_size = 4, heads = 32 }",
        ),
        (
            "--hybrid-layer-pattern M-M*-ME --squared-relu --num-experts 4 --mamba-num-heads 8",
            "model.layers=7; model.pattern=['mamba2', 'mlp', 'mamba2', 'attention', 'mlp', 'mamba2', 'moe']; \
             model.mlp='relu2'; model.mamba2.heads=8; model.moe.experts=4",
        ),
        (
            "--hybrid-layer-pattern G-+E --num-experts 4 --is-hybrid-model",
            "model.pattern=['gdn', 'mla']; model.moe.dense_layers=1",
        ),
        (
            "--spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec",
            "model.layers=24; model.pattern=['mamba2']; model.mlp='none'; model.attention=",
        ),
        // Megatron's `pattern_from_ratios(8, 0.125, 0.25)` is "MMM-*MM-".
        (
            "--num-layers 8 --hybrid-attention-ratio 0.125 --hybrid-mlp-ratio 0.25",
            "model.pattern=['mamba2', 'mamba2', 'mamba2', 'mlp', 'attention', 'mamba2', 'mamba2', 'mlp']",
        ),
        (
            "--experimental-attention-variant gated_delta_net --linear-attention-freq 4 --linear-num-value-heads 16",
            "model.layers=24; model.pattern=['gdn', 'gdn', 'gdn', 'attention']; \
             model.gdn={ key_heads = 16, value_heads = 16, key_dim = 128, value_dim = 128, conv_size = 4 }",
        ),
        (
            "--linear-attention-type kda --linear-attention-freq ([1]*2+[0])*8 --multi-latent-attention",
            "model.pattern=['kda', 'kda', 'mla']; model.kda.key_dim=128",
        ),
        ("--num-experts 8 --moe-layer-freq [0,0,1]*8", "model.layers=24; model.mlp='moe'; model.moe.every=3"),
        (
            "--num-experts 8 --moe-layer-freq 2",
            "model.layers=48; model.pattern=['attention', 'moe', 'attention', 'mlp']",
        ),
    ];
    for (flags, keys) in cases {
        let translation = of(flags).unwrap();
        assert_keys(&translation, keys);
        assert!(translation.refused.is_empty(), "{flags}:\n{translation}");
    }
}

#[test]
fn an_architecture_that_cannot_be_carried_over_gives_no_config() {
    let cases = [
        "--hybrid-layer-pattern M-D-",
        "--hybrid-layer-pattern M*/MM",
        "--hybrid-override-pattern ME",
        "--experimental-attention-variant dsa",
        "--spec my.module my_spec",
        "--mtp-num-layers 1",
        "--normalization DyT",
        "--position-embedding-type relative",
        "--softmax-type learnable",
        "--qk-layernorm",
        "--quick-geglu",
        "--apply-residual-connection-post-layernorm",
        "--num-experts 8 4",
        "--is-hybrid-model",
        "--hybrid-override M*",
        "--hybrid-overide-patern M*",
        "--swigul",
        "--untie-embeddings",
        "--use-alibi-position-embeddings",
        "--parallel-attention",
        "--parallel_attn",
        "--embed-layernorm",
        "--glu-activation geglu",
    ];
    for flags in cases {
        let error = of(flags).unwrap_err();
        assert!(error.is_refusal() && error.to_string().contains(&format!("\n  {flags}: ")), "{error}");
    }
}

#[test]
fn what_is_not_carried_over_is_listed() {
    let cases = [
        ("--never-heard-of 1 -2", "--never-heard-of 1 -2: it has no counterpart"),
        ("--seed 1 --seed 2", "--seed 1: --seed 2 overrides it"),
        ("--hidden-dropout 0.2", "--hidden-dropout 0.2: there is no dropout"),
        ("--num-query-groups 2", "--num-query-groups 2: it counts only with --group-query-attention"),
        ("--rotary-base 5", "--rotary-base 5: "),
        ("--optimizer muon", "--muon-extra-scale-factor 1 (Megatron's default)"),
        ("--mamba-state-dim 16", "--mamba-state-dim 16: no layer"),
        ("--linear-attention-freq 4", "--linear-attention-freq 4: it counts only in a GPT with"),
        ("--model-type gpt --is-hybrid-model", "--is-hybrid-model: Megatron's GPT has the same layers"),
        ("--hybrid-context-parallel", "--hybrid-context-parallel: it has no counterpart"),
        ("--num-experts 8 --moe-z-loss-coeff 1e-3", "--moe-z-loss-coeff 1e-3: "),
        ("--lr-decay-style inverse-square-root", "--lr-decay-style inverse-square-root: "),
        ("--lr-decay-style WSD", "--lr-wsd-decay-style exponential (Megatron's default)"),
        ("--optimizer sgd", "--optimizer sgd: "),
        ("--fp16", "--fp16: bf16 takes its place"),
        ("--fp8-format e4m3", "--fp8-format e4m3: "),
        ("--fp8-hybrid --fp8-recipe blockwise", "--fp8-recipe blockwise: "),
        ("--fp8-format hybrid", "--fp8-amax-history-len 1 (Megatron's default)"),
        ("--fp8-format hybrid --num-layers-at-end-in-bf16 2", "--num-layers-at-end-in-bf16 2: it counts only with"),
        ("--num-experts 8 --deepspeed", "no --disable-moe-token-dropping: no token is dropped"),
        ("--num-experts 8", "experts without --disable-bias-linear"),
        ("--num-experts 8 --moe-aux-loss-coeff 1", "--moe-router-load-balancing-type aux_loss (Megatron's default)"),
        ("--num-experts 8 --moe-expert-capacity-factor 1", "--moe-expert-capacity-factor 1: no token is dropped"),
        ("--vocab-file v.txt", "--vocab-file v.txt: "),
        ("--tokenizer-type Llama2Tokenizer --tokenizer-model t.model", "--tokenizer-model t.model: "),
        ("--train-data-path a --valid-data-path 1 b 2 c", "--valid-data-path 1 b 2 c: "),
        ("--eod-mask-loss", "--eod-mask-loss: "),
        ("--load old", "--load old: "),
        ("--recompute-granularity full --recompute-method block", "--recompute-method block: "),
    ];
    for (flags, entry) in cases {
        let translation = of(flags).unwrap();
        assert!(translation.lost.iter().any(|lost| lost.starts_with(entry)), "{flags}:\n{translation}");
    }
}

#[test]
fn keys_are_written_and_then_listed_if_training_refuses_them() {
    let translation = of("--hidden-size 65536").unwrap();
    assert_keys(&translation, "model.hidden_size=65536");
    assert!(translation.refused.iter().any(|fault| fault.starts_with("model.hidden_size")), "{translation}");
    let translation = of("--lora-rank 4 --lora-target-modules linear_kv").unwrap();
    assert!(translation.refused.iter().any(|fault| fault.starts_with("lora.targets: \"linear_kv\"")), "{translation}");
    let incomplete = translate(&["--num-layers=2".into()]).unwrap().refused.join("\n");
    assert!(["model.hidden_size", "data.seq_len", "train.steps"].iter().all(|key| incomplete.contains(key)));
}

#[test]
fn deepspeeds_config_is_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let json = r#"{ "train_batch_size": 32, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.5,
        "bf16": { "enabled": "auto" }, "zero_optimization": { "stage": 2, "offload_param": { "device": "cpu" } } }"#;
    std::fs::write(&file, format!("\u{feff}{json}")).unwrap();
    let flags = format!("--deepspeed --deepspeed_config={} --zero-stage 1 --clip-grad .5", file.path().display());
    let translation = of(&flags).unwrap();
    assert_keys(&translation, "train.global_batch=64; train.micro_batch=2; optimizer.clip=0.5; parallel.zero=2");
    let lost = translation.lost.join("\n");
    let listed = ["train_batch_size = 32", "--zero-stage 1", "offload_param.device", "bf16.enabled"];
    assert!(listed.iter().all(|entry| lost.contains(entry)) && !lost.contains("clip"), "{lost}");

    std::fs::write(&file, "{ \"train_batch_size\": GBSIZE }").unwrap();
    assert!(of(&flags).is_err_and(|error| error.is_refusal() && error.to_string().contains("line 1")));
}

#[test]
fn a_malformed_value_is_refused_by_its_flag() {
    let cases = [
        "--num-layers many",
        "--global-batch-size 0",
        "--lr nan",
        "--seq-length",
        "--swiglu false",
        "--split 1,x",
        "--data-path 1 a b c",
        "--ds-ring-sequence-parallel-size 3 --ds-sequence-parallel-size 8",
        "--num-layers-per-virtual-pipeline-stage 5",
        "--deepspeed-config missing.json",
        "--moe-layer-freq [1]*23 --num-experts 8",
        "--moe-layer-freq [1]*99999999999 --num-experts 8",
        "--hybrid-attention-ratio 2",
    ];
    for flags in cases {
        let error = of(flags).unwrap_err();
        assert!(error.is_refusal() && error.to_string().starts_with(flags.split(' ').next().unwrap()), "{error}");
    }
}

#[test]
fn users_text_stays_text() {
    let text = "a\"'''\\\n[custom]\r\nx = 1\u{7f}\u{1b} # 注";
    let flags = ["--data-path", text, "--save", text, "--load", text, &format!("--{text}"), text].map(String::from);
    let output = translate(&flags).unwrap().to_string();
    let table: toml::Table = output.parse().unwrap();
    assert_eq!([table["data"]["train"].as_str(), table["output"]["dir"].as_str()], [Some(text); 2]);
    assert!(!table.contains_key("custom") && output.contains("\\n[custom]\\r\\n"), "{output}");
}
