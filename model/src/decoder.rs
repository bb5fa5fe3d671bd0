//! Running a model on a sequence that grows.

use primus_rt_kernels::ops::Sequences;

use crate::error::{Error, Result};
use crate::model::Model;
use crate::params::Shards;
use crate::tape::{Cache, Context, Pass, Tape};

/// One sequence of one model, with the recurrent states, keys and values that its tokens have left.
pub struct Decoder {
    /// Absent after a failure, which may have left it half updated.
    cache: Option<Cache>,
}

impl Decoder {
    /// An empty sequence with room for `max_tokens`. Its memory is taken at the first [`feed`](Self::feed).
    pub fn new(max_tokens: usize) -> Self {
        Self { cache: Some(Cache::new(max_tokens)) }
    }

    /// Appends `tokens`, and returns the logits of the token after them. It waits for the device.
    pub fn feed(&mut self, model: &Model, shards: &mut Shards, tokens: &[i32]) -> Result<Vec<f32>> {
        let mut cache = self.cache.take().ok_or_else(|| Error::Misuse("this decoder has failed before".into()))?;
        let capacity = cache.capacity.min(model.spec.max_length().unwrap_or(i32::MAX as usize));
        let (count, room) = (tokens.len(), capacity - cache.tokens);
        if !(1..=room).contains(&count) {
            return Err(Error::Misuse(format!("a decoder with room for {room} tokens was fed {count}")));
        }
        let positions: Vec<_> = (cache.tokens as i32..).take(count).collect();
        let sequences = &Sequences::continuing(shards.device(), count, &positions)?;
        let context = Context { sequences, cache: Some(&cache) };
        let last = |t: &mut Tape, x| t.logits(&x, count - 1..count, model.head);
        let logits = model.run(&mut Pass::new(false), shards, [tokens, &positions], context, |_| Ok(()), last)?;
        cache.advance(count);
        self.cache = Some(cache);
        Ok(logits)
    }
}
