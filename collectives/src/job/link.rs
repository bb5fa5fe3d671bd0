//! A rank's connection to the hub: a thread for each direction, so that nothing else ever waits for the network.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use super::control::{Control, Post, Tally};
use super::follower::Event;
use super::hub::Hub;
use super::rendezvous::Rendezvous;
use super::wire::{self, MOST_BYTES, Order, Report};
use crate::{Error, Failure, Result};

pub(super) struct Link {
    rendezvous: Rendezvous,
    outbox: Receiver<Report>,
    /// On rank 0, where the hub puts the other ranks' parts of confirmations.
    parts: Vec<Sender<Vec<u8>>>,
    /// On the others, where the answers go.
    answers: Sender<Vec<u8>>,
}

impl Link {
    /// Also returns the rank's control, and the way to the hub. Reports queue there until the link is up.
    pub fn new(rendezvous: Rendezvous) -> (Self, Control, Sender<Report>) {
        let ((reports, outbox), (answers, answered)) = (mpsc::channel(), mpsc::channel());
        let post = |wrap: fn(_) -> Report| -> Post {
            let reports = reports.clone();
            Box::new(move |bytes| drop(reports.send(wrap(bytes.into()))))
        };
        let (parts, tally) = if rendezvous.placement.rank == 0 {
            let (senders, parts) = (1..rendezvous.placement.size).map(|_| mpsc::channel()).unzip();
            (senders, Tally::Lead { parts, announce: post(Report::Answer) })
        } else {
            (Vec::new(), Tally::Member { submit: post(Report::Part), answers: answered })
        };
        (Self { rendezvous, outbox, parts, answers }, Control::new(tally), reports)
    }

    /// Connects to the hub, which rank 0 first opens, and then carries messages both ways.
    pub fn run(self, events: &Sender<Event>) {
        if let Err(error) = self.carry(events) {
            let _ = events.send(Event::Unreachable(Failure::new(&error, error.is_refusal())));
        }
    }

    fn carry(self, events: &Sender<Event>) -> Result<()> {
        let Self { rendezvous, outbox, parts, answers } = self;
        let failed = |error| Error::Transport(format!("the control channel cannot start: {error}"));
        if rendezvous.placement.rank == 0 {
            let hub = Hub::open(rendezvous.publish()?, parts, rendezvous.timeout).map_err(failed)?;
            thread::Builder::new().name("hub".into()).spawn(move || hub.serve()).map_err(failed)?;
        }
        let (stream, hub) = rendezvous.connect()?;
        let _ = events.send(Event::Heard(Order::Welcome(hub)));
        let stream = Arc::new(stream);
        let (incoming, events, mut answers) = (stream.clone(), events.clone(), Some(answers));
        let read = move || {
            while let Ok(order) = wire::receive(&*incoming, MOST_BYTES) {
                // Wakes a confirmation that can no longer be answered.
                answers.take_if(|_| matches!(order, Order::Verdict(_)));
                match order {
                    Order::Answer(answer) => answers.iter().for_each(|answers| drop(answers.send(answer.to_vec()))),
                    order => drop(events.send(Event::Heard(order))),
                }
            }
            let _ = events.send(Event::Closed);
        };
        thread::Builder::new().name("control reader".into()).spawn(read).map_err(failed)?;
        // The reader reports a broken connection.
        let _ = outbox.iter().try_for_each(|report| wire::send(&*stream, &report));
        Ok(())
    }
}
