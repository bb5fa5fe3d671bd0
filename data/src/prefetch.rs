//! Prefetches batches on a background thread.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

const READY_ITEMS: usize = 2;

/// An iterator whose next items are made on a thread. It ends after an error; dropping it ends the thread.
pub struct Prefetcher<T> {
    ready: Option<Receiver<Result<T>>>,
    thread: Option<JoinHandle<()>>,
}

impl<T: Send + 'static> Prefetcher<T> {
    pub(crate) fn spawn(items: impl Iterator<Item = Result<T>> + Send + 'static) -> Result<Self> {
        let (sender, ready) = sync_channel(READY_ITEMS);
        let produce = move || {
            for item in items {
                let failed = item.is_err();
                if sender.send(item).is_err() || failed {
                    break;
                }
            }
        };
        let thread = thread::Builder::new().name("prefetch".into()).spawn(produce);
        let thread = thread.map_err(|cause| Error::Failed(format!("cannot start a thread to read data: {cause}")))?;
        Ok(Self { ready: Some(ready), thread: Some(thread) })
    }
}

impl<T> Iterator for Prefetcher<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        let item = self.ready.as_ref()?.recv().ok();
        // A panic on the thread must not pass for the end of the data.
        if item.is_none() && self.thread.take()?.join().is_err() {
            return Some(Err(Error::Failed("the thread that reads data panicked".into())));
        }
        item
    }
}

impl<T> Drop for Prefetcher<T> {
    fn drop(&mut self) {
        // With nobody listening the thread ends after its current item. Then no file is read any more.
        self.ready = None;
        self.thread.take().map(JoinHandle::join);
    }
}
