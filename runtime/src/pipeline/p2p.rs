//! Point-to-point transfers of activations and their gradients between pipeline stages.

use std::collections::{HashMap, VecDeque};

use primus_rt_collectives::{Group, Pending};
use primus_rt_kernels::Tensor;

use super::{Message, P2pBatch};
use crate::{Error, Result};

/// The most exchanges in flight. Each holds its tensors until it is waited for, and in a steady pipeline older ones
/// have ended.
const MOST_IN_FLIGHT: usize = 3;

/// The tensors between pipeline chunks, from when they are computed or expected until they are read or sent.
pub(super) struct P2pBuffers<'a> {
    group: &'a Group,
    /// The tensors that are on this rank.
    ready: HashMap<Message, Tensor>,
    /// The unfinished exchanges, oldest first, each with the messages that it receives.
    in_flight: VecDeque<(Vec<Message>, Pending<Vec<Tensor>>)>,
}

impl<'a> P2pBuffers<'a> {
    pub fn new(group: &'a Group) -> Self {
        Self { group, ready: HashMap::new(), in_flight: VecDeque::new() }
    }

    /// Starts the sends and receives of `exchange`. `buffer` allocates the tensor for each message that is received.
    pub fn start(&mut self, exchange: &P2pBatch, buffer: impl Fn(Message) -> Result<Tensor>) -> Result<()> {
        self.wait_until(|p2p| p2p.in_flight.len() < MOST_IN_FLIGHT)?;
        let sends = exchange.sends.iter().map(|&(peer, message)| Ok((peer, self.take(message)?)));
        let sends = sends.collect::<Result<_>>()?;
        let receives = exchange.receives.iter().map(|&(peer, message)| Ok((peer, buffer(message)?)));
        let pending = self.group.exchange(sends, receives.collect::<Result<_>>()?)?;
        self.in_flight.push_back((exchange.receives.iter().map(|&(_, message)| message).collect(), pending));
        Ok(())
    }

    /// Keeps a pass's output, if it has one, until it is sent or read.
    pub fn put(&mut self, output: Option<(Message, Tensor)>) {
        self.ready.extend(output);
    }

    /// Takes the tensor of `message`, after waiting for it if it is still being received.
    pub fn take(&mut self, message: Message) -> Result<Tensor> {
        self.wait_until(|p2p| p2p.ready.contains_key(&message))?;
        self.ready.remove(&message).ok_or_else(|| Error::failed(format!("internal error: {message:?} never came")))
    }

    /// Waits for all exchanges.
    pub fn finish(&mut self) -> Result<()> {
        self.wait_until(|p2p| p2p.in_flight.is_empty())
    }

    /// Waits for the oldest exchanges. That orders a GPU's streams, and does not block the host.
    fn wait_until(&mut self, is_enough: impl Fn(&Self) -> bool) -> Result<()> {
        while !is_enough(self)
            && let Some((messages, pending)) = self.in_flight.pop_front()
        {
            self.ready.extend(messages.into_iter().zip(pending.wait()?));
        }
        Ok(())
    }
}
