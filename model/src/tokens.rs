//! A micro-batch, and the share of it that one rank works on.

use std::rc::Rc;
use std::sync::Arc;

use primus_rt_collectives::Mesh;
use primus_rt_kernels::ops::Sequences;

use crate::autograd::Ctx;
use crate::error::{Error, Result};
use crate::nn::{ContextExchange, RouterTokens, SequenceMode, TokenInfo};
use crate::parallel::{TokenPlacement, ZigzagLayout};

/// Whole sequences of one length, one after another. Each slice has one entry for each token.
#[derive(Clone, Copy, Debug)]
pub struct MicroBatch<'a> {
    /// Tokens per sequence.
    pub seq_len: usize,
    /// The input ids.
    pub tokens: &'a [i32],
    /// The ids to predict, or −1 where a token has no loss.
    pub targets: &'a [i32],
    /// Each token's position in its document. A zero starts a new document, which sees nothing before it.
    pub positions: &'a [i32],
}

impl MicroBatch<'_> {
    /// This rank's place in the batch's zigzag layout. `halo` is how many tokens the model's convolutions look back.
    pub(crate) fn zigzag(&self, mesh: &Mesh, halo: usize) -> Result<ZigzagLayout> {
        let tokens = self.tokens.len();
        let whole = tokens > 0 && tokens.is_multiple_of(self.seq_len);
        if !whole || self.targets.len() != tokens || self.positions.len() != tokens {
            return Err(Error::Misuse(
                "a micro-batch needs whole sequences, with a target and a position per token".into(),
            ));
        }
        Ok(ZigzagLayout::new(mesh, tokens / self.seq_len, self.seq_len, halo))
    }
}

/// One context-parallel rank's share of a micro-batch. Each vector has one entry for each of the rank's rows.
#[derive(Clone)]
pub(crate) struct LocalBatch {
    pub ids: Vec<i32>,
    pub targets: Vec<i32>,
    pub positions: Vec<i32>,
    pub info: TokenInfo,
}

impl LocalBatch {
    /// Selects this rank's rows of `batch`. Each padding token becomes a document of its own, with no loss.
    pub fn new(
        ctx: Ctx,
        batch: &MicroBatch,
        zigzag: ZigzagLayout,
        exchange: &Arc<dyn ContextExchange>,
    ) -> Result<Self> {
        let positions = zigzag.select(batch.positions, 0);
        let loads = ctx.stats.expert_loads();
        let router_tokens = loads.map(|loads| RouterTokens::new(ctx, zigzag, batch.tokens, loads)).transpose()?;
        let (mode, sequences) = if zigzag.runs() > 1 {
            let segments = segment_documents(ctx, batch, zigzag.after_ulysses())?;
            let mode = SequenceMode::ContextParallel { zigzag, segments, exchange: Arc::clone(exchange) };
            (mode, Sequences::continuing(ctx.device, zigzag.run_length, &positions)?)
        } else {
            (SequenceMode::Local, Sequences::new(ctx.device, zigzag.run_length, &positions)?)
        };
        let placement = Some(Rc::new(TokenPlacement::new(zigzag, batch.positions)));
        let info = TokenInfo { sequences, mode, router_tokens, placement, rope_frequencies: Default::default() };
        Ok(Self { ids: zigzag.select(batch.tokens, 0), targets: zigzag.select(batch.targets, -1), positions, info })
    }
}

/// The document boundaries in each part of `segments`, the layout in which ring attention runs.
fn segment_documents(ctx: Ctx, batch: &MicroBatch, segments: ZigzagLayout) -> Result<Rc<[Sequences]>> {
    let positions = segments.select(batch.positions, 0);
    let parts = positions.chunks(segments.sequences * segments.run_length);
    Ok(parts.map(|part| Sequences::continuing(ctx.device, segments.run_length, part)).collect::<Result<_, _>>()?)
}
