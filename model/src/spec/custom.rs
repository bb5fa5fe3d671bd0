//! Sublayers that a program has registered. A spec stores their names and options; the code is the program's.

use std::any::Any;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::named::Named;

/// The code that builds a registered sublayer, from [`bridge::sublayer`](crate::api::bridge::sublayer). A spec is only
/// data and knows nothing of how sublayers run, so it carries the code without its type.
pub type SublayerCode = dyn Any + Send + Sync;

/// One kind of registered sublayer, as a model uses it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CustomSpec {
    pub(crate) name: String,
    pub(crate) options: Map<String, Value>,
    /// The sublayer's code. A stored spec lacks it until it is [bound](crate::ModelSpec::bind).
    #[serde(skip)]
    pub(crate) code: Option<Named<SublayerCode>>,
}

impl CustomSpec {
    /// The spec of the sublayer that `code` builds. `options` are the keys of its table in `[model.custom]`.
    pub fn new(code: Named<SublayerCode>, options: Map<String, Value>) -> Self {
        Self { name: code.name.to_string(), options, code: Some(code) }
    }

    /// The config key of the table that holds the sublayer's options.
    pub(crate) fn key(&self) -> String {
        format!("model.custom.{}", self.name)
    }
}

impl PartialEq for CustomSpec {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.options) == (&other.name, &other.options)
    }
}
