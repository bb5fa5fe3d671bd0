//! The parts of a block. Each declares its parameters and writes its forward; the tape supplies the backward.
//!
//! In shapes, T is tokens, D the hidden size, H value heads, K the key and V the value width of a head.

mod delta_mixer;
mod mlp;

use primus_rt_kernels::ops::Sequences;

use self::delta_mixer::DeltaMixer;
use self::mlp::Mlp;
use crate::error::Result;
use crate::params::Declare;
use crate::spec::{MixerSpec, MlpSpec, ModelSpec};
use crate::tape::{Tape, Var};

/// A function from the normalised stream `[T, D]` to what is added to it.
pub(crate) trait Sublayer: Send + Sync {
    fn forward(&self, t: &mut Tape, x: Var, sequences: &Sequences) -> Result<Var>;

    /// A token's multiply-adds in the forward, other than those with weight matrices.
    fn mixing_cost(&self) -> usize {
        0
    }
}

pub(crate) fn mixer(declare: &mut Declare, model: &ModelSpec, spec: &MixerSpec) -> Box<dyn Sublayer> {
    match spec {
        MixerSpec::Gdn(spec) => Box::new(DeltaMixer::gdn(declare, model, spec)),
        MixerSpec::Kda(spec) => Box::new(DeltaMixer::kda(declare, model, spec)),
    }
}

pub(crate) fn mlp(declare: &mut Declare, model: &ModelSpec, spec: &MlpSpec) -> Box<dyn Sublayer> {
    match *spec {
        MlpSpec::SwiGlu { size } => Box::new(Mlp::new(declare, model.hidden_size, size)),
    }
}
