//! Which specs can be built. Within these limits no product of sizes overflows.

use primus_rt_kernels::ops::{MAX_CONV_WIDTH, MAX_EXPERTS, MAX_HEAD_DIM, MAX_NORM_WIDTH, MAX_TOP_K, MAX_VALUE_DIM};
use primus_rt_kernels::padded;

use super::layer::LayerSpec;
use super::mixers::{AttentionSpec, DeltaRuleSpec, Mamba2Spec, MixerSpec, MlaSpec, QkNorm};
use super::model::ModelSpec;
use super::moe::{MoeSpec, RouterKind};
use super::rope::{RopeScaling, RopeSpec};
use crate::error::Fault;

pub(crate) const MAX_LAYERS: usize = 1024;
const MAX_SUBLAYERS: usize = 8;
pub(super) const MAX_HIDDEN_SIZE: usize = MAX_NORM_WIDTH;
pub(super) const MAX_HEADS: usize = 1024;
const MAX_TABLE_ROWS: usize = 1 << 22;
const MAX_MLP_SIZE: usize = 1 << 18;
/// The limit on the experts of all layers together: each has tensors of its own, which every rank lists.
const MAX_EXPERTS_IN_ALL: usize = 1 << 16;
const MAX_LENGTH: usize = 1 << 30;

impl ModelSpec {
    /// The largest coefficient of the balancing loss.
    pub const MAX_AUX_LOSS: f64 = 100.0;

    /// Everything that is wrong with this spec, under the keys of `run.toml`.
    pub(crate) fn faults(&self) -> Vec<Fault> {
        let mut faults = Vec::new();
        let model = &mut Table { prefix: "model.", faults: &mut faults };
        model.size("vocab_size", self.vocab_size, MAX_TABLE_ROWS);
        model.size("hidden_size", self.hidden_size, MAX_HIDDEN_SIZE);
        model.optional_size("learned_positions", self.learned_positions, MAX_TABLE_ROWS);
        model.optional_size("max_length", self.context_length, MAX_LENGTH);
        model.fraction("norm_eps", self.norm_eps);
        model.fraction("init_std", self.init_std);
        self.embedding_scale.inspect(|&scale| model.factor("embedding_scale", scale));
        self.logit_scale.inspect(|&scale| model.factor("logit_scale", scale));
        if let Some(token) = self.pad_token.filter(|&token| token >= self.vocab_size) {
            model.add("pad_token", token, format!("use an id below the vocabulary's size, {}", self.vocab_size));
        }
        model.size("layers", self.layers(), MAX_LAYERS);
        self.layers.iter().for_each(|layer| model.layer(layer, self.custom.len()));
        for mixer in self.mixers() {
            match mixer {
                MixerSpec::Gdn(mixer) => model.within("model.gdn.").delta_rule(mixer, false),
                MixerSpec::Kda(mixer) => model.within("model.kda.").delta_rule(mixer, true),
                MixerSpec::Mamba2(mixer) => model.within("model.mamba2.").mamba2(mixer),
                MixerSpec::Attention(mixer) => model.within("model.attention.").attention(mixer),
                MixerSpec::Mla(mixer) => model.within("model.mla.").mla(mixer),
                MixerSpec::Conv(mixer) => _ = model.within("model.conv.").size("size", mixer.size, MAX_CONV_WIDTH),
                MixerSpec::Custom { .. } => {}
            }
        }
        self.dense_mlps().for_each(|mlp| _ = model.size("mlp_size", mlp.size, MAX_MLP_SIZE));
        let within = &mut model.within("model.moe.");
        self.moes().for_each(|moe| within.moe(moe));
        let counts = || self.moes().map(|moe| moe.experts).filter(|&experts| experts <= MAX_EXPERTS);
        if let Some(most) = counts().max().filter(|_| counts().sum::<usize>() > MAX_EXPERTS_IN_ALL) {
            within.add("experts", most, format!("keep the experts of all layers together within {MAX_EXPERTS_IN_ALL}"));
        }
        if !(0.0..=Self::MAX_AUX_LOSS).contains(&self.aux_loss) {
            let problem = format!("the model's own coefficient must be from 0 to {}", Self::MAX_AUX_LOSS);
            model.within("moe.").add("aux_loss", self.aux_loss, problem);
        }
        if !(0.0..=1.0).contains(&self.bias_update) {
            model.within("moe.").add("bias_update", self.bias_update, "the model's own rate must be from 0 to 1");
        }
        faults
    }
}

/// Checks the keys of one table. Each check returns whether it passed, so that checks which depend on it can be
/// skipped.
struct Table<'a> {
    prefix: &'static str,
    faults: &'a mut Vec<Fault>,
}

impl Table<'_> {
    /// Checks one layer of a model that lists this number of `custom` sublayers.
    fn layer(&mut self, layer: &LayerSpec, custom: usize) {
        self.size("sublayers", layer.sublayers.len(), MAX_SUBLAYERS);
        for sublayer in &layer.sublayers {
            self.factor("residual_scale", sublayer.residual_scale);
            if let Some(index) = sublayer.op.custom().filter(|&index| index >= custom) {
                self.add("custom", index, "a layer names a custom sublayer that the model does not list");
            }
        }
    }

    fn delta_rule(&mut self, mixer: &DeltaRuleSpec, may_be_bounded: bool) {
        self.heads(("key_heads", mixer.key_heads), ("value_heads", mixer.value_heads));
        if self.size("key_dim", mixer.key_dim, MAX_HEAD_DIM) || mixer.value_dim != mixer.key_dim {
            self.size("value_dim", mixer.value_dim, MAX_VALUE_DIM);
        }
        self.optional_size("conv_size", mixer.conv_size, MAX_CONV_WIDTH);
        mixer.norm_eps.map(|eps| self.fraction("norm_eps", eps));
        match mixer.lower_bound {
            Some(bound) if !may_be_bounded => self.add("lower_bound", bound, "only KDA has this option; remove it"),
            Some(bound) if !(-1e4..0.0).contains(&bound) => {
                self.add("lower_bound", format!("{bound:?}"), "use a negative number down to -10000, such as -5");
            }
            _ => {}
        }
    }

    fn mamba2(&mut self, mixer: &Mamba2Spec) {
        if self.heads(("groups", mixer.groups), ("heads", mixer.heads))
            & self.size("head_dim", mixer.head_dim, MAX_HEAD_DIM)
        {
            self.norm_span("groups", mixer.groups, mixer.heads / mixer.norm_groups() * padded(mixer.head_dim));
        }
        self.size("state_size", mixer.state_size, MAX_HEAD_DIM);
        self.size("conv_size", mixer.conv_size, MAX_CONV_WIDTH);
        let limits = [mixer.min_time_step, mixer.max_time_step.unwrap_or(f64::INFINITY)];
        if !(0.0..=limits[1]).contains(&limits[0]) {
            self.add("time_step_limit", format!("{limits:?}"), "use a range of numbers that are not negative");
        }
    }

    fn attention(&mut self, mixer: &AttentionSpec) {
        let heads_fit = if mixer.kv_heads == mixer.heads {
            self.size("heads", mixer.heads, MAX_HEADS)
        } else {
            self.heads(("kv_heads", mixer.kv_heads), ("heads", mixer.heads))
        };
        self.optional_size("window", mixer.window, MAX_LENGTH);
        mixer.scale.inspect(|&scale| self.factor("scale", scale));
        if self.size("head_dim", mixer.head_dim, MAX_HEAD_DIM) {
            if let Some(rope) = &mixer.rope {
                self.size("rope_dim", rope.dim, mixer.head_dim - mixer.head_dim % 2);
                self.within("model.").rope(rope);
            }
            if heads_fit && mixer.qk_norm == QkNorm::All {
                self.norm_span("heads", mixer.heads, mixer.heads * padded(mixer.head_dim));
            }
        }
    }

    fn mla(&mut self, mixer: &MlaSpec) {
        self.size("heads", mixer.heads, MAX_HEADS);
        self.optional_size("q_rank", mixer.q_rank, MAX_NORM_WIDTH);
        mixer.norm_eps.map(|eps| self.fraction("norm_eps", eps));
        if !(0.0..=100.0).contains(&mixer.yarn_strength) {
            self.add("yarn_strength", format!("{:?}", mixer.yarn_strength), "use a number from 0 to 100");
        }
        self.size("kv_rank", mixer.kv_rank, MAX_NORM_WIDTH);
        self.size("value_dim", mixer.value_dim, MAX_HEAD_DIM);
        if self.size("plain_dim", mixer.plain_dim, MAX_HEAD_DIM - padded(1)) {
            self.size("rope_dim", mixer.rope.dim, MAX_HEAD_DIM - padded(mixer.plain_dim));
        }
        if !mixer.rope.dim.is_multiple_of(2) {
            self.add("rope_dim", mixer.rope.dim, "use an even number");
        }
        self.within("model.").rope(&mixer.rope);
    }

    fn moe(&mut self, moe: &MoeSpec) {
        self.size("size", moe.size, MAX_MLP_SIZE);
        self.optional_size("shared_size", moe.shared.map(|shared| shared.size), MAX_MLP_SIZE);
        self.optional_size("latent_size", moe.latent, MAX_HIDDEN_SIZE);
        self.factor("scale", moe.scale);
        if !(self.size("experts", moe.experts, MAX_EXPERTS) && self.size("groups", moe.groups, moe.experts)) {
            return;
        }
        if moe.groups > 1 && moe.router != RouterKind::Sigmoid {
            self.add("groups", moe.groups, "only the sigmoid router has groups; use that router, or remove the key");
        } else if !moe.experts.is_multiple_of(moe.groups) {
            self.add("groups", moe.groups, format!("use a divisor of the {} experts", moe.experts));
        } else if self.size("top_groups", moe.top_groups, moe.groups) {
            self.size("top_k", moe.top_k, MAX_TOP_K.min(moe.experts / moe.groups * moe.top_groups));
        }
    }

    fn rope(&mut self, rope: &RopeSpec) {
        if !(rope.theta > 1.0 && rope.theta.is_finite()) {
            self.add("rope_theta", format!("{:?}", rope.theta), "use a number above 1, such as 10000");
        }
        let (factor, length, [low, high]) = match rope.scaling {
            RopeScaling::None => return,
            RopeScaling::Linear { factor } | RopeScaling::Dynamic { factor } => (factor, 1, [1.0, 2.0]),
            RopeScaling::Llama3 { factor, original_length, low_freq_factor, high_freq_factor } => {
                (factor, original_length, [low_freq_factor, high_freq_factor])
            }
            RopeScaling::Yarn { factor, original_length, beta_slow, beta_fast, .. } => {
                (factor, original_length, [beta_slow, beta_fast])
            }
        };
        let numbers = [factor, low, high, rope.magnification()];
        if !(numbers.iter().all(|number| (1e-6..=1e6).contains(number)) && low < high && length > 0) {
            let problem = "its numbers must be from 1e-6 to 1e6, with the low or slow bound below the high or fast one";
            self.add("rope_scaling", serde_json::json!(rope.scaling), problem);
        }
    }

    fn within(&mut self, prefix: &'static str) -> Table<'_> {
        Table { prefix, faults: self.faults }
    }

    /// Adds a fault once, although layers repeat.
    fn add(&mut self, key: &str, value: impl ToString, problem: impl ToString) {
        let fault = Fault::new(format!("{}{key}", self.prefix), value.to_string(), problem.to_string());
        if !self.faults.contains(&fault) {
            self.faults.push(fault);
        }
    }

    fn size(&mut self, key: &str, value: usize, most: usize) -> bool {
        let fits = (1..=most).contains(&value);
        if !fits {
            self.add(key, value, format!("use a number from 1 to {most}"));
        }
        fits
    }

    fn optional_size(&mut self, key: &str, value: Option<usize>, most: usize) {
        value.map(|value| self.size(key, value, most));
    }

    /// Checks two head counts, of which `many` must be a multiple of `few`.
    fn heads(&mut self, (few_key, few): (&str, usize), (many_key, many): (&str, usize)) -> bool {
        let in_range = self.size(few_key, few, MAX_HEADS) & (many == few || self.size(many_key, many, MAX_HEADS));
        if in_range && !many.is_multiple_of(few) {
            self.add(many_key, many, format!("use a multiple of the {few} {}", few_key.replace('_', " ")));
            return false;
        }
        in_range
    }

    fn norm_span(&mut self, key: &str, value: usize, channels: usize) {
        if channels > MAX_NORM_WIDTH {
            self.add(key, value, format!("one norm would span {channels} channels; keep that within {MAX_NORM_WIDTH}"));
        }
    }

    fn factor(&mut self, key: &str, value: f64) {
        if !(1e-6..=1e6).contains(&value) {
            self.add(key, format!("{value:?}"), "use a number from 1e-6 to 1e6");
        }
    }

    /// Checks a fraction. Kernels take such values in f32, so it must not underflow there.
    fn fraction(&mut self, key: &str, value: f64) -> bool {
        let fits = (1e-30..=1.0).contains(&value);
        if !fits {
            self.add(key, format!("{value:?}"), "use a number from 1e-30 to 1");
        }
        fits
    }
}
