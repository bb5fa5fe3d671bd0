//! The models of primus-rt: what they are, how they run forward and backward, and where their parameters live.
//!
//! - A [`ModelSpec`] is a model as data, from [`Sizes`] or from a Hugging Face folder ([`read_spec`]).
//! - A [`Model`] knows its tensors and costs, and holds no weights.
//! - A [`Stage`] runs one rank's part of it, in any layout.
//! - Its [`ShardedParams`] hold the weights and gradients. Outside, those are [`Region`]s of whole tensors.
//! - An [`Optimizer`] holds its own state, and updates the weights.
//!
//! ```
//! use primus_rt_collectives::Mesh;
//! use primus_rt_kernels::{DType, Device, Tensor};
//! use primus_rt_model::{AdamW, Algorithm, Optimizer, OptimizerOptions, Update};
//! use primus_rt_model::{Goal, MicroBatch, Model, Purpose, Sizes, Stage, StageOptions};
//!
//! let (model, device) = (Model::new(&Sizes::new(32, 2).spec(257)?)?, Device::cpu());
//! let mut stage = Stage::new(&model, &device, &Mesh::single(), &StageOptions::new(DType::F32, Purpose::Train))?;
//! stage.shards.initialize(0)?;
//! let algorithm = Algorithm::AdamW(AdamW { betas: [0.9, 0.95], eps: 1e-8 });
//! let options = OptimizerOptions { algorithm, weight_decay: 0.1, max_grad_norm: 1.0 };
//! let mut optimizer = Optimizer::new(&stage.shards, &options)?;
//!
//! let batch = MicroBatch { seq_len: 3, tokens: &[7, 8, 9], targets: &[8, 9, 10], positions: &[0, 1, 2] };
//! let loss = Tensor::zeros(&device, DType::F32, 1, 1)?;
//! let (_, pass) = stage.forward(0..model.units(), &batch, None, Goal::Train { loss: &loss, step_targets: 3 })?;
//! stage.backward(pass, None, true)?;
//! let grad_norm = stage.reduce_gradients()?;
//! optimizer.update(&mut stage.shards, &grad_norm, Update { lr: 3e-4, number: 1 })?;
//! assert!((loss.to_f32()?[0] / 3.0 - 257f32.ln()).abs() < 0.5);
//! # Ok::<(), primus_rt_model::Error>(())
//! ```

pub mod api;
mod autograd;
mod contiguous;
mod convert;
mod decoder;
mod error;
mod hf;
mod layer;
mod model;
mod named;
mod nn;
mod objective;
mod observe;
mod optim;
mod options;
mod parallel;
mod params;
mod partition;
mod single_layer;
mod spec;
mod stage;
mod statistics;
mod sublayer;
#[cfg(test)]
mod tests;
mod tokens;
mod transformer;
mod tuning;
mod zero;

pub use api::bridge::Exchange;
pub use convert::{Conversion, MixerStart};
pub use decoder::Decoder;
pub use error::{Error, Fault, Result};
pub use hf::{
    Contents, CopiedTensor, Export, FileTensor, PeftExport, Pretrained, QueryScales, WEIGHT_FILES, read_notes,
    read_settings, read_spec, untrained_by_config,
};
pub use model::Model;
pub use named::Named;
pub use objective::{Distillation, Losses, Objective};
pub use optim::{AdamW, Algorithm, GradNorm, Muon, Optimizer, OptimizerOptions, Update};
pub use options::{Balancing, Fp8Recipe, KeptInBf16, Purpose, Recompute, StageOptions, Zero};
pub use params::{Adapters, ParamGroup, ParamGroups, RandomWeights, Region, State};
pub use spec::{
    AttentionSizes, ConvSizes, CustomSpec, DeltaRuleSizes, Mamba2Sizes, MixerKind, MlaSizes, MlpKind, ModelSpec,
    MoeSizes, NormKind, NormPosition, OutputGate, Overrides, QkNorm, RopeScaling, RouterKind, Sizes, SublayerCode,
};
pub use stage::{Goal, Pass, Stage, WeightPass};
pub use statistics::{ExpertLoad, RunningStats, Saturation, Statistics, StepEnd};
pub use tokens::MicroBatch;
pub use zero::{ShardedParams, Stored};
