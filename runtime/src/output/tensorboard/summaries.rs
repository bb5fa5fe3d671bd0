//! The `Summary` messages of a run: its metrics as scalars, and its config as text and as hyperparameters.

use std::io;

use serde::Serialize;
use toml::Value;

use super::protobuf::field;
use crate::config::Resolved;

// Keys in summary.proto and tensor.proto.
const SUMMARY_VALUE: u8 = 1 << 3 | 2;
const VALUE_TAG: u8 = 1 << 3 | 2;
const SIMPLE_VALUE: u8 = 2 << 3 | 5;
const VALUE_TENSOR: u8 = 8 << 3 | 2;
const VALUE_METADATA: u8 = 9 << 3 | 2;
const PLUGIN_DATA: u8 = 1 << 3 | 2;
const PLUGIN_NAME: u8 = 1 << 3 | 2;
const PLUGIN_CONTENT: u8 = 2 << 3 | 2;
/// A tensor's `dtype`, set to `DT_STRING`.
const OF_STRINGS: [u8; 2] = [1 << 3, 7];
const STRING_VALUES: u8 = 8 << 3 | 2;
// Keys in the hparams plugin's plugin_data.proto, and in `google.protobuf.Value`.
const SESSION_START_INFO: u8 = 3 << 3 | 2;
const HPARAMS: u8 = 1 << 3 | 2;
const MAP_KEY: u8 = 1 << 3 | 2;
const MAP_VALUE: u8 = 2 << 3 | 2;
const NUMBER_VALUE: u8 = 2 << 3 | 1;
const STRING_VALUE: u8 = 3 << 3 | 2;

/// Each number of a line of metrics, and each source's validation loss.
pub(super) fn scalars(line: &impl Serialize) -> io::Result<Vec<u8>> {
    let fields = serde_json::to_value(line)?;
    let scalars = fields.as_object().into_iter().flatten().filter(|(name, _)| *name != "step");
    let scalars = scalars.map(|(name, value)| (name.clone(), value));
    let sources = fields["valid_sources"].as_array().into_iter().flatten().map(|source| {
        let path = source["path"].as_str().unwrap_or_default().trim_start_matches('/');
        (format!("valid_sources/{path}"), &source["valid_loss"])
    });
    let values = scalars.chain(sources).filter_map(|(name, value)| {
        let number = (value.as_f64()? as f32).to_le_bytes();
        Some(field(SUMMARY_VALUE, &[&field(VALUE_TAG, name.as_bytes())[..], &[SIMPLE_VALUE], &number].concat()))
    });
    Ok(values.flatten().collect())
}

/// The config's TOML for the Text tab, and each of its keys for the HParams tab.
pub(super) fn config(config: &Resolved) -> Vec<u8> {
    // The tab renders Markdown, in which indented lines stay text.
    let text: String = config.to_string().lines().map(|line| format!("    {line}\n")).collect();
    let tensor = field(VALUE_TENSOR, &[&OF_STRINGS[..], &field(STRING_VALUES, text.as_bytes())].concat());
    let hparam = |(key, value): (String, &Value)| {
        let value = match value.as_float().or(value.as_integer().map(|integer| integer as f64)) {
            Some(number) => [&[NUMBER_VALUE][..], &number.to_le_bytes()].concat(),
            None => field(STRING_VALUE, value.as_str().map_or_else(|| value.to_string(), Into::into).as_bytes()),
        };
        field(HPARAMS, &[field(MAP_KEY, key.as_bytes()), field(MAP_VALUE, &value)].concat())
    };
    let hparams = field(SESSION_START_INFO, &Vec::from_iter(config.entries().into_iter().flat_map(hparam)));
    [for_plugin("config", "text", &[], &tensor), for_plugin("_hparams_/session_start_info", "hparams", &hparams, &[])]
        .concat()
}

/// A value for one of TensorBoard's plugins, with `content` in its metadata and `fields` after that.
fn for_plugin(tag: &str, plugin: &str, content: &[u8], fields: &[u8]) -> Vec<u8> {
    let plugin_data =
        field(PLUGIN_DATA, &[field(PLUGIN_NAME, plugin.as_bytes()), field(PLUGIN_CONTENT, content)].concat());
    field(SUMMARY_VALUE, &[&field(VALUE_TAG, tag.as_bytes()), &field(VALUE_METADATA, &plugin_data), fields].concat())
}
