//! The parts of a block. Each declares its parameters and writes its forward; the tape supplies the backward.
//!
//! In shapes, T is tokens, D the hidden size, H heads, K the key and V the value width of a head. T and H are this
//! rank's share: a sublayer cuts its axes as it declares them, and its forward names no rank.

mod attention;
mod delta_mixer;
mod mamba2;
mod mla;
mod mlp;
mod moe;

use self::attention::SelfAttention;
use self::delta_mixer::DeltaMixer;
use self::mamba2::Mamba2;
use self::mla::Mla;
use self::mlp::Mlp;
use self::moe::Moe;
use crate::error::Result;
use crate::params::{Axis, Declare};
use crate::spec::{MixerSpec, MlpSpec, ModelSpec};
use crate::tape::{Context, Linear, Tape, Var};

/// A function from the stream `[T, D]` to what is added to it.
pub(crate) trait Sublayer: Send + Sync {
    fn forward(&self, t: &mut Tape, x: Var, context: &Context) -> Result<Var>;

    /// A token's mean multiply-adds in the forward, other than those with the matrices that every token meets.
    fn mixing_cost(&self, _seq_len: usize) -> f64 {
        0.0
    }
}

pub(crate) fn mixer(declare: &mut Declare, model: &ModelSpec, spec: &MixerSpec) -> Box<dyn Sublayer> {
    match spec {
        MixerSpec::Gdn(spec) => Box::new(DeltaMixer::gdn(declare, model, spec)),
        MixerSpec::Kda(spec) => Box::new(DeltaMixer::kda(declare, model, spec)),
        MixerSpec::Mamba2(spec) => Box::new(Mamba2::new(declare, model, spec)),
        MixerSpec::Attention(spec) => Box::new(SelfAttention::new(declare, model, spec)),
        MixerSpec::Mla(spec) => Box::new(Mla::new(declare, model, spec)),
    }
}

pub(crate) fn mlp(declare: &mut Declare, model: &ModelSpec, spec: &MlpSpec) -> Box<dyn Sublayer> {
    match spec {
        &MlpSpec::SwiGlu(dense) => Box::new(Mlp::new(declare, model, dense, true)),
        &MlpSpec::Gelu(dense) => Box::new(Mlp::new(declare, model, dense, false)),
        MlpSpec::Moe(spec) => Box::new(Moe::new(declare, model, spec)),
    }
}

/// A sublayer's last projection, back to the stream.
fn output(declare: &mut Declare, model: &ModelSpec, name: &str, input: Axis, bias: bool) -> Linear {
    Linear::new(&mut declare.with_std(output_std(model)), &[(name, Axis::padded(model.hidden_size))], input, bias)
}

fn output_std(model: &ModelSpec) -> f64 {
    model.init_std / if model.scale_output_init { (2.0 * model.layers() as f64).sqrt() } else { 1.0 }
}
