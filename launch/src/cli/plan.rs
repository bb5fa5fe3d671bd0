//! The command `plan`: its table, and the settings to paste.

use std::collections::HashSet;
use std::fmt::Write;

use indicatif::{HumanBytes, HumanCount};
use primus_rt_commands::{Node, PlanOptions, PlanRow, Planned};
use tracing::warn;

use super::args::PlanArgs;
use crate::console;
use crate::context::Context;
use crate::failure::{Classified, Result, refusal};
use crate::progress::log;

/// The most rows that the table shows. The JSON value has them all.
const SHOWN: usize = 12;
const LEGEND: &str = "Memory is the fullest rank's, in GiB; ~ marks a sum of its parts. * is the config as it stands.";

type Degree = fn(&PlanRow) -> usize;

pub(crate) fn run(args: PlanArgs, context: &Context) -> Result<()> {
    let config = args.config.load(context)?;
    let ranks = args.cluster.ranks;
    let mut fixed = args.config.set;
    if args.no_search {
        fixed.extend(["parallel=", "train="].map(String::from));
    }
    let options = PlanOptions { ranks, node: Node::new(&args.cluster.gpu).classified()?, fixed, all: args.all };
    let planned = primus_rt_commands::plan(&config, &options, &mut log).classified()?;
    let best = planned.rows.first().filter(|row| row.fits);
    if args.format.json {
        if best.is_none() {
            warn!("{}", nothing_fits(&planned, ranks));
        }
        return console::print(serde_json::to_string(&planned.rows)?);
    }
    console::print(format!("{}\n\n{}\n{LEGEND}", heading(&planned, ranks), table(&shown(&planned.rows))))?;
    best.map_or_else(|| Err(refusal(nothing_fits(&planned, ranks))), |best| console::write(&to_paste(best)))
}

fn heading(Planned { rows, gpu, room_bytes, parameters, .. }: &Planned, ranks: usize) -> String {
    let basis = if rows.iter().any(|row| row.estimate) {
        "These figures are estimates: plans have been compared with runs on one H100 only."
    } else {
        "Times are estimates."
    };
    let parameters = HumanCount(*parameters);
    let fitting = rows.iter().filter(|row| row.fits).count();
    let room = gibibytes(*room_bytes);
    let listed = rows.len();
    format!(
        "{parameters} parameters on {ranks} x {gpu}, with up to {room} GiB each for tensors. \
         {fitting} of {listed} settings fit.\n{basis}"
    )
}

/// The rows to show: the best for each combination of parallel degrees, or for each layout if there are few
/// combinations, and the config's own. If none fits, the smallest come first.
fn shown(rows: &[PlanRow]) -> Vec<&PlanRow> {
    let mut ranked: Vec<_> = rows.iter().collect();
    if !rows.iter().any(|row| row.fits) {
        ranked.sort_by_key(|row| row.memory_bytes);
    }
    let mut layouts = HashSet::new();
    let mut degrees = HashSet::new();
    let by_layout: Vec<_> = ranked.iter().copied().filter(|row| layouts.insert(&row.parallel)).collect();
    let is_new = |PlanRow { parallel: keys, .. }: &&PlanRow| {
        degrees.insert([keys.tp, keys.pp, keys.ulysses, keys.ring, keys.ep])
    };
    let by_degrees: Vec<_> = by_layout.iter().copied().filter(is_new).collect();
    let mut shown = [by_degrees, by_layout].into_iter().find(|rows| rows.len() >= SHOWN / 2).unwrap_or(ranked);
    shown.truncate(SHOWN);
    if !shown.iter().any(|row| row.configured) {
        shown.extend(rows.iter().find(|row| row.configured));
    }
    shown
}

fn table(rows: &[&PlanRow]) -> String {
    let mut columns = vec![column("", rows, |row| if row.configured { "*" } else { "" })];
    let degrees: [(_, Degree); 8] = [
        ("dp", |row| row.dp),
        ("tp", |row| row.parallel.tp),
        ("pp", |row| row.parallel.pp),
        ("ulysses", |row| row.parallel.ulysses),
        ("ring", |row| row.parallel.ring),
        ("ep", |row| row.parallel.ep),
        ("replicas", |row| row.parallel.replicas),
        ("zero", |row| row.parallel.zero),
    ];
    let used = degrees.into_iter().filter(|(_, degree)| rows.iter().any(|row| degree(row) > 1));
    columns.extend(used.map(|(name, degree)| column(name, rows, degree)));
    let has_pipeline = rows.iter().any(|row| row.parallel.pp > 1);
    columns.extend(has_pipeline.then(|| column("schedule", rows, schedule)));
    columns.extend([
        column("micro", rows, |row| row.micro_batch),
        column("recompute", rows, |row| row.recompute),
        column("weights", rows, |row| gibibytes(row.memory.weights)),
        column("optimizer", rows, |row| gibibytes(row.memory.optimizer)),
        column("activations", rows, |row| gibibytes(row.memory.activations)),
        column("buffers", rows, |row| gibibytes(row.memory.buffers)),
        column("memory", rows, |row| format!("{}{}", if row.exact { "" } else { "~" }, gibibytes(row.memory_bytes))),
        column("fits", rows, |row| if row.fits { "yes" } else { "no" }),
    ]);
    columns.extend(has_pipeline.then(|| column("bubble", rows, |row| format!("{:.0}%", 100.0 * row.bubble))));
    let decimals = if rows.iter().any(|row| row.step_s < 0.1) { 5 } else { 3 };
    columns.push(column("step s", rows, |row| format!("{:.decimals$}", row.step_s)));
    columns.push(column("tokens/s", rows, |row| HumanCount(row.tokens_per_s as u64)));
    let has_end = rows.iter().all(|row| row.finish_s.is_some());
    columns.extend(has_end.then(|| column("finish", rows, |row| duration(row.finish_s.unwrap_or_default()))));
    columns.push(column("MFU", rows, |row| format!("{:.0}%", 100.0 * row.mfu)));

    let sends = rows.iter().any(|row| !row.traffic_bytes.is_empty());
    let last = [if sends { "sent per step" } else { "" }.into()].into_iter().chain(rows.iter().map(|row| traffic(row)));
    let line = |(index, last): (usize, String)| {
        let cells: Vec<_> = columns.iter().map(|column| column[index].as_str()).collect();
        format!("{}  {last}", cells.join(" ")).trim_end().to_owned() + "\n"
    };
    last.enumerate().map(line).collect()
}

/// A column of the table: its title and its cells, all as wide as the widest.
fn column<T: ToString>(title: &str, rows: &[&PlanRow], cell: impl Fn(&PlanRow) -> T) -> Vec<String> {
    let cells: Vec<_> = [title.to_owned()].into_iter().chain(rows.iter().map(|row| cell(row).to_string())).collect();
    let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
    cells.iter().map(|cell| format!("{cell:>width$}")).collect()
}

fn schedule(PlanRow { parallel, .. }: &PlanRow) -> String {
    match (parallel.pp, parallel.virtual_stages) {
        (1, 1) => String::new(),
        (_, 1) => parallel.schedule.clone(),
        (_, stages) => format!("{} {stages}", parallel.schedule),
    }
}

fn traffic(row: &PlanRow) -> String {
    let groups =
        Vec::from_iter(row.traffic_bytes.iter().map(|(group, &bytes)| format!("{group} {}", HumanBytes(bytes))));
    let leaving = (row.network_bytes > 0).then(|| format!("; {} out of the node", HumanBytes(row.network_bytes)));
    groups.join(", ") + &leaving.unwrap_or_default()
}

/// A time in the largest unit of which it has at least two.
fn duration(seconds: f64) -> String {
    let units = [("d", 86_400.0), ("h", 3600.0), ("min", 60.0)];
    let (unit, length) = units.into_iter().find(|(_, length)| seconds >= 2.0 * length).unwrap_or(("s", 1.0));
    format!("{:.1} {unit}", seconds / length)
}

/// The best layout as `--set` options and as TOML. Every key is there, so that none of the config's own is left in
/// force.
fn to_paste(best: &PlanRow) -> String {
    let mut options = String::new();
    let mut lines = String::new();
    let mut open = String::new();
    for [table, key, value] in best.settings() {
        let _ = write!(options, " --set {table}.{key}={}", value.trim_matches('"'));
        if table != open {
            let _ = writeln!(lines, "\n[{table}]");
        }
        let _ = writeln!(lines, "{key} = {value}");
        open = table;
    }
    format!("\nTo run the first, add these options:\n\n {options}\n\nor set these keys in the config:\n{lines}")
}

fn nothing_fits(Planned { rows, gpu, .. }: &Planned, ranks: usize) -> String {
    let smallest = rows.iter().map(|row| [row.memory_bytes, row.room_bytes]).min();
    let [least, room] = smallest.unwrap_or_default().map(gibibytes);
    format!(
        "nothing fits {ranks} x {gpu}: the smallest setting needs {least} GiB of each, and there is room for {room}; \
         use more --ranks or a larger --gpu, lower data.seq_len or the sizes in [model], or hold fewer keys by --set"
    )
}

fn gibibytes(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 30))
}
