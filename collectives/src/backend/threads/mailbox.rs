//! One rank's mailbox: the batch of sends and receives that it is in, and the messages that wait for it.

use std::collections::BTreeMap;

use crate::backend::Label;

#[derive(Default)]
pub(super) struct Mailbox {
    pub rank_state: RankState,
    /// Messages that the rank has not asked for yet, oldest first.
    pub inbox: Vec<Message>,
    /// Whether the rank is still blocked in `batch`.
    pub waits: bool,
    pub batch: Batch,
}

/// The sends and receives of one call.
#[derive(Default)]
pub(super) struct Batch {
    pub label: Label,
    pub posted: Vec<PostedReceive>,
    pub received: Vec<Vec<u8>>,
    /// In strict mode, the ranks that have yet to receive the batch's messages.
    pub receivers: Vec<usize>,
    /// In strict mode, how many messages the batch sends to each peer, and how many it receives from it.
    pub links: BTreeMap<usize, [usize; 2]>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum RankState {
    #[default]
    Running,
    Succeeded,
    Failed,
    /// The rank waited for another that had failed.
    Aborted,
}

pub(super) struct Message {
    pub source: usize,
    pub label: Label,
    /// In strict mode, the counts of sends and receives that the receiver's batch must have with the source.
    pub mirror: Option<[usize; 2]>,
    pub bytes: Vec<u8>,
}

/// A receive that no message has matched yet.
pub(super) struct PostedReceive {
    pub source: usize,
    pub length: usize,
    /// The message's index in the batch's `received`.
    pub slot: usize,
}

impl Batch {
    pub fn new(label: Label, outgoing: &[(usize, Vec<u8>)], incoming: &[(usize, usize)], strict: bool) -> Self {
        let posted =
            incoming.iter().zip(0..).map(|(&(source, length), slot)| PostedReceive { source, length, slot }).collect();
        let mut batch = Self { label, posted, received: vec![Vec::new(); incoming.len()], ..Self::default() };
        if strict {
            batch.receivers = outgoing.iter().map(|&(receiver, _)| receiver).collect();
            outgoing.iter().for_each(|&(receiver, _)| batch.links.entry(receiver).or_default()[0] += 1);
            incoming.iter().for_each(|&(source, _)| batch.links.entry(source).or_default()[1] += 1);
        }
        batch
    }

    pub fn sources(&self) -> impl Iterator<Item = usize> {
        self.posted.iter().map(|posted| posted.source)
    }

    pub fn is_served(&self) -> bool {
        self.posted.is_empty() && self.receivers.is_empty()
    }

    /// Why `message` is not what `receiver`, in this batch, expects.
    pub fn mismatch(&self, receiver: usize, length: usize, message: &Message) -> Option<String> {
        let Message { source, label, .. } = message;
        let bytes = message.bytes.len();
        if (self.label, length) != (*label, bytes) {
            return Some(format!(
                "the ranks are in different collectives: rank {source} sent {bytes} bytes in {label}, \
                 and rank {receiver} expects {length} in {}",
                self.label
            ));
        }
        let (own, expected) = self.links.get(source).zip(message.mirror).filter(|(own, expected)| *own != expected)?;
        Some(format!(
            "batches do not mirror each other in {label}: rank {receiver} has {own:?} sends and receives with \
             rank {source}, whose batch needs {expected:?}"
        ))
    }
}

impl Mailbox {
    pub fn has_failed(&self) -> bool {
        matches!(self.rank_state, RankState::Failed | RankState::Aborted)
    }

    pub fn describe(&self, rank: usize) -> String {
        let Batch { label, receivers, links, .. } = &self.batch;
        let sources: Vec<usize> = self.batch.sources().collect();
        let need = match (&receivers[..], &sources[..]) {
            _ if self.rank_state != RankState::Running => return format!("rank {rank} has ended"),
            ([], []) => format!("for the batches of {:?} to end", links.keys()),
            (_, []) => format!("to send to {receivers:?}"),
            ([], _) => format!("to receive from {sources:?}"),
            _ => format!("to send to {receivers:?} and receive from {sources:?}"),
        };
        format!("rank {rank} waits in {label} {need}")
    }
}
