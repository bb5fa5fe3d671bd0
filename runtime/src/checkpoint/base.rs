//! The base of a run that freezes tensors: the weights that it started from, which its checkpoints name and do not hold.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::file::Checksum;

/// What a checkpoint records about the tensors that it leaves out. `docs/checkpoints.md` specifies it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Base {
    /// Where the tensors are.
    pub source: BaseSource,
    /// The checksum of their names.
    frozen: Checksum,
}

/// The identity of a run's starting weights, and where they were.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum BaseSource {
    /// Random weights, which are drawn again.
    Random {
        /// The run's `train.seed`.
        seed: u64,
    },
    /// A Hugging Face folder.
    Pretrained {
        /// The folder, which may be in the hub's cache.
        folder: PathBuf,
        /// The model's id, if it came from the hub.
        hub_id: Option<String>,
        /// The checksum of the model's tensors, however they are divided into files.
        checksum: Checksum,
    },
    /// A checkpoint of another run.
    Checkpoint {
        /// The checkpoint's folder.
        folder: PathBuf,
        /// The checksum of its weights.
        checksum: Checksum,
    },
}

impl BaseSource {
    /// The seed or the checksum, which tells these weights from others.
    pub(super) fn identity(&self) -> u64 {
        match *self {
            Self::Random { seed } => seed,
            Self::Pretrained { checksum, .. } | Self::Checkpoint { checksum, .. } => checksum.0,
        }
    }
}

impl Base {
    pub(crate) fn new(source: BaseSource, frozen: &BTreeSet<String>) -> Self {
        Self { source, frozen: checksum_of(frozen) }
    }

    /// Whether the tensors that the checkpoint leaves out are exactly these.
    pub(crate) fn holds(&self, frozen: &BTreeSet<String>) -> bool {
        self.frozen == checksum_of(frozen)
    }
}

fn checksum_of(names: &BTreeSet<String>) -> Checksum {
    Checksum::of(Vec::from_iter(names.iter().map(String::as_str)).join("\n").as_bytes())
}
