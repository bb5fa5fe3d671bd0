//! `tensorboard/`: the config and the lines of `metrics.jsonl` as TensorBoard's events. A failure here never ends a run.
//!
//! A file is a row of TFRecords: a length, its checksum, a protobuf `Event` and its checksum. Each job writes a file of
//! its own, since a TensorBoard that is watching never reads a file's bytes twice.

mod protobuf;
mod summaries;

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;

use self::protobuf::{field, varint};
use crate::config::Resolved;
use crate::{Event, Observer};

const FOLDER: &str = "tensorboard";
/// A file's name before and after the job's number. TensorBoard reads files in the order of their names, so the name
/// holds no time.
const NAME: [&str; 2] = ["events.out.tfevents.", ".primus-rt"];
/// More than the event of the largest config takes.
const MAX_EVENT_BYTES: u64 = 1 << 26;

// Keys in event.proto.
const WALL_TIME: u8 = 1 << 3 | 1;
const STEP: u8 = 2 << 3;
const FILE_VERSION: u8 = 3 << 3 | 2;
const SUMMARY: u8 = 5 << 3 | 2;
const SESSION_LOG: u8 = 7 << 3 | 2;
/// A `SessionLog` with the status `START`, at which TensorBoard forgets what it has read of that step and later ones.
const START: [u8; 2] = [1 << 3, 1];

pub(super) struct TensorBoard {
    pub folder: PathBuf,
    /// The job's event file, or `None` after a failure.
    file: Option<File>,
}

impl TensorBoard {
    /// Starts the file of a job that goes on after `step`. Earlier jobs' events of later steps are dropped.
    pub fn open(run_dir: &Path, step: u64, config: &Resolved, observer: &mut dyn Observer) -> Self {
        let mut board = Self { folder: run_dir.join(FOLDER), file: None };
        match start_file(&board.folder, step, config) {
            Ok(file) => board.file = Some(file),
            Err(cause) => observer.observe(Event::Warning(&board.warning(&cause))),
        }
        board
    }

    /// Writes each number of a line of metrics as a scalar. Returns a warning at the first failure.
    pub fn append(&mut self, step: u64, line: &impl Serialize) -> Option<String> {
        let file = self.file.as_mut()?;
        let cause =
            summaries::scalars(line).and_then(|summary| file.write_all(&record(step, SUMMARY, &summary))).err()?;
        self.file = None;
        Some(self.warning(&cause))
    }

    fn warning(&self, cause: &io::Error) -> String {
        format!("cannot write in {}: {cause}; this job goes on without TensorBoard's events", self.folder.display())
    }
}

fn start_file(folder: &Path, step: u64, config: &Resolved) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let [prefix, suffix] = NAME;
    let mut last_job = 0;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let number = |name: &str| name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse::<u32>().ok();
        let Some(job) = entry.file_name().to_str().and_then(number) else { continue };
        last_job = last_job.max(u64::from(job));
        if entry.file_type()?.is_file() {
            cut_after(&entry.path(), step)?;
        }
    }
    let mut file = File::create_new(folder.join(format!("{prefix}{:010}{suffix}", last_job + 1)))?;
    let first_step = step.saturating_add(1);
    let opening = [
        record(0, FILE_VERSION, b"brain.Event:2"),
        record(first_step, SESSION_LOG, &START),
        record(first_step, SUMMARY, &summaries::config(config)),
    ];
    file.write_all(&opening.concat()).map(|()| file)
}

/// Ends a file before its first record that is torn, or is of a step after `step`.
fn cut_after(path: &Path, step: u64) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    let mut reader = BufReader::new(&file);
    let mut kept = 0;
    let mut bytes = Vec::new();
    let mut read = |bytes: &mut Vec<u8>, count| {
        bytes.clear();
        reader.by_ref().take(count).read_to_end(bytes).map(|got| got as u64 == count)
    };
    while read(&mut bytes, 12)? {
        let Some((length, _)) = bytes.split_first_chunk().filter(|(length, sum)| checksum(*length) == **sum) else {
            break;
        };
        let length = u64::from_le_bytes(*length);
        if length > MAX_EVENT_BYTES || !read(&mut bytes, length + 4)? || step_of(&bytes).is_none_or(|at| at > step) {
            break;
        }
        kept += 12 + length + 4;
    }
    if kept < file.metadata()?.len() { file.set_len(kept) } else { Ok(()) }
}

/// The step of an event that this module wrote, in which it comes right after the wall time.
fn step_of(event: &[u8]) -> Option<u64> {
    let varint = event.get(9..)?.strip_prefix(&[STEP])?;
    let last = varint.iter().position(|&byte| byte < 0x80)?;
    Some(varint[..=last].iter().rfold(0, |step, byte| step << 7 | u64::from(byte & 0x7f)))
}

/// A TFRecord that holds an event with one field beside its wall time and step.
fn record(step: u64, key: u8, contents: &[u8]) -> Vec<u8> {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64().to_le_bytes();
    let event = [&[WALL_TIME][..], &time, &[STEP], &varint(step), &field(key, contents)].concat();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &event, &checksum(&event)].concat()
}

/// CRC-32C, masked as TFRecord does.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    let crc = !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
    crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_cut_at_later_steps_and_at_any_tear() {
        let records = [1, 127, 128, 70_000].map(|step| record(step, SUMMARY, &[7; 200]));
        let file = tempfile::NamedTempFile::new().unwrap();
        let whole = records.concat();
        let cut = |bytes: &[u8], step| {
            fs::write(&file, bytes).unwrap();
            cut_after(file.path(), step).unwrap();
            fs::read(&file).unwrap()
        };
        for (step, kept) in [(0, 0), (126, 1), (127, 2), (69_999, 3), (70_000, 4)] {
            assert_eq!(cut(&whole, step), records[..kept].concat(), "after step {step}");
        }
        for lost in 1..=records[3].len() {
            assert_eq!(cut(&whole[..whole.len() - lost], u64::MAX), records[..3].concat(), "{lost} bytes lost");
        }
        assert_eq!(cut(&[&whole[..], &[0; 99]].concat(), u64::MAX), whole, "zeros, as after a power cut");
    }

    #[test]
    fn a_full_disk_is_one_warning() {
        let file = File::options().write(true).open("/dev/full").unwrap();
        let mut board = TensorBoard { folder: FOLDER.into(), file: Some(file) };
        let warnings = (1..4).filter_map(|step| board.append(step, &serde_json::json!({ "loss": 1.0 }))).count();
        assert_eq!(warnings, 1);
    }
}
