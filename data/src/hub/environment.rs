//! The environment variables of `huggingface_hub`, Hugging Face's own client.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_METADATA_TIMEOUT_S: u32 = 10;
const DEFAULT_DOWNLOAD_TIMEOUT_S: u32 = 30;

/// Where the hub and its cache are, and how to talk to the hub.
#[derive(Clone)]
pub(super) struct Environment {
    /// The hub's URL, without a slash at its end.
    pub endpoint: String,
    pub cache: PathBuf,
    /// The folder `HF_ASSETS_CACHE`, which Hugging Face sets aside for the files of other programs.
    pub assets: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    /// The timeout of a request for a repository's commit and listing.
    pub metadata_timeout: Duration,
    /// The timeout of each read during a download.
    pub download_timeout: Duration,
    /// The pause before the first retry. Each further one is twice as long.
    pub first_backoff: Duration,
    pub proxy: Option<ureq::Proxy>,
}

impl Environment {
    pub fn of_process() -> Self {
        Self { proxy: ureq::Proxy::try_from_env(), ..Self::new(&|name| env::var(name).ok()) }
    }

    /// Reads the variables through `lookup`. An empty variable counts as unset.
    pub fn new(lookup: &dyn Fn(&str) -> Option<String>) -> Self {
        let first = |names: &[&str]| names.iter().find_map(|name| lookup(name).filter(|value| !value.is_empty()));
        let is_on = |names: &[&str]| {
            first(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };
        let seconds = |name, default: u32| {
            let given = first(&[name]).and_then(|value| value.parse::<u32>().ok()).filter(|&value| value > 0);
            Duration::from_secs(given.unwrap_or(default).into())
        };
        let user_home = first(&["HOME"]).map(PathBuf::from).or_else(env::home_dir).unwrap_or_default();
        // A job script or an env file often leaves `~` and `$USER` unexpanded.
        let path = |names: &[&str]| {
            let value = first(names)?;
            let expanded = shellexpand::full_with_context_no_errors(&value, || user_home.to_str(), lookup);
            Some(PathBuf::from(&*expanded))
        };

        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| user_home.join(".cache"));
        let home = path(&["HF_HOME"]).unwrap_or_else(|| caches.join("huggingface"));
        let token_file = path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token"));
        let clean = |token: String| Some(token.trim().to_owned()).filter(|token| !token.is_empty());
        let token = first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean);
        let token = token.or_else(|| fs::read_to_string(token_file).ok().and_then(clean));
        Self {
            endpoint: first(&["HF_ENDPOINT"]).as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').into(),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home.join("hub")),
            assets: path(&["HF_ASSETS_CACHE", "HUGGINGFACE_ASSETS_CACHE"]).unwrap_or_else(|| home.join("assets")),
            token: token.filter(|_| !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])),
            offline: is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT", DEFAULT_METADATA_TIMEOUT_S),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", DEFAULT_DOWNLOAD_TIMEOUT_S),
            first_backoff: Duration::from_millis(500),
            proxy: None,
        }
    }
}
