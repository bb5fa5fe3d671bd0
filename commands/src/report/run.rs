//! The metrics of one run, as the page shows them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use primus_rt_runtime::output::{METRICS, Phase, read_status};
use primus_rt_runtime::{Error, Event, Observer, Result};
use serde::{Deserialize, Serialize};

use super::series::Series;

const MAX_LINE_BYTES: u64 = 1 << 20;

#[derive(Default, Serialize)]
pub(super) struct Run {
    name: String,
    state: Option<Phase>,
    step: Option<u64>,
    tokens: Option<f64>,
    /// The plotted series, by their fields in `metrics.jsonl`.
    series: BTreeMap<&'static str, Series>,
}

#[derive(Deserialize)]
struct Line {
    step: u64,
    loss: Option<f64>,
    grad_norm: Option<f64>,
    lr: Option<f64>,
    tokens: Option<f64>,
    tokens_per_s: Option<f64>,
    mfu: Option<f64>,
    peak_memory_bytes: Option<f64>,
    expert_load: Option<f64>,
    valid_loss: Option<f64>,
    valid_targets: Option<f64>,
}

impl Run {
    pub fn read(dir: &Path, name: String, observer: &mut dyn Observer) -> Result<Self> {
        let path = &dir.join(METRICS);
        let refuse =
            |cause| Error::refused(format!("cannot read {}: {cause}; name a run's output.dir", path.display()));
        let mut run = Self { name, state: read_status(dir).map(|status| status.state), ..Self::default() };
        let damaged = File::open(path).and_then(|file| run.add_lines(file)).map_err(refuse)?;
        if let (Some(first), count) = damaged {
            let warning = format!("{}: passed over damaged lines: {count}, from line {first}", path.display());
            observer.observe(Event::Warning(&warning));
        }
        Ok(run)
    }

    /// Adds the file's lines. Returns the number of the first damaged line, and how many are damaged. A torn last line
    /// does not count as damaged.
    fn add_lines(&mut self, file: File) -> io::Result<(Option<u64>, u64)> {
        let mut reader = BufReader::new(file);
        let mut text = Vec::new();
        let mut damaged = (None, 0);
        for number in 1u64.. {
            text.clear();
            match reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut text)? as u64 {
                0 => break,
                MAX_LINE_BYTES => return Err(io::Error::other(format!("line {number} is far too long for metrics"))),
                _ => {}
            }
            match serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text)) {
                Ok(line) => self.add(&line),
                Err(_) if text.trim_ascii().is_empty() || !text.ends_with(b"\n") => {}
                Err(_) => damaged = (damaged.0.or(Some(number)), damaged.1 + 1),
            }
        }
        Ok(damaged)
    }

    fn add(&mut self, line: &Line) {
        let mut push = |field, value| self.series.entry(field).or_default().push(line.step, value);
        if line.valid_loss.or(line.valid_targets).is_some() {
            return push("valid_loss", line.valid_loss);
        }
        push("loss", line.loss);
        push("grad_norm", line.grad_norm);
        push("lr", line.lr);
        push("tokens_per_s", line.tokens_per_s);
        push("mfu", line.mfu);
        push("peak_memory_bytes", line.peak_memory_bytes);
        if line.expert_load.is_some() {
            push("expert_load", line.expert_load);
        }
        self.step = Some(line.step);
        self.tokens = line.tokens;
    }
}
