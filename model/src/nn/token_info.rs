//! What the ops that mix tokens need to know about them: their documents, and where the earlier tokens are.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use primus_rt_kernels::ops::{Attention, Sequences};
use primus_rt_kernels::{DType, Device, Tensor};

use super::decode_cache::DecodeCache;
use super::router_tokens::RouterTokens;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::parallel::{TokenPlacement, ZigzagLayout};
use crate::spec::RopeSpec;

/// Describes the tokens of one forward on one rank. Cheap to clone.
#[derive(Clone)]
pub(crate) struct TokenInfo {
    /// The document boundaries of this rank's rows.
    pub sequences: Sequences,
    pub mode: SequenceMode,
    /// The inputs of load balancing, when training a model with experts.
    pub router_tokens: Option<RouterTokens>,
    /// Every context rank's tokens. `None` when decoding.
    pub placement: Option<Rc<TokenPlacement>>,
    pub rope_frequencies: RopeFrequencies,
}

/// The frequencies of each kind of RoPE that a forward has used, so that they are uploaded once for all layers.
#[derive(Clone, Default)]
pub(crate) struct RopeFrequencies(Rc<RefCell<Vec<(RopeSpec, Tensor)>>>);

impl RopeFrequencies {
    pub fn get(&self, device: &Device, spec: RopeSpec) -> Result<Tensor> {
        let mut uploaded = self.0.borrow_mut();
        if let Some((_, frequencies)) = uploaded.iter().find(|(known, _)| *known == spec) {
            return Ok(frequencies.clone());
        }
        let values: Vec<_> = spec.frequencies().map(|frequency| frequency as f32).collect();
        let frequencies = Tensor::from_f32(device, DType::F32, 1, values.len(), &values)?;
        uploaded.push((spec, frequencies.clone()));
        Ok(frequencies)
    }
}

/// Where the earlier tokens of a rank's sequences are.
#[derive(Clone)]
pub(crate) enum SequenceMode {
    /// This rank holds whole sequences.
    Local,
    /// One sequence continues the tokens in the cache. There is no backward.
    Decode(Rc<DecodeCache>),
    /// This rank holds runs of longer sequences, whose other tokens are on other ranks.
    ContextParallel {
        zigzag: ZigzagLayout,
        /// The document boundaries of this ring rank's segments.
        segments: Rc<[Sequences]>,
        exchange: Arc<dyn ContextExchange>,
    },
}

/// How attention reaches the keys and values of other ranks under context parallelism.
pub(crate) trait ContextExchange: Send + Sync {
    /// From this rank's q, k and v, computes the output of its queries over the whole sequence.
    fn attend(&self, t: &mut Tape, qkv: [Var; 3], op: Attention, tokens: &TokenInfo) -> Result<Var>;
}

impl TokenInfo {
    /// The zigzag layout, under context parallelism.
    pub(super) fn zigzag(&self) -> Option<ZigzagLayout> {
        if let SequenceMode::ContextParallel { zigzag, .. } = self.mode { Some(zigzag) } else { None }
    }
}
