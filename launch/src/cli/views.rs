//! `report` and `translate`, which are one process each.

use std::path::{Path, PathBuf};

use tracing::{info, warn};

use crate::console;
use crate::failure::{Classified, Result};
use crate::progress::log;

pub(crate) fn report(runs: &[PathBuf], out: &Path) -> Result<()> {
    primus_rt_commands::write_report(runs, out, &mut log).classified()?;
    info!("wrote {}", out.display());
    Ok(())
}

pub(crate) fn translate(flags: &[String]) -> Result<()> {
    let translation = primus_rt_commands::translate(flags).classified()?;
    console::write(&translation.to_string())?;
    // Last, so that they are seen even if the config goes to the terminal too.
    translation.lists().for_each(|list| warn!("{list}"));
    Ok(())
}
