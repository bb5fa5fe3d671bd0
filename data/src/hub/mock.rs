//! A hub on loopback for the tests. It has the repository `acme/tiny`, and sends weights from a CDN on another port.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const PAGE: &str = "<html>Sign in to the network</html>";

/// What goes wrong with one response that would have carried a file.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// This status, without the hub's error code.
    Status(u16),
    /// The connection closes after this many bytes of the body.
    CutAfter(usize),
    /// A proxy's page, with status 200.
    Page,
    /// The last byte is wrong.
    Corrupt,
    /// The whole file, although a range was asked for.
    IgnoresRange,
}

#[derive(Debug)]
pub struct Request {
    pub is_to_cdn: bool,
    pub route: String,
    pub offset: usize,
    pub has_token: bool,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, String>,
    /// The faults of the next responses that carry a file.
    pub faults: VecDeque<Fault>,
    pub requests: Vec<Request>,
    /// Whether it states no listing, hash or error code, as some mirrors do.
    pub is_plain_mirror: bool,
    pub has_listing: bool,
    /// The status of every response, if it is down or refuses the client.
    pub always: Option<u16>,
    cdn: String,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start(files: &[(&str, &str)]) -> Self {
        let files = files.iter().map(|&(name, contents)| (name.into(), contents.into())).collect();
        let state = State { commit: COMMIT.into(), files, has_listing: true, ..State::default() };
        let state = Arc::new(Mutex::new(state));
        state.lock().unwrap().cdn = listen(state.clone(), true);
        Self { endpoint: listen(state.clone(), false), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }
}

fn listen(state: Arc<Mutex<State>>, is_to_cdn: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
            let request = Request {
                is_to_cdn,
                route: head[0].split(' ').nth(1).unwrap().into(),
                offset: range.map_or(0, |offset| offset.parse().unwrap()),
                has_token: head.iter().any(|line| line.ends_with("Bearer secret")),
            };
            let mut state = state.lock().unwrap();
            let response = state.answer(&request);
            state.requests.push(request);
            // The client may hang up as soon as it has seen the headers.
            let _ = stream.write_all(response.as_bytes());
        }
    });
    url
}

impl State {
    fn answer(&mut self, request: &Request) -> String {
        if let Some(status) = self.always {
            return response(status, "", "");
        }
        if request.is_to_cdn {
            return self.send_file(&request.route[1..], request.offset, "");
        }
        if let Some(revision) = request.route.strip_prefix("/api/models/acme/tiny/revision/") {
            if !["main", "refs%2Fpr%2F1", &self.commit].contains(&revision) {
                return self.not_found("RevisionNotFound");
            }
            let listed = self.files.keys().filter(|_| self.has_listing && !self.is_plain_mirror);
            let siblings: Vec<_> = listed.map(|name| json!({"rfilename": name})).collect();
            return response(200, "", &json!({"sha": self.commit, "siblings": siblings}).to_string());
        }
        let resolved = request.route.strip_prefix("/acme/tiny/resolve/").and_then(|rest| rest.split_once('/'));
        let Some((commit, name)) = resolved else { return self.not_found("RepoNotFound") };
        let name = &name.replace("%20", " ");
        match self.files.get(name) {
            _ if commit != self.commit => self.not_found("RevisionNotFound"),
            None => self.not_found("EntryNotFound"),
            Some(_) if self.is_plain_mirror => self.send_file(name, request.offset, ""),
            Some(contents) if name.ends_with(".safetensors") => {
                let size = contents.len();
                let hash = hex(&SHA256, contents);
                let location = format!("Location: {}/{name}\r\n", self.cdn);
                response(302, &format!("{location}X-Linked-Size: {size}\r\nX-Linked-Etag: \"{hash}\"\r\n"), "")
            }
            Some(contents) => {
                let blob = hex(&SHA1_FOR_LEGACY_USE_ONLY, &format!("blob {}\0{contents}", contents.len()));
                self.send_file(name, request.offset, &format!("X-Repo-Commit: {commit}\r\nETag: \"{blob}\"\r\n"))
            }
        }
    }

    fn send_file(&mut self, name: &str, offset: usize, headers: &str) -> String {
        let contents = &self.files[name];
        let size = contents.len();
        let intact = match offset {
            0 => response(200, headers, contents),
            _ if offset >= size => response(416, "", ""),
            _ => {
                let headers = format!("{headers}Content-Range: bytes {offset}-{}/{size}\r\n", size - 1);
                response(206, &headers, &contents[offset..])
            }
        };
        match self.faults.pop_front() {
            None => intact,
            Some(Fault::Status(status)) => response(status, "Retry-After: 0\r\n", ""),
            Some(Fault::CutAfter(sent)) => intact[..intact.len() - (size - offset - sent)].into(),
            Some(Fault::Page) => response(200, "", PAGE),
            Some(Fault::Corrupt) => format!("{}?", &intact[..intact.len() - 1]),
            Some(Fault::IgnoresRange) => response(200, headers, contents),
        }
    }

    fn not_found(&self, code: &str) -> String {
        response(404, &if self.is_plain_mirror { String::new() } else { format!("X-Error-Code: {code}\r\n") }, "")
    }
}

fn response(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len())
}

fn hex(algorithm: &'static Algorithm, text: &str) -> String {
    digest(algorithm, text.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
