//! Autoregressive decoding: running a model on a sequence that grows.

use std::rc::Rc;

use primus_rt_kernels::ops::Sequences;

use crate::error::{Error, Result};
use crate::nn::{DecodeCache, SequenceMode, TokenInfo};
use crate::stage::Stage;
use crate::tokens::LocalBatch;

/// One sequence that is being decoded, with its KV cache and recurrent states.
pub struct Decoder {
    /// `None` after a failure, which may have left the cache half updated.
    cache: Option<Rc<DecodeCache>>,
}

impl Decoder {
    /// An empty sequence with room for `max_tokens`. Its memory is taken at the first [`feed`](Self::feed).
    pub fn new(max_tokens: usize) -> Self {
        Self { cache: Some(Rc::new(DecodeCache::new(max_tokens))) }
    }

    /// Appends `ids`, and returns the logits of the token after them. It waits for the device.
    ///
    /// `stage` must be the whole model on one rank.
    pub fn feed(&mut self, stage: &mut Stage, ids: &[i32]) -> Result<Vec<f32>> {
        let cache = self.cache.take().ok_or_else(|| Error::Misuse("this decoder has failed before".into()))?;
        let capacity = cache.capacity.min(stage.spec.max_length().unwrap_or(i32::MAX as usize));
        let count = ids.len();
        let room = capacity - cache.tokens();
        if !(1..=room).contains(&count) {
            return Err(Error::Misuse(format!("a decoder with room for {room} tokens was fed {count}")));
        }
        let positions: Vec<_> = (cache.tokens() as i32..).take(count).collect();
        let sequences = Sequences::continuing(stage.ctx().device, count, &positions)?;
        let mode = SequenceMode::Decode(Rc::clone(&cache));
        let info =
            TokenInfo { sequences, mode, router_tokens: None, placement: None, rope_frequencies: Default::default() };
        let batch = LocalBatch { ids: ids.to_vec(), targets: Vec::new(), positions, info };

        let last = stage.transformer.last_unit();
        let head = stage.transformer.head;
        let mut logits = Vec::new();
        let _ = stage.run(0..last + 1, &batch, None, false, |t, unit, stream| {
            if unit == last {
                logits = t.logits(&stream.sum()?.rows(count - 1..count)?, head)?;
            }
            Ok((unit < last).then_some(stream))
        })?;
        cache.advance(count);
        self.cache = Some(cache);
        Ok(logits)
    }
}
