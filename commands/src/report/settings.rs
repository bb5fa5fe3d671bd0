//! What a run's folder says about the run beside its metrics: its config, and the size of its model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use primus_rt_collectives::Mesh;
use primus_rt_model::{Model, ModelSpec};
use primus_rt_runtime::config::{Init, ModelConfig, ModelLocation, Resolved};
use primus_rt_runtime::output::CONFIG;
use primus_rt_runtime::setup::origin::Origin;
use primus_rt_runtime::{Config, Event};

/// The value of each dotted key of a config, as TOML.
pub(super) type Keys = BTreeMap<String, String>;

/// The keys of the run in `dir`. There are none if its config cannot be read.
pub(super) fn keys(dir: &Path) -> Keys {
    let text = std::fs::read_to_string(dir.join(CONFIG)).unwrap_or_default();
    Resolved::parse(&text).keys()
}

/// Removes the keys that tell no run from another.
pub(super) fn keep_differences(mut runs: Vec<&mut Keys>) {
    runs.retain(|keys| !keys.is_empty());
    let differs = |key: &&String| {
        // A run without a mixer lacks all its keys, and `model.pattern` shows that already.
        let mixer =
            key.rfind('.').map(|dot| &key[..=dot]).filter(|table| table.starts_with("model.") && *table != "model.");
        let has_mixer = |keys: &Keys| mixer.is_none_or(|table| keys.keys().any(|other| other.starts_with(table)));
        let values: BTreeSet<_> = runs.iter().filter(|keys| has_mixer(keys)).map(|keys| keys.get(*key)).collect();
        values.len() > 1 && *key != "output.dir"
    };
    let all: BTreeSet<&String> = runs.iter().flat_map(|keys| keys.keys()).collect();
    let kept: BTreeSet<String> = all.into_iter().filter(differs).cloned().collect();
    runs.into_iter().for_each(|keys| keys.retain(|key, _| kept.contains(key)));
}

/// The number of parameters of the run in `dir`, by its checkpoint or else its config. Nothing is downloaded.
pub(super) fn parameters(dir: &Path) -> Option<u64> {
    let spec = spec_at(dir).or_else(|| match Config::load(&dir.join(CONFIG), &[]).ok()?.model {
        ModelConfig::Sizes(mut sizes) => sizes.spec(sizes.vocab_size?).ok(),
        ModelConfig::From { place: ModelLocation::Folder(folder), .. } => spec_at(&folder),
        ModelConfig::From { .. } => None,
    })?;
    Some(Model::new(&spec).ok()?.parameter_count())
}

fn spec_at(folder: &Path) -> Option<ModelSpec> {
    let place = ModelLocation::Folder(folder.into());
    Some(Origin::open(&place, Init::Random, Mesh::single().world(), &mut |_: Event| {}).ok()?.spec().clone())
}
