//! The back end of CPU ranks that are the threads of one process.

mod mailbox;
mod mailboxes;

use std::sync::Arc;

pub(crate) use self::mailboxes::Mailboxes;
use super::host::{self, Transport};
use super::{Backend, Label};
use crate::Result;

/// The back end of the group of all `size` threads that share `mailboxes`.
pub(crate) fn world(mailboxes: Arc<Mailboxes>, rank: usize, size: usize) -> Arc<dyn Backend> {
    host::world(Arc::new(Endpoint { mailboxes, rank }), rank, size)
}

/// One rank's access to the mailboxes.
struct Endpoint {
    mailboxes: Arc<Mailboxes>,
    rank: usize,
}

impl Transport for Endpoint {
    fn swap(&self, label: Label, outgoing: Vec<(usize, Vec<u8>)>, incoming: &[(usize, usize)]) -> Result<Vec<Vec<u8>>> {
        self.mailboxes.swap(self.rank, label, outgoing, incoming)
    }
}
