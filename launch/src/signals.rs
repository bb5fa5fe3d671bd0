//! Signals, above all those that ask a training run to save and stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, signal_name};
use tracing::info;

const STOPS: [libc::c_int; 3] = [SIGUSR1, SIGTERM, SIGINT];
/// Wrappers such as `timeout` send one Ctrl-C twice, to the process and to its group.
const ECHO: Duration = Duration::from_millis(100);

/// Returns the flag that those signals set from now on. A second Ctrl-C ends the process at once.
///
/// The signals stay blocked in this thread, and so in the threads and processes that it starts. No library's system
/// call is interrupted, and a child that is signalled before it comes here gets the signal when it does.
pub(crate) fn catch_stops(announce: bool) -> io::Result<Arc<AtomicBool>> {
    let (mut signals, stop) = (Signals::new(STOPS)?, Arc::new(AtomicBool::new(false)));
    mask(libc::SIG_BLOCK);
    let flag = stop.clone();
    let listen = move || {
        mask(libc::SIG_UNBLOCK);
        let mut first_interrupt = None;
        for signal in &mut signals {
            if signal == SIGINT && first_interrupt.get_or_insert_with(Instant::now).elapsed() > ECHO {
                let _ = emulate_default_handler(SIGINT);
            }
            if !flag.swap(true, Ordering::Relaxed) && announce {
                let hint = if signal == SIGINT { "; Ctrl-C again exits without saving" } else { "" };
                info!("{}: the run will save and stop{hint}", signal_name(signal).unwrap_or("signal"));
            }
        }
    };
    thread::Builder::new().name("signals".into()).spawn(listen)?;
    Ok(stop)
}

/// Makes a write beyond `ulimit -f` an error that names its file, where it would end the process without a word.
pub(crate) fn outlive_oversized_writes() {
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

fn mask(how: libc::c_int) {
    // SAFETY: a zeroed set is a valid place to make an empty one, and the signals and `how` are valid.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in STOPS {
            libc::sigaddset(&mut set, signal);
        }
        libc::pthread_sigmask(how, &set, ptr::null_mut());
    }
}
