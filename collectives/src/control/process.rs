//! Identifies a rank's process, so that a message can name it and a rank on the same host can kill it.

use std::{fmt, fs, process};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub host: String,
    id: u32,
    /// What distinguishes this process from others with the same id. Absent without `/proc`.
    identity: Option<Identity>,
}

/// The boot, PID namespace and start time of a process. Its id alone is reused, and differs between containers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Identity {
    boot: String,
    namespace: String,
    tick: u64,
}

impl Process {
    pub fn own() -> Self {
        Self::find(process::id())
    }

    pub fn find(id: u32) -> Self {
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned();
        Self { host, id, identity: Identity::of(id) }
    }

    /// Sends SIGKILL, if this very process still runs on this host.
    pub fn kill(&self) {
        if self.identity.is_some() && self.identity == Identity::of(self.id) {
            // SAFETY: it takes two integers. The id is that of one process, since `/proc` has it.
            unsafe { libc::kill(self.id as libc::pid_t, libc::SIGKILL) };
        }
    }
}

impl Identity {
    fn of(id: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        Some(Self {
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?,
            namespace: fs::read_link("/proc/self/ns/pid").ok()?.display().to_string(),
            // `starttime` is field 22. Field 2 is the name, in brackets, which may hold anything.
            tick: stat.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?,
        })
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} on {}", self.id, self.host)
    }
}
