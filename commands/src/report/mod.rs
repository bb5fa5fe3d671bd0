//! `report`: one self-contained HTML page with plots of the metrics of some runs.

mod discovery;
mod run;
mod series;
mod settings;

use std::fs;
use std::path::{Path, PathBuf};

use primus_rt_runtime::{Error, Observer, Result, files};

use self::run::Run;

/// The start of the page, which marks a file as a report. It can never change.
const HEADER: &str = "<!doctype html>\n<!-- primus-rt writes this report -->\n";

/// Writes the plots of the runs in `dirs` to `out`, which must be new or an earlier report. A folder
/// that is no run stands for the runs below it.
pub fn write_report(dirs: &[PathBuf], out: &Path, observer: &mut dyn Observer) -> Result<()> {
    let refuse = |problem: String| Error::refused(format!("--out {}: {problem}; name another file", out.display()));
    // A link to a report stays a link.
    let path = &out.canonicalize().unwrap_or(out.to_owned());
    for taken in [path, &files::partial(path)].into_iter().filter(|path| files::exists(path)) {
        if !files::start_of(taken).starts_with(HEADER.as_bytes()) {
            return Err(refuse(format!("{} exists, and is not an earlier report", taken.display())));
        }
    }
    let dirs = discovery::find_runs(dirs)?;
    let runs = dirs.iter().zip(discovery::names(&dirs)).map(|(dir, name)| Run::read(dir, name, observer));
    let mut runs = runs.collect::<Result<Vec<_>>>()?;
    settings::keep_differences(runs.iter_mut().map(|run| &mut run.keys).collect());
    let page = page(&runs)?;
    fs::create_dir_all(path.parent().unwrap_or(path)).map_err(|cause| refuse(format!("its folder: {cause}")))?;
    files::replace(path, page.as_bytes())
}

fn page(runs: &[Run]) -> Result<String> {
    // Only a `<` could end the element that holds the data, and the script shows names as text alone.
    let data = serde_json::to_string(runs).map_err(Error::failed)?.replace('<', "\\u003c");
    let body = include_str!("page.html");
    let script = concat!(include_str!("runs.js"), include_str!("plots.js"), include_str!("page.js"));
    Ok(format!(
        "{HEADER}{body}<script id=\"data\" type=\"application/json\">{data}</script>\n<script>\n{script}</script>\n"
    ))
}
