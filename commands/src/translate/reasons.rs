//! The reasons given for flags that the translation does not read. A `*` at an end of a name stands for any text.

/// Flags that do not change the result, each group with the reason that it is not needed.
const NEEDLESS: &[(&str, &str)] = &[
    ("the event files are in output.dir/tensorboard", "tensorboard* *-to-tensorboard"),
    (
        "every step is logged, in metrics.jsonl",
        "log-* logging-level wandb* timing-log-* *one-logger* steps_per_print wall_clock_*",
    ),
    ("there is no such profiler", "profile* use-pytorch-profiler flops_profiler.*"),
    (
        "primus-rt chooses its own kernels",
        "*-fusion use-flash-attn* attention-backend transformer-impl use-mcore-models no-persist-layer-norm \
         moe-grouped-gemm *cuda-graph* ds-fused-adam",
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
        "manual-gc* empty-unused-memory-level use-cpu-initialization deepspeed-activation-checkpointing \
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
    ("a signal always saves and exits", "exit-signal-handler"),
    (
        "it belongs to the launcher",
        "nproc-per-node nnodes node-rank master-addr master-port rdzv-* local-rank num-gpus num-nodes hostfile",
    ),
];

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
    ("every block here has attention; see model.pattern", "hybrid-*pattern mamba-* linear-* spec"),
    ("the MLP here is GELU or SwiGLU", "squared-relu quick-geglu"),
    ("all tensors have one rate", "decoupled-*"),
    ("only data.packed resets positions and hides targets, and it also masks attention", "reset-* eod-mask-loss"),
    ("this run has no validation", "eval-* valid-data-path full-validation"),
    ("there is no test set; `primus-rt eval --set data.valid=...` scores one", "test-data-path"),
    ("the optimizer is AdamW, set by the flags", "optimizer.* scheduler.*"),
    ("nothing is offloaded", "*offload* cpu-optimizer"),
];

pub(super) fn why_needless(name: &str) -> Option<&'static str> {
    if name.is_empty() { Some("it is not a flag") } else { find(NEEDLESS, name) }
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
