//! Reading the specs of earlier formats, wherever they are stored.
//!
//! Format 1 lists `blocks`, each a mixer and an optional MLP. Format 2 lists `layers` of sublayers.
//! Tensor names are the same in both.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::layer::LayerSpec;
use super::mixers::MixerSpec;
use super::mlp::{DenseSpec, MlpSpec};
use super::moe::MoeSpec;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Format1Layer {
    mixer: MixerSpec,
    mlp: Option<Format1Mlp>,
    #[serde(default)]
    norm_after: bool,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Format1Mlp {
    SwiGlu(Format1Dense),
    Gelu(Format1Dense),
    Moe(MoeSpec),
    Custom { index: usize },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Format1Dense {
    size: usize,
    #[serde(default)]
    bias: bool,
}

impl From<Format1Layer> for LayerSpec {
    fn from(layer: Format1Layer) -> Self {
        let mlp = layer.mlp.map(|mlp| match mlp {
            Format1Mlp::SwiGlu(Format1Dense { size, bias }) => MlpSpec::Dense(DenseSpec::swiglu(size, bias)),
            Format1Mlp::Gelu(Format1Dense { size, bias }) => MlpSpec::Dense(DenseSpec::gelu(size, bias)),
            Format1Mlp::Moe(moe) => MlpSpec::Moe(moe),
            Format1Mlp::Custom { index } => MlpSpec::Custom { index },
        });
        Self::new(layer.mixer, mlp).with_norm_after(layer.norm_after)
    }
}

/// Reads a model's layers in any format.
pub(super) fn layers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<LayerSpec>, D::Error> {
    let read = |layer: &Value| match layer.get("mixer") {
        Some(_) => Format1Layer::deserialize(layer).map(LayerSpec::from),
        None => LayerSpec::deserialize(layer),
    };
    Vec::<Value>::deserialize(deserializer)?.iter().map(|layer| read(layer).map_err(D::Error::custom)).collect()
}
