//! The centre of the control channel, a thread of rank 0. It starts the job when every rank is ready, and gives the
//! one verdict that all ranks exit with.

use std::collections::HashMap;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use tempfile::TempPath;

use super::rendezvous::HANDSHAKE;
use super::wire::{self, Order, Report, Seat, Token};
use crate::Failure;

/// After a failure, how long the other ranks have to meet the same one, so that it is reported as the job's.
const GRACE: Duration = Duration::from_secs(2);
/// The same while some have yet to connect: they could not hear a verdict.
pub(super) const GRACE_AT_START: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(10);

/// The open port and the file that leads to it. Both go once every rank is in.
pub(super) struct Door {
    pub listener: TcpListener,
    pub token: Token,
    pub _file: TempPath,
}

/// A message from a rank, or `None` when its connection closes.
type Heard = (usize, Arc<TcpStream>, Option<Report>);

#[derive(Default)]
struct Member {
    stream: Option<Arc<TcpStream>>,
    seat: Option<Seat>,
    ended: bool,
}

struct Hub {
    members: Vec<Member>,
    /// In the order heard.
    failures: Vec<(usize, Failure)>,
    first_failure: Option<Instant>,
    grace: Duration,
    /// Why the ranks, each of them fine, cannot form a job.
    refusal: Option<Failure>,
}

/// Serves a job of `size` ranks until its verdict. All must connect within `timeout`.
pub(super) fn serve(door: Door, size: usize, timeout: Duration) {
    let members = (0..size).map(|_| Member::default()).collect();
    let mut hub = Hub { members, failures: Vec::new(), first_failure: None, grace: GRACE, refusal: None };
    let (sender, heard) = mpsc::channel();
    let (start, mut door) = (Instant::now(), Some(door));
    while !hub.is_over() {
        if let Some(open) = &door {
            let trouble = open.admit(size, &sender).err().map(|error| {
                format!("the control channel cannot take {size} ranks: {error}; raise `ulimit -n` and `ulimit -u`")
            });
            let trouble = trouble.or_else(|| (start.elapsed() > timeout).then(|| hub.absentees(timeout)));
            hub.refusal = trouble.map(|message| Failure::new(message, false));
        }
        let wait = if door.is_some() || hub.first_failure.is_some() { POLL } else { Duration::MAX };
        if let Ok(message) = heard.recv_timeout(wait) {
            hub.hear(message);
        }
        door.take_if(|_| hub.all_connected());
    }
    drop(door);
    hub.tell_all(&Order::Verdict(Failure::of_job(&hub.failures, size).or(hub.refusal.clone())));
}

impl Door {
    fn admit(&self, size: usize, sender: &Sender<Heard>) -> io::Result<()> {
        loop {
            let stream = match self.listener.accept() {
                Ok((stream, _)) => Arc::new(stream),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => return Err(error),
            };
            let (token, sender) = (self.token, sender.clone());
            thread::Builder::new().stack_size(256 << 10).spawn(move || listen(&stream, token, size, &sender))?;
        }
    }
}

/// Passes on what one connection says, if it opens with the token. It holds the connection open until the peer closes
/// it, so that after the verdict the end of the connection tells a rank that rank 0 has exited.
fn listen(stream: &Arc<TcpStream>, token: Token, size: usize, sender: &Sender<Heard>) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(HANDSHAKE))?;
    let hello = wire::receive(stream)?;
    let rank = match hello {
        Report::Hello { token: shown, rank } if shown == token && rank < size => rank,
        _ => return Ok(()),
    };
    stream.set_read_timeout(None)?;
    let reports = std::iter::once(hello).chain(std::iter::from_fn(|| wire::receive(stream).ok()));
    for report in reports.map(Some).chain([None]) {
        let _ = sender.send((rank, stream.clone(), report));
    }
    Ok(())
}

impl Hub {
    fn hear(&mut self, (rank, stream, report): Heard) {
        let member = &mut self.members[rank];
        // Only the first connection speaks for a rank.
        if !Arc::ptr_eq(member.stream.get_or_insert_with(|| stream.clone()), &stream) || member.ended {
            return;
        }
        match report {
            Some(Report::Hello { .. }) => drop(wire::send(&stream, &Order::Welcome)),
            Some(Report::Ready(seat)) => {
                member.seat = Some(seat);
                self.start_if_ready();
            }
            Some(Report::Ended(failure)) => self.end(rank, failure),
            None => {
                // Launchers soon kill a job that has lost a process, and no other rank could share this failure.
                self.grace = Duration::ZERO;
                self.end(rank, Some(super::vanished()));
            }
        }
    }

    fn end(&mut self, rank: usize, failure: Option<Failure>) {
        self.members[rank].ended = true;
        if let Some(failure) = failure {
            self.first_failure.get_or_insert_with(Instant::now);
            self.failures.push((rank, failure));
        }
    }

    fn start_if_ready(&mut self) {
        let seats: Option<Vec<&Seat>> = self.members.iter().map(|member| member.seat.as_ref()).collect();
        let Some(seats) = seats else { return };
        match conflict(&seats) {
            Some(message) => self.refusal = Some(Failure::new(message, true)),
            None => self.tell_all(&Order::Start(seats[0].clone())),
        }
    }

    fn all_connected(&self) -> bool {
        self.members.iter().all(|member| member.stream.is_some())
    }

    fn is_over(&self) -> bool {
        let grace = if self.all_connected() { self.grace } else { GRACE_AT_START };
        self.refusal.is_some()
            || self.members.iter().all(|member| member.ended)
            || self.first_failure.is_some_and(|time| time.elapsed() > grace)
    }

    fn absentees(&self, timeout: Duration) -> String {
        let absent: Vec<usize> = (0..self.members.len()).filter(|&rank| self.members[rank].stream.is_none()).collect();
        format!(
            "{} of {} ranks did not join in {} s, starting with rank {}; \
             check that they started and can reach rank 0, or raise parallel.timeout_s",
            absent.len(),
            self.members.len(),
            timeout.as_secs(),
            absent.first().unwrap_or(&0)
        )
    }

    /// Rank 0 hears last, because it may then exit and take this thread with it.
    fn tell_all(&self, order: &Order) {
        for stream in self.members.iter().rev().filter_map(|member| member.stream.as_ref()) {
            // A rank that cannot hear has closed its connection, which its listener reports.
            let _ = wire::send(stream, order);
        }
    }
}

/// Why ranks in these seats cannot work together, if they cannot.
pub(super) fn conflict(seats: &[&Seat]) -> Option<String> {
    let on_cpu = seats.iter().position(|seat| matches!(seat, Seat::Cpu));
    let mut taken = HashMap::new();
    for (rank, seat) in seats.iter().enumerate() {
        let Seat::Gpu { uuid, host_id, .. } = seat else { continue };
        if let Some(other) = on_cpu {
            return Some(format!(
                "rank {rank} has a GPU and rank {other} has none; give every rank a GPU, or set train.device = \"cpu\""
            ));
        }
        if let Some(other) = taken.insert((uuid, host_id), rank) {
            return Some(format!(
                "ranks {other} and {rank} would share one GPU; start no more ranks on a host than it has GPUs, and \
                 check CUDA_VISIBLE_DEVICES. To share one in a test, give each rank its own NCCL_HOSTID"
            ));
        }
    }
    None
}
