//! Signals, above all those that ask a training run to save and stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

use primus_rt_collectives::Launcher;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, signal_name};
use tracing::info;

/// The time within which a second Ctrl-C counts as the same one. Wrappers such as `timeout` send it twice, to the
/// process and to its group.
const ECHO: Duration = Duration::from_millis(100);

/// The signals that ask a command to stop in good order. SIGHUP is not one under `nohup`, which has it ignored.
pub(crate) fn stop_signals() -> Vec<libc::c_int> {
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    [SIGUSR1, SIGUSR2, SIGTERM, SIGINT, SIGXCPU].into_iter().chain(hangup).collect()
}

/// Returns the flag that the [`stop_signals`] set from now on. A second Ctrl-C ends the process at once.
///
/// The signals stay blocked in this thread, and so in the threads and processes that it starts. No library's system
/// call is interrupted, and a child that is signalled before it comes here gets the signal when it does.
pub(crate) fn catch_stops(launcher: Option<Launcher>) -> io::Result<Arc<AtomicBool>> {
    let stops = stop_signals();
    let mut signals = Signals::new(&stops)?;
    let stop = Arc::new(AtomicBool::new(false));
    mask(libc::SIG_BLOCK, &stops);
    let flag = stop.clone();
    let listen = move || {
        mask(libc::SIG_UNBLOCK, &stops);
        let mut first_interrupt = None;
        for signal in &mut signals {
            if signal == SIGINT && first_interrupt.get_or_insert_with(Instant::now).elapsed() > ECHO {
                let _ = emulate_default_handler(SIGINT);
            }
            // A parent announces it for its children.
            if !flag.swap(true, Ordering::Relaxed) && launcher != Some(Launcher::Parent) {
                info!("{}", announcement(signal, launcher));
            }
        }
    };
    thread::Builder::new().name("signals".into()).spawn(listen)?;
    Ok(stop)
}

fn announcement(signal: libc::c_int, launcher: Option<Launcher>) -> String {
    let hint = match (signal, launcher) {
        (SIGINT, _) => "; Ctrl-C again exits without saving",
        // That is how Ctrl-C to mpirun arrives.
        (SIGTERM, Some(Launcher::OpenMpi)) => ", unless mpirun kills it first; `kill -USR1` to mpirun always saves",
        _ => "",
    };
    format!("{}: the run will save and stop{hint}", signal_name(signal).unwrap_or("signal"))
}

/// Makes a write beyond `ulimit -f` an error that names its file, where it would end the process without a word.
pub(crate) fn outlive_oversized_writes() {
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: without a new action the call only fills in the old one, for which a zeroed struct is a valid place.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Blocks or unblocks `signals` in the calling thread.
fn mask(how: libc::c_int, signals: &[libc::c_int]) {
    // SAFETY: a zeroed set is a valid place to make an empty one, and the signals and `how` are valid.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        libc::pthread_sigmask(how, &set, ptr::null_mut());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_save_is_promised_where_mpirun_may_prevent_it() {
        assert!(announcement(SIGTERM, Some(Launcher::OpenMpi)).contains("`kill -USR1` to mpirun"));
        assert_eq!(announcement(SIGUSR1, Some(Launcher::OpenMpi)), "SIGUSR1: the run will save and stop");
        assert_eq!(announcement(SIGTERM, Some(Launcher::Slurm)), "SIGTERM: the run will save and stop");
    }
}
