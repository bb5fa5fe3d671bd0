//! Asynchronous host-to-device copies, through pinned staging buffers.

use std::sync::Arc;

use super::vendor::{Context, Event, PinnedBuffer, Stream};
use crate::Result;

/// The largest upload that is staged. Larger ones are weights at start-up, which may as well wait.
const MAX_STAGED_BYTES: usize = 8 << 20;

/// Pinned staging buffers, each with an event that follows the last copy from it.
#[derive(Default)]
pub(super) struct Staging(Vec<(PinnedBuffer, Event)>);

impl Staging {
    pub fn upload(&mut self, context: &Arc<Context>, stream: &Stream, bytes: &[u8], address: u64) -> Result<()> {
        let len = bytes.len().max(4096).next_power_of_two();
        // Some hosts cannot lock pages.
        let Some(Ok(mut buffer)) = (len <= MAX_STAGED_BYTES).then(|| self.take(context, len)) else {
            // SAFETY: the bytes stay borrowed until the copy has run.
            return unsafe { stream.upload(bytes, address) }.and_then(|()| stream.synchronize());
        };
        let staged = &mut buffer.bytes()[..bytes.len()];
        staged.copy_from_slice(bytes);
        // SAFETY: the buffer is not written again until the event below is done, nor freed before the stream is idle.
        unsafe { stream.upload(staged, address)? };
        self.0.push((buffer, stream.record()?));
        Ok(())
    }

    fn take(&mut self, context: &Arc<Context>, len: usize) -> Result<PinnedBuffer> {
        // The list is in the stream's order, so if the first of this size is busy, all are.
        match self.0.iter().position(|(buffer, _)| buffer.len() == len) {
            Some(index) if self.0[index].1.is_done()? => Ok(self.0.remove(index).0),
            _ => PinnedBuffer::new(context, len),
        }
    }
}
