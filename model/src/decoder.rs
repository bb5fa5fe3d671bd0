//! Running a model on a sequence that grows.

use std::rc::Rc;

use primus_rt_kernels::ops::Sequences;

use crate::error::{Error, Result};
use crate::nn::{Cache, Context, SequenceMode};
use crate::stage::Stage;
use crate::tokens::Tokens;

/// One sequence of one model, with the recurrent states, keys and values that its tokens have left.
pub struct Decoder {
    /// Absent after a failure, which may have left it half updated.
    cache: Option<Rc<Cache>>,
}

impl Decoder {
    /// An empty sequence with room for `max_tokens`. Its memory is taken at the first [`feed`](Self::feed).
    pub fn new(max_tokens: usize) -> Self {
        Self { cache: Some(Rc::new(Cache::new(max_tokens))) }
    }

    /// Appends `ids`, and returns the logits of the token after them. It waits for the device.
    ///
    /// `stage` must be the whole model on one rank.
    pub fn feed(&mut self, stage: &mut Stage, ids: &[i32]) -> Result<Vec<f32>> {
        let cache = self.cache.take().ok_or_else(|| Error::Misuse("this decoder has failed before".into()))?;
        let capacity = cache.capacity.min(stage.spec.max_length().unwrap_or(i32::MAX as usize));
        let (count, room) = (ids.len(), capacity - cache.tokens());
        if !(1..=room).contains(&count) {
            return Err(Error::Misuse(format!("a decoder with room for {room} tokens was fed {count}")));
        }
        let positions: Vec<_> = (cache.tokens() as i32..).take(count).collect();
        let sequences = Sequences::continuing(stage.shards.device(), count, &positions)?;
        let context =
            Context { sequences, earlier: SequenceMode::Decode(Rc::clone(&cache)), owners: None, tokens: None };
        let tokens = Tokens { ids: ids.to_vec(), targets: Vec::new(), positions, context };

        let (last, head, mut logits) = (stage.transformer.last_unit(), stage.transformer.head, Vec::new());
        let _ = stage.run(0..last + 1, &tokens, None, false, |t, block, stream| {
            if block == last {
                logits = t.logits(&stream.sum()?.rows(count - 1..count)?, head)?;
            }
            Ok((block < last).then_some(stream))
        })?;
        cache.advance(count);
        self.cache = Some(cache);
        Ok(logits)
    }
}
