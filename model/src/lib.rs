//! The models of primus-rt: what they are, how they run forward and backward, and where their parameters live.
//!
//! - A [`ModelSpec`] is a model as data, from [`Sizes`] or from a Hugging Face folder ([`read_spec`]).
//! - A [`Model`] is its computation, and holds no weights.
//! - [`Shards`] hold one rank's weights, gradients and optimizer state. Outside, those are [`Region`]s of whole tensors.
//!
//! ```
//! use primus_rt_collectives::Mesh;
//! use primus_rt_kernels::ops::AdamW;
//! use primus_rt_kernels::{DType, Device, Tensor};
//! use primus_rt_model::{MicroBatch, Model, Purpose, Shards, Sizes};
//!
//! let (model, device) = (Model::new(&Sizes::new(32, 2).spec(257)?)?, Device::cpu());
//! let mut shards = Shards::new(&model, &device, &Mesh::single(), DType::F32, Purpose::Train)?;
//! shards.initialize(0)?;
//!
//! let batch = MicroBatch { seq_len: 3, tokens: &[7, 8, 9], targets: &[8, 9, 10], positions: &[0, 1, 2] };
//! let loss = Tensor::zeros(&device, DType::F32, 1, 1)?;
//! model.forward(&mut shards, &batch, &loss, 3)?.backward(&mut shards, true)?;
//! let norm_squared = shards.finish_gradients()?;
//! let adamw = AdamW { lr: 3e-4, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1, clip: 1.0, step: 1 };
//! shards.update(&adamw, &norm_squared)?;
//! assert!((loss.to_f32()?[0] / 3.0 - 257f32.ln()).abs() < 0.5);
//! # Ok::<(), primus_rt_model::Error>(())
//! ```

mod decoder;
mod error;
mod family;
mod model;
mod params;
mod spec;
mod sublayer;
mod tape;
#[cfg(test)]
mod tests;

pub use decoder::Decoder;
pub use error::{Error, Fault, Result};
pub use family::{Export, FileTensor, Pretrained, read_notes, read_spec};
pub use model::{MicroBatch, Model};
pub use params::{Purpose, Region, Shards, State};
pub use spec::{
    AttentionSizes, DeltaRuleSizes, Mamba2Sizes, MixerKind, MlaSizes, MlpKind, ModelSpec, NormKind, OutputGate,
    Overrides, QkNorm, RopeScaling, Sizes,
};
pub use tape::Pass;
