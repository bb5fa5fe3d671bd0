//! Launches `transfer.cu`.

use std::time::Duration;

use super::{COLLECTIVE_CLUSTER, Move, Run};
use crate::device::gpu::{Arch, Argument, Grid, Program, Source, arguments, source};
use crate::{Device, Result, Stream};

const SOURCE: Source = source!("transfer.cu");
const THREADS: usize = 1024;
/// The number of moves in one kernel argument, and in one launch.
const PER_ARGUMENT: usize = 4;
const PER_LAUNCH: usize = 3 * PER_ARGUMENT;
/// A collective takes another SM for this many bytes, up to its limit.
const BYTES_PER_SM: usize = 64 << 10;

pub(super) fn run(device: &Device, moves: &[Move], time: Duration, sms: usize, stream: Option<&Stream>) -> Result<()> {
    let total = bytes(moves);
    let blocks = total.div_ceil(BYTES_PER_SM).min(sms).next_multiple_of(COLLECTIVE_CLUSTER);
    // Like NCCL's, a block leaves no room on its SM for another of its kind, or for a GEMM's.
    let grid = Grid { blocks, threads: THREADS, shared_bytes: device.limits().shared_bytes / 2 + 1024 };
    let nanoseconds_per_byte = (time.as_nanos() as f64 / total as f64) as f32;
    moves.chunks(PER_LAUNCH).try_for_each(|moves| {
        let [a, b, c] = table(moves);
        program(device).launch_on(device, stream, "transfer", grid, arguments![a, b, c, nanoseconds_per_byte])
    })
}

pub(super) fn fill(device: &Device, moves: &[Move]) -> Result<()> {
    let grid = Grid::new(bytes(moves).div_ceil(BYTES_PER_SM).min(2 * device.limits().sms), THREADS);
    moves.chunks(PER_LAUNCH).try_for_each(|moves| program(device).launch(device, "fill", grid, &table(moves)))
}

fn program(device: &Device) -> Program {
    let cluster = if device.limits().arch == Arch::Sm90 { COLLECTIVE_CLUSTER } else { 1 };
    Program::new(&SOURCE, &[("THREADS", THREADS), ("PER_ARGUMENT", PER_ARGUMENT), ("CLUSTER_BLOCKS", cluster)])
}

/// The bytes that the kernel steps through: the longer side of each move.
fn bytes(moves: &[Move]) -> usize {
    moves.iter().map(|step| step.source.iter().chain(&step.target).map(|run| run.bytes).max().unwrap_or(0)).sum()
}

/// The kernel's three `Moves`, padded with empty moves.
fn table(moves: &[Move]) -> [Argument; 3] {
    let fields = |run: &Option<Run>| run.as_ref().map_or([0; 2], |run| [run.first.address(), run.bytes as u64]);
    let row = |index: usize| moves.get(index).map_or([[0; 2]; 2], |step| [fields(&step.source), fields(&step.target)]);
    std::array::from_fn(|argument| {
        Argument::of_struct::<_, PER_ARGUMENT>(std::array::from_fn(|index| row(argument * PER_ARGUMENT + index)))
    })
}
