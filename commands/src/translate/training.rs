//! `[train]` and `[optimizer]`.

use primus_rt_runtime::Result;

use super::Type::{Minutes, Real, Whole};
use super::{Row, Translator};

const TRAIN: &[Row] = &[
    ("micro-batch-size|train_micro_batch_size_per_gpu", "train.micro_batch", Whole(None)),
    ("seed", "train.seed", Whole(Some(1234))),
    ("z-loss-coeff|z-loss-weight|z-loss|output-z-loss-coeff", "train.z_loss", Real(None)),
    ("exit-duration-in-mins", "train.time_limit_s", Minutes),
];
const OPTIMIZER: &[Row] = &[
    ("lr", "optimizer.lr", Real(None)),
    ("min-lr", "optimizer.min_lr", Real(Some(0.0))),
    ("adam-eps", "optimizer.eps", Real(Some(1e-8))),
    ("weight-decay", "optimizer.weight_decay", Real(Some(0.01))),
    // Under DeepSpeed it is the engine that clips.
    ("gradient_clipping|clip-grad", "optimizer.clip", Real(Some(1.0))),
];
const ENDS_IN_BF16: &[Row] = &[
    ("num-layers-at-start-in-bf16", "train.bf16_first_layers", Whole(Some(1))),
    ("num-layers-at-end-in-bf16", "train.bf16_last_layers", Whole(Some(1))),
];
const BOOLEAN: &[(&str, bool)] = &[("true", true), ("false", false)];

/// The size of a step, for converting Megatron's counts of samples and tokens to steps.
#[derive(Clone, Copy)]
struct StepSize {
    samples: Option<f64>,
    tokens: Option<f64>,
}

impl Translator {
    pub(super) fn training(&mut self) -> Result<()> {
        let samples = self.global_batch()?.map(|batch| batch as f64);
        let step =
            StepSize { samples, tokens: samples.zip(self.seq_len()?).map(|(batch, length)| batch * length as f64) };
        let planned = self.steps("train", step)?.map(f64::floor);
        // Megatron-DeepSpeed stops at whichever limit comes first.
        let by_tokens = self.in_steps("train-tokens", step.tokens)?.map(f64::ceil);
        self.config.set("train.steps", planned.into_iter().chain(by_tokens).map(|steps| steps as i64).min());
        self.carry(TRAIN)?;
        self.precision()?;
        self.recompute()?;
        self.optimizer()?;
        self.schedule(planned.or(by_tokens), step)
    }

    fn global_batch(&mut self) -> Result<Option<i64>> {
        let mut batch = self.flags.count("global-batch-size|train_batch_size")?;
        if batch.is_none() {
            batch = self.flags.count(TRAIN[0].0)?;
            let why = "Megatron takes a micro-batch for each data-parallel rank, and the config assumes one such rank";
            self.flags.note("no --global-batch-size", why);
        }
        self.config.set("train.global_batch", batch);
        Ok(batch)
    }

    /// The steps in `--{stem}-iters` or, if that is absent or 0, in `--{stem}-samples`.
    fn steps(&mut self, stem: &str, step: StepSize) -> Result<Option<f64>> {
        match self.in_steps(&format!("{stem}-iters"), Some(1.0))? {
            Some(steps) if steps > 0.0 => Ok(Some(steps)),
            zero => Ok(self.in_steps(&format!("{stem}-samples"), step.samples)?.or(zero)),
        }
    }

    fn in_steps(&mut self, name: &str, per_step: Option<f64>) -> Result<Option<f64>> {
        let Some(per_step) = per_step else { return Ok(None) };
        Ok(self.flags.whole(name)?.map(|amount| amount as f64 / per_step))
    }

    fn optimizer(&mut self) -> Result<()> {
        self.carry(OPTIMIZER)?;
        let Self { flags, config } = self;
        let betas = [flags.real("adam-beta1")?.unwrap_or(0.9), flags.real("adam-beta2")?.unwrap_or(0.999)];
        config.set("optimizer.betas", betas);
        let kinds = [("adam", false), ("muon", true), ("dist_muon", true)];
        let is_muon = flags.choice("optimizer", &kinds, "the config has AdamW")? == Some(true);
        if flags.real("lr")?.is_none() {
            flags.note("no --lr", "optimizer.lr keeps its default");
        }
        if flags.switch("deepspeed")? && flags.real("gradient_clipping")?.is_none() {
            flags.note("no gradient_clipping in DeepSpeed's config", "optimizer.clip is Megatron's, not DeepSpeed's");
        }
        if is_muon { self.muon() } else { Ok(()) }
    }

    fn muon(&mut self) -> Result<()> {
        self.config.set("optimizer.name", "muon");
        self.carry(&[("muon-momentum", "optimizer.momentum", Real(Some(0.9)))])?;
        let flags = &mut self.flags;
        if !flags.switch("muon-nesterov|muon-use-nesterov")? {
            flags.note("no --muon-nesterov", "Muon has Nesterov momentum");
        }
        let scale = "an update is scaled as by --muon-scale-mode spectral with --muon-extra-scale-factor 0.2";
        flags.choice("muon-scale-mode", &[("spectral", ())], scale)?;
        if flags.real("muon-extra-scale-factor")? != Some(0.2) {
            flags.leave_or_default("muon-extra-scale-factor", "1", scale);
        }
        flags.choice("muon-num-ns-steps", &[("5", ())], "Muon takes five Newton-Schulz steps")?;
        flags.choice(
            "muon-coefficient-type",
            &[("simple", ())],
            "every Newton-Schulz step has the same coefficients",
        )?;
        flags.choice("muon-scalar-optimizer", &[("adam", ())], "the other tensors are on AdamW")?;
        let whole = "each matrix is orthogonalized whole, with q, k and v apart";
        flags.choice("muon-tp-mode", &[("duplicated", ()), ("distributed", ())], whole)?;
        flags.switch("muon-split-qkv")?;
        flags.switch("muon-no-split-qkv|no-muon-split-qkv")?;
        flags.leave("muon-no-split-qkv|no-muon-split-qkv", whole);
        Ok(())
    }

    fn schedule(&mut self, planned: Option<f64>, step: StepSize) -> Result<()> {
        let styles = ["constant", "linear", "cosine", "wsd"].map(|style| (style, style));
        let style = self.flags.choice("lr-decay-style", &styles, "the config falls linearly")?.unwrap_or("linear");
        self.config.set("optimizer.schedule", style);
        let decay = self.steps("lr-decay", step)?.or(planned);
        let warmup = match self.flags.real("lr-warmup-fraction")? {
            Some(fraction) => decay.map(|decay| fraction * decay),
            None => self.steps("lr-warmup", step)?,
        };
        let rounded = |steps: Option<f64>| steps.map(|steps| steps.round() as i64);
        for (stem, key, steps) in [("lr-warmup", "warmup_steps", warmup), ("lr-decay", "decay_steps", decay)] {
            let by_tokens = self.in_steps(&format!("{stem}-tokens"), step.tokens)?;
            if by_tokens.is_some() {
                let others = format!("{stem}-iters|{stem}-samples|{stem}-fraction");
                self.flags.leave(&others, &format!("--{stem}-tokens overrides it"));
            }
            self.config.set(&format!("optimizer.{key}"), rounded(by_tokens.or(steps)));
        }
        if style == "wsd" {
            let cooldown = self.steps("lr-wsd-decay", step)?;
            self.config.set("optimizer.cooldown_steps", rounded(cooldown));
            if self.flags.text("lr-wsd-decay-style")?.as_deref() != Some("linear") {
                self.flags.leave_or_default("lr-wsd-decay-style", "exponential", "the cool-down is linear");
            }
        }
        Ok(())
    }

    fn precision(&mut self) -> Result<()> {
        let Self { flags, config } = self;
        let mut is_16_bit = false;
        for (flag, key) in [("bf16", "bf16.enabled|bfloat16.enabled"), ("fp16", "fp16.enabled")] {
            let is_enabled = flags.choice(key, BOOLEAN, "it is neither true nor false")? == Some(true);
            is_16_bit |= flags.switch(flag)? || is_enabled;
            if flag == "fp16" {
                flags.leave(if is_enabled { "fp16|fp16.enabled" } else { flag }, "bf16 takes its place");
            }
        }
        let mut format = flags.text("fp8-format")?;
        for (name, its_format) in [("fp8-hybrid", "hybrid"), ("fp8-e4m3", "e4m3")] {
            format = flags.switch(name)?.then(|| its_format.into()).or(format);
        }
        if let Some(format) = format {
            self.fp8(&format)?;
        } else if is_16_bit {
            config.set("train.precision", "bf16");
        } else {
            flags.note("f32 (Megatron's default)", "it runs only on the CPU, and a GPU takes bf16");
        }
        Ok(())
    }

    fn fp8(&mut self, format: &str) -> Result<()> {
        let Self { flags, config } = self;
        let recipes = [("delayed", ("fp8", "hybrid")), ("mxfp8", ("mxfp8", "e4m3"))];
        let recipe = flags.choice("fp8-recipe", &recipes, "the config has \"fp8\", which is delayed scaling")?;
        let (precision, its_format) = recipe.unwrap_or(recipes[0].1);
        config.set("train.precision", precision);
        if !format.eq_ignore_ascii_case(its_format) {
            flags.leave("fp8-format|fp8-hybrid|fp8-e4m3", &format!("the format of {precision} is {its_format}"));
        }
        if precision == "fp8" {
            flags.leave_or_default("fp8-amax-history-len", "1", "a scale follows several steps, and has a margin");
        }
        config.set("train.bf16_head", !flags.switch("fp8-output-proj")?);
        if flags.switch("first-last-layers-bf16")? { self.carry(ENDS_IN_BF16) } else { Ok(()) }
    }

    fn recompute(&mut self) -> Result<()> {
        let Self { flags, config } = self;
        let kinds = ["selective", "full"].map(|kind| (kind, kind));
        let named = flags.choice("recompute-granularity", &kinds, "train.recompute has no such setting")?;
        let selective = flags.switch("recompute-activations")?.then_some("selective");
        let recompute = flags.switch("checkpoint-activations")?.then_some("full").or(selective).or(named);
        config.set("train.recompute", recompute);
        for (name, asked) in [("recompute-granularity", named), ("recompute-activations", selective)] {
            if asked != recompute {
                flags.leave(name, "another flag for recomputing overrides it");
            }
        }
        if recompute == Some("full") {
            let why = "every block is recomputed, each on its own";
            flags.choice("recompute-method", &[("uniform", ())], why)?;
            flags.choice("recompute-num-layers|checkpoint-num-layers", &[("1", ())], why)?;
        }
        Ok(())
    }
}
