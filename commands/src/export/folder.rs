//! The folder that an export fills. It becomes a model only when every file is whole.

use std::fs;
use std::path::{Path, PathBuf};

use primus_rt_runtime::{Error, OnFile, Result, files};
use serde::Serialize;

pub(super) const CONFIG: &str = "config.json";
pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The folder that files are first written in. It lies inside the export's, which may be a mount point that no
/// rename could replace.
const DRAFTS: &str = "export.partial";

/// An export's folder while it is being written. Dropping it before [`publish`](Self::publish) removes all that it
/// made.
pub(super) struct Folder {
    path: PathBuf,
    drafts: PathBuf,
    /// The folders that did not exist, innermost first.
    made: Vec<PathBuf>,
}

impl Folder {
    /// Refuses anything but a new or empty folder.
    pub fn check(path: &Path) -> Result<()> {
        let refuse = |problem: String| Err(Error::refused(format!("--out {}: {problem}", path.display())));
        match path.ancestors().find(|above| files::exists(above)) {
            Some(file) if !file.is_dir() => refuse(format!("{} is not a folder; name another place", file.display())),
            _ if path.join(DRAFTS).exists() => {
                refuse(format!("another export is writing there, or was killed; if so, remove its {DRAFTS}"))
            }
            _ if fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some()) => {
                refuse("it is not empty, and an export replaces nothing; name a new folder".into())
            }
            _ => Ok(()),
        }
    }

    pub fn create(path: &Path) -> Result<Self> {
        let made = path.ancestors().take_while(|above| !above.exists()).map(Into::into).collect();
        let drafts = path.join(DRAFTS);
        // Of two exports that race, the second fails here.
        fs::create_dir_all(path).and_then(|()| fs::create_dir(&drafts)).writing(path)?;
        Ok(Self { path: path.into(), drafts, made })
    }

    /// The path of the file `name` until the export is published.
    pub fn draft(&self, name: impl AsRef<Path>) -> PathBuf {
        self.drafts.join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, contents: &[u8]) -> Result<()> {
        let path = &self.draft(name);
        path.parent().map_or(Ok(()), fs::create_dir_all).writing(path)?;
        files::replace(path, contents)
    }

    pub fn write_json(&self, name: &str, json: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string_pretty(json).writing(&self.draft(name))?;
        self.write(name, format!("{text}\n").as_bytes())
    }

    /// Moves the files into place, last the config, without which no library takes the folder for a model.
    pub fn publish(self) -> Result<()> {
        let names = fs::read_dir(&self.drafts).reading(&self.drafts)?.map(|entry| Ok(entry?.file_name()));
        let mut names = names.collect::<std::io::Result<Vec<_>>>().reading(&self.drafts)?;
        names.sort_by_key(|name| name == CONFIG || name == ADAPTER_CONFIG);
        for name in names {
            fs::rename(self.draft(&name), self.path.join(name)).writing(&self.path)?;
        }
        files::sync(&self.path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // What cannot be removed stays, and the next export names it.
        let _ = fs::remove_dir_all(&self.drafts);
        self.made.iter().for_each(|folder| drop(fs::remove_dir(folder)));
    }
}
