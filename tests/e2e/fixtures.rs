//! The models of `tests/fixtures`, and the figures that their own libraries computed in float64.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::compare::{Run, Setup};
use crate::support::{Scratch, read_safetensors, repository};

/// A model of each family, with its usual options.
pub const USUAL: [&str; 8] =
    ["fla-gdn", "fla-kda", "fla-gdn-attn", "llama", "gpt2", "qwen3-5", "olmo-hybrid", "mamba2"];
/// Smaller models, with sizes that need padding and with the other options.
pub const ODD: [&str; 10] = [
    "fla-gdn-odd",
    "fla-kda-odd",
    "fla-gdn-bare",
    "fla-kda-bare",
    "fla-kda-attn-odd",
    "llama-odd",
    "gpt2-odd",
    "qwen3-5-odd",
    "olmo-hybrid-odd",
    "mamba2-odd",
];
/// The usual models with experts. Rounding changes some of their routers' choices, so only f32 is exact enough for
/// the checks that dense models get.
pub const USUAL_MOE: [&str; 4] = ["deepseek-v3", "qwen3-next", "kimi-linear", "qwen3-5-moe"];
pub const ODD_MOE: [&str; 2] = ["deepseek-v3-odd", "qwen3-next-odd"];

/// Odd sizes of the families that have no usual model. They run in fewer layouts than the others.
pub const MORE: [&str; 7] =
    ["qwen2-odd", "qwen3-odd", "mistral-odd", "smollm3-odd", "olmo3-odd", "gemma3-odd", "lfm2-odd"];
pub const MORE_MOE: [&str; 4] = ["qwen3-moe-odd", "glm4-moe-odd", "nemotron-h-odd", "granite-odd"];

const CONFIG: &str = r#"
[data]
seq_len = 160
shuffle = false

[train]
steps = 6
global_batch = 4

[optimizer]
lr = 1e-3
schedule = "constant"
"#;

#[derive(Clone, Copy, Debug)]
pub struct Fixture {
    pub model: &'static str,
    pub packed: bool,
}

pub fn fixtures(models: &[&'static str]) -> impl Iterator<Item = Fixture> {
    models.iter().flat_map(|&model| [false, true].map(|packed| Fixture { model, packed }))
}

pub fn all_fixtures() -> impl Iterator<Item = Fixture> {
    fixtures(&USUAL).chain(fixtures(&ODD))
}

pub fn moe_fixtures() -> impl Iterator<Item = Fixture> {
    fixtures(&USUAL_MOE).chain(fixtures(&ODD_MOE))
}

pub fn more_fixtures() -> impl Iterator<Item = Fixture> {
    fixtures(&MORE).chain(fixtures(&MORE_MOE))
}

impl Fixture {
    pub fn folder(self) -> PathBuf {
        repository(&format!("tests/fixtures/models/{}", self.model))
    }

    /// A folder whose `run.toml` is the library's run.
    pub fn scratch(self) -> Scratch {
        let from = self.folder();
        let data = repository("tests/fixtures").join("tokens");
        let packed = self.packed;
        let config = CONFIG.replace("[data]", &format!("[data]\ntrain = {data:?}\npacked = {packed}"));
        Scratch::with_config(&format!("model.from = {from:?}\n{config}"))
    }

    pub fn train(self, setup: &Setup) -> Run {
        setup.train(&self.scratch())
    }

    /// A field of `expected.json`.
    pub fn figure(self, field: &str) -> Value {
        let figures: Value = serde_json::from_slice(&fs::read(self.folder().join("expected.json")).unwrap()).unwrap();
        figures[if self.packed { "packed" } else { "plain" }][field].clone()
    }

    pub fn expected(self) -> Run {
        let [losses, norms, targets] =
            ["loss", "grad_norm", "counted_targets"].map(|field| serde_json::from_value(self.figure(field)).unwrap());
        let file = if self.packed { "expected-packed.safetensors" } else { "expected.safetensors" };
        let mut gradients = read_safetensors(&self.folder().join(file));
        gradients.remove("logits");
        Run { losses, norms, targets, gradients }
    }

    /// Asserts that a run in f32 is within the bounds.
    pub fn check(self, setup: &Setup) {
        self.train(setup).assert_matches(&self.expected(), &format!("{self:?}, {setup}"));
    }
}
