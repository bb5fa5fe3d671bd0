//! `metrics.jsonl`: a line of JSON for each step and each evaluation.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use super::tensorboard::TensorBoard;
use crate::checkpoint::{IoProgress, IoWatchdog};
use crate::error::OnFile;
use crate::{Event, Observer, Result};

const MAX_LINE_BYTES: u64 = 1 << 20;

pub(super) struct Metrics {
    path: PathBuf,
    file: File,
    /// The bytes that are still to be written. They wait here while the disk is full.
    unwritten: Vec<u8>,
    /// Whether the step that the file was opened at already has its evaluation.
    pub is_evaluated: bool,
}

impl Metrics {
    /// Opens the file of a run that goes on after `step`. Lines of later steps, and a torn line, are dropped.
    pub fn open(path: &Path, step: u64) -> Result<Self> {
        let file = OpenOptions::new().read(true).append(true).create(true).open(path).writing(path)?;
        let (bytes, is_evaluated) = scan(&file, step).reading(path)?;
        file.set_len(bytes).writing(path)?;
        Ok(Self { path: path.to_owned(), file, unwritten: Vec::new(), is_evaluated })
    }

    /// Writes a line, or keeps it for later. Returns a warning if it is the first line that has to wait.
    fn append(&mut self, line: &impl Serialize) -> Result<Option<String>> {
        let was_behind = !self.unwritten.is_empty();
        serde_json::to_writer(&mut self.unwritten, line).writing(&self.path)?;
        self.unwritten.push(b'\n');
        let error = self.flush().err().filter(|_| !was_behind);
        Ok(error.map(|error| format!("{error}. The job goes on, and keeps the lines until it can write them")))
    }

    fn flush(&mut self) -> Result<()> {
        while !self.unwritten.is_empty() {
            let written = self.file.write(&self.unwritten).writing(&self.path)?;
            self.unwritten.drain(..written);
        }
        Ok(())
    }
}

/// Writes each line to `metrics.jsonl` and to TensorBoard, under a watchdog: when a file system hangs, these writes
/// meet it long before the next save does.
pub(super) struct MetricsWriter {
    path: PathBuf,
    /// Shared with the watchdog's thread, which keeps them if it hangs.
    files: Arc<Mutex<(Metrics, TensorBoard)>>,
    watchdog: IoWatchdog,
}

impl MetricsWriter {
    pub fn new(metrics: Metrics, tensorboard: TensorBoard, watchdog: IoWatchdog) -> Self {
        Self { path: metrics.path.clone(), files: Arc::new(Mutex::new((metrics, tensorboard))), watchdog }
    }

    pub fn append(&self, step: u64, line: impl Serialize + Send + 'static, observer: &mut dyn Observer) -> Result<()> {
        let files = self.files.clone();
        let write = move |progress: &IoProgress| -> Result<_> {
            let (metrics, tensorboard) = &mut *files.lock().unwrap_or_else(PoisonError::into_inner);
            let warning = metrics.append(&line)?;
            progress.report(&tensorboard.folder)?;
            Ok([warning, tensorboard.append(step, &line)])
        };
        for warning in self.watchdog.run(&self.path, write)??.iter().flatten() {
            observer.observe(Event::Warning(warning));
        }
        Ok(())
    }

    /// Writes the lines that could not be written before.
    pub fn flush(&self) -> Result<()> {
        let files = self.files.clone();
        self.watchdog.run(&self.path, move |_| files.lock().unwrap_or_else(PoisonError::into_inner).0.flush())?
    }
}

/// The bytes up to the end of the last line of `step` or before, and whether that is the step's evaluation.
fn scan(file: &File, step: u64) -> io::Result<(u64, bool)> {
    #[derive(Deserialize)]
    struct Line {
        step: u64,
        valid_targets: Option<u64>,
    }

    let mut reader = BufReader::new(file);
    let mut text = Vec::new();
    let mut position = 0;
    let mut kept = (0, false);
    while reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut text)? > 0 {
        position += text.len() as u64;
        match serde_json::from_slice::<Line>(&text) {
            Ok(line) if line.step > step => break,
            Ok(line) if text.ends_with(b"\n") => kept = (position, line.step == step && line.valid_targets.is_some()),
            _ => {}
        }
        text.clear();
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::time::Duration;

    use super::*;

    fn into(file: File) -> Metrics {
        Metrics { path: "metrics.jsonl".into(), file, unwritten: Vec::new(), is_evaluated: false }
    }

    #[test]
    fn lines_outlast_a_full_disk() {
        let mut metrics = into(File::options().write(true).open("/dev/full").unwrap());
        assert_eq!((1..4).filter_map(|line| metrics.append(&line).unwrap()).count(), 1);
        assert!(metrics.flush().unwrap_err().is_no_space());
        let with_room = tempfile::NamedTempFile::new().unwrap();
        metrics.file = with_room.reopen().unwrap();
        assert_eq!(metrics.append(&4), Ok(None));
        assert_eq!(std::fs::read_to_string(with_room).unwrap(), "1\n2\n3\n4\n");
    }

    #[test]
    fn a_write_that_hangs_is_an_error_that_names_the_file() {
        let dir = tempfile::tempdir().unwrap();
        let (_unread, pipe) = io::pipe().unwrap();
        let metrics = into(OwnedFd::from(pipe).into());
        let tensorboard = TensorBoard::open(dir.path(), 0, &Default::default(), &mut |_: Event| {});
        let writer = MetricsWriter::new(metrics, tensorboard, IoWatchdog { rank: 0, timeout: Duration::from_secs(1) });
        let more_than_a_pipe_holds = "x".repeat(1 << 21);
        let error = writer.append(1, more_than_a_pipe_holds, &mut |_: Event| {}).unwrap_err();
        assert!(error.to_string().starts_with("rank 0 has made no progress on metrics.jsonl"), "{error}");
    }

    #[test]
    fn reopening_keeps_the_lines_up_to_the_step() {
        let one = "{\"step\":1}\n";
        let two = "{\"step\":2}\n";
        let evaluation = "{\"step\":1,\"valid_targets\":9}\n";
        let cases = [
            ("later steps", 1, [one, two].concat(), one.to_owned(), false),
            ("an evaluation", 1, [one, evaluation, two].concat(), [one, evaluation].concat(), true),
            ("a torn line", 2, [one, two, "{\"step\":2,\"val"].concat(), [one, two].concat(), false),
            ("a blank line", 2, [one, "\n", two].concat(), [one, "\n", two].concat(), false),
            ("no checkpoint", 0, [one, two].concat(), String::new(), false),
        ];
        for (why, step, before, after, is_evaluated) in cases {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, before).unwrap();
            assert_eq!(Metrics::open(file.path(), step).unwrap().is_evaluated, is_evaluated, "{why}");
            assert_eq!(std::fs::read_to_string(&file).unwrap(), after, "{why}");
        }
    }
}
