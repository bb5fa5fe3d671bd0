//! Models of one layer, which stand for each kind of layer in dry runs.

use crate::options::KeptInBf16;
use crate::spec::{LayerSpec, ModelSpec};

impl ModelSpec {
    /// For each layer, the first layer that has the same spec and precision.
    pub fn first_alike(&self, kept: KeptInBf16) -> Vec<usize> {
        let kind = |layer: usize| (&self.layers[layer], kept.has_layer(layer, self.layers()));
        let first = |layer| (0..layer).find(|&earlier| kind(earlier) == kind(layer)).unwrap_or(layer);
        (0..self.layers()).map(first).collect()
    }

    /// For each layer, whether it has experts.
    pub fn layers_with_experts(&self) -> impl Iterator<Item = bool> {
        self.layers.iter().map(LayerSpec::has_experts)
    }

    /// This model reduced to its embedding, one `layer` and its head, and the parts of the result that stay in bf16.
    /// Without a `layer`, only the model's first sublayer is kept.
    pub fn single_layer(&self, layer: Option<usize>, kept: KeptInBf16) -> (Self, KeptInBf16) {
        let mut only = self.layers[layer.unwrap_or(0)].clone();
        if layer.is_none() {
            only.sublayers.truncate(1);
        }
        let first_layers = layer.is_none_or(|layer| kept.has_layer(layer, self.layers())).into();
        (Self { layers: vec![only], ..self.clone() }, KeptInBf16 { first_layers, last_layers: 0, ..kept })
    }
}
