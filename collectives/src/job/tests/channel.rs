//! A real hub on real sockets, with the test in the place of the ranks.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, iter};

use super::{TRAINING, beat};
use crate::job::control::{Control, Tally};
use crate::job::hub::Hub;
use crate::job::process::Process;
use crate::job::rendezvous::Rendezvous;
use crate::job::switchboard::{Door, allow_open_files};
use crate::job::wire::{self, MOST_BYTES, MOST_GREETING_BYTES, Order, Report, Seat};
use crate::job::{Placement, pulse, run_process};

const MINUTE: Duration = Duration::from_secs(60);

/// A rank on this host, in a job that no other test or process has.
fn rendezvous(job: &tempfile::TempDir, rank: usize, size: usize, timeout: Duration) -> Rendezvous {
    let variables = Placement::child_variables(&job.path().to_string_lossy(), rank, size);
    let placement = Placement::read(&|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.clone()));
    Rendezvous::new(placement.unwrap().unwrap(), job.path(), timeout)
}

/// The hub's thread, and where it puts the parts of ranks 1 and up.
fn serve(door: Door, size: usize, timeout: Duration) -> (JoinHandle<()>, Vec<mpsc::Receiver<Vec<u8>>>) {
    let (senders, parts) = (1..size).map(|_| mpsc::channel()).unzip();
    let hub = Hub::open(door, senders, timeout).unwrap();
    (thread::spawn(move || hub.serve()), parts)
}

fn hear(stream: &TcpStream) -> Order {
    wire::receive(stream, MOST_BYTES).unwrap()
}

#[test]
fn the_hub_takes_only_ranks_with_the_token_and_outlives_a_stale_file() {
    let job = tempfile::tempdir().unwrap();
    let stale = rendezvous(&job, 0, 2, MINUTE).publish().unwrap();
    let stale_bytes = fs::read(&stale.file).unwrap();
    let door = rendezvous(&job, 0, 2, MINUTE).publish().unwrap();
    let (address, token, path) = (door.listener.local_addr().unwrap(), door.token, door.file.to_path_buf());
    let bytes = fs::read(&path).unwrap();
    assert!(address.ip().is_loopback());
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let (hub, _parts) = serve(door, 2, MINUTE);

    let (first, _) = rendezvous(&job, 0, 2, MINUTE).connect().unwrap();
    let hello = |token, rank| wire::encode(&Report::Hello { token, rank, process: Process::own() });
    let too_long = (MOST_GREETING_BYTES as u32 + 1).to_le_bytes().to_vec();
    for opening in
        [hello(stale.token, 1), hello(token, 2), hello(token, 0), wire::encode(&Report::Ended(None)), too_long]
    {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(&opening).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }

    fs::write(&path, stale_bytes).unwrap();
    let late = rendezvous(&job, 1, 2, MINUTE);
    let second = thread::spawn(move || late.connect().unwrap().0);
    // The earlier job's port takes the connection and hangs up.
    let knock = stale.listener.accept().unwrap();
    fs::write(&path, bytes).unwrap();
    drop(knock);

    let streams = [first, second.join().unwrap()];
    streams.iter().for_each(|stream| wire::send(stream, &Report::Ended(None)).unwrap());
    assert_eq!(streams.map(|stream| hear(&stream)), [Order::Verdict(None), Order::Verdict(None)]);
    hub.join().unwrap();
    assert!(!path.exists());
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let job = tempfile::tempdir().unwrap();
    let absent = rendezvous(&job, 1, 2, Duration::ZERO).connect().unwrap_err().to_string();
    assert!(absent.contains("rank 0 was not found") && absent.contains("PRIMUS_RT_RENDEZVOUS_DIR"), "{absent}");

    let (placement, (report, reported)) = (rendezvous(&job, 0, 2, MINUTE).placement, mpsc::channel());
    let report = |failure: &_| report.send(format!("{failure}")).unwrap();
    run_process(&placement, job.path(), Duration::from_secs(2), report, |_| Ok(())).unwrap_err();
    let message = reported.try_recv().unwrap();
    assert!(message.starts_with("rank 1 of 2 did not join in 2 s"), "{message}");
}

/// Ranks that beat as often as real ones. Each round waits for the hub's replies.
struct Crowd {
    streams: Vec<TcpStream>,
    rounds: u64,
}

impl Crowd {
    const TIMEOUT: Duration = Duration::from_secs(5);

    /// Returns what each rank but `silent` hears before the reply.
    fn round(&mut self, silent: Option<usize>) -> Vec<Order> {
        let (began, mut orders) = (Instant::now(), Vec::new());
        self.rounds += u64::from(silent.is_none());
        let streams = || self.streams.iter().enumerate().filter(|&(rank, _)| Some(rank) != silent).map(|(_, one)| one);
        let report = Report::Beat(beat(TRAINING, self.rounds, silent.is_some()));
        streams().for_each(|stream| wire::send(stream, &report).unwrap());
        for stream in streams() {
            while !matches!(orders.push_mut(hear(stream)), Order::Beat | Order::Verdict(_)) {}
            orders.pop_if(|order| *order == Order::Beat);
        }
        thread::sleep(pulse::interval(Self::TIMEOUT).saturating_sub(began.elapsed()));
        orders
    }

    /// The orders of all rounds until there is one for each rank that beats.
    fn beat_until_told(&mut self, silent: Option<usize>) -> Vec<Order> {
        let mut orders = Vec::new();
        while orders.is_empty() || (silent.is_none() && orders.len() < self.streams.len() - 1) {
            orders.extend(self.round(silent));
        }
        orders
    }
}

#[test]
fn four_thousand_ranks_beat_and_confirm_until_one_stops() {
    const SIZE: usize = 4096;
    allow_open_files(2 * SIZE + 1024);
    let job = tempfile::tempdir().unwrap();
    let door = rendezvous(&job, 0, SIZE, MINUTE).publish().unwrap();
    let (address, token) = (door.listener.local_addr().unwrap(), door.token);
    let (hub, parts) = serve(door, SIZE, Crowd::TIMEOUT);
    let connect = |_| TcpStream::connect(address).expect("this test needs `ulimit -Hn` of 10000");
    let mut crowd = Crowd { streams: (0..SIZE).map(connect).collect(), rounds: 0 };
    for (rank, stream) in crowd.streams.iter().enumerate() {
        let hello = Report::Hello { token, rank, process: Process::find(0) };
        wire::send(stream, &hello).and_then(|()| wire::send(stream, &Report::Ready(Seat::Cpu))).unwrap();
    }
    for stream in &crowd.streams {
        assert!(matches!([hear(stream), hear(stream)], [Order::Welcome(_), Order::Start { deputy: 1, .. }]));
    }

    // A checkpoint: each rank's part of the manifest comes in while all go on beating, for longer than the timeout.
    let lead = crowd.streams[0].try_clone().unwrap();
    let (answer, answered) = mpsc::channel();
    let control = Control::new(Tally::Lead { parts, announce: Box::new(move |bytes| answer.send(bytes).unwrap()) });
    let part = |rank: usize| (rank, "box ".repeat(5_000));
    let in_order = move |parts: Vec<_>| parts.into_iter().eq((0..SIZE).map(part));
    let commit = thread::spawn(move || control.confirm(&part(0), in_order).unwrap());
    for ranks in (1..SIZE).rev().collect::<Vec<_>>().chunks(SIZE / 8) {
        for &rank in ranks {
            let bytes = rmp_serde::to_vec(&part(rank)).unwrap();
            wire::send(&crowd.streams[rank], &Report::Part(bytes.into())).unwrap();
        }
        assert_eq!(crowd.round(None), []);
    }
    let answer =
        iter::repeat_with(|| assert_eq!(crowd.round(None), [])).find_map(|()| answered.try_recv().ok()).unwrap();
    assert!(commit.join().unwrap());
    wire::send(lead, &Report::Answer(answer.clone().into())).unwrap();
    let answers = crowd.beat_until_told(None);
    assert!(answers.len() == SIZE - 1 && answers.iter().all(|order| *order == Order::Answer(answer.clone().into())));

    let Some(Order::Verdict(Some(ending))) = crowd.beat_until_told(Some(3000)).pop() else { panic!("no verdict") };
    let message = ending.failure.to_string();
    assert!(message.starts_with("rank 3000: no heartbeat") && !message.contains("Also"), "{message}");
    assert_eq!(ending.waits.unwrap(), "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 4087 more wait in the all-reduce on tp");
    drop(crowd);
    hub.join().unwrap();
}
