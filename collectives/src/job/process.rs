//! Tells a rank's process from every other, so that a message can name it and a neighbour can end it.

use std::{fmt, fs, process};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Process {
    pub host: String,
    id: u32,
    /// Absent without `/proc`.
    birth: Option<Birth>,
}

/// An id is used again, and means something else in each container. With these it names one process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Birth {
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
        Self { host, id, birth: Birth::of(id) }
    }

    /// Does nothing unless this very process still runs on this host.
    pub fn kill(&self) {
        if self.birth.is_some() && self.birth == Birth::of(self.id) {
            // SAFETY: it takes two integers. The id is that of one process, since `/proc` has it.
            unsafe { libc::kill(self.id as libc::pid_t, libc::SIGKILL) };
        }
    }
}

impl Birth {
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
