//! A real coordinator on real sockets, with the test in the place of the ranks.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, iter};

use super::{TRAINING, status};
use crate::control::coordinator::Coordinator;
use crate::control::handle::{ConfirmChannel, Control};
use crate::control::heartbeat;
use crate::control::process::Process;
use crate::control::rendezvous::{Listener, Rendezvous};
use crate::control::server::allow_open_files;
use crate::control::wire::{self, ClientMessage, DeviceInfo, MAX_BYTES, MAX_HANDSHAKE_BYTES, ServerMessage};
use crate::{Placement, run_process};

const MINUTE: Duration = Duration::from_secs(60);

/// A rank on this host, in a job that no other test or process has.
fn rendezvous(job: &tempfile::TempDir, rank: usize, size: usize, timeout: Duration) -> Rendezvous {
    let variables = Placement::child_variables(&job.path().to_string_lossy(), rank, size);
    let placement = Placement::read(&|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.clone()));
    Rendezvous::new(placement.unwrap().unwrap(), job.path(), timeout)
}

/// The coordinator's thread, and where it puts the parts of ranks 1 and up.
fn serve(listener: Listener, size: usize, timeout: Duration) -> (JoinHandle<()>, Vec<mpsc::Receiver<Vec<u8>>>) {
    let (senders, parts) = (1..size).map(|_| mpsc::channel()).unzip();
    let coordinator = Coordinator::open(listener, senders, timeout).unwrap();
    (thread::spawn(move || coordinator.serve()), parts)
}

fn receive(stream: &TcpStream) -> ServerMessage {
    wire::receive(stream, MAX_BYTES).unwrap()
}

#[test]
fn the_coordinator_takes_only_ranks_with_the_token_and_outlives_a_stale_file() {
    let job = tempfile::tempdir().unwrap();
    let stale = rendezvous(&job, 0, 2, MINUTE).publish().unwrap();
    let stale_bytes = fs::read(&stale.file).unwrap();
    let listener = rendezvous(&job, 0, 2, MINUTE).publish().unwrap();
    let address = listener.socket.local_addr().unwrap();
    let token = listener.token;
    let path = listener.file.to_path_buf();
    let bytes = fs::read(&path).unwrap();
    assert!(address.ip().is_loopback());
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let (coordinator, _parts) = serve(listener, 2, MINUTE);

    let (first, _) = rendezvous(&job, 0, 2, MINUTE).connect().unwrap();
    let hello = |token, rank| wire::encode(&ClientMessage::Hello { token, rank, process: Process::own() });
    let too_long = (MAX_HANDSHAKE_BYTES as u32 + 1).to_le_bytes().to_vec();
    for opening in
        [hello(stale.token, 1), hello(token, 2), hello(token, 0), wire::encode(&ClientMessage::Ended(None)), too_long]
    {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(&opening).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }

    fs::write(&path, stale_bytes).unwrap();
    let late = rendezvous(&job, 1, 2, MINUTE);
    let second = thread::spawn(move || late.connect().unwrap().0);
    // The earlier job's port takes the connection and hangs up.
    let attempt = stale.socket.accept().unwrap();
    fs::write(&path, bytes).unwrap();
    drop(attempt);

    let streams = [first, second.join().unwrap()];
    streams.iter().for_each(|stream| wire::send(stream, &ClientMessage::Ended(None)).unwrap());
    assert_eq!(streams.map(|stream| receive(&stream)), [ServerMessage::JobEnded(None), ServerMessage::JobEnded(None)]);
    coordinator.join().unwrap();
    assert!(!path.exists());
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let job = tempfile::tempdir().unwrap();
    let absent = rendezvous(&job, 1, 2, Duration::ZERO).connect().unwrap_err().to_string();
    assert!(absent.contains("rank 0 was not found") && absent.contains("PRIMUS_RT_RENDEZVOUS_DIR"), "{absent}");

    let placement = rendezvous(&job, 0, 2, MINUTE).placement;
    let (report, reported) = mpsc::channel();
    let report = |failure: &_| report.send(format!("{failure}")).unwrap();
    run_process(&placement, job.path(), Duration::from_secs(2), report, |_| Ok(())).unwrap_err();
    let message = reported.try_recv().unwrap();
    assert!(message.starts_with("rank 1 of 2 did not join in 2 s"), "{message}");
}

/// Ranks that beat as often as real ones. Each round waits for the coordinator's replies.
struct FakeRanks {
    streams: Vec<TcpStream>,
    rounds: u64,
}

impl FakeRanks {
    const TIMEOUT: Duration = Duration::from_secs(5);

    /// Returns what each rank but `silent` hears before the reply.
    fn round(&mut self, silent: Option<usize>) -> Vec<ServerMessage> {
        let began = Instant::now();
        let mut messages = Vec::new();
        self.rounds += u64::from(silent.is_none());
        let streams = || self.streams.iter().enumerate().filter(|&(rank, _)| Some(rank) != silent).map(|(_, one)| one);
        let report = ClientMessage::Heartbeat(status(TRAINING, self.rounds, silent.is_some()));
        streams().for_each(|stream| wire::send(stream, &report).unwrap());
        for stream in streams() {
            while !matches!(
                messages.push_mut(receive(stream)),
                ServerMessage::HeartbeatAck | ServerMessage::JobEnded(_)
            ) {}
            messages.pop_if(|message| *message == ServerMessage::HeartbeatAck);
        }
        thread::sleep(heartbeat::interval(Self::TIMEOUT).saturating_sub(began.elapsed()));
        messages
    }

    /// The orders of all rounds until there is one for each rank that beats.
    fn beat_until_told(&mut self, silent: Option<usize>) -> Vec<ServerMessage> {
        let mut messages = Vec::new();
        while messages.is_empty() || (silent.is_none() && messages.len() < self.streams.len() - 1) {
            messages.extend(self.round(silent));
        }
        messages
    }
}

#[test]
fn four_thousand_ranks_beat_and_confirm_until_one_stops() {
    const SIZE: usize = 4096;
    allow_open_files(2 * SIZE + 1024);
    let job = tempfile::tempdir().unwrap();
    let listener = rendezvous(&job, 0, SIZE, MINUTE).publish().unwrap();
    let address = listener.socket.local_addr().unwrap();
    let token = listener.token;
    let (coordinator, parts) = serve(listener, SIZE, FakeRanks::TIMEOUT);
    let connect = |_| TcpStream::connect(address).expect("this test needs `ulimit -Hn` of 10000");
    let mut fake_ranks = FakeRanks { streams: (0..SIZE).map(connect).collect(), rounds: 0 };
    for (rank, stream) in fake_ranks.streams.iter().enumerate() {
        let hello = ClientMessage::Hello { token, rank, process: Process::find(0) };
        wire::send(stream, &hello).and_then(|()| wire::send(stream, &ClientMessage::Ready(DeviceInfo::Cpu))).unwrap();
    }
    for stream in &fake_ranks.streams {
        assert!(matches!(
            [receive(stream), receive(stream)],
            [ServerMessage::Welcome(_), ServerMessage::Start { backup_reporter: 1, .. }]
        ));
    }

    // A checkpoint: each rank's part of the manifest comes in while all go on beating, for longer than the timeout.
    let rank_0 = fake_ranks.streams[0].try_clone().unwrap();
    let (answer, answered) = mpsc::channel();
    let control =
        Control::new(ConfirmChannel::Rank0 { parts, announce: Box::new(move |bytes| answer.send(bytes).unwrap()) });
    let part = |rank: usize| (rank, "box ".repeat(5_000));
    let in_order = move |parts: Vec<_>| parts.into_iter().eq((0..SIZE).map(part));
    let commit = thread::spawn(move || control.confirm(&part(0), in_order).unwrap());
    for ranks in (1..SIZE).rev().collect::<Vec<_>>().chunks(SIZE / 8) {
        for &rank in ranks {
            let bytes = rmp_serde::to_vec(&part(rank)).unwrap();
            wire::send(&fake_ranks.streams[rank], &ClientMessage::Part(bytes.into())).unwrap();
        }
        assert_eq!(fake_ranks.round(None), []);
    }
    let answer =
        iter::repeat_with(|| assert_eq!(fake_ranks.round(None), [])).find_map(|()| answered.try_recv().ok()).unwrap();
    assert!(commit.join().unwrap());
    wire::send(rank_0, &ClientMessage::Answer(answer.clone().into())).unwrap();
    let answers = fake_ranks.beat_until_told(None);
    assert!(
        answers.len() == SIZE - 1
            && answers.iter().all(|message| *message == ServerMessage::Answer(answer.clone().into()))
    );

    let Some(ServerMessage::JobEnded(Some(failure_report))) = fake_ranks.beat_until_told(Some(3000)).pop() else {
        panic!("no outcome")
    };
    let message = failure_report.failure.to_string();
    assert!(message.starts_with("rank 3000: no heartbeat") && !message.contains("Also"), "{message}");
    assert_eq!(
        failure_report.waits.unwrap(),
        "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 4087 more wait in the all-reduce on tp"
    );
    drop(fake_ranks);
    coordinator.join().unwrap();
}
