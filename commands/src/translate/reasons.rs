//! The reasons given for flags that the translation does not read. A `*` at an end of a name stands for any text.

/// Flags that do not change the result, each group with the reason that it is not needed.
const NEEDLESS: &[(&str, &str)] = &[
    ("the event files are in output.dir/tensorboard", "tensorboard* *-to-tensorboard"),
    (
        "every step is logged, in metrics.jsonl",
        "log-* *sink-level *mlflow* disable-wandb logging-level wandb* timing-log-* *one-logger* steps_per_print wall_clock_*",
    ),
    ("there is no such profiler", "profile* use-pytorch-profiler flops_profiler.*"),
    (
        "primus-rt chooses its own kernels",
        "*-fusion use-flash-attn* attention-backend transformer-impl use-mcore-models no-persist-layer-norm \
         moe-grouped-gemm use-fla-* fla-* fused-ce-* *turbo* *cuda-graph* ds-fused-adam",
    ),
    (
        "primus-rt arranges its own transfers",
        "overlap-* tp-comm-* ddp-* DDP-impl distributed-backend no-async-tensor-model-parallel-allreduce \
         no-pipeline-parallel *bucket-size *bucket_size *.overlap_comm *.contiguous_gradients *.reduce_scatter \
         *.allgather_partitions zero_optimization.stage3_* moe-token-dispatcher-type moe-shared-expert-overlap \
         moe-enable-deepep moe-flex-dispatcher-* use-nccl-ub",
    ),
    (
        "primus-rt manages its own memory",
        "manual-gc* empty-unused-memory-level empty-cache-interval use-cpu-initialization deepspeed-activation-checkpointing \
         init-model-with-meta-device fsdp-double-buffer create-moe-param-group",
    ),
    (
        "sums are in f32 and over all targets, with no loss scale",
        "*loss-scale* hysteresis fp16.* prescale_gradients accumulate-allreduce-grads-in-fp32 \
         attention-softmax-in-fp32 calculate-per-token-loss *query-key-layer-scaling moe-router-dtype",
    ),
    ("it follows from the batch sizes and the ranks", "gradient_accumulation_steps"),
    (
        "data is read in place, with no index to build",
        "data-cache-path data-impl num-workers *mmap* no-create-attention-mask-in-dataloader \
         num-dataset-builder-threads",
    ),
    (
        "checkpoints have one format, and are written in the background",
        "*ckpt-format ckpt-fully-* dist-ckpt-* async-save",
    ),
    ("a run always saves at its end, and resumes from output.dir", "disable-last-saving auto-continue-train"),
    ("a signal always saves and exits", "exit-signal-handler"),
    (
        "it belongs to the launcher",
        "nproc-per-node nnodes node-rank master-addr master-port rdzv-* local-rank num-gpus num-nodes hostfile",
    ),
];

/// Flags that decide the architecture and have no counterpart, each group with what the models here lack.
const BLOCKING: &[(&str, &str)] = &[
    ("there is no multi-token prediction", "mtp-hybrid-override-pattern"),
    ("there is no such activation", "quick-geglu use-situ* activation-situ* activation-func-clamp-value"),
    ("q and k have an RMS norm with a weight, or none", "qk-l2-norm"),
    ("the residual is taken before the norm", "apply-residual-connection-post-layernorm"),
    ("there is one residual stream", "enable-hyper-connections"),
    ("logits are not capped", "*-logit-softcapping"),
    ("there is no muP", "use-mup"),
    ("there is no encoder", "decoder-num-layers retro-add-retriever"),
    ("layers are not read from there", "heterogeneous-layers-config-* yaml-cfg lfm-layer-types"),
    (
        "a hybrid's layers come from --hybrid-layer-pattern, --hybrid-override-pattern or the two ratios, spelled in full",
        "hybrid-o* hybrid-l* hybrid-a* hybrid-m* hybrid-p*",
    ),
    // The rest are the flags of forks.
    ("there is no ALiBi", "*alibi*"),
    ("a layer's MLP comes after its mixer", "parallel-attention parallel-attn parallel-layernorm *parallel-residual*"),
    ("the embedding has no norm", "embed-layernorm embedding-layernorm layernorm-embedding"),
    ("the head is not normalized", "*normhead*"),
    ("a norm comes before its sublayer", "*post-ln post-norm *sandwich* deepnorm post-*-layernorm"),
    ("only --swiglu and --squared-relu choose the activation", "glu-activation geglu reglu"),
    ("only --normalization chooses the norm", "use-rms-norm use-rmsnorm rms-norm rmsnorm"),
    ("only --num-query-groups shares keys and values", "multi-query-* attention-head-type num-attention-heads-kv"),
    ("only --window-size gives a window", "sliding-window*"),
    ("only --position-embedding-type and --rotary-base set RoPE", "rope-theta use-*-rotary-position-embeddings"),
];

/// The flags that choose an architecture and are carried over. One that is nearly among them was meant to do so too.
const ARCHITECTURE: &str = "num-layers hidden-size ffn-hidden-size num-attention-heads kv-channels swiglu squared-relu \
    normalization apply-layernorm-1p disable-bias-linear add-qkv-bias untie-embeddings-and-output-weights \
    group-query-attention num-query-groups num-key-value-heads qk-layernorm attention-output-gate window-size \
    window-attn-skip-freq position-embedding-type use-rotary-position-embeddings rotary-base rotary-percent \
    use-rope-scaling no-rope-freq multi-latent-attention q-lora-rank kv-lora-rank qk-head-dim qk-pos-emb-head-dim \
    v-head-dim num-experts moe-layer-freq moe-ffn-hidden-size moe-router-topk moe-shared-expert-intermediate-size \
    is-hybrid-model hybrid-layer-pattern hybrid-override-pattern hybrid-attention-ratio hybrid-mlp-ratio \
    experimental-attention-variant linear-attention-type linear-attention-freq mamba-num-heads mamba-head-dim \
    mamba-state-dim mamba-num-groups linear-num-key-heads linear-num-value-heads linear-key-head-dim \
    linear-value-head-dim";
/// The fewest letters of a name that are taken for its abbreviation.
const ABBREVIATION_LETTERS: usize = 4;

/// Flags that may change the result, each group with what happens in their place.
const LOST: &[(&str, &str)] = &[
    ("train.global_batch holds from the first step", "rampup-batch-size step-batch-size-schedule"),
    ("use --stop-after", "exit-interval"),
    ("it counts only with --group-query-attention", "num-query-groups"),
    ("it counts only with --fp8-format", "fp8-recipe"),
    ("it counts only with FP8 and --first-last-layers-bf16", "first-last-layers-bf16 num-layers-at-*"),
    ("FP8 has no such option", "fp8-* no-fp8-*"),
    ("no token is dropped", "*capacity* moe-token-drop*"),
    ("it counts only with a sigmoid router", "moe-router-num-groups moe-router-group-topk"),
    ("experts have no such option, or --num-experts gives none", "moe-* *-moe-* expert-* topk"),
    ("it counts only in a GPT with --experimental-attention-variant, as in Megatron", "linear-attention-freq"),
    ("no layer of this model has that mixer", "mamba-* linear-*"),
    ("it counts only with YaRN, which has its usual scale here", "mscale* *original-max-position-embeddings"),
    ("it counts only with --optimizer muon", "muon-*"),
    ("adapters have no such option", "lora*"),
    ("a teacher runs beside the student here; see [distill]", "logits-* kd-* export-kd-*"),
    ("rows of conversations in data.train take the tokenizer's chat template", "sft*"),
    ("name the tensors in train.freeze", "freeze-*"),
    ("it counts only with --decoupled-lr", "decoupled-min-lr"),
    ("only data.packed resets positions and hides targets, and it also masks attention", "reset-* eod-mask-loss"),
    ("this run has no validation", "eval-* valid-data-path full-validation"),
    ("there is no test set; `primus-rt eval --set data.valid=...` scores one", "test-data-path"),
    ("the flags set the optimizer", "optimizer.* scheduler.*"),
    ("nothing is offloaded", "*offload* cpu-optimizer"),
];

pub(super) fn why_needless(name: &str) -> Option<&'static str> {
    if name.is_empty() { Some("it is not a flag") } else { find(NEEDLESS, name) }
}

pub(super) fn why_blocking(name: &str) -> Option<String> {
    if name.starts_with("no-") || ARCHITECTURE.split(' ').any(|known| known == name) {
        return None;
    }
    let is_near = |known: &&str| {
        (name.len() >= ABBREVIATION_LETTERS && known.starts_with(name)) || strsim::damerau_levenshtein(known, name) == 1
    };
    let near = Vec::from_iter(ARCHITECTURE.split(' ').filter(is_near));
    match &near[..] {
        [] => find(BLOCKING, name).map(String::from),
        _ => Some(format!("that flag is not known here; did you mean --{}?", near.join(" or --"))),
    }
}

pub(super) fn why_lost(name: &str) -> &'static str {
    find(LOST, name).unwrap_or("it has no counterpart, or no effect beside the other flags")
}

fn find(table: &[(&'static str, &str)], name: &str) -> Option<&'static str> {
    let matches = |pattern: &str| match (pattern.starts_with('*'), pattern.ends_with('*'), pattern.trim_matches('*')) {
        (true, true, part) => name.contains(part),
        (true, false, end) => name.ends_with(end),
        (false, true, start) => name.starts_with(start),
        (false, false, whole) => name == whole,
    };
    table.iter().find(|(_, patterns)| patterns.split(' ').any(matches)).map(|&(why, _)| why)
}
