//! What MoE routers need to know about a micro-batch's tokens in training.

use primus_rt_collectives::Axis;
use primus_rt_kernels::{DType, Tensor};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::autograd::Ctx;
use crate::error::Result;
use crate::parallel::ZigzagLayout;
use crate::partition::Partition;
use crate::statistics::ExpertLoads;

/// The routers' inputs besides the activations, for this rank's rows of the residual stream.
#[derive(Clone)]
pub(crate) struct RouterTokens {
    /// The index of each row's sequence, or −1 for padding.
    pub sequences: Tensor,
    /// Each sequence's weight in the load-balancing loss.
    pub factors: Tensor,
    /// `[rows, experts]`: router biases so large that they alone choose the experts, if `verify` has pinned the routes.
    pub pins: Option<Tensor>,
}

impl RouterTokens {
    /// Builds the routers' inputs for this rank. `ids` are the input tokens of the whole micro-batch.
    pub fn new(ctx: Ctx, zigzag: ZigzagLayout, ids: &[i32], loads: &ExpertLoads) -> Result<Self> {
        let rows = Partition::in_group(ctx.group(Axis::Tp)).range(zigzag.rows());
        let own = |values: &[i32]| zigzag.select(values, -1)[rows.clone()].to_vec();
        let sequences: Vec<_> = (0..ids.len()).map(|token| (token / zigzag.seq_len) as i32).collect();
        let pins = || {
            let offsets: Vec<_> = (0..ids.len()).map(|token| (token % zigzag.seq_len) as i32).collect();
            let tokens = own(ids).into_iter().zip(own(&offsets));
            let pins = tokens.flat_map(|(id, offset)| (0..loads.experts()).map(move |expert| pin(id, offset, expert)));
            Tensor::from_f32(ctx.device, DType::F32, rows.len(), loads.experts(), &Vec::from_iter(pins))
        };
        let pins = match &loads.kept_pins {
            None => loads.pinned.then(pins).transpose()?,
            Some(kept) => {
                let first = kept.get().cloned().map_or_else(pins, Ok)?;
                Some(kept.get_or_init(|| first).rows(0..rows.len())?)
            }
        };
        let weights = vec![loads.balancing.sequence_weight as f32; zigzag.sequences];
        Ok(Self {
            sequences: Tensor::from_i32(ctx.device, &own(&sequences))?,
            factors: Tensor::from_f32(ctx.device, DType::F32, 1, zigzag.sequences, &weights)?,
            pins,
        })
    }
}

/// A pseudo-random bias for a token and an expert. It is at least 2³², so adding a score to it changes no bit.
fn pin(id: i32, offset: i32, expert: usize) -> f32 {
    let hash = xxh3_64_with_seed([id, offset].map(i32::to_le_bytes).as_flattened(), expert as u64);
    (hash | 1 << 32) as f32
}
