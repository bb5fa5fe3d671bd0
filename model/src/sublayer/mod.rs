//! The sublayers of a layer: mixers and MLPs. Each declares its parameters and writes its forward; the tape supplies
//! the backward.
//!
//! In shapes, T is tokens, D the hidden size, H heads, K the key and V the value width of a head. T and H are this
//! rank's share: a sublayer shards its dimensions as it declares them, and its forward names no rank.

mod attention;
mod delta_mixer;
mod gated_conv;
mod mamba2;
mod mla;
mod mlp;
mod moe;

use primus_rt_collectives::Layout;

use self::attention::SelfAttention;
use self::delta_mixer::DeltaMixer;
use self::gated_conv::GatedConv;
use self::mamba2::Mamba2;
use self::mla::Mla;
use self::mlp::Mlp;
use self::moe::Moe;
use crate::autograd::{Tape, Var};
use crate::error::{Error, Fault, Result};
use crate::nn::{Linear, LinearInput, TokenInfo};
use crate::params::{self, Declare, Dim};
use crate::partition::Partition;
use crate::spec::{CustomSpec, MixerSpec, MlpSpec, ModelSpec, OpSpec};

/// A mixer or an MLP whose parameters are declared. The layer adds the norms and the residual connection.
pub(crate) trait Sublayer: Send + Sync {
    /// Maps this rank's tokens `[T, D]` to the update of the residual stream.
    fn forward(&self, t: &mut Tape, x: LinearInput, tokens: &TokenInfo) -> Result<Var>;

    /// As [`Self::forward`], where only the backward is wanted. The result's value may be left unwritten.
    fn replay(&self, t: &mut Tape, x: LinearInput, tokens: &TokenInfo) -> Result<Var> {
        self.forward(t, x, tokens)
    }

    /// The column-parallel linear that alone reads `x`, if there is one and a row-parallel linear gives the result.
    ///
    /// It lets the norm in front quantize for that linear, tensor parallelism pipeline the norms on both sides, and the
    /// last linear add the residual stream. Only that last changes a result: a GPU may then round the sum just once.
    fn input_projection(&self) -> Option<Linear> {
        None
    }

    /// The forward's mean multiply-adds per token, besides the GEMMs with dense weight matrices.
    fn mixing_cost(&self, _seq_len: usize) -> f64 {
        0.0
    }

    /// Refuses a layout that a user's sublayer cannot run in. The spec checks the built-in ones.
    fn check_layout(&self, _layout: Layout) -> Result<()> {
        Ok(())
    }
}

/// Declares the parameters of a user's sublayer. It is the type behind a spec's [`SublayerCode`](crate::SublayerCode).
pub(crate) type BuildCustom =
    Box<dyn Fn(&mut Declare, &ModelSpec, &CustomSpec) -> Result<Box<dyn Sublayer>> + Send + Sync>;

/// Declares the parameters of a sublayer's op.
pub(crate) fn declare(declare: &mut Declare, model: &ModelSpec, op: &OpSpec) -> Result<Box<dyn Sublayer>> {
    match op {
        OpSpec::Mixer(spec) => mixer(declare, model, spec),
        OpSpec::Mlp(spec) => mlp(declare, model, spec),
    }
}

fn mixer(declare: &mut Declare, model: &ModelSpec, spec: &MixerSpec) -> Result<Box<dyn Sublayer>> {
    Ok(match spec {
        MixerSpec::Gdn(spec) => Box::new(DeltaMixer::gdn(declare, model, spec)),
        MixerSpec::Kda(spec) => Box::new(DeltaMixer::kda(declare, model, spec)),
        MixerSpec::Mamba2(spec) => Box::new(Mamba2::new(declare, model, spec)),
        MixerSpec::Attention(spec) => Box::new(SelfAttention::new(declare, model, spec)),
        MixerSpec::Mla(spec) => Box::new(Mla::new(declare, model, spec)),
        MixerSpec::Conv(spec) => Box::new(GatedConv::new(declare, model, spec)),
        &MixerSpec::Custom { index } => custom(declare, model, &model.custom[index])?,
    })
}

fn mlp(declare: &mut Declare, model: &ModelSpec, spec: &MlpSpec) -> Result<Box<dyn Sublayer>> {
    Ok(match spec {
        &MlpSpec::Dense(dense) => Box::new(Mlp::new(declare, model, dense)),
        MlpSpec::Moe(spec) => Box::new(Moe::new(declare, model, spec)),
        &MlpSpec::Custom { index } => custom(declare, model, &model.custom[index])?,
    })
}

fn custom(declare: &mut Declare, model: &ModelSpec, spec: &CustomSpec) -> Result<Box<dyn Sublayer>> {
    let Some(build) = spec.code.as_ref().and_then(|code| code.value.downcast_ref::<BuildCustom>()) else {
        let way_out = "open it with the program that registers that sublayer, such as the one that trained it";
        let name = &spec.name;
        return Err(Error::refused(format!(
            "the model has the sublayer {name:?}, which this program lacks; {way_out}"
        )));
    };
    build(declare, model, spec)
}

/// The reason why a user's sublayer cannot run in `layout`, if there is one.
pub(crate) fn layout_fault(model: &ModelSpec, spec: &CustomSpec, layout: Layout) -> Option<Fault> {
    let mut scratch = params::ParamLayout::new(Partition { rank: 0, of: layout.tp }, Partition::WHOLE);
    let built = custom(&mut scratch.unit(model.init_std), model, spec);
    let problem = built.and_then(|sublayer| sublayer.check_layout(layout)).err()?;
    let is_mlp = model.mlps().any(|mlp| matches!(*mlp, MlpSpec::Custom { index } if model.custom[index] == *spec));
    Some(Fault::new(if is_mlp { "model.mlp" } else { "model.pattern" }, format!("{:?}", spec.name), problem))
}

/// Declares a sublayer's output projection, back to the residual stream.
fn output(declare: &mut Declare, model: &ModelSpec, name: &str, input: Dim, bias: bool) -> Linear {
    Linear::new(&mut declare.with_std(output_std(model)), &[(name, Dim::padded(model.hidden_size))], input, bias)
}

fn output_std(model: &ModelSpec) -> f64 {
    model.init_std / if model.scale_output_init { (2.0 * model.layers() as f64).sqrt() } else { 1.0 }
}
