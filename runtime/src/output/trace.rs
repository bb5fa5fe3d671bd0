//! `output.trace`: a step of every rank, in the JSON trace format that Perfetto opens.

use std::fs;
use std::path::{Path, PathBuf};

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_kernels::Interval;
use serde_json::{Value, json};

use crate::error::OnFile;
use crate::{Result, files};

const AXES: [Axis; 5] = [Axis::Pp, Axis::Dp, Axis::Ring, Axis::Ulysses, Axis::Tp];

/// Gathers all ranks' `intervals` into one trace, which only rank 0 gets.
pub(crate) fn gather(mesh: &Mesh, intervals: Vec<Interval>) -> Result<Option<Vec<u8>>> {
    let events: Vec<_> = events(mesh, intervals).iter().map(Value::to_string).collect();
    let parts = mesh.world().gather_bytes(events.join(",\n").as_bytes())?;
    Ok(parts.map(|parts| [b"{\"traceEvents\":[\n", &parts.join(&b",\n"[..])[..], b"\n]}\n"].concat()))
}

/// Writes the `trace` of `step` in the run's `dir`, and returns the file's path.
pub(crate) fn write(dir: &Path, step: u64, trace: &[u8]) -> Result<PathBuf> {
    let folder = dir.join("traces");
    fs::create_dir_all(&folder).writing(&folder)?;
    let path = folder.join(format!("step-{step:06}.json"));
    files::replace(&path, trace).map(|()| path)
}

/// This rank's trace events. A rank is one of the format's processes, and each row one of its threads. The slices of a
/// row must not overlap, so a group with several streams may take several rows.
fn events(mesh: &Mesh, mut intervals: Vec<Interval>) -> Vec<Value> {
    // Viewers take 0 for the system's idle task, and a thread's id for unique over all processes.
    let pid = mesh.world().rank() + 1;
    let mut events = vec![json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": title(mesh) } })];
    let mut rows: Vec<(&str, f64)> = Vec::new();
    intervals.sort_by(|a, b| a.start_ms.total_cmp(&b.start_ms));
    for Interval { track, name, start_ms, end_ms, .. } in intervals {
        let [start, end] = [start_ms, end_ms].map(|ms| (ms * 1e3).round());
        let row = rows.iter().position(|&(its, free)| its == track && free <= start).unwrap_or(rows.len());
        let tid = pid * 1000 + row;
        if row == rows.len() {
            rows.push((track, end));
            events.push(json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": { "name": track } }));
        }
        rows[row].1 = end;
        events.push(json!({ "ph": "X", "name": name, "pid": pid, "tid": tid, "ts": start, "dur": end - start }));
    }
    events
}

/// The rank's name in a trace, such as `rank 5, pp 1, tp 1`.
fn title(mesh: &Mesh) -> String {
    let groups = AXES.into_iter().map(|axis| mesh.group(axis)).filter(|group| group.size() > 1);
    let places: String = groups.map(|group| format!(", {} {}", group.name(), group.rank())).collect();
    format!("rank {}{places}", mesh.world().rank())
}
