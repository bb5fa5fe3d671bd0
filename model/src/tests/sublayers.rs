//! Layers that no sizes give: any list of sublayers, with norms on either side and a residual scale.

use super::layouts::{Setting, check_varied};
use super::*;
use crate::spec::{DenseSpec, LayerSpec, MlpActivation, MlpSpec, OpSpec, SublayerSpec};

const HIDDEN: usize = 10;
const MLP_SIZE: usize = 7;

fn with_layers(layers: &[&[SublayerSpec]]) -> Model {
    let layers = layers.iter().map(|sublayers| LayerSpec { sublayers: sublayers.to_vec() }).collect();
    Model::new(&ModelSpec { layers, ..usual().spec }).unwrap()
}

fn usual() -> Model {
    model(json!({
        "hidden_size": HIDDEN, "layers": 1, "mlp_size": MLP_SIZE, "init_std": 0.3, "norm_eps": 0.01,
        "pattern": ["attention"], "attention": {"heads": 2, "head_dim": 4},
    }))
}

fn attention() -> SublayerSpec {
    usual().spec.layers[0].sublayers[0]
}

fn mlp(activation: MlpActivation, gated: bool) -> SublayerSpec {
    let dense = DenseSpec { size: MLP_SIZE, bias: false, activation, gated };
    SublayerSpec { op: OpSpec::Mlp(MlpSpec::Dense(dense)), ..attention() }
}

/// An MLP alone; an MLP before a mixer and another after it; a mixer alone, without a norm.
fn unusual() -> Model {
    let scaled = |sublayer| SublayerSpec { residual_scale: 0.3, ..sublayer };
    let sandwiched = |sublayer| SublayerSpec { post_norm: true, ..sublayer };
    let geglu = mlp(MlpActivation::GeluTanh, true);
    with_layers(&[
        &[scaled(sandwiched(geglu))],
        &[mlp(MlpActivation::Silu, false), sandwiched(attention()), scaled(geglu)],
        &[SublayerSpec { pre_norm: false, ..scaled(attention()) }],
    ])
}

#[test]
fn each_sublayer_and_norm_has_a_name_of_its_own() {
    let names: Vec<_> = unusual().tensors().map(|tensor| tensor.name).collect();
    let modules = |layer| {
        let prefix = format!("model.layers.{layer}.");
        let modules = names.iter().filter_map(|name| name.strip_prefix(&prefix)?.split('.').next());
        Vec::from_iter(std::collections::BTreeSet::from_iter(modules)).join(" ")
    };
    assert_eq!(modules(0), "mlp mlp_norm mlp_post_norm");
    assert_eq!(modules(1), "attn attn_norm attn_post_norm mlp mlp2 mlp2_norm mlp_norm");
    assert_eq!(modules(2), "attn");
}

#[test]
fn flops_count_the_sublayers_that_a_layer_has() {
    let matrix = (HIDDEN * MLP_SIZE) as f64;
    let attention = usual().unit_costs(8)[1] - 3.0 * matrix;
    assert_eq!(unusual().unit_costs(8)[1..4], [3.0 * matrix, attention + 5.0 * matrix, attention]);
}

#[test]
fn a_residual_scale_acts_after_the_post_norm() -> Result<()> {
    let loss = |residual_scale, norm_weight| -> Result<f32> {
        let model = with_layers(&[&[SublayerSpec { post_norm: true, residual_scale, ..attention() }]]);
        let mut rank = Rank::on_cpu(&model, &Mesh::single(), DType::F32)?;
        let mut weights = assemble(rank.state(State::Weights)?);
        weights.insert("model.layers.0.attn_post_norm.weight".into(), vec![norm_weight; HIDDEN]);
        rank.load(State::Weights, &weights)?;
        rank.evaluate(0..1)
    };
    assert_eq!(loss(0.25, 1.0)?, loss(1.0, 0.25)?);
    assert_ne!(loss(0.25, 1.0)?, loss(1.0, 1.0)?);
    Ok(())
}

#[test]
fn their_gradients_are_the_slopes_of_the_loss() -> Result<()> {
    check_slopes(&unusual())
}

#[test]
fn they_train_alike_in_any_layout_with_activation_checkpointing() {
    let recomputed = |setting| Setting { recompute: Recompute::Full, ..setting };
    check_varied(&unusual(), recomputed, &["tp=2 ring=2", "pp=2 dp=2 zero=3"]);
}

/// Every multiplier, a convolution, latent squared-ReLU experts, and windows and RoPE layer by layer.
fn with_every_option(more: serde_json::Value) -> Model {
    let mut sizes = json!({
        "hidden_size": HIDDEN, "layers": 5, "mlp_size": MLP_SIZE, "init_std": 0.3, "norm_eps": 0.01, "mlp": "geglu",
        "pattern": ["conv", "attention", "moe", "attention", "mlp"], "conv": {"bias": true},
        "attention": {"heads": 2, "head_dim": 4, "rope_dim": 4, "windows": [3, 0], "rope_thetas": [50, 0], "scale": 1.5},
        "moe": {"experts": 2, "top_k": 2, "mlp": "relu2", "latent_size": 6, "shared_size": 5},
        "embedding_scale": 3.0, "residual_scale": 0.3, "logit_scale": 0.6,
    });
    sizes.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    model(sizes)
}

#[test]
fn multipliers_have_their_gradients_with_any_norms() -> Result<()> {
    check_slopes(&with_every_option(json!({"learned_positions": 64, "norm": "layer"})))?;
    check_slopes(&with_every_option(json!({"norm_position": "after"})))
}

#[test]
fn convolutions_and_latent_experts_train_alike_in_any_layout() {
    let selective = |setting| Setting { recompute: Recompute::Selective, ..setting };
    check_varied(&with_every_option(json!({})), selective, &["tp=2 ring=2", "pp=2 dp=2 ep=2 zero=3"]);
}

#[test]
fn a_stream_that_is_stored_at_another_scale_gives_the_same_loss() -> Result<()> {
    let model = with_every_option(json!({"learned_positions": 64}));
    let mut uneven = model.spec.clone();
    uneven.layers[0].sublayers[0].residual_scale += 1e-12;
    assert_eq!([model.spec.stream_unit(), uneven.stream_unit()], [0.3, 1.0]);
    let loss = |model: &Model| Rank::on_cpu(model, &Mesh::single(), DType::F32)?.evaluate(0..1);
    assert!((loss(&model)? / loss(&Model::new(&uneven)?)? - 1.0).abs() < 1e-5);
    Ok(())
}
