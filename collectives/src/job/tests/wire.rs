use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};

use super::{TRAINING, beat};
use crate::Failure;
use crate::job::control::Occupation;
use crate::job::process::Process;
use crate::job::wire::{self, Ending, MOST_BYTES, Order, Reader, Report, Seat};

fn seat() -> Seat {
    Seat::Gpu { uuid: [200; 16], host_id: Some("host".into()), nccl_id: vec![7; 20] }
}

fn reports() -> Vec<Report> {
    vec![
        Report::Hello { token: [9; 16], rank: 4095, process: Process::find(0) },
        Report::Ready(seat()),
        Report::Beat(beat(TRAINING, 70_000, true)),
        Report::Beat(beat(Occupation::Busy("saving".into()), 0, false)),
        Report::Part(vec![1; 300].into()),
        Report::Answer(Vec::new().into()),
        Report::Ended(Some(Failure::new("no disk", false))),
    ]
}

fn orders() -> Vec<Order> {
    let (failure, stopped) = (Failure::new("stopped", false).on(3), vec![Process::find(0); 2]);
    vec![
        Order::Welcome(Process::find(0)),
        Order::Start { lead: seat(), deputy: 8 },
        Order::Beat,
        Order::Answer(vec![2; 40].into()),
        Order::Verdict(Some(Ending { failure, waits: Some("rank 0 waits".into()), stopped })),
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
    let bytes: Vec<u8> = reports().iter().flat_map(wire::encode).collect();
    for length in 1..=bytes.len() {
        let (mut reader, mut received) = (Reader::default(), Vec::<Report>::new());
        for piece in bytes.chunks(length) {
            let mut socket = Arrived(piece.iter().copied().collect());
            received.extend(std::iter::from_fn(|| reader.receive(&mut socket, MOST_BYTES).ok()));
        }
        assert_eq!(received, reports(), "in pieces of {length}");
    }
}

#[test]
fn fuzz_control_messages() {
    let samples: Vec<_> = reports().iter().map(wire::encode).chain(orders().iter().map(wire::encode)).collect();
    let receive = |bytes: &[u8]| {
        let report = wire::receive::<Report>(bytes, MOST_BYTES);
        if let Ok(report) = &report {
            assert_eq!(&wire::receive::<Report>(&*wire::encode(report), MOST_BYTES).unwrap(), report);
        }
        let order = wire::receive::<Order>(bytes, MOST_BYTES).map(drop);
        report.map(drop).or_else(|first| order.map_err(|second| format!("{first} {second}")))
    };
    primus_rt_fuzz::run(30_000, &samples, |bytes| {
        // With the true length too, or few mutations would reach the decoder.
        let body = bytes.get(4..).unwrap_or_default();
        receive(bytes).or_else(|_| receive(&[&(body.len() as u32).to_le_bytes(), body].concat()))
    });
}
