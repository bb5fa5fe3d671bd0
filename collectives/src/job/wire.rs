//! The control channel's messages: a 32-bit length, then MessagePack. Nothing is stored in this form.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Failure;

const MOST_BYTES: usize = 2 * Failure::MOST_BYTES;

/// The secret that a job's ranks show to its hub.
pub(super) type Token = [u8; 16];

/// What a rank will compute on.
#[derive(Clone, Debug, Serialize, Deserialize)]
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

/// From a rank to the hub, in this order.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Report {
    Hello { token: Token, rank: usize },
    Ready(Seat),
    Ended(Option<Failure>),
}

/// From the hub to a rank, in this order.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Order {
    Welcome,
    /// Every rank is ready. This is rank 0's seat.
    Start(Seat),
    /// The job is over.
    Verdict(Option<Failure>),
}

pub(super) fn send(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    let body = rmp_serde::to_vec(message).map_err(io::Error::other)?;
    stream.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat())
}

pub(super) fn receive<T: DeserializeOwned>(mut stream: &TcpStream) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MOST_BYTES {
        return Err(io::Error::other(format!("a message of {length} bytes is over the limit of {MOST_BYTES}")));
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body)?;
    rmp_serde::from_slice(&body).map_err(io::Error::other)
}
