//! Requests to the hub: redirects, the access token, and retries.

use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::Body;
use ureq::http::{HeaderMap, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use super::environment::Environment;
use crate::Error;

/// How many attempts in a row may fail without progress.
pub(super) const ATTEMPTS: u32 = 6;
const MAX_REDIRECTS: usize = 10;
/// The longest pause that a server may ask for: the hub's rate limits start afresh every five minutes.
const MAX_PAUSE_S: u64 = 300;
const ESCAPED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Why a request gave no result.
pub(super) enum Failure {
    /// Another attempt may succeed. `pause` is how long the server asked to be left alone.
    Transient { cause: String, pause: Duration },
    /// The hub has no such thing. `code` is its `X-Error-Code`, which a proxy's or a mirror's 404 lacks.
    NotFound { code: Option<String> },
    /// The hub's status 401 or 403.
    Denied(u16),
    /// Any other answer that would be the same next time.
    Permanent(String),
    /// A fault of this machine, such as a full disk.
    Local(Error),
}

impl Failure {
    pub fn transient(cause: impl ToString) -> Self {
        Self::Transient { cause: cause.to_string(), pause: Duration::ZERO }
    }

    pub fn is_unknown_revision(&self) -> bool {
        matches!(self, Self::NotFound { code: Some(code) } if code == "RevisionNotFound")
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Transient { cause, .. } | Self::Permanent(cause) => f.write_str(cause),
            Self::NotFound { code: Some(code) } => write!(f, "status 404, {code}"),
            Self::NotFound { code: None } => f.write_str("status 404"),
            Self::Denied(status) => write!(f, "status {status}"),
            Self::Local(error) => error.fmt(f),
        }
    }
}

/// A successful response, after any redirects.
pub(super) struct Reply {
    pub response: Response<Body>,
    /// The headers of the hub's own responses, which describe a file that a CDN then sends. The last value counts.
    pub hub_headers: HeaderMap,
}

/// GETs a route of the hub, from the byte `offset` on. Redirects are followed here and not by ureq, to keep the hub's
/// headers, and to send the token to the hub's own scheme, host and port alone.
pub(super) fn get(environment: &Environment, route: &str, offset: u64, timeout: Duration) -> Result<Reply, Failure> {
    let agent = agent(environment, timeout);
    let invalid = |_| Failure::Permanent("HF_ENDPOINT is no http or https URL".into());
    let mut url: Uri = format!("{}/{route}", environment.endpoint).parse().map_err(invalid)?;
    let hub = origin(&url);
    let mut hub_headers = HeaderMap::new();
    for _ in 0..=MAX_REDIRECTS {
        let is_hub = origin(&url) == hub;
        let mut request = agent.get(&url).header("Accept-Encoding", "identity");
        if offset > 0 {
            request = request.header("Range", format!("bytes={offset}-"));
        }
        if let Some(token) = environment.token.as_ref().filter(|_| is_hub) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(Failure::transient)?;
        let headers = response.headers();
        if is_hub {
            hub_headers.extend(headers.clone());
        }
        match response.status().as_u16() {
            200 | 206 | 416 => return Ok(Reply { response, hub_headers }),
            301..=303 | 307 | 308 => {
                let target = header(headers, "Location").and_then(|location| resolve(&url, location));
                url = target.ok_or_else(|| Failure::transient("a redirect has no valid target"))?;
            }
            status if !is_hub || matches!(status, 408 | 429 | 500..) => {
                return Err(Failure::Transient { cause: format!("status {status}"), pause: requested_pause(headers) });
            }
            status @ (401 | 403) => return Err(Failure::Denied(status)),
            404 => return Err(Failure::NotFound { code: header(headers, "X-Error-Code").map(Into::into) }),
            status => return Err(Failure::Permanent(format!("status {status}"))),
        }
    }
    Err(Failure::Permanent(format!("more than {MAX_REDIRECTS} redirects")))
}

/// Repeats `attempt` with exponential backoff, until `attempts` in a row have failed without raising `progress`.
pub(super) fn retry<T>(
    environment: &Environment,
    attempts: u32,
    progress: impl Fn() -> u64,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let mut furthest = progress();
    let mut failures = 0;
    loop {
        let result = attempt();
        let Err(Failure::Transient { cause, pause }) = &result else { return result };
        failures = if progress() > furthest { 1 } else { failures + 1 };
        furthest = furthest.max(progress());
        if failures >= attempts {
            return result;
        }
        let pause = (environment.first_backoff * (1 << (failures - 1))).max(*pause);
        tracing::info!("{}: {cause}; trying again in {pause:?}", environment.endpoint);
        std::thread::sleep(pause);
    }
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// `text` as one segment of a URL's path.
pub(super) fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED_IN_URLS).to_string()
}

fn agent(environment: &Environment, timeout: Duration) -> ureq::Agent {
    #[allow(deprecated, reason = "the other provider, aws-lc, is a far larger C build")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .proxy(environment.proxy.clone())
        .user_agent(concat!("primus-rt/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_connect(Some(timeout))
        .timeout_per_read(Some(timeout));
    config.build().new_agent()
}

/// A URL's scheme, host and port.
fn origin(url: &Uri) -> (String, String, u16) {
    let scheme = url.scheme_str().unwrap_or_default().to_lowercase();
    let host = url.host().unwrap_or_default().to_lowercase();
    let port = url.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
    (scheme, host, port)
}

/// The URL that a redirect from `base` to `location` leads to.
fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let scheme = base.scheme_str()?;
    let authority = base.authority()?;
    let url = match location {
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{authority}{location}"),
        _ if location.split('/').next()?.ends_with(':') => location.into(),
        _ => format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/')?.0),
    };
    url.parse().ok()
}

/// The seconds in `Retry-After`, or in the hub's `RateLimit: "resolvers";r=0;t=55` if no requests remain.
fn requested_pause(headers: &HeaderMap) -> Duration {
    let limit = header(headers, "RateLimit").unwrap_or_default();
    let field = |name| limit.split(';').find_map(|field| field.trim().strip_prefix(name));
    let until_reset = field("t=").filter(|_| field("r=") == Some("0"));
    let seconds = [header(headers, "Retry-After"), until_reset].into_iter().find_map(|text| text?.parse::<u64>().ok());
    Duration::from_secs(seconds.unwrap_or(0).min(MAX_PAUSE_S))
}
