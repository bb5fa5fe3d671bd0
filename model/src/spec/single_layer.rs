//! Models of one layer, which stand for each kind of layer in dry runs.

use super::{MlpSpec, ModelSpec};
use crate::options::KeptInBf16;

impl ModelSpec {
    /// For each layer, the first that has the same spec and precision.
    pub fn first_alike(&self, kept: KeptInBf16) -> Vec<usize> {
        let kind = |layer: usize| (&self.blocks[layer], kept.has_layer(layer, self.layers()));
        let first = |layer| (0..layer).find(|&earlier| kind(earlier) == kind(layer)).unwrap_or(layer);
        (0..self.layers()).map(first).collect()
    }

    /// For each layer, whether it has experts.
    pub fn layers_with_experts(&self) -> impl Iterator<Item = bool> {
        self.blocks.iter().map(|block| matches!(block.mlp, Some(MlpSpec::Moe(_))))
    }

    /// The same embedding and head around one `layer`, or else around a mere mixer; and what of that stays in bf16.
    pub fn single_layer(&self, layer: Option<usize>, kept: KeptInBf16) -> (Self, KeptInBf16) {
        let (mut block, mut likeness) = (self.blocks[layer.unwrap_or(0)].clone(), self.clone());
        block.mlp.take_if(|_| layer.is_none());
        likeness.blocks = vec![block];
        let first_layers = layer.is_none_or(|layer| kept.has_layer(layer, self.layers())).into();
        (likeness, KeptInBf16 { first_layers, last_layers: 0, ..kept })
    }
}
