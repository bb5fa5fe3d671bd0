//! `[model.moe]` and `[moe]`.

use primus_rt_runtime::Result;

use super::Type::{Real, Switch, Whole};
use super::flags::whole;
use super::{Row, Translator};

const OPTIONS: &[Row] = &[
    ("moe-router-topk-scaling-factor", "model.moe.scale", Real(None)),
    ("moe-shared-expert-intermediate-size", "model.moe.shared_size", Whole(None)),
    ("moe-shared-expert-gate", "model.moe.shared_gate", Switch),
    ("moe-latent-size", "model.moe.latent_size", Whole(None)),
];
/// Any of these flags marks a command line as Megatron-DeepSpeed's, whose experts have other defaults than
/// Megatron-LM's.
const OF_DEEPSPEED: &str = "deepspeed|deepspeed-config|topk|expert-interval|moe-loss-coeff|moe-expert-parallel-size";
const PER_SEQUENCE: &str = "the balancing loss is that of each sequence";

impl Translator {
    pub(super) fn has_experts(&mut self) -> Result<bool> {
        Ok(self.expert_count()?.is_some())
    }

    fn expert_count(&mut self) -> Result<Option<i64>> {
        // Megatron-DeepSpeed takes a count for each layer, and 1 for a dense one.
        let counts = self.flags.list("num-experts", "whole numbers", |counts| {
            counts.iter().map(|count| whole(count)).collect::<Option<Vec<_>>>()
        })?;
        let counts = counts.unwrap_or_default();
        let Some(&most @ 2..) = counts.iter().max() else { return Ok(None) };
        if counts.iter().any(|&count| count != most) {
            self.flags.block("num-experts", "every layer with experts has the same number of them");
        }
        Ok(Some(most))
    }

    pub(super) fn experts(&mut self, has_bias: bool) -> Result<()> {
        if has_bias {
            self.flags.note("experts without --disable-bias-linear", "experts have no biases");
        }
        let count = self.expert_count()?;
        self.config.set("model.moe.experts", count);
        let size = self.flags.count("moe-ffn-hidden-size")?.or(self.config.get("model.mlp_size"));
        self.config.set("model.moe.size", size);
        self.carry(OPTIONS)?;
        // Megatron balances the experts only as its flags ask, while a config does so unless it says otherwise.
        self.config.set("moe.aux_loss", 0.0);
        self.config.set("moe.bias_update", 0.0);
        if self.flags.has(OF_DEEPSPEED) {
            self.router(1)?;
            return self.deepspeeds_experts();
        }
        self.router(2)?;
        self.balancing()
    }

    fn deepspeeds_experts(&mut self) -> Result<()> {
        self.carry(&[
            ("expert-interval", "model.moe.every", Whole(Some(2))),
            ("moe-loss-coeff", "moe.aux_loss", Real(Some(0.1))),
        ])?;
        if self.config.get::<f64>("moe.aux_loss") != Some(0.0) {
            self.flags.note("DeepSpeed's balancing over a micro-batch", PER_SEQUENCE);
        }
        if !self.flags.switch("disable-moe-token-dropping")? {
            self.flags.note("no --disable-moe-token-dropping", "no token is dropped");
        }
        Ok(())
    }

    fn router(&mut self, default_top_k: i64) -> Result<()> {
        let Self { flags, config } = self;
        let top_k = flags.count("moe-router-topk|topk")?.unwrap_or(default_top_k);
        let kinds = [("softmax", false), ("sigmoid", true)];
        let is_sigmoid = flags.architecture("moe-router-score-function", &kinds)? == Some(true);
        config.set("model.moe.top_k", top_k);
        config.set("model.moe.router", if is_sigmoid { "sigmoid" } else { "softmax" });
        // A softmax over the chosen alone is one over all, normalized. A lone expert keeps its score.
        let is_over_all = flags.switch("moe-router-pre-softmax")? && !is_sigmoid;
        config.set("model.moe.normalize", top_k > 1 && !is_over_all);
        if is_sigmoid && let Some(top_groups) = flags.count("moe-router-group-topk")? {
            config.set("model.moe.groups", flags.count("moe-router-num-groups")?);
            config.set("model.moe.top_groups", top_groups);
            if top_k / top_groups != 2 {
                flags.leave("moe-router-group-topk", "a group is always scored by its two best experts");
            }
        }
        Ok(())
    }

    fn balancing(&mut self) -> Result<()> {
        const KIND: &str = "moe-router-load-balancing-type";
        let kinds = self.flags.list(KIND, "a kind, such as seq_aux_loss", |kinds| Some(kinds.join(" ")))?;
        if kinds.as_deref() != Some("none") {
            self.carry(&[("moe-aux-loss-coeff", "moe.aux_loss", Real(Some(0.0)))])?;
            let has_loss = self.config.get::<f64>("moe.aux_loss").is_some_and(|coefficient| coefficient > 0.0);
            if kinds.as_deref().map_or(has_loss, |kinds| kinds != "seq_aux_loss") {
                self.flags.leave_or_default(KIND, "aux_loss", PER_SEQUENCE);
            }
        }
        if self.flags.switch("moe-router-enable-expert-bias")? {
            self.carry(&[("moe-router-bias-update-rate", "moe.bias_update", Real(Some(1e-3)))])?;
        }
        Ok(())
    }
}
