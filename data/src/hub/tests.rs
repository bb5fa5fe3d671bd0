use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread::{self, JoinHandle};

use super::*;
use crate::testing::{Scratch, assert_refused};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

fn response(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} -\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len())
}

fn commit() -> String {
    response(200, &format!("{{\"sha\": \"{COMMIT}\"}}"))
}

/// A hub on loopback that gives these responses in turn. Its thread returns the requests.
fn serve(scratch: &Scratch, responses: Vec<String>) -> (Hub, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let answer = move |response: String| {
        let mut stream = listener.accept().unwrap().0;
        let request: Vec<_> =
            BufReader::new(&stream).lines().map(|line| line.unwrap()).take_while(|line| !line.is_empty()).collect();
        stream.write_all(response.as_bytes()).unwrap();
        request.join("\n")
    };
    let (cache, token, timeout) = (scratch.path("hub"), Some("secret".into()), Duration::from_secs(30));
    let hub = Hub { endpoint, cache, token, offline: false, timeout, proxy: None };
    (hub, thread::spawn(move || responses.into_iter().map(answer).collect()))
}

#[test]
fn what_was_asked_once_needs_no_network() {
    let scratch = Scratch::new();
    let (hub, server) = serve(&scratch, vec![commit(), response(200, "contents"), response(404, "")]);
    let ask = || ["a.txt", "b.txt"].map(|file| hub.download("owner/name", file).unwrap());
    let expected = [Some(scratch.path(&format!("hub/models--owner--name/snapshots/{COMMIT}/a.txt"))), None];
    assert_eq!(ask(), expected);
    let requests = server.join().unwrap();
    assert!(requests[1].starts_with(&format!("GET /owner/name/resolve/{COMMIT}/a.txt ")), "{requests:?}");
    assert!(requests.iter().all(|request| request.contains("Bearer secret")));
    assert_eq!(ask(), expected);
    assert_eq!(fs::read(expected[0].as_ref().unwrap()).unwrap(), b"contents");
}

#[test]
fn a_broken_download_is_not_cached() {
    let scratch = Scratch::new();
    let (hub, server) = serve(&scratch, vec![commit(), response(200, "contents").replace("ents", "")]);
    assert!(hub.download("name", "a.txt").is_err());
    server.join().unwrap();
    assert_eq!(fs::read_dir(scratch.path(&format!("hub/models--name/snapshots/{COMMIT}"))).unwrap().count(), 0);
}

#[test]
fn what_cannot_be_had_is_refused() {
    let scratch = Scratch::new();
    let (hub, server) = serve(&scratch, vec![response(401, ""), response(200, "{\"sha\": \"../elsewhere\"}")]);
    assert_refused(hub.download("owner/name", "a.txt"), &["owner/name", "401", "HF_TOKEN"]);
    assert_refused(hub.download("owner/name", "a.txt"), &["no commit"]);
    server.join().unwrap();
    assert_refused(hub.download("owner/name", "../a.txt"), &["names no file"]);
    assert_refused(Hub { offline: true, ..hub }.download("owner/name", "a.txt"), &["HF_HUB_OFFLINE"]);
    assert!(["a/b/c", "../a", "/a", "", "a b", "a/tokenizer.json"].iter().all(|text| !is_id(text)));
}
