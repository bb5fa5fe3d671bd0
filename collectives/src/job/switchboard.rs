//! The hub's connections, all on one thread. No peer can make it wait.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Write};
use std::net;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll};
use tempfile::TempPath;

use super::rendezvous::HANDSHAKE;
use super::wire::{self, MOST_BYTES, MOST_GREETING_BYTES, Order, Reader, Report, Token};

const DOOR: mio::Token = mio::Token(0);
/// Files that rank 0 may need beside its connections.
const SPARE_FILES: usize = 1024;

/// The open port and the file that leads to it. Both go once every rank is in.
pub(super) struct Door {
    pub listener: net::TcpListener,
    pub token: Token,
    pub file: TempPath,
}

/// A message from a rank, or `None` when its connection closes.
pub(super) type Heard = (usize, Option<Report>);

pub(super) struct Switchboard {
    poll: Poll,
    events: Events,
    door: Option<(TcpListener, TempPath)>,
    token: Token,
    lines: HashMap<mio::Token, Line>,
    accepted: usize,
    /// The line of each rank that has shown the token. Only the first speaks for a rank.
    ranks: Vec<Option<mio::Token>>,
}

struct Line {
    stream: TcpStream,
    opened: Instant,
    rank: Option<usize>,
    reader: Reader,
    unsent: Vec<u8>,
}

impl Switchboard {
    pub fn open(Door { listener, token, file }: Door, size: usize) -> io::Result<Self> {
        allow_open_files(size + SPARE_FILES);
        // SAFETY: the descriptor is an open socket. This only lengthens its queue, since all ranks knock at once.
        unsafe { libc::listen(listener.as_raw_fd(), i32::MAX) };
        listener.set_nonblocking(true)?;
        let (poll, mut listener) = (Poll::new()?, TcpListener::from_std(listener));
        poll.registry().register(&mut listener, DOOR, Interest::READABLE)?;
        let (events, door) = (Events::with_capacity(1024), Some((listener, file)));
        Ok(Self { poll, events, door, token, lines: HashMap::new(), accepted: 0, ranks: vec![None; size] })
    }

    /// The ranks that have never connected.
    pub fn absent(&self) -> Vec<usize> {
        (0..self.ranks.len()).filter(|&rank| self.ranks[rank].is_none()).collect()
    }

    pub fn is_complete(&self) -> bool {
        self.door.is_none()
    }

    /// What ranks have said, after waiting at most `wait` for it.
    pub fn listen(&mut self, wait: Duration) -> io::Result<Vec<Heard>> {
        match self.poll.poll(&mut self.events, Some(wait)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(Vec::new()),
            result => result?,
        }
        let mut heard = Vec::new();
        for id in self.events.iter().map(|event| event.token()).collect::<Vec<_>>() {
            if id == DOOR {
                self.admit()?;
            } else if self.attend(id, &mut heard).is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
                heard.extend(self.lines.remove(&id).and_then(|line| line.rank).map(|rank| (rank, None)));
            }
        }
        if self.door.is_some() {
            let is_open = self.door.take_if(|_| self.ranks.iter().all(Option::is_some)).is_none();
            self.lines.retain(|_, line| line.rank.is_some() || (is_open && line.opened.elapsed() < HANDSHAKE));
        }
        Ok(heard)
    }

    pub fn tell(&mut self, rank: usize, order: &Order) {
        if let Some(line) = self.ranks[rank].and_then(|id| self.lines.get_mut(&id)) {
            line.unsent.extend(wire::encode(order));
            line.flush();
        }
    }

    /// Takes no more ranks, and keeps each line until its rank hangs up. So a rank whose line closes after the
    /// verdict knows that rank 0 has exited.
    pub fn shut_door(&mut self) {
        self.door = None;
        self.lines.retain(|_, line| line.rank.is_some());
    }

    pub fn is_deserted(&self) -> bool {
        self.lines.is_empty()
    }

    fn admit(&mut self) -> io::Result<()> {
        while let Some((listener, _)) = &self.door {
            let mut stream = match listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => return Err(error),
            };
            self.accepted += 1;
            let id = mio::Token(self.accepted);
            self.poll.registry().register(&mut stream, id, Interest::READABLE | Interest::WRITABLE)?;
            let (opened, reader) = (Instant::now(), Reader::default());
            self.lines.insert(id, Line { stream, opened, rank: None, reader, unsent: Vec::new() });
        }
        Ok(())
    }

    /// Writes and reads until the line would block. Any other error ends the line.
    fn attend(&mut self, id: mio::Token, heard: &mut Vec<Heard>) -> io::Result<()> {
        let Some(line) = self.lines.get_mut(&id) else { return Ok(()) };
        line.flush();
        loop {
            let limit = if line.rank.is_some() { MOST_BYTES } else { MOST_GREETING_BYTES };
            let report = line.reader.receive(&line.stream, limit)?;
            let rank = match (line.rank, &report) {
                (Some(rank), _) => rank,
                (None, &Report::Hello { token, rank, .. }) if token == self.token => {
                    *self.ranks.get_mut(rank).filter(|place| place.is_none()).ok_or(ErrorKind::InvalidData)? = Some(id);
                    line.rank = Some(rank);
                    line.stream.set_nodelay(true)?;
                    rank
                }
                (None, _) => return Err(ErrorKind::PermissionDenied.into()),
            };
            heard.push((rank, Some(report)));
        }
    }
}

impl Line {
    /// A line that is broken shows when it is read.
    fn flush(&mut self) {
        while !self.unsent.is_empty()
            && let Ok(written @ 1..) = self.stream.write(&self.unsent)
        {
            self.unsent.drain(..written);
        }
    }
}

/// Raises this process's soft limit to `count`, as far as its hard limit allows.
pub(super) fn allow_open_files(count: usize) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a valid `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max.min(count as _).max(limit.rlim_cur);
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}
