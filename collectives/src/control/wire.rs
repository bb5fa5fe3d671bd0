//! The control channel's messages: a 32-bit length, then MessagePack. Nothing is stored in this form.

use std::io::{self, Read, Write};
use std::mem;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::handle::MAX_PART_BYTES;
use super::heartbeat::RankStatus;
use super::process::Process;
use crate::Failure;

/// The limit on each side's first message, which anyone may have sent.
pub(super) const MAX_HANDSHAKE_BYTES: usize = 1 << 10;
pub(super) const MAX_BYTES: usize = MAX_PART_BYTES + MAX_HANDSHAKE_BYTES;
const MAX_DEPTH: usize = 16;

/// The secret that a job's ranks show to its coordinator.
pub(super) type Token = [u8; 16];

/// The device that a rank will compute on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum DeviceInfo {
    Cpu,
    Gpu {
        uuid: [u8; 16],
        /// `NCCL_HOSTID`. NCCL accepts two ranks on one GPU only if it takes them for different hosts.
        host_id: Option<String>,
        /// The `ncclUniqueId` of the job on rank 0, and empty on the other ranks.
        nccl_id: Vec<u8>,
    },
}

/// A message from a rank to the coordinator.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum ClientMessage {
    Hello {
        token: Token,
        rank: usize,
        process: Process,
    },
    Ready(DeviceInfo),
    Heartbeat(RankStatus),
    /// This rank's part of a confirmation.
    Part(ByteBuf),
    /// From rank 0: the answer to a confirmation.
    Answer(ByteBuf),
    Ended(Option<Failure>),
}

/// A message from the coordinator to a rank.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum ServerMessage {
    /// The reply to `Hello`, with rank 0's process.
    Welcome(Process),
    /// Every rank is ready. `rank_0` is that rank's device; `backup_reporter` reports the failure if rank 0 is lost.
    Start {
        rank_0: DeviceInfo,
        backup_reporter: usize,
    },
    /// The reply to a heartbeat.
    HeartbeatAck,
    Answer(ByteBuf),
    /// The job is over, with this failure if it failed.
    JobEnded(Option<FailureReport>),
}

/// How a job failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct FailureReport {
    pub failure: Failure,
    /// Which ranks wait in what, unless the failure came too suddenly for heartbeats to tell.
    pub waits: Option<String>,
    /// The processes on the receiving rank's host that have stopped, and so cannot exit by themselves.
    pub stopped: Vec<Process>,
}

impl FailureReport {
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

/// The buffer of a partly received message. It grows with the bytes that arrive, not with the length that they claim.
#[derive(Default)]
pub(super) struct Reader(Vec<u8>);

impl Reader {
    /// Reads the next message. After `WouldBlock`, a later call goes on where this one stopped.
    pub fn receive<T: DeserializeOwned>(&mut self, mut from: impl Read, most_bytes: usize) -> io::Result<T> {
        self.fill(&mut from, 4)?;
        let length = u32::from_le_bytes([0, 1, 2, 3].map(|index| self.0[index])) as usize;
        if length > most_bytes {
            return Err(io::Error::other(format!("a message of {length} bytes is over the limit of {most_bytes}")));
        }
        self.fill(&mut from, 4 + length)?;
        let bytes = mem::take(&mut self.0);
        let mut decoder = rmp_serde::Deserializer::from_read_ref(&bytes[4..]);
        decoder.set_max_depth(MAX_DEPTH);
        T::deserialize(&mut decoder).map_err(io::Error::other)
    }

    fn fill(&mut self, from: impl Read, length: usize) -> io::Result<()> {
        from.take(length.saturating_sub(self.0.len()) as u64).read_to_end(&mut self.0)?;
        if self.0.len() < length { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}
