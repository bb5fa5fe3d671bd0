//! A rank's connection to the coordinator. Each direction has a thread, so that no other thread waits for the network.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use super::client::Event;
use super::coordinator::Coordinator;
use super::handle::{ConfirmChannel, Control, SendBytes};
use super::rendezvous::Rendezvous;
use super::wire::{self, ClientMessage, MAX_BYTES, ServerMessage};
use crate::{Error, Failure, Result};

/// A connection that has yet to be made, with the queues that it will serve.
pub(super) struct ClientConnection {
    rendezvous: Rendezvous,
    outbox: Receiver<ClientMessage>,
    /// On rank 0, the queues for the other ranks' inputs to [`Control::confirm`].
    parts: Vec<Sender<Vec<u8>>>,
    /// On the other ranks, the queue for rank 0's answers to [`Control::confirm`].
    answers: Sender<Vec<u8>>,
}

impl ClientConnection {
    /// Returns the connection, the rank's handle, and a sender whose messages queue until the connection is up.
    pub fn new(rendezvous: Rendezvous) -> (Self, Control, Sender<ClientMessage>) {
        let (outgoing, outbox) = mpsc::channel();
        let (answers, answered) = mpsc::channel();
        let sender_of = |wrap: fn(_) -> ClientMessage| -> SendBytes {
            let outgoing = outgoing.clone();
            Box::new(move |bytes| drop(outgoing.send(wrap(bytes.into()))))
        };
        let (parts, channel) = if rendezvous.placement.rank == 0 {
            let (senders, parts) = (1..rendezvous.placement.size).map(|_| mpsc::channel()).unzip();
            (senders, ConfirmChannel::Rank0 { parts, announce: sender_of(ClientMessage::Answer) })
        } else {
            (Vec::new(), ConfirmChannel::Member { submit: sender_of(ClientMessage::Part), answers: answered })
        };
        (Self { rendezvous, outbox, parts, answers }, Control::new(channel), outgoing)
    }

    /// Connects to the coordinator, which rank 0 first opens, and then carries messages both ways.
    pub fn run(self, events: &Sender<Event>) {
        if let Err(error) = self.carry(events) {
            let _ = events.send(Event::Unreachable(Failure::new(&error, error.is_refusal())));
        }
    }

    fn carry(self, events: &Sender<Event>) -> Result<()> {
        let Self { rendezvous, outbox, parts, answers } = self;
        let failed = |error| Error::Transport(format!("the control channel cannot start: {error}"));
        if rendezvous.placement.rank == 0 {
            let coordinator = Coordinator::open(rendezvous.publish()?, parts, rendezvous.timeout).map_err(failed)?;
            thread::Builder::new().name("coordinator".into()).spawn(move || coordinator.serve()).map_err(failed)?;
        }
        let (stream, coordinator) = rendezvous.connect()?;
        let _ = events.send(Event::Received(ServerMessage::Welcome(coordinator)));
        let stream = Arc::new(stream);
        let incoming = stream.clone();
        let events = events.clone();
        let mut answers = Some(answers);
        let read = move || {
            while let Ok(message) = wire::receive(&*incoming, MAX_BYTES) {
                // Wakes a confirmation that can no longer be answered.
                answers.take_if(|_| matches!(message, ServerMessage::JobEnded(_)));
                match message {
                    ServerMessage::Answer(answer) => {
                        answers.iter().for_each(|answers| drop(answers.send(answer.to_vec())))
                    }
                    message => drop(events.send(Event::Received(message))),
                }
            }
            let _ = events.send(Event::Closed);
        };
        thread::Builder::new().name("control reader".into()).spawn(read).map_err(failed)?;
        // The reader reports a broken connection.
        let _ = outbox.iter().try_for_each(|message| wire::send(&*stream, &message));
        Ok(())
    }
}
