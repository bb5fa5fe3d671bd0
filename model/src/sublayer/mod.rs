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

use primus_rt_collectives::Layout;

use self::attention::SelfAttention;
use self::delta_mixer::DeltaMixer;
use self::mamba2::Mamba2;
use self::mla::Mla;
use self::mlp::Mlp;
use self::moe::Moe;
use crate::api::{self, Sublayer, bridge};
use crate::autograd::{Tape, Var};
use crate::error::{Fault, Result};
use crate::nn::{Context, Linear};
use crate::params::{self, Declare, Dim};
use crate::partition::Partition;
use crate::spec::{CustomSpec, MixerSpec, MlpSpec, ModelSpec};

/// A built-in [`Sublayer`], which may use the tape's fused ops too. Those are no part of the public API.
trait Fused: Send + Sync {
    fn forward(&self, t: &mut Tape, x: Var, context: &Context) -> Result<Var>;

    /// The projection that `forward` starts with, if nothing else reads `x`. The norm in front may then be left to its quantizer.
    fn sole_reader(&self) -> Option<Linear> {
        None
    }

    /// A token's mean multiply-adds in the forward, other than those with the matrices that every token meets.
    fn mixing_cost(&self, _seq_len: usize) -> f64 {
        0.0
    }
}

struct Builtin<T>(T);

impl<T: Fused> Sublayer for Builtin<T> {
    fn forward(&self, t: &mut api::Tape, x: api::Var) -> api::Result<api::Var> {
        self.0.forward(&mut t.inner, x.0, t.context).map(api::Var).map_err(api::Error)
    }

    fn mixing_cost(&self, seq_len: usize) -> f64 {
        self.0.mixing_cost(seq_len)
    }
}

/// A sublayer whose parameters are declared.
pub(crate) struct Built {
    pub sublayer: Box<dyn Sublayer>,
    /// See [`Fused::sole_reader`].
    pub sole_reader: Option<Linear>,
}

impl Built {
    fn fused(sublayer: impl Fused + 'static) -> Result<Self> {
        Ok(Self { sole_reader: sublayer.sole_reader(), sublayer: Box::new(Builtin(sublayer)) })
    }

    fn custom(declare: &mut Declare, model: &ModelSpec, spec: &CustomSpec) -> Result<Self> {
        Ok(Self { sublayer: api::Declare::build(declare, model, spec)?, sole_reader: None })
    }
}

pub(crate) fn mixer(declare: &mut Declare, model: &ModelSpec, spec: &MixerSpec) -> Result<Built> {
    match spec {
        MixerSpec::Gdn(spec) => Built::fused(DeltaMixer::gdn(declare, model, spec)),
        MixerSpec::Kda(spec) => Built::fused(DeltaMixer::kda(declare, model, spec)),
        MixerSpec::Mamba2(spec) => Built::fused(Mamba2::new(declare, model, spec)),
        MixerSpec::Attention(spec) => Built::fused(SelfAttention::new(declare, model, spec)),
        MixerSpec::Mla(spec) => Built::fused(Mla::new(declare, model, spec)),
        &MixerSpec::Custom { index } => Built::custom(declare, model, &model.custom[index]),
    }
}

pub(crate) fn mlp(declare: &mut Declare, model: &ModelSpec, spec: &MlpSpec) -> Result<Built> {
    match spec {
        &MlpSpec::SwiGlu(dense) => Built::fused(Mlp::new(declare, model, dense, true)),
        &MlpSpec::Gelu(dense) => Built::fused(Mlp::new(declare, model, dense, false)),
        MlpSpec::Moe(spec) => Built::fused(Moe::new(declare, model, spec)),
        &MlpSpec::Custom { index } => Built::custom(declare, model, &model.custom[index]),
    }
}

/// Why a program's sublayer cannot run in `layout`, if it cannot.
pub(crate) fn layout_fault(model: &ModelSpec, spec: &CustomSpec, layout: Layout) -> Option<Fault> {
    let mut scratch = params::ParamLayout::new(Partition { rank: 0, of: layout.tp }, Partition::WHOLE);
    let built = Built::custom(&mut scratch.unit(model.init_std), model, spec);
    let problem = built.and_then(|built| built.sublayer.check_layout(layout).map_err(bridge::cause)).err()?;
    let is_mlp = model.blocks.iter().any(|block| block.custom()[1].is_some_and(|index| model.custom[index] == *spec));
    Some(Fault::new(if is_mlp { "model.mlp" } else { "model.pattern" }, format!("{:?}", spec.name), problem))
}

/// A sublayer's last projection, back to the stream.
fn output(declare: &mut Declare, model: &ModelSpec, name: &str, input: Dim, bias: bool) -> Linear {
    Linear::new(&mut declare.with_std(output_std(model)), &[(name, Dim::padded(model.hidden_size))], input, bias)
}

fn output_std(model: &ModelSpec) -> f64 {
    model.init_std / if model.scale_output_init { (2.0 * model.layers() as f64).sqrt() } else { 1.0 }
}
