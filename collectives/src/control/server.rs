//! The coordinator's connections, all on one thread. No peer can make it wait.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll};
use tempfile::TempPath;

use super::rendezvous::{HANDSHAKE, Listener};
use super::wire::{self, ClientMessage, MAX_BYTES, MAX_HANDSHAKE_BYTES, Reader, ServerMessage, Token};

const LISTENER: mio::Token = mio::Token(0);
/// The number of file descriptors that rank 0 may need beside its connections.
const SPARE_FILES: usize = 1024;

/// A message from a rank, or `None` when its connection closes.
pub(super) type Received = (usize, Option<ClientMessage>);

/// Rank 0's non-blocking sockets: the listener, until every rank has connected, and one connection for each rank.
pub(super) struct ControlServer {
    poll: Poll,
    events: Events,
    listener: Option<(TcpListener, TempPath)>,
    token: Token,
    connections: HashMap<mio::Token, Connection>,
    accepted: usize,
    /// The connection of each rank that has shown the token. A second one for the same rank is refused.
    ranks: Vec<Option<mio::Token>>,
}

struct Connection {
    stream: TcpStream,
    opened: Instant,
    rank: Option<usize>,
    reader: Reader,
    unsent: Vec<u8>,
}

impl ControlServer {
    pub fn open(Listener { socket, token, file }: Listener, size: usize) -> io::Result<Self> {
        allow_open_files(size + SPARE_FILES);
        // SAFETY: the descriptor is an open socket. This only lengthens its queue, since all ranks connect at once.
        unsafe { libc::listen(socket.as_raw_fd(), i32::MAX) };
        socket.set_nonblocking(true)?;
        let poll = Poll::new()?;
        let mut socket = TcpListener::from_std(socket);
        poll.registry().register(&mut socket, LISTENER, Interest::READABLE)?;
        let events = Events::with_capacity(1024);
        let listener = Some((socket, file));
        Ok(Self { poll, events, listener, token, connections: HashMap::new(), accepted: 0, ranks: vec![None; size] })
    }

    /// The ranks that have never connected.
    pub fn absent(&self) -> Vec<usize> {
        (0..self.ranks.len()).filter(|&rank| self.ranks[rank].is_none()).collect()
    }

    pub fn is_complete(&self) -> bool {
        self.listener.is_none()
    }

    /// The messages that have arrived, after waiting at most `wait` for one.
    pub fn poll(&mut self, wait: Duration) -> io::Result<Vec<Received>> {
        match self.poll.poll(&mut self.events, Some(wait)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(Vec::new()),
            result => result?,
        }
        let mut heard = Vec::new();
        for id in self.events.iter().map(|event| event.token()).collect::<Vec<_>>() {
            if id == LISTENER {
                self.accept()?;
            } else if self.serve_connection(id, &mut heard).is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
                heard.extend(
                    self.connections.remove(&id).and_then(|connection| connection.rank).map(|rank| (rank, None)),
                );
            }
        }
        if self.listener.is_some() {
            let is_open = self.listener.take_if(|_| self.ranks.iter().all(Option::is_some)).is_none();
            self.connections.retain(|_, connection| {
                connection.rank.is_some() || (is_open && connection.opened.elapsed() < HANDSHAKE)
            });
        }
        Ok(heard)
    }

    pub fn send(&mut self, rank: usize, message: &ServerMessage) {
        if let Some(connection) = self.ranks[rank].and_then(|id| self.connections.get_mut(&id)) {
            connection.unsent.extend(wire::encode(message));
            connection.flush();
        }
    }

    /// Accepts no more ranks, and keeps each connection until its rank closes it. So a rank whose connection closes
    /// after the job has ended knows that rank 0 has exited.
    pub fn close_listener(&mut self) {
        self.listener = None;
        self.connections.retain(|_, connection| connection.rank.is_some());
    }

    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    fn accept(&mut self) -> io::Result<()> {
        while let Some((socket, _)) = &self.listener {
            let mut stream = match socket.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => return Err(error),
            };
            self.accepted += 1;
            let id = mio::Token(self.accepted);
            self.poll.registry().register(&mut stream, id, Interest::READABLE | Interest::WRITABLE)?;
            let opened = Instant::now();
            let reader = Reader::default();
            self.connections.insert(id, Connection { stream, opened, rank: None, reader, unsent: Vec::new() });
        }
        Ok(())
    }

    /// Writes and reads until the connection would block. Any other error ends the connection.
    fn serve_connection(&mut self, id: mio::Token, heard: &mut Vec<Received>) -> io::Result<()> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(()) };
        connection.flush();
        loop {
            let limit = if connection.rank.is_some() { MAX_BYTES } else { MAX_HANDSHAKE_BYTES };
            let message = connection.reader.receive(&connection.stream, limit)?;
            let rank = match (connection.rank, &message) {
                (Some(rank), _) => rank,
                (None, &ClientMessage::Hello { token, rank, .. }) if token == self.token => {
                    *self.ranks.get_mut(rank).filter(|place| place.is_none()).ok_or(ErrorKind::InvalidData)? = Some(id);
                    connection.rank = Some(rank);
                    connection.stream.set_nodelay(true)?;
                    rank
                }
                (None, _) => return Err(ErrorKind::PermissionDenied.into()),
            };
            heard.push((rank, Some(message)));
        }
    }
}

impl Connection {
    /// Writes as much as the socket takes. An error is left for the next read to find.
    fn flush(&mut self) {
        while !self.unsent.is_empty()
            && let Ok(written @ 1..) = self.stream.write(&self.unsent)
        {
            self.unsent.drain(..written);
        }
    }
}

/// Raises this process's soft limit of open files to `count`, as far as its hard limit allows.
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
