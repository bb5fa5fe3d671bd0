//! `granitemoehybrid`: Mamba2 and attention, an MLP with or without experts beside it, and four multipliers.

use serde_json::{Value, json};

use super::llama::{self, Defaults, Shared};
use super::{mamba2, rope};
use crate::error::Result;
use crate::hf::config::{Config, merged};
use crate::hf::family::{EmptyMatrix, Family};
use crate::hf::file_tensor::FileTensor;
use crate::hf::names::{Names, Rule};
use crate::spec::{
    AttentionSpec, DenseSpec, LayerSpec, Mamba2Spec, MixerSpec, MlpSpec, ModelSpec, MoeSpec, SharedSpec,
};

pub(super) const FAMILY: Family = Family {
    names: Names { layer: rules, usual, ..llama::NAMES },
    keys: &[KEYS, llama::KEYS],
    refusal: llama::hybrid_refusal,
    empty_matrices: absent_shared,
    ..llama::like("granitemoehybrid", "GraniteMoeHybridForCausalLM", read, write)
};

const KEYS: &[(&str, &str)] = &[
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "1 / logits_scaling"),
    ("attention.scale", "attention_multiplier"),
    ("mamba2.heads", "mamba_n_heads"),
    ("mamba2.head_dim", "mamba_d_head"),
    ("mamba2.groups", "mamba_n_groups"),
    ("state_size", "mamba_d_state"),
    ("conv_size", "mamba_d_conv"),
    ("mlp_size", "shared_intermediate_size"),
    ("moe.shared_size", "shared_intermediate_size"),
    ("moe.size", "intermediate_size"),
    ("moe.experts", "num_local_experts"),
    ("aux_loss", "router_aux_loss_coef"),
];

fn read(config: &Config) -> Result<ModelSpec> {
    let defaults = Defaults { activation: None, ..llama::DEFAULTS };
    let Shared { model, layers, attention, mlp } = llama::read_with_rope(config, &defaults)?;
    let has_rope = config.get_or::<Option<String>>("position_embedding_type", None)?.is_some_and(|kind| kind == "rope");
    let scale = Some(config.get_or("attention_multiplier", 1.0)?);
    let attention = AttentionSpec { scale, rope: attention.rope.filter(|_| has_rope), ..attention };

    let shared_size = config.get_or("shared_intermediate_size", 1024)?;
    let shared = (shared_size > 0).then_some(SharedSpec { size: shared_size, gated: false });
    let experts = config.get_or("num_local_experts", 8)?;
    let (mlp, aux_loss) = if experts == 0 {
        (MlpSpec::Dense(DenseSpec { size: shared_size, ..mlp }), 0.0)
    } else {
        let moe = MoeSpec { shared, ..MoeSpec::new(experts, config.get_or("num_experts_per_tok", 2)?, mlp.size) };
        (MlpSpec::Moe(moe), config.get_or("router_aux_loss_coef", 0.001)?)
    };

    let residual_scale = config.get_or("residual_multiplier", 1.0)?;
    let layer = |is_attention| {
        let mixer =
            if is_attention { MixerSpec::Attention(attention) } else { read_mamba2(config, model.hidden_size)? };
        Ok(LayerSpec::new(mixer, Some(mlp)).with_residual_scale(residual_scale))
    };
    let types = config.per_layer(config.spelling(&["layer_types", "layers_block_type"]), layers, llama::LAYER_TYPES)?;
    Ok(ModelSpec {
        layers: types.unwrap_or(vec![false; layers]).into_iter().map(layer).collect::<Result<_>>()?,
        embedding_scale: Some(config.get_or("embedding_multiplier", 1.0)?),
        logit_scale: Some(config.get_or::<f64>("logits_scaling", 1.0)?.recip()),
        aux_loss,
        ..model
    })
}

fn read_mamba2(config: &Config, hidden_size: usize) -> Result<MixerSpec> {
    let inner = hidden_size.saturating_mul(config.get_or("mamba_expand", 2)?);
    let heads: usize = config.get_or("mamba_n_heads", 128)?;
    let head_dim = inner.checked_div(heads).filter(|head_dim| head_dim * heads == inner);
    let misfit = || config.refuse("mamba_n_heads", format!("use a divisor of mamba_expand * hidden_size = {inner}"));
    let head_dim = head_dim.ok_or_else(misfit)?;
    if config.get::<Value>("mamba_d_head")?.is_some_and(|stated| stated != "auto" && stated != head_dim) {
        return Err(
            config.refuse("mamba_d_head", format!("use mamba_expand * hidden_size / mamba_n_heads = {head_dim}"))
        );
    }
    let (min_time_step, max_time_step) = mamba2::time_step_limit(config, "time_step_limit")?;
    let groups = config.get_or("mamba_n_groups", 1)?;
    Ok(MixerSpec::Mamba2(Mamba2Spec {
        heads,
        head_dim,
        state_size: config.get_or("mamba_d_state", 256)?,
        groups,
        conv_size: config.get_or("mamba_d_conv", 4)?,
        conv_bias: config.get_or("mamba_conv_bias", true)?,
        bias: config.get_or("mamba_proj_bias", false)?,
        min_time_step,
        max_time_step,
        whole_norm: groups > 1,
    }))
}

fn write(spec: &ModelSpec) -> Option<Value> {
    let attention = spec.mixers().find_map(MixerSpec::attention)?;
    let mlp = match *spec.mlps().next()? {
        MlpSpec::Dense(mlp) => {
            json!({"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": mlp.size})
        }
        MlpSpec::Moe(moe) => json!({
            "num_local_experts": moe.experts,
            "num_experts_per_tok": moe.top_k,
            "shared_intermediate_size": moe.shared.map_or(0, |shared| shared.size),
            "router_aux_loss_coef": spec.aux_loss,
        }),
        MlpSpec::Custom { .. } => return None,
    };
    // The library checks the heads of Mamba2 even if no layer has it.
    let mamba2 = spec.mixers().find_map(MixerSpec::mamba2).map_or(json!({"mamba_n_heads": 1}), |mixer| {
        let limit = mamba2::write_time_step_limit(mixer).map(|limit| json!({"time_step_limit": limit}));
        let sizes = json!({
            "mamba_n_heads": mixer.heads,
            "mamba_d_head": mixer.head_dim,
            "mamba_expand": mixer.heads * mixer.head_dim / spec.hidden_size,
            "mamba_d_state": mixer.state_size,
            "mamba_n_groups": mixer.groups,
            "mamba_d_conv": mixer.conv_size,
            "mamba_conv_bias": mixer.conv_bias,
            "mamba_proj_bias": mixer.bias,
        });
        merged(sizes, json!(limit))
    });
    let keys = json!({
        "layer_types": Vec::from_iter(spec.mixers().map(|mixer| mixer.attention().map_or("mamba", |_| "attention"))),
        "position_embedding_type": rope::first(spec).map_or("nope", |_| "rope"),
        "attention_multiplier": attention.scale.unwrap_or((attention.head_dim as f64).sqrt().recip()),
        "embedding_multiplier": spec.embedding_scale.unwrap_or(1.0),
        "residual_multiplier": spec.layers.first()?.sublayers.first()?.residual_scale,
        "logits_scaling": spec.logit_scale.unwrap_or(1.0).recip(),
    });
    Some([mlp, mamba2, keys].into_iter().fold(llama::write_with_rope(spec)?, merged))
}

/// The empty matrices that transformers expects beside experts that have no shared one.
fn absent_shared(spec: &ModelSpec, _: &[FileTensor]) -> Vec<EmptyMatrix> {
    let hidden = spec.hidden_size;
    let layers = spec.moes().enumerate().filter(|(_, moe)| moe.shared.is_none());
    let matrices = |(layer, _)| {
        [("input", [0, hidden]), ("output", [hidden, 0])]
            .map(|(name, shape)| (format!("model.layers.{layer}.shared_mlp.{name}_linear.weight"), shape))
    };
    layers.flat_map(matrices).collect()
}

fn rules(layer: &LayerSpec) -> Vec<Rule> {
    const MAMBA2: [Rule; 5] = [
        Rule::new("mamba.in_proj", mamba2::IN_PROJ),
        Rule::new("mamba.conv1d", mamba2::FILTERS),
        Rule::new("mamba.norm", &["attn.o_norm"]),
        Rule::new("mamba.out_proj", &["attn.o_proj"]),
        Rule::new("mamba", &["attn"]),
    ];
    const MLP: [Rule; 7] = [
        Rule::new("shared_mlp.input_linear", &["mlp.gate_proj", "mlp.up_proj"]),
        Rule::new("shared_mlp.output_linear", &["mlp.down_proj"]),
        Rule::new("shared_mlp.input_linear", &["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"]),
        Rule::new("shared_mlp.output_linear", &["mlp.shared_experts.down_proj"]),
        Rule::new("block_sparse_moe.input_linear", &["mlp.experts.*.gate_proj", "mlp.experts.*.up_proj"]).by_expert(),
        Rule::new("block_sparse_moe.output_linear", &["mlp.experts.*.down_proj"]).by_expert(),
        Rule::new("block_sparse_moe.router.layer", &["mlp.gate"]),
    ];
    let mixer = if let Some(MixerSpec::Mamba2(_)) = layer.mixer() { &MAMBA2[..] } else { &[llama::SELF_ATTN] };
    [mixer, &MLP, &llama::NORMS].concat()
}

/// Maps the names that transformers has for the experts in memory to those that it saves.
fn usual(name: String) -> String {
    let name = name.replace(".experts.gate_up_proj", ".input_linear.weight");
    name.replace(".experts.down_proj", ".output_linear.weight").replace(".router.weight", ".router.layer.weight")
}
