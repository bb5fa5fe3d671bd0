//! The keys of `[model]` that describe an architecture. The model crate checks ranges, so only types are checked here.

use std::path::Path;

use primus_rt_model::{AttentionSizes, ConvSizes, DeltaRuleSizes, Mamba2Sizes, MlaSizes, MoeSizes, Overrides, Sizes};
use toml::Value;

use super::custom;
use super::document::{Document, lookup};
use super::reader::{Kind, Reader, flag, word};
use crate::{Error, Registry, Result};

const ROPE_SCALING: &str = "a table such as { kind = \"yarn\", factor = 4, original_length = 2048 }, \
                            whose kind is \"none\", \"linear\", \"dynamic\", \"llama3\" or \"yarn\"";

pub(super) fn size() -> Kind<usize> {
    Kind::any("a whole number above 0")
}

fn size_or_none() -> Kind<usize> {
    Kind::any("a whole number, or 0 for none")
}

fn real() -> Kind<f64> {
    Kind::any("a number")
}

pub(super) fn read(reader: &mut Reader) -> Sizes {
    let pattern = custom::pattern(reader);
    let fitting_layers = pattern.as_ref().map_or(1, Vec::len).max(1);
    let hidden_size = reader.take("model.hidden_size", size()).unwrap_or(1024);
    let mut sizes = Sizes::new(hidden_size, reader.take("model.layers", size()).unwrap_or(fitting_layers));
    sizes.pattern = pattern;
    sizes.vocab_size = reader.take("model.vocab_size", size());
    sizes.mlp = custom::mlp(reader);
    sizes.mlp_size = reader.take("model.mlp_size", size());
    sizes.mlp_bias = reader.take("model.mlp_bias", flag());
    sizes.tie_embeddings = reader.take("model.tie_embeddings", flag());
    sizes.learned_positions = reader.take("model.learned_positions", size());
    sizes.norm = reader.take("model.norm", word("\"rms\", \"rms_plus_one\" or \"layer\""));
    sizes.norm_position = reader.take("model.norm_position", word("\"before\", \"after\" or \"both\""));
    sizes.embedding_scale = reader.take("model.embedding_scale", real());
    sizes.residual_scale = reader.take("model.residual_scale", real());
    sizes.logit_scale = reader.take("model.logit_scale", real());
    sizes.norm_eps = reader.take("model.norm_eps", real());
    sizes.init_std = reader.take("model.init_std", real());
    sizes.scale_output_init = reader.take("model.scale_output_init", flag());
    sizes.gdn = delta_rule(reader, "model.gdn");
    sizes.kda = delta_rule(reader, "model.kda");
    sizes.mamba2 = mamba2(reader);
    sizes.attention = attention(reader);
    sizes.mla = mla(reader);
    sizes.conv = conv(reader);
    sizes.moe = moe(reader);
    sizes.custom = custom::sublayers(reader, &sizes);
    sizes
}

/// The tables of the mixers that `convert` makes, from the `KEY=VALUE` of each `--set`. A key may lack its `model.`.
pub fn mixer_sizes(assignments: &[String]) -> Result<Sizes> {
    let mut document = Document::parse("", Path::new(""))?;
    for assignment in assignments.iter().map(|assignment| assignment.trim_start()) {
        let table = if assignment.starts_with("model.") { "" } else { "model." };
        document.set(&format!("{table}{assignment}")).map_err(Error::refused)?;
    }
    let reader = &mut Reader::new(document, Registry::default());
    let mut sizes = Sizes::default();
    sizes.gdn = delta_rule(reader, "model.gdn");
    sizes.kda = delta_rule(reader, "model.kda");
    sizes.mamba2 = mamba2(reader);
    sizes.mla = mla(reader);
    match &reader.all_faults()[..] {
        [] => Ok(sizes),
        faults => Err(Error::refused(format!("--set takes the keys of the new mixers:\n  {}", faults.join("\n  ")))),
    }
}

pub(super) fn overrides(reader: &mut Reader) -> Overrides {
    let mut overrides = Overrides::default();
    overrides.rope_theta = reader.optional("model.rope_theta", real());
    overrides.rope_scaling = reader.optional("model.rope_scaling", Kind::any(ROPE_SCALING));
    // One config may serve several patterns, of which only some have RoPE.
    let pattern = lookup(&reader.document.table, "model.pattern").and_then(Value::as_array);
    let is_rotary = |name: &str| ["attention", "mla"].contains(&name.to_lowercase().as_str());
    if pattern.is_some_and(|pattern| !pattern.iter().filter_map(Value::as_str).any(is_rotary)) {
        overrides = Overrides::default();
    }
    overrides.max_length = reader.optional("model.max_length", size());
    overrides
}

fn delta_rule(reader: &mut Reader, table: &str) -> Option<DeltaRuleSizes> {
    let key = |name| format!("{table}.{name}");
    let mut sizes = DeltaRuleSizes::default();
    sizes.key_heads = reader.take(&key("key_heads"), size());
    sizes.value_heads = reader.take(&key("value_heads"), size());
    sizes.key_dim = reader.take(&key("key_dim"), size());
    sizes.value_dim = reader.take(&key("value_dim"), size());
    sizes.conv_size = reader.take(&key("conv_size"), size_or_none());
    sizes.negative_eigenvalues = reader.take(&key("negative_eigenvalues"), flag());
    sizes.output_gate = reader.take(&key("output_gate"), word("\"silu\", \"sigmoid\" or \"none\""));
    sizes.lower_bound = reader.take(&key("lower_bound"), real());
    sizes.gate_bias = reader.take(&key("gate_bias"), flag());
    reader.has(table).then_some(sizes)
}

fn mamba2(reader: &mut Reader) -> Option<Mamba2Sizes> {
    let mut sizes = Mamba2Sizes::default();
    sizes.heads = reader.take("model.mamba2.heads", size());
    sizes.head_dim = reader.take("model.mamba2.head_dim", size());
    sizes.state_size = reader.take("model.mamba2.state_size", size());
    sizes.groups = reader.take("model.mamba2.groups", size());
    sizes.conv_size = reader.take("model.mamba2.conv_size", size());
    reader.has("model.mamba2").then_some(sizes)
}

fn attention(reader: &mut Reader) -> Option<AttentionSizes> {
    let mut sizes = AttentionSizes::default();
    sizes.heads = reader.take("model.attention.heads", size());
    sizes.kv_heads = reader.take("model.attention.kv_heads", size());
    sizes.head_dim = reader.take("model.attention.head_dim", size());
    sizes.window = reader.take("model.attention.window", size());
    sizes.windows = reader.take("model.attention.windows", Kind::any("a list of whole numbers, with 0 for none"));
    sizes.rope_thetas = reader.take("model.attention.rope_thetas", Kind::any("a list of numbers, with 0 for no RoPE"));
    let scalings = Kind::any(format!("a list, each entry of which is {ROPE_SCALING}"));
    sizes.rope_scalings = reader.take("model.attention.rope_scalings", scalings);
    for (list, key) in
        [("model.attention.rope_thetas", "model.rope_theta"), ("model.attention.rope_scalings", "model.rope_scaling")]
    {
        if reader.has(list) && reader.has(key) {
            reader.refuse(list, format!("{key} would replace it in every layer; remove one of the two"));
        }
    }
    sizes.scale = reader.take("model.attention.scale", real());
    sizes.bias = reader.take("model.attention.bias", flag());
    sizes.output_bias = reader.take("model.attention.output_bias", flag());
    sizes.qk_norm = reader.take("model.attention.qk_norm", word("\"none\", \"head\" or \"all\""));
    sizes.output_gate = reader.take("model.attention.output_gate", flag());
    sizes.rope_dim = reader.take("model.attention.rope_dim", size_or_none());
    sizes.rope_interleaved = reader.take("model.attention.rope_interleaved", flag());
    sizes.norm_after = reader.take("model.attention.norm_after", flag());
    reader.has("model.attention").then_some(sizes)
}

fn mla(reader: &mut Reader) -> Option<MlaSizes> {
    let mut sizes = MlaSizes::default();
    sizes.heads = reader.take("model.mla.heads", size());
    sizes.q_rank = reader.take("model.mla.q_rank", size_or_none());
    sizes.kv_rank = reader.take("model.mla.kv_rank", size());
    sizes.plain_dim = reader.take("model.mla.plain_dim", size());
    sizes.rope_dim = reader.take("model.mla.rope_dim", size());
    sizes.value_dim = reader.take("model.mla.value_dim", size());
    sizes.rope_interleaved = reader.take("model.mla.rope_interleaved", flag());
    sizes.rotate = reader.take("model.mla.rotate", flag());
    sizes.norm_eps = reader.take("model.mla.norm_eps", real());
    reader.has("model.mla").then_some(sizes)
}

fn conv(reader: &mut Reader) -> Option<ConvSizes> {
    let mut sizes = ConvSizes::default();
    sizes.size = reader.take("model.conv.size", size());
    sizes.bias = reader.take("model.conv.bias", flag());
    reader.has("model.conv").then_some(sizes)
}

fn moe(reader: &mut Reader) -> Option<MoeSizes> {
    let mut sizes = MoeSizes::default();
    sizes.experts = reader.take("model.moe.experts", size());
    sizes.top_k = reader.take("model.moe.top_k", size());
    sizes.size = reader.take("model.moe.size", size());
    sizes.mlp = reader.take("model.moe.mlp", word("\"swiglu\", \"geglu\", \"gelu\" or \"relu2\""));
    sizes.latent_size = reader.take("model.moe.latent_size", size());
    sizes.router = reader.take("model.moe.router", word("\"softmax\" or \"sigmoid\""));
    sizes.groups = reader.take("model.moe.groups", size());
    sizes.top_groups = reader.take("model.moe.top_groups", size());
    sizes.normalize = reader.take("model.moe.normalize", flag());
    sizes.scale = reader.take("model.moe.scale", real());
    sizes.shared_size = reader.take("model.moe.shared_size", size_or_none());
    sizes.shared_gate = reader.take("model.moe.shared_gate", flag());
    sizes.dense_layers = reader.take("model.moe.dense_layers", size_or_none());
    sizes.every = reader.take("model.moe.every", size().such_that(|&every| every > 0));
    reader.has("model.moe").then_some(sizes)
}
