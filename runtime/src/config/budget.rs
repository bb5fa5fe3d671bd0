//! How long a run is: `train.steps`, `train.tokens` or `train.epochs`.

use std::fmt;

use super::reader::{Kind, Reader, number, whole};
use super::{Config, MAX_STEPS};

/// The most tokens in a budget. A run counts its tokens in 64 bits.
const MAX_TOKENS: f64 = 1e18;
const MAX_EPOCHS: f64 = 1e9;

/// The length of a run, in the unit that its config gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Budget {
    Steps(u64),
    Tokens(u64),
    /// Passes over the training data.
    Epochs(f64),
}

impl Budget {
    pub const KEYS: [&str; 3] = ["train.steps", "train.tokens", "train.epochs"];

    /// Reads the one key that is set. One that `--set` gives replaces the file's.
    pub(super) fn read(reader: &mut Reader) -> Self {
        let [steps_key, tokens_key, epochs_key] = Self::KEYS;
        let epochs = Kind::<f64>::any(format!("a number above 0, up to {MAX_EPOCHS:e}"))
            .such_that(|&epochs| epochs > 0.0 && epochs <= MAX_EPOCHS);
        let budgets = [
            reader.take(steps_key, whole(1..=MAX_STEPS)).map(Self::Steps),
            reader.take(tokens_key, number(1.0..=MAX_TOKENS)).map(|tokens| Self::Tokens(tokens.round() as u64)),
            reader.take(epochs_key, epochs).map(Self::Epochs),
        ];
        let mut given: Vec<_> = budgets.into_iter().flatten().collect();
        if given.iter().any(|budget| reader.document.source.is_overridden(budget.key())) {
            given.retain(|budget| reader.document.source.is_overridden(budget.key()));
        }
        match given[..] {
            [Self::Steps(steps)] => reader.resolved.set(steps_key, steps),
            [Self::Tokens(tokens)] => reader.resolved.set(tokens_key, tokens),
            [Self::Epochs(epochs)] => reader.resolved.set(epochs_key, epochs),
            [first, second, ..] => reader.refuse(second.key(), format!("{first} also gives the length; keep one")),
            // Its value has been refused.
            [] if Self::KEYS.iter().any(|key| reader.has(key)) => {}
            [] => reader.faults.push(format!(
                "{steps_key} is missing: set it to a whole number from 1 to {MAX_STEPS}, or set {tokens_key} or \
                 {epochs_key}"
            )),
        }
        given.first().copied().unwrap_or(Self::Steps(1))
    }

    pub fn key(self) -> &'static str {
        let [steps, tokens, epochs] = Self::KEYS;
        match self {
            Self::Steps(_) => steps,
            Self::Tokens(_) => tokens,
            Self::Epochs(_) => epochs,
        }
    }

    /// This budget's key, and the value that it must exceed in a run that has reached `step` and `tokens`.
    pub fn above(self, step: u64, tokens: u64) -> String {
        let used = match self {
            Self::Steps(_) => step.to_string(),
            Self::Tokens(_) => tokens.to_string(),
            Self::Epochs(_) => "the passes made so far".into(),
        };
        format!("{} above {used}", self.key())
    }
}

impl Config {
    /// The number of steps of a run with this config throughout, unless that depends on the size of its data.
    #[doc(hidden)]
    pub fn steps(&self) -> Option<u64> {
        match self.train.budget {
            Budget::Steps(steps) => Some(steps),
            Budget::Tokens(tokens) => Some(tokens.div_ceil(self.data.global_batch as u64 * self.data.seq_len as u64)),
            Budget::Epochs(_) => None,
        }
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steps(count) | Self::Tokens(count) => write!(f, "{} = {count}", self.key()),
            Self::Epochs(epochs) => write!(f, "{} = {epochs}", self.key()),
        }
    }
}
