//! `[model]`.

use primus_rt_runtime::Result;
use serde::Serialize;

use super::Type::{Real, Switch, Whole};
use super::flags::whole;
use super::layers::Sublayer;
use super::{Row, Translator};

const SIZES: &[Row] = &[
    ("padded-vocab-size|vocab-size", "model.vocab_size", Whole(None)),
    ("hidden-size", "model.hidden_size", Whole(None)),
    ("num-layers|encoder-num-layers", "model.layers", Whole(None)),
    ("norm-epsilon|layernorm-epsilon", "model.norm_eps", Real(Some(1e-5))),
    ("init-method-std", "model.init_std", Real(Some(0.02))),
];
const ATTENTION: &[Row] = &[
    ("num-attention-heads", "model.attention.heads", Whole(None)),
    ("kv-channels", "model.attention.head_dim", Whole(None)),
    ("attention-output-gate", "model.attention.output_gate", Switch),
];
const MLA: &[Row] = &[
    ("num-attention-heads", "model.mla.heads", Whole(None)),
    ("q-lora-rank", "model.mla.q_rank", Whole(None)),
    ("kv-lora-rank", "model.mla.kv_rank", Whole(Some(32))),
    ("qk-head-dim", "model.mla.plain_dim", Whole(Some(128))),
    ("qk-pos-emb-head-dim", "model.mla.rope_dim", Whole(Some(64))),
    ("v-head-dim", "model.mla.value_dim", Whole(Some(128))),
];
const DEFAULT_ROPE_BASE: f64 = 10_000.0;
const ROPE_BASE: Row =
    ("rotary-base|rotary-position-embeddings-theta", "model.rope_theta", Real(Some(DEFAULT_ROPE_BASE)));
const YARN: &[Row] = &[
    (
        "yarn-original-max-position-embeddings|original-max-position-embeddings",
        "model.rope_scaling.original_length",
        Whole(Some(4096)),
    ),
    ("yarn-beta-slow", "model.rope_scaling.beta_slow", Real(None)),
    ("yarn-beta-fast", "model.rope_scaling.beta_fast", Real(None)),
];

#[derive(Clone, Copy, PartialEq)]
enum Positions {
    Learned,
    Rope,
    Yarn,
    None,
}

impl Translator {
    pub(super) fn model(&mut self) -> Result<()> {
        self.carry(SIZES)?;
        let stack = self.stack()?;
        let is_of_primus = stack.is_some_and(|stack| stack.is_of_primus);
        let is_latent = self.flags.switch("multi-latent-attention")? || is_of_primus;
        let attention = if is_latent { "mla" } else { "attention" };
        let sublayers = match stack {
            Some(stack) => self.stack_sublayers(stack, attention)?,
            None => self.gpt_sublayers(attention)?,
        };
        let has = |sublayer: Sublayer| sublayers.contains(&sublayer);
        let has_bias = self.flags.switch("add-bias-linear")? | !self.flags.switch("disable-bias-linear")?;
        self.config.set("model.scale_output_init", !is_of_primus);
        self.config.set("model.tie_embeddings", !self.flags.switch("untie-embeddings-and-output-weights")?);
        if has("mlp") || has("moe") {
            self.mlp(has_bias)?;
        } else {
            self.config.set("model.mlp", "none");
        }
        let is_rms = self.norm()?;
        let positions = self.positions()?;
        if has("mla") {
            self.mla(has_bias, is_rms, is_of_primus)?;
        }
        if has("attention") {
            self.attention(&sublayers, has_bias, is_rms)?;
            self.rope(&sublayers, positions)?;
        }
        if let Some(stack) = stack.filter(|_| has("mamba2")) {
            self.mamba(stack.expand)?;
        }
        ["gdn", "kda"].into_iter().filter(|&mixer| has(mixer)).try_for_each(|mixer| self.delta_rule(mixer, is_rms))?;
        if has("moe") {
            self.experts(has_bias)?;
        }
        self.arrange(&sublayers, stack.is_some());
        if (has("attention") || has("mla")) && self.flags.count("num-attention-heads")?.is_none() {
            self.flags.note("no --num-attention-heads", "the heads follow from model.hidden_size");
        }
        if self.flags.whole("mtp-num-layers")?.is_some_and(|layers| layers > 0) {
            self.flags.block("mtp-num-layers", "there is no multi-token prediction");
        }
        if self.flags.count("padded-vocab-size")?.is_none() {
            self.flags.leave_or_default("make-vocab-size-divisible-by", "128", "the vocabulary gets no extra rows");
        }
        for name in ["hidden-dropout", "attention-dropout"] {
            if self.flags.real(name)? != Some(0.0) {
                self.flags.leave_or_default(name, "0.1", "there is no dropout");
            }
        }
        Ok(())
    }

    fn mlp(&mut self, has_bias: bool) -> Result<()> {
        let is_gated = self.flags.switch("swiglu")?;
        let wide = self.config.get::<i64>("model.hidden_size").map(|hidden| hidden.saturating_mul(4));
        let default = wide.map(|wide| if is_gated { wide.saturating_mul(2) / 3 / 64 * 64 } else { wide });
        let is_squared = !is_gated && self.flags.switch("squared-relu")?;
        let ungated = if is_squared { "relu2" } else { "gelu" };
        self.config.set("model.mlp", if is_gated { "swiglu" } else { ungated });
        self.config.set("model.mlp_size", self.flags.count("ffn-hidden-size")?.or(default));
        self.config.set("model.mlp_bias", has_bias);
        if is_gated || is_squared || self.flags.switch("openai-gelu")? {
            return Ok(());
        }
        // Megatron's GELU has the tanh form where it is fused with a bias.
        if self.flags.switch("no-bias-gelu-fusion")? || !has_bias {
            self.flags.leave("no-bias-gelu-fusion", "it selects the exact GELU");
            self.flags.note("Megatron's exact GELU", "GELU has the tanh form here");
        }
        Ok(())
    }

    /// Writes `model.norm`, and returns whether it is RMSNorm.
    fn norm(&mut self) -> Result<bool> {
        let kinds = [("LayerNorm", false), ("RMSNorm", true)];
        let is_rms = self.flags.architecture("normalization", &kinds)?.unwrap_or(false);
        let adds_one = is_rms && self.flags.switch("apply-layernorm-1p")?;
        let rms = if adds_one { "rms_plus_one" } else { "rms" };
        self.config.set("model.norm", if is_rms { rms } else { "layer" });
        Ok(is_rms)
    }

    fn positions(&mut self) -> Result<Positions> {
        use Positions::{Learned, Rope, Yarn};
        let kinds = [("learned_absolute", Learned), ("rope", Rope), ("yarn", Yarn), ("none", Positions::None)];
        let named = self.flags.architecture("position-embedding-type", &kinds)?;
        self.flags.switch("add-position-embedding")?;
        let default = if self.flags.switch("no-position-embedding")? { Positions::None } else { Learned };
        let rope = self.flags.switch("use-rotary-position-embeddings")?.then_some(Rope);
        if rope.is_some() && named != rope {
            self.flags.leave("position-embedding-type", "--use-rotary-position-embeddings overrides it");
        }
        let positions = rope.or(named).unwrap_or(default);
        let length = self.flags.count("max-position-embeddings")?;
        if positions == Learned {
            let rows = length.or(self.seq_len()?);
            self.config.set("model.learned_positions", rows);
        } else {
            self.config.set("model.max_length", length);
        }
        Ok(positions)
    }

    fn attention(&mut self, sublayers: &[Sublayer], has_bias: bool, is_rms: bool) -> Result<()> {
        self.carry(ATTENTION)?;
        let Self { flags, config } = self;
        let kv_heads = match flags.switch("group-query-attention")? {
            true => flags.count("num-query-groups")?.or(Some(1)),
            false => flags.count("num-key-value-heads")?,
        };
        config.set("model.attention.kv_heads", kv_heads);
        let has_qkv_bias = flags.switch("add-qkv-bias")?;
        config.set("model.attention.bias", has_qkv_bias || has_bias);
        config.set("model.attention.output_bias", (has_qkv_bias && !has_bias).then_some(false));
        flags.architecture("softmax-type", &[("vanilla", ())])?;
        config.set("model.attention.qk_norm", flags.switch("qk-layernorm")?.then_some("head"));
        if !is_rms {
            flags.block("qk-layernorm", "q and k can get an RMS norm, but no LayerNorm");
        }
        // Megatron counts the tokens before the query, and -1 is all of them.
        let window = flags.one("window-size", "the tokens before a query and 0, such as 4095,0", |text| {
            let (before, after) = text.trim_matches(['(', ')', '[', ']']).split_once(',')?;
            let window = if before == "-1" { None } else { Some(whole(before)?.saturating_add(1)) };
            (whole(after)? == 0).then_some(window)
        })?;
        let Some(window) = window.flatten() else { return Ok(()) };
        match self.by_layer("window-attn-skip-freq", |layer, period| (layer + 1) % period != 0)? {
            Some(has_window) => self.set_by_layer("model.attention.windows", sublayers, &has_window, window),
            None => self.config.set("model.attention.window", window),
        }
        Ok(())
    }

    /// Sets `key` to a list with an entry for each attention layer: `value` where `is_on` says so, and else 0.
    fn set_by_layer<T: Copy + Default + Serialize>(
        &mut self,
        key: &str,
        sublayers: &[Sublayer],
        is_on: &[bool],
        value: T,
    ) {
        // A GPT's layer has two sublayers, and a hybrid stack's one.
        let mixers = sublayers.iter().step_by((sublayers.len() / is_on.len()).max(1));
        let of_attention = mixers.zip(is_on).filter(|(mixer, _)| **mixer == "attention");
        self.config.set(key, Vec::from_iter(of_attention.map(|(_, &is_on)| if is_on { value } else { T::default() })));
    }

    fn rope(&mut self, sublayers: &[Sublayer], positions: Positions) -> Result<()> {
        if let Positions::Learned | Positions::None = positions {
            self.config.set("model.attention.rope_dim", (positions == Positions::None).then_some(0));
            return Ok(());
        }
        if let Some(skips) = self.by_layer("no-rope-freq", |layer, period| (layer + 1) % period == 0)? {
            let base = self.flags.real(ROPE_BASE.0)?.unwrap_or(DEFAULT_ROPE_BASE);
            let rotates = Vec::from_iter(skips.into_iter().map(|skips| !skips));
            self.set_by_layer("model.attention.rope_thetas", sublayers, &rotates, base);
        } else {
            self.carry(&[ROPE_BASE])?;
        }
        self.carry(&[("rotary-interleaved", "model.attention.rope_interleaved", Switch)])?;
        let size = |key| self.config.get::<i64>(key);
        let head_dim = size("model.attention.head_dim")
            .or_else(|| size("model.hidden_size")?.checked_div(size("model.attention.heads")?));
        if let Some(head_dim) = head_dim {
            let share = self.flags.real("rotary-percent")?.filter(|&share| share < 1.0);
            self.config.set("model.attention.rope_dim", share.map(|share| (head_dim as f64 * share) as i64));
        }
        if positions == Positions::Yarn {
            self.yarn()?;
        } else if self.flags.switch("use-rope-scaling")? {
            self.config.set("model.rope_scaling.kind", "llama3");
            self.config.set("model.rope_scaling.original_length", 8192);
            self.carry(&[("rope-scaling-factor", "model.rope_scaling.factor", Real(Some(8.0)))])?;
        } else if let Some(factor) = self.flags.real("rotary-seq-len-interpolation-factor")? {
            self.config.set("model.rope_scaling.kind", "linear");
            self.config.set("model.rope_scaling.factor", factor);
        }
        Ok(())
    }

    fn yarn(&mut self) -> Result<()> {
        let Some(factor) = self.flags.real("rotary-scaling-factor")?.filter(|&x| x != 1.0) else { return Ok(()) };
        self.config.set("model.rope_scaling.kind", "yarn");
        self.config.set("model.rope_scaling.factor", factor);
        self.carry(YARN)
    }

    /// In Primus's stacks the latents always have a norm. They keep the order of RoPE's channels that this project's
    /// recipes of those models have, which new weights cannot tell from Megatron's.
    fn mla(&mut self, has_bias: bool, is_rms: bool, is_of_primus: bool) -> Result<()> {
        self.carry(MLA)?;
        self.carry(&[ROPE_BASE])?;
        self.config.set("model.mla.rope_interleaved", (!is_of_primus).then_some(true));
        if !((self.flags.switch("qk-layernorm")? || is_of_primus) && is_rms) {
            self.flags.note("MLA without both --qk-layernorm and RMSNorm", "its latents always get an RMS norm");
        }
        if has_bias {
            self.flags.note("MLA without --disable-bias-linear", "its projections have no bias");
        }
        let is_yarn = self.flags.architecture("rope-type", &[("rope", false), ("yarn", true)])?;
        if is_yarn.unwrap_or(true) { self.yarn() } else { Ok(()) }
    }
}
