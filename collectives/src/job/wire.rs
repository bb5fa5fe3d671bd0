//! The control channel's messages: a 32-bit length, then MessagePack. Nothing is stored in this form.

use std::io::{self, Read, Write};
use std::mem;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::control::MOST_PART_BYTES;
use super::process::Process;
use super::pulse::Beat;
use crate::Failure;

/// The limit on each side's first message, which anyone may have sent.
pub(super) const MOST_GREETING_BYTES: usize = 1 << 10;
pub(super) const MOST_BYTES: usize = MOST_PART_BYTES + MOST_GREETING_BYTES;
const MOST_DEPTH: usize = 16;

/// The secret that a job's ranks show to its hub.
pub(super) type Token = [u8; 16];

/// What a rank will compute on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Seat {
    Cpu,
    Gpu {
        uuid: [u8; 16],
        /// `NCCL_HOSTID`. NCCL accepts two ranks on one GPU only if it takes them for different hosts.
        host_id: Option<String>,
        /// Empty but on rank 0.
        nccl_id: Vec<u8>,
    },
}

/// From a rank to the hub.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Report {
    Hello {
        token: Token,
        rank: usize,
        process: Process,
    },
    Ready(Seat),
    Beat(Beat),
    /// This rank's part of a confirmation.
    Part(ByteBuf),
    /// From rank 0: the answer to a confirmation.
    Answer(ByteBuf),
    Ended(Option<Failure>),
}

/// From the hub to a rank.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Order {
    /// From this process of rank 0.
    Welcome(Process),
    /// Every rank is ready. `lead` is rank 0's seat, and `deputy` reports the failure if rank 0 is lost.
    Start {
        lead: Seat,
        deputy: usize,
    },
    /// The reply to a heartbeat.
    Beat,
    Answer(ByteBuf),
    /// The job is over.
    Verdict(Option<Ending>),
}

/// How a job failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Ending {
    pub failure: Failure,
    /// Which ranks wait in what, unless the failure came too suddenly for heartbeats to tell.
    pub waits: Option<String>,
    /// The processes on the hearer's host that have stopped, and so cannot exit by themselves.
    pub stopped: Vec<Process>,
}

impl Ending {
    pub fn of(failure: Failure) -> Self {
        Self { failure, waits: None, stopped: Vec::new() }
    }
}

pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = rmp_serde::to_vec(message).expect("our messages are plain data");
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

pub(super) fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(&encode(message))
}

/// The next message from a source that blocks.
pub(super) fn receive<T: DeserializeOwned>(from: impl Read, most_bytes: usize) -> io::Result<T> {
    Reader::default().receive(from, most_bytes)
}

/// Keeps a message that has come in part. It grows with the bytes that arrive, not with the length that they claim.
#[derive(Default)]
pub(super) struct Reader(Vec<u8>);

impl Reader {
    /// After `WouldBlock`, a later call goes on where this one stopped.
    pub fn receive<T: DeserializeOwned>(&mut self, mut from: impl Read, most_bytes: usize) -> io::Result<T> {
        self.fill(&mut from, 4)?;
        let length = u32::from_le_bytes([0, 1, 2, 3].map(|index| self.0[index])) as usize;
        if length > most_bytes {
            return Err(io::Error::other(format!("a message of {length} bytes is over the limit of {most_bytes}")));
        }
        self.fill(&mut from, 4 + length)?;
        let bytes = mem::take(&mut self.0);
        let mut decoder = rmp_serde::Deserializer::from_read_ref(&bytes[4..]);
        decoder.set_max_depth(MOST_DEPTH);
        T::deserialize(&mut decoder).map_err(io::Error::other)
    }

    fn fill(&mut self, from: impl Read, length: usize) -> io::Result<()> {
        from.take(length.saturating_sub(self.0.len()) as u64).read_to_end(&mut self.0)?;
        if self.0.len() < length { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}
