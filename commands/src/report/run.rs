//! The metrics of one run, as the page shows them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use primus_rt_runtime::output::{METRICS, Phase, read_status};
use primus_rt_runtime::{Error, Event, Observer, Result};
use serde::{Deserialize, Serialize};

use super::series::Series;
use super::settings::{self, Keys};

const MAX_LINE_BYTES: u64 = 1 << 20;
/// The most validation sources of a run that get a plot each.
const MOST_SOURCES: usize = 48;

#[derive(Default, Serialize)]
pub(super) struct Run {
    name: String,
    state: Option<Phase>,
    step: Option<u64>,
    tokens: Option<f64>,
    /// The time that the steps so far took, in seconds.
    seconds: Option<f64>,
    parameters: Option<u64>,
    /// The config, of which the page gets the keys that differ among the runs.
    pub keys: Keys,
    /// `tokens` and `seconds` at each step, for the x axis.
    axes: BTreeMap<&'static str, Series>,
    /// The validation loss of each source, by its path.
    sources: BTreeMap<String, Series>,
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
    aux_loss: Option<f64>,
    z_loss: Option<f64>,
    distill_loss: Option<f64>,
    valid_loss: Option<f64>,
    valid_targets: Option<f64>,
    #[serde(default)]
    valid_sources: Vec<Source>,
}

#[derive(Deserialize)]
struct Source {
    path: String,
    valid_loss: Option<f64>,
}

impl Run {
    pub fn read(dir: &Path, name: String, observer: &mut dyn Observer) -> Result<Self> {
        let path = &dir.join(METRICS);
        let refuse =
            |cause| Error::refused(format!("cannot read {}: {cause}; name a run's output.dir", path.display()));
        let mut run = Self {
            name,
            state: read_status(dir).map(|status| status.state),
            parameters: settings::parameters(dir),
            keys: settings::keys(dir),
            ..Self::default()
        };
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
            push("valid_loss", line.valid_loss);
            for source in line.valid_sources.iter().take(MOST_SOURCES) {
                self.sources.entry(source.path.clone()).or_default().push(line.step, source.valid_loss);
            }
            return;
        }
        push("loss", line.loss);
        push("grad_norm", line.grad_norm);
        push("lr", line.lr);
        push("tokens_per_s", line.tokens_per_s);
        push("mfu", line.mfu);
        push("peak_memory_bytes", line.peak_memory_bytes);
        let of_some_runs = [
            ("expert_load", line.expert_load),
            ("aux_loss", line.aux_loss),
            ("z_loss", line.z_loss),
            ("distill_loss", line.distill_loss),
        ];
        of_some_runs.into_iter().filter(|(_, value)| value.is_some()).for_each(|(field, value)| push(field, value));
        self.advance(line);
    }

    fn advance(&mut self, line: &Line) {
        if let Some((tokens, speed)) = line.tokens.zip(line.tokens_per_s.filter(|&speed| speed > 0.0)) {
            // A branch's first line counts the tokens of all the steps before it too.
            let step_tokens = self.tokens.map_or(tokens / line.step.max(1) as f64, |before| tokens - before);
            *self.seconds.get_or_insert(0.0) += step_tokens.max(0.0) / speed;
        }
        self.step = Some(line.step);
        self.tokens = line.tokens;
        for (axis, value) in [("tokens", self.tokens), ("seconds", self.seconds)] {
            if value.is_some() {
                self.axes.entry(axis).or_default().push(line.step, value);
            }
        }
    }
}
