//! The command `init`, which writes a first `run.toml`.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use primus_rt_collectives::Failure;
use tracing::info;

use crate::failure::{Result, refusal};

const CONFIG: &str = include_str!("run.toml");

pub(crate) fn run(dir: &Path) -> Result<()> {
    let path = dir.join("run.toml");
    let shown = path.display();
    fs::create_dir_all(dir)
        .map_err(|error| refusal(format!("cannot make the folder {}: {error}; name another", dir.display())))?;
    let mut file = File::create_new(&path).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => refusal(format!("{shown} already exists; remove it, or name another folder")),
        _ => refusal(format!("cannot create {shown}: {error}; name another folder")),
    })?;
    if let Err(error) = file.write_all(CONFIG.as_bytes()) {
        let _ = fs::remove_file(&path);
        return Err(Failure::new(format!("cannot write {shown}: {error}"), false));
    }
    info!("wrote {shown}; pass it to `primus-rt --config` to train");
    Ok(())
}
