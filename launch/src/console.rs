//! Results go to standard output; the log and progress go to standard error. A reader that has left stops nothing.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle, WeakProgressBar};
use primus_rt_collectives::Failure;
use serde::Serialize;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Standard error, on which log lines pass above any progress bar.
#[derive(Clone, Default)]
pub(crate) struct Console {
    /// The one bar that may be showing. indicatif's `MultiProgress` would panic once the terminal has hung up.
    bar: Arc<Mutex<WeakProgressBar>>,
}

impl Console {
    /// Sends `tracing`'s events here. Ranks other than 0 keep to warnings and errors.
    pub fn install(rank: usize) -> Self {
        let console = Self::default();
        let level = if rank == 0 { Level::INFO } else { Level::WARN };
        let writer = console.clone();
        let log = tracing_subscriber::fmt().with_max_level(level).event_format(Plain);
        // A program that embeds the command line may have a subscriber of its own.
        let _ = log.with_writer(move || writer.clone()).try_init();
        console
    }

    /// A bar of `length` units, which clears itself when dropped. Only a terminal has one.
    pub fn bar(&self, length: u64) -> Option<ProgressBar> {
        let style = ProgressStyle::with_template("{bar:10} {wide_msg}").ok()?;
        let bar = ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear);
        *self.current_bar() = bar.downgrade();
        (!bar.is_hidden()).then_some(bar)
    }

    fn current_bar(&self) -> MutexGuard<'_, WeakProgressBar> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Write for Console {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let write = || io::stderr().write_all(line);
        let bar = self.current_bar().upgrade();
        let _ = bar.map_or_else(write, |bar| bar.suspend(write));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The log's format: a line per event, which starts with its kind if it is a warning or an error.
struct Plain;

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => line.write_str("error: ")?,
            Level::WARN => line.write_str("warning: ")?,
            _ => {}
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

/// Prints a line of results.
pub(crate) fn print(text: impl Display) -> Result<(), Failure> {
    write(&format!("{text}\n"))
}

/// Prints results at once, even if they end no line.
pub(crate) fn write(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot write to standard output: {error}"), false))
        }
        _ => Ok(()),
    }
}

#[derive(Clone, Copy, Debug, Args)]
pub(crate) struct Format {
    /// Print one JSON value on standard output
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `value` as JSON, or else `text`.
    pub fn print(self, value: &impl Serialize, text: impl Display) -> Result<(), Failure> {
        if self.json { print(serde_json::to_string(value)?) } else { print(text) }
    }
}
