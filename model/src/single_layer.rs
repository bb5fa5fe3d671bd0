//! Models of one layer, which stand for each kind of layer in dry runs.

use crate::model::Model;
use crate::options::KeptInBf16;
use crate::params::{Adapters, EMBEDDING, ParamGroups};
use crate::spec::{LayerSpec, ModelSpec};

impl Model {
    /// For each layer, the first layer that has the same spec and precision, and trains alike under `groups`.
    pub fn first_alike(&self, kept: KeptInBf16, groups: &ParamGroups) -> Vec<usize> {
        let layers = self.spec.layers();
        let kind = |layer: usize| {
            (&self.spec.layers[layer], kept.has_layer(layer, layers), self.single_layer_groups(Some(layer), groups))
        };
        let kinds = Vec::from_iter((0..layers).map(kind));
        (0..layers).map(|layer| kinds.iter().position(|kind| *kind == kinds[layer]).unwrap_or(layer)).collect()
    }

    /// What `groups` freezes and adapts in the model of [`ModelSpec::single_layer`]. Its embedding trains if any unit
    /// before the `layer` does, so that the layer has a backward.
    pub fn single_layer_groups(&self, layer: Option<usize>, groups: &ParamGroups) -> ParamGroups {
        const LAYERS: &str = "model.layers.";
        let own = format!("{LAYERS}{}.", layer.unwrap_or(0));
        let rename = |name: &String| match name.strip_prefix(&own) {
            Some(rest) => Some(format!("{LAYERS}0.{rest}")),
            None => (!name.starts_with(LAYERS)).then(|| name.clone()),
        };
        let follows_trained = layer.is_some_and(|layer| self.first_trained_unit(groups) <= layer);
        let frozen = groups.frozen.iter().filter(|name| !(follows_trained && name.starts_with(EMBEDDING)));
        let adapters = groups.adapters.as_ref().map(|adapters| {
            let modules = adapters.modules.iter().filter_map(|(module, owner)| rename(module).zip(rename(owner)));
            Adapters { modules: modules.collect(), ..*adapters }
        });
        ParamGroups { frozen: frozen.filter_map(rename).collect(), adapters, groups: Vec::new() }
    }
}

impl ModelSpec {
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
