//! Downloads from the Hugging Face hub into the cache that its own libraries use.
//!
//! It trusts the system's certificates, and honours `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_HUB_OFFLINE`,
//! `HF_HUB_DOWNLOAD_TIMEOUT`, `HF_TOKEN` and the proxy variables.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

use crate::error::refused;
pub use crate::tokenizer::{CHAT_TEMPLATES, TOKENIZER_FILES};
use crate::{Error, Result, files};

/// Whether `text` has the form of a hub id, such as `gpt2` or `openai-community/gpt2`.
pub fn is_id(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_name = |name: &str| !name.is_empty() && !name.starts_with(['.', '-']) && name.chars().all(allowed);
    text.split('/').count() <= 2 && text.split('/').all(is_name) && !text.ends_with(".json")
}

/// The path of one file of a model's repository, or `None` if it has no such file.
///
/// The first download pins the repository to its newest commit, so all its files share one folder. What is in the
/// cache, a file's absence included, is answered without the network.
pub fn download(id: &str, file: &str) -> Result<Option<PathBuf>> {
    Hub::from_env().download(id, file)
}

/// Where Hugging Face's cache has room for what other programs make.
pub(crate) fn assets() -> PathBuf {
    var("HF_ASSETS_CACHE").map_or_else(|| home().join("assets"), PathBuf::from)
}

fn home() -> PathBuf {
    let caches =
        var("XDG_CACHE_HOME").map_or_else(|| env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from);
    var("HF_HOME").map_or_else(|| caches.join("huggingface"), PathBuf::from)
}

fn var(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    offline: bool,
    timeout: Duration,
    proxy: Option<ureq::Proxy>,
}

impl Hub {
    fn from_env() -> Self {
        let home = home();
        let token = var("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        let timeout_s = var("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        Self {
            endpoint: var("HF_ENDPOINT")
                .map_or("https://huggingface.co".into(), |url| url.trim_end_matches('/').into()),
            cache: var("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from),
            token: token.map(|token| token.trim().into()),
            offline: var("HF_HUB_OFFLINE").is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase())),
            timeout: Duration::from_secs(timeout_s.unwrap_or(30).into()),
            proxy: ureq::Proxy::try_from_env(),
        }
    }

    fn download(&self, id: &str, file: &str) -> Result<Option<PathBuf>> {
        if !is_id(id) || !Path::new(file).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(refused!("{file:?} of {id:?} names no file on the hub; write an id as OWNER/NAME"));
        }
        let repository = self.cache.join(format!("models--{}", id.replace('/', "--")));
        let commit = self.commit(id, &repository)?;
        let [path, absence] = ["snapshots", ".no_exist"].map(|kind| repository.join(kind).join(&commit).join(file));
        if !path.exists() && !absence.exists() && !self.offline {
            match self.get(id, &format!("{id}/resolve/{commit}/{file}"))? {
                Some(body) => {
                    tracing::info!("downloading {file} of {id}");
                    store(body, &path)?;
                }
                None => store(io::empty(), &absence)?,
            }
        }
        Ok(path.exists().then_some(path))
    }

    fn commit(&self, id: &str, repository: &Path) -> Result<String> {
        let is_commit = |text: &&str| text.len() == 40 && text.chars().all(|c| c.is_ascii_hexdigit());
        let pin = repository.join("refs/main");
        if let Some(commit) = fs::read_to_string(&pin).ok().as_deref().map(str::trim).filter(is_commit) {
            return Ok(commit.into());
        }
        if self.offline {
            let cache = self.cache.display();
            return Err(refused!(
                "there is no file or folder {id}, and it is not cached in {cache}; check the spelling, or unset \
                 HF_HUB_OFFLINE to download it"
            ));
        }
        let body = self.get(id, &format!("api/models/{id}/revision/main"))?.ok_or_else(|| unavailable(id, 404))?;
        let info: serde_json::Value = serde_json::from_reader(io::BufReader::new(body)).unwrap_or_default();
        let commit = info["sha"].as_str().filter(is_commit);
        let commit = commit.ok_or_else(|| refused!("{} names no commit of {id}; check HF_ENDPOINT", self.endpoint))?;
        store(commit.as_bytes(), &pin)?;
        Ok(commit.into())
    }

    /// The body at a route, or `None` for status 404.
    fn get(&self, id: &str, route: &str) -> Result<Option<impl io::Read + use<>>> {
        #[allow(deprecated, reason = "the other provider, aws-lc, is a far larger C build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .proxy(self.proxy.clone())
            .user_agent(concat!("primus-rt/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(self.timeout))
            .timeout_per_read(Some(self.timeout));
        let mut request = config.build().new_agent().get(format!("{}/{route}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        match request.call() {
            Ok(response) => Ok(Some(response.into_body().into_reader())),
            Err(ureq::Error::StatusCode(404)) => Ok(None),
            Err(ureq::Error::StatusCode(status @ (401 | 403))) => Err(unavailable(id, status)),
            Err(cause) => Err(refused!(
                "there is no file or folder {id}, and it cannot be fetched from {}: {cause}; check the spelling, \
                 download it where there is a network, or set HF_HUB_OFFLINE=1 to use only what is cached",
                self.endpoint
            )),
        }
    }
}

fn unavailable(id: &str, status: u16) -> Error {
    // A repository without an owner is public, so such a name is most likely a mistyped folder.
    let or_token = if id.contains('/') { ", or set HF_TOKEN if it is a private or gated repository" } else { "" };
    refused!("there is no file or folder {id}, and the hub answers {status} for it; check the spelling{or_token}")
}

/// Publishes by rename, so that ranks can race.
fn store(mut contents: impl io::Read, path: &Path) -> Result<()> {
    let mut draft = files::draft(path)?;
    let copied = io::copy(&mut contents, draft.as_file_mut()).and_then(|_| draft.as_file().sync_all());
    copied.and_then(|()| Ok(draft.persist(path).map(drop)?)).map_err(|cause| {
        Error::Failed(format!("cannot download to {}: {cause}; check the network and the free space", path.display()))
    })
}

#[cfg(test)]
mod tests;
