//! The command `fetch`, from a hub of the test's own.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};

use serde_json::json;

use crate::support::{Finished, Launch, RUN, Scratch, finish};

const CONFIG: &str = r#"
model = { from = "lab/tiny" }
data = { train = "text.jsonl", seq_len = 20 }
train = { steps = 2, global_batch = 2, device = "cpu" }
"#;

/// The files of `folder` and of its folder of chat templates.
fn listing(folder: &Path) -> Vec<String> {
    let entries = [folder, &folder.join("additional_chat_templates")].map(fs::read_dir).into_iter().flatten().flatten();
    entries.map(|entry| entry.unwrap().path().strip_prefix(folder).unwrap().display().to_string()).collect()
}

/// Serves `folder` as `lab/tiny`. Returns the address, and the requests as they come.
fn serve(folder: PathBuf) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (log, requests) = channel();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|l| l.len() > 1).collect();
            let route = head[0].split(' ').nth(1).unwrap();
            let name = route.splitn(6, '/').last().unwrap();
            let siblings: Vec<_> = listing(&folder).into_iter().map(|name| json!({"rfilename": name})).collect();
            let commit = json!({"sha": "a".repeat(40), "siblings": siblings}).to_string().into_bytes();
            let body =
                if route == "/api/models/lab/tiny/revision/main" { Ok(commit) } else { fs::read(folder.join(name)) };
            let (status, body) = body.map_or((404, Vec::new()), |body| (200, body));
            log.send(name.into()).unwrap();
            let head = format!("HTTP/1.1 {status} .\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
            stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
        }
    });
    (endpoint, requests)
}

#[test]
fn after_a_fetch_a_run_neither_downloads_nor_tokenizes() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Launch::Alone, &["output.dir=first"]).succeeds();
    scratch.run(&["export", "first", "--out", "hub", "--shard-size", "30000"]).succeeds();
    scratch.write("run.toml", CONFIG);
    let (endpoint, requests) = serve(scratch.path("hub"));
    let run = |args: &[&str]| -> Finished {
        let mut command = scratch.command(Launch::Alone, &[args, &["--config", "run.toml"]].concat());
        command.env_clear().env("HF_ENDPOINT", &endpoint).env("HF_HOME", scratch.path("cache"));
        // A run that tokenizes needs this folder.
        finish(command.env("TMPDIR", scratch.path("missing")))
    };

    run(&["fetch"]).succeeds();
    assert!(requests.try_iter().filter(|name| name.ends_with(".safetensors")).count() > 1);
    assert!(!scratch.path(RUN).exists());
    run(&[]).succeeds();
    assert_eq!(requests.try_iter().count(), 0);
    scratch.train(Launch::Alone, &["model.from=hub", "output.dir=local"]).succeeds();
    assert_eq!(scratch.series(RUN, "loss"), scratch.series("local", "loss"));

    run(&["--fresh", "--set", "data.eos=false"]).refuses(&["TMPDIR"]);
    scratch.write("text.jsonl", scratch.read("text.jsonl").replace("of 77 ", "of 78 "));
    run(&["--fresh"]).refuses(&["TMPDIR"]);
    run(&["fetch", "--set", "data.field=body"]).refuses(&["text.jsonl", "body"]);
}

#[test]
fn a_revision_in_pythons_cache_needs_no_network() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Launch::Alone, &[]).succeeds();
    let commit = "b".repeat(40);
    let snapshot = format!("cache/hub/models--lab--tiny/snapshots/{commit}");
    scratch.run(&["export", RUN, "--out", &snapshot]).succeeds();
    scratch.write("cache/hub/models--lab--tiny/refs/v1", commit);
    scratch.write("run.toml", CONFIG.replace("lab/tiny", "lab/tiny@v1"));
    // A hub that hangs up on every request.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let fetch = || {
        let mut command = scratch.command(Launch::Alone, &["fetch", "--config", "run.toml"]);
        finish(command.env_clear().env("HF_ENDPOINT", &endpoint).env("HF_HOME", scratch.path("cache")))
    };

    fetch().succeeds().says(&["using the cached files"]);
    fs::remove_file(scratch.path(&format!("{snapshot}/model.safetensors"))).unwrap();
    fetch().refuses(&["model.safetensors", "only the cache was searched"]);
}

#[test]
fn a_base_may_be_a_hub_id_and_a_mistyped_folder_is_called_one() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Launch::Alone, &[]).succeeds();
    scratch.run(&["export", RUN, "--out", "hub"]).succeeds();
    let extras = ["LICENSE", "preprocessor_config.json", "additional_chat_templates/summary.jinja"];
    extras.iter().for_each(|name| drop(scratch.write(&format!("hub/{name}"), name)));
    let (endpoint, requests) = serve(scratch.path("hub"));
    let run = |args: &[&str]| {
        let mut command = scratch.command(Launch::Alone, args);
        finish(command.env_clear().env("HF_ENDPOINT", &endpoint).env("HF_HOME", scratch.path("cache")))
    };

    run(&["export", RUN, "--out", "out", "--base", "lab/tiny"]).succeeds();
    extras.iter().for_each(|name| assert_eq!(scratch.read(&format!("out/{name}")), *name));
    requests.try_iter().for_each(drop);
    for args in [&["generate", "otu", "--prompt", "a"][..], &["export", RUN, "--out", "new", "--base", "otu"]] {
        assert!(!run(args).refuses(&["otu", "no such folder", "spelling"]).stderr.contains("HF_TOKEN"));
    }
    assert_eq!(requests.try_iter().count(), 0, "a bare name is not looked up");
}
