//! The config's `[distill]` table.

use super::model::ModelLocation;
use super::reader::{Reader, flag, number, text};

/// The settings for learning from a teacher.
#[derive(Clone, Debug)]
pub(crate) struct DistillConfig {
    pub teacher: ModelLocation,
    pub weight: f64,
    pub temperature: f64,
    pub layerwise: bool,
}

impl DistillConfig {
    pub(super) fn read(reader: &mut Reader) -> Option<Self> {
        let teacher = ModelLocation::read(reader, "distill.teacher");
        let weight = reader.take("distill.weight", number(0.0..=1.0)).unwrap_or(1.0);
        let temperature = reader.take("distill.temperature", number(0.01..=100.0)).unwrap_or(1.0);
        let layerwise = reader.take("distill.layerwise", flag()).unwrap_or(false);
        if !reader.has("distill") {
            return None;
        }
        reader.require("distill.teacher", &text("a folder or a hub id"));
        reader.resolved.set("distill.weight", weight);
        reader.resolved.set("distill.temperature", temperature);
        reader.resolved.set("distill.layerwise", layerwise);
        let has_z_loss = reader.resolved.get("train.z_loss").is_some_and(|z_loss: f64| z_loss > 0.0);
        let of_logits = [
            ("distill.weight", weight != 1.0),
            ("distill.temperature", temperature != 1.0),
            ("train.z_loss", has_z_loss),
        ];
        for (key, _) in of_logits.into_iter().filter(|&(_, is_set)| is_set && layerwise) {
            reader.refuse(key, "distill.layerwise takes no gradient from the logits; remove one of the two");
        }
        for key in ["lora", "train.freeze"] {
            let is_set = reader.has(key) && reader.resolved.get::<Vec<String>>(key).is_none_or(|list| !list.is_empty());
            if layerwise && is_set {
                reader.refuse("distill.layerwise", format!("it trains the changed mixers whole; remove it or {key}"));
            }
        }
        Some(Self { teacher: teacher?, weight, temperature, layerwise })
    }
}
