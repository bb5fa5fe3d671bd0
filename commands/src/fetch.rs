//! The `fetch` command, which does beforehand what a job would need the network for.

use std::fmt;

use primus_rt_collectives::Mesh;
use primus_rt_runtime::setup::Inputs;
use primus_rt_runtime::{Config, Observer, Result};

/// The model and data that [`fetch`] has made ready.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fetched {
    /// The number of the model's parameters, tied ones counted once.
    pub parameters: u64,
    /// The number of tokens in one epoch; `None` with mock data.
    pub tokens: Option<u64>,
}

impl fmt::Display for Fetched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let data = self.tokens.map_or("mock data".into(), |tokens| format!("{tokens} training tokens"));
        write!(f, "ready to run without a network: {} parameters, {data}", self.parameters)
    }
}

/// Downloads the model, any teacher and the tokenizer, and tokenizes text, into Hugging Face's cache. They are checked as at the
/// start of a run, but no device is needed and `output.dir` is left alone.
pub fn fetch(config: &Config, observer: &mut dyn Observer) -> Result<Fetched> {
    let mut config = config.clone();
    config.data.keep_tokens = true;
    let mesh = Mesh::single();
    let inputs = Inputs::open(&config, None, mesh.world(), observer)?.for_training(&config, mesh.world(), observer)?;
    Ok(Fetched { parameters: inputs.model.parameter_count(), tokens: inputs.data.train_tokens() })
}
