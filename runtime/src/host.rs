//! The machine that this process runs on.

use std::fs;
use std::path::Path;

pub(crate) fn name() -> String {
    fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into()
}

/// The boot id, which tells the running Linux kernel from any other, on this host or elsewhere.
pub(crate) fn boot() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().into())
}

/// The host's memory in bytes, or the limit of this process's container or Slurm job if that is less.
pub fn memory() -> Option<u64> {
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = info.lines().find_map(|line| line.strip_prefix("MemTotal:"))?.trim().strip_suffix(" kB")?;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = memory_limit(Path::new("/sys/fs/cgroup"), &groups);
    Some((kibibytes.parse::<u64>().ok()? << 10).min(limit.unwrap_or(u64::MAX)))
}

/// The tightest memory limit among the cgroups (v1 or v2) that `groups` lists, and their ancestors.
fn memory_limit(root: &Path, groups: &str) -> Option<u64> {
    let limits = groups.lines().filter_map(|line| {
        let (mount, file, group) = match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => (root.to_owned(), "memory.max", group),
            ("memory", group) => (root.join("memory"), "memory.limit_in_bytes", group),
            _ => return None,
        };
        let limit = |group: &Path| fs::read_to_string(mount.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(limit).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_anywhere_above_the_process_counts() {
        let root = tempfile::tempdir().unwrap();
        let limits = [
            ("memory.max", "900\n"),
            ("slurm/job_7/memory.max", "500\n"),
            ("slurm/job_7/step_0/memory.max", "max\n"),
            ("memory/slurm/memory.limit_in_bytes", "300\n"),
        ];
        for (path, limit) in limits.map(|(name, limit)| (root.path().join(name), limit)) {
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, limit)).unwrap();
        }
        let cases = [("0::/\n", 900), ("0::/slurm/job_7/step_0\n", 500), ("5:cpu:/a\n4:memory:/slurm/job_7\n", 300)];
        for (groups, want) in cases {
            assert_eq!(memory_limit(root.path(), groups), Some(want), "{groups}");
        }
    }
}
