use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};

use super::{TRAINING, status};
use crate::Failure;
use crate::control::handle::Activity;
use crate::control::process::Process;
use crate::control::wire::{self, ClientMessage, DeviceInfo, FailureReport, MAX_BYTES, Reader, ServerMessage};

fn device() -> DeviceInfo {
    DeviceInfo::Gpu { uuid: [200; 16], host_id: Some("host".into()), nccl_id: vec![7; 20] }
}

fn outgoing() -> Vec<ClientMessage> {
    vec![
        ClientMessage::Hello { token: [9; 16], rank: 4095, process: Process::find(0) },
        ClientMessage::Ready(device()),
        ClientMessage::Heartbeat(status(TRAINING, 70_000, true)),
        ClientMessage::Heartbeat(status(Activity::Busy("saving".into()), 0, false)),
        ClientMessage::Part(vec![1; 300].into()),
        ClientMessage::Answer(Vec::new().into()),
        ClientMessage::Ended(Some(Failure::new("no disk", false))),
    ]
}

fn messages() -> Vec<ServerMessage> {
    let failure = Failure::new("stopped", false).on(3);
    let stopped = vec![Process::find(0); 2];
    vec![
        ServerMessage::Welcome(Process::find(0)),
        ServerMessage::Start { rank_0: device(), backup_reporter: 8 },
        ServerMessage::HeartbeatAck,
        ServerMessage::Answer(vec![2; 40].into()),
        ServerMessage::JobEnded(Some(FailureReport { failure, waits: Some("rank 0 waits".into()), stopped })),
    ]
}

/// A socket that has only these bytes just now.
struct Arrived(VecDeque<u8>);

impl Read for Arrived {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() { Err(ErrorKind::WouldBlock.into()) } else { self.0.read(buffer) }
    }
}

#[test]
fn messages_come_out_whole_however_the_network_cuts_them() {
    let bytes: Vec<u8> = outgoing().iter().flat_map(wire::encode).collect();
    for length in 1..=bytes.len() {
        let mut reader = Reader::default();
        let mut received = Vec::<ClientMessage>::new();
        for piece in bytes.chunks(length) {
            let mut socket = Arrived(piece.iter().copied().collect());
            received.extend(std::iter::from_fn(|| reader.receive(&mut socket, MAX_BYTES).ok()));
        }
        assert_eq!(received, outgoing(), "in pieces of {length}");
    }
}

#[test]
fn fuzz_control_messages() {
    let samples: Vec<_> = outgoing().iter().map(wire::encode).chain(messages().iter().map(wire::encode)).collect();
    let receive = |bytes: &[u8]| {
        let report = wire::receive::<ClientMessage>(bytes, MAX_BYTES);
        if let Ok(report) = &report {
            assert_eq!(&wire::receive::<ClientMessage>(&*wire::encode(report), MAX_BYTES).unwrap(), report);
        }
        let message = wire::receive::<ServerMessage>(bytes, MAX_BYTES).map(drop);
        report.map(drop).or_else(|first| message.map_err(|second| format!("{first} {second}")))
    };
    primus_rt_fuzz::run(30_000, &samples, |bytes| {
        // With the true length too, or few mutations would reach the decoder.
        let body = bytes.get(4..).unwrap_or_default();
        receive(bytes).or_else(|_| receive(&[&(body.len() as u32).to_le_bytes(), body].concat()))
    });
}
