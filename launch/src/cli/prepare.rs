//! The command `prepare`: its progress, and how a signal stops it.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{FormattedDuration, HumanBytes, HumanCount};
use primus_rt_data::{PrepareOptions, Progress, Special, TokenizerSpec};
use signal_hook::consts::{SIGINT, SIGTERM};
use tracing::info;

use super::args::PrepareArgs;
use crate::console::Console;
use crate::failure::{Classified, Result};
use crate::signals::stop_signals;

/// How often a log file gets a line of progress.
const LINE_EVERY: Duration = Duration::from_secs(10);

pub(crate) fn run(args: PrepareArgs, console: &Console) -> Result<()> {
    let mut options = PrepareOptions::new(args.inputs, args.out, TokenizerSpec::new(&args.tokenizer, Path::new("")));
    let special = |token: Option<String>| token.as_deref().map_or(Special::Default, Special::from);
    options.bos = special(args.bos);
    options.eos = special(args.eos);
    options.field = args.field;
    options.chat_template = args.chat_template;

    // The first signal lets the unfinished files be removed. A second Ctrl-C or SIGTERM does not wait.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, interrupted.clone())?;
    }
    for signal in stop_signals() {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }

    let start = Instant::now();
    let bar = console.bar(1);
    let mut last_line = None::<Instant>;
    let totals = primus_rt_data::prepare(&options, |progress| {
        if let Some(bar) = &bar {
            bar.set_length(progress.bytes_total);
            bar.set_position(progress.bytes_done);
            bar.set_message(describe(progress, start.elapsed()));
        } else if last_line.is_none_or(|time| time.elapsed() > LINE_EVERY) {
            last_line = Some(Instant::now());
            info!("{}", describe(progress, start.elapsed()));
        }
        if interrupted.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    drop(bar);
    let Progress { documents, tokens, targets, .. } = totals.classified()?;
    let targets = if targets > 0 { format!(", targets: {}", HumanCount(targets)) } else { String::new() };
    let out = options.out.display();
    info!("prepared {out} (documents: {}, tokens: {}{targets})", HumanCount(documents), HumanCount(tokens));
    Ok(())
}

fn describe(progress: &Progress, elapsed: Duration) -> String {
    let Progress { bytes_done, bytes_total, tokens, .. } = *progress;
    let left = elapsed.as_secs_f64() * bytes_total.saturating_sub(bytes_done) as f64 / bytes_done as f64;
    let left = Duration::try_from_secs_f64(left).map(|left| format!("  {} left", FormattedDuration(left)));
    let done = HumanBytes(bytes_done);
    let total = HumanBytes(bytes_total);
    format!("{done} of {total}  {} tokens{}", HumanCount(tokens), left.unwrap_or_default())
}
