use std::fs;
use std::time::Duration;

use super::mock::{COMMIT, Fault, MockHub};
use super::*;
use crate::error::refused;
use crate::testing::{Scratch, assert_refused};

type Variables<'a> = &'a [(&'a str, &'a str)];

const ID: &str = "acme/tiny";
const CACHED: &str = "hf/hub/models--acme--tiny";
const CONFIG: (&str, &str) = ("config.json", "{\"model_type\": \"llama\"}");
const WEIGHTS: (&str, &str) = ("model.safetensors", "0123456789abcdefghij");
const OLD_COMMIT: &str = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";

/// A mock hub, and a client of it with an empty cache.
struct Setup {
    scratch: Scratch,
    hub: MockHub,
    environment: Environment,
}

impl Setup {
    fn new() -> Self {
        let scratch = Scratch::new();
        let hub = MockHub::start(&[CONFIG, WEIGHTS, ("notes/read me.txt", "text")]);
        let variables = [("HF_ENDPOINT", &*hub.endpoint), ("HF_HOME", "~/hf"), ("HF_TOKEN", "secret")];
        let environment = Environment { first_backoff: Duration::ZERO, ..environment(&scratch, &variables) };
        Self { scratch, hub, environment }
    }

    /// The contents of a file, as a new process would get them.
    fn read(&self, id: &str, file: &str) -> Result<Option<String>> {
        let path = Repository::open(self.environment.clone(), id)?.run(|repository| repository.download(file))?;
        Ok(path.map(|path| fs::read_to_string(path).unwrap()))
    }

    #[track_caller]
    fn assert_gives(&self, (file, contents): (&str, &str)) {
        assert_eq!(self.read(ID, file).unwrap().as_deref(), Some(contents));
    }

    fn require(&self, file: &str) -> Result<PathBuf> {
        let repository = Repository::open(self.environment.clone(), ID)?;
        repository.run(|repository| repository.download(file)?.ok_or_else(|| refused!("it has no {file}")))
    }

    /// Caches `config.json` as `huggingface_hub` does: a blob, and a link to it.
    fn cache_as_python_does(&self, commit: &str) {
        self.scratch.write(&format!("{CACHED}/refs/main"), commit);
        self.scratch.write(&format!("{CACHED}/blobs/1234"), CONFIG.1);
        let snapshot = self.scratch.path(&format!("{CACHED}/snapshots/{commit}"));
        fs::create_dir_all(&snapshot).unwrap();
        std::os::unix::fs::symlink("../../blobs/1234", snapshot.join(CONFIG.0)).unwrap();
    }

    fn cdn_offsets(&self) -> Vec<usize> {
        self.hub.take_requests().iter().filter(|request| request.is_to_cdn).map(|request| request.offset).collect()
    }
}

/// The environment with these variables alone, and `scratch` as the home folder.
fn environment(scratch: &Scratch, variables: Variables) -> Environment {
    Environment::new(&|name| match name {
        "HOME" => Some(scratch.path("").display().to_string()),
        _ => variables.iter().find(|(other, _)| *other == name).map(|(_, value)| value.to_string()),
    })
}

#[test]
fn what_was_asked_once_needs_no_network() {
    let setup = Setup::new();
    let ask = || {
        [CONFIG, WEIGHTS, ("notes/read me.txt", "text")].into_iter().for_each(|file| setup.assert_gives(file));
        assert_eq!(setup.read(ID, "vocab.json").unwrap(), None);
    };
    ask();
    assert_eq!(
        setup.require(CONFIG.0).unwrap(),
        setup.scratch.path(&format!("{CACHED}/snapshots/{COMMIT}/config.json"))
    );
    setup.hub.take_requests();
    ask();
    assert_eq!(setup.hub.take_requests().len(), 0);
}

#[test]
fn the_token_goes_to_the_hubs_own_origin_alone() {
    let setup = Setup::new();
    setup.assert_gives(WEIGHTS);
    // The CDN differs from the hub in its port only.
    let sent: Vec<_> = setup.hub.take_requests().iter().map(|request| (request.is_to_cdn, request.has_token)).collect();
    assert_eq!(sent, [(false, true), (false, true), (true, false)]);
}

#[test]
fn a_passing_fault_is_retried() {
    let statuses = [404, 429, 500, 503].map(Fault::Status);
    for fault in statuses.into_iter().chain([Fault::CutAfter(5), Fault::Page, Fault::Corrupt]) {
        for file in [CONFIG, WEIGHTS] {
            let setup = Setup::new();
            setup.hub.state().faults.push_back(fault);
            assert_eq!(setup.read(ID, file.0).unwrap().as_deref(), Some(file.1), "{fault:?}");
        }
    }
}

#[test]
fn a_lasting_fault_caches_nothing() {
    for (fault, cause) in [(Fault::Status(404), "404"), (Fault::Page, ""), (Fault::Corrupt, "hash")] {
        for file in [CONFIG, WEIGHTS] {
            let setup = Setup::new();
            setup.hub.state().faults.extend([fault; http::ATTEMPTS as usize]);
            assert_refused(setup.read(ID, file.0), &["cannot download", file.0, cause]);
            setup.assert_gives(file);
        }
    }
}

#[test]
fn a_download_resumes_for_as_long_as_it_advances() {
    let setup = Setup::new();
    setup.hub.state().faults.extend([Fault::CutAfter(2); 8]);
    setup.assert_gives(WEIGHTS);
    assert_eq!(setup.cdn_offsets(), [0, 2, 4, 6, 8, 10, 12, 14, 16]);

    let setup = Setup::new();
    setup.hub.state().faults.extend([Fault::CutAfter(2), Fault::Page, Fault::IgnoresRange]);
    setup.assert_gives(WEIGHTS);
    assert_eq!(setup.cdn_offsets(), [0, 2, 2]);
}

#[test]
fn a_later_process_resumes_a_download_unless_its_bytes_are_wrong() {
    for (left, offsets) in [("01234", &[5][..]), ("wrong", &[5, 0]), ("longer than the whole file", &[26, 0])] {
        let setup = Setup::new();
        let partial = cache::RepositoryCache::new(&setup.environment.cache, ID).partial(COMMIT, WEIGHTS.0);
        setup.scratch.write(partial.to_str().unwrap(), left);
        setup.assert_gives(WEIGHTS);
        assert_eq!(setup.cdn_offsets(), offsets);
    }
}

#[test]
fn ranks_that_race_download_a_file_once() {
    let setup = Setup::new();
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| setup.assert_gives(WEIGHTS)))));
    assert_eq!(setup.cdn_offsets(), [0]);
}

#[test]
fn without_a_listing_only_the_hubs_own_404_is_remembered() {
    let setup = Setup::new();
    setup.hub.state().has_listing = false;
    setup.hub.state().faults.push_back(Fault::Status(404));
    assert_eq!(setup.read(ID, CONFIG.0).unwrap(), None);
    assert_eq!(setup.read(ID, "vocab.json").unwrap(), None);
    let marked = fs::read_dir(setup.scratch.path(&format!("{CACHED}/.no_exist/{COMMIT}"))).unwrap();
    assert_eq!(marked.map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(), ["vocab.json"]);
    setup.assert_gives(CONFIG);
}

#[test]
fn a_mirror_that_states_no_hash_serves_files_but_no_web_page() {
    let setup = Setup::new();
    setup.hub.state().is_plain_mirror = true;
    setup.hub.state().faults.extend([Fault::Page, Fault::CutAfter(3)]);
    setup.assert_gives(WEIGHTS);
    assert_eq!(setup.read(ID, "vocab.json").unwrap(), None);
}

#[test]
fn pythons_cache_serves_when_the_hub_does_not() {
    for (offline, status, cause) in [(true, 200, "HF_HUB_OFFLINE"), (false, 503, "503"), (false, 401, "401")] {
        let mut setup = Setup::new();
        setup.cache_as_python_does(COMMIT);
        setup.environment.offline = offline;
        setup.hub.state().always = Some(status);
        setup.assert_gives(CONFIG);
        assert_eq!(setup.read(ID, "vocab.json").unwrap(), None);
        assert_refused(setup.require(WEIGHTS.0), &["only the cache was searched", cause]);
        assert_eq!(setup.hub.take_requests().is_empty(), offline);

        setup.environment.offline = false;
        setup.hub.state().always = None;
        setup.assert_gives(WEIGHTS);
    }
}

#[test]
fn a_file_that_is_known_to_exist_is_never_taken_for_absent() {
    let mut setup = Setup::new();
    setup.assert_gives(CONFIG);
    setup.scratch.write(&format!("{CACHED}/.no_exist/{COMMIT}/{}", WEIGHTS.0), "");
    setup.hub.state().always = Some(503);
    assert_refused(setup.read(ID, WEIGHTS.0), &["cannot download", "503"]);
    setup.hub.state().always = Some(403);
    assert_refused(setup.read(ID, WEIGHTS.0), &["403", "HF_TOKEN"]);
    setup.environment.offline = true;
    assert_refused(setup.read(ID, WEIGHTS.0), &["not cached", "HF_HUB_OFFLINE"]);
}

#[test]
fn a_commit_that_the_hub_has_dropped_is_left_only_for_a_missing_file() {
    let pinned = |setup: &Setup| fs::read_to_string(setup.scratch.path(&format!("{CACHED}/refs/main"))).unwrap();
    for is_pythons in [true, false] {
        let setup = Setup::new();
        if is_pythons {
            setup.cache_as_python_does(OLD_COMMIT);
        } else {
            setup.hub.state().commit = OLD_COMMIT.into();
            setup.assert_gives(CONFIG);
            setup.hub.state().commit = COMMIT.into();
        }
        setup.assert_gives(CONFIG);
        assert_eq!(pinned(&setup), OLD_COMMIT);
        setup.require(WEIGHTS.0).unwrap();
        assert_eq!(pinned(&setup), COMMIT);
    }
}

#[test]
fn an_id_may_name_a_revision() {
    for revision in ["refs/pr/1", COMMIT] {
        let mut setup = Setup::new();
        let id = format!("{ID}@{revision}");
        for offline in [false, true] {
            setup.environment.offline = offline;
            assert_eq!(setup.read(&id, CONFIG.0).unwrap().as_deref(), Some(CONFIG.1));
        }
        assert!(setup.hub.take_requests()[0].route.ends_with(&revision.replace('/', "%2F")));
        assert_refused(setup.read(ID, CONFIG.0), &["not cached", "HF_HUB_OFFLINE"]);
    }
    assert_refused(Setup::new().read("acme/tiny@v9", CONFIG.0), &["no branch, tag or commit \"v9\""]);
}

#[test]
fn what_cannot_be_had_is_refused() {
    let setup = Setup::new();
    assert_refused(setup.read("acme/other", "a.txt"), &["acme/other", "404", "HF_TOKEN"]);
    assert_refused(setup.read(ID, "../a.txt"), &["names no file"]);
    let setup = Setup::new();
    setup.hub.state().always = Some(401);
    assert_refused(setup.read(ID, "a.txt"), &[ID, "401", "HF_TOKEN"]);
    setup.hub.state().always = None;
    setup.hub.state().commit = "../elsewhere".into();
    assert_refused(setup.read(ID, "a.txt"), &["no commit"]);
    for text in ["a/b/c", "../a", "/a", "", "a b", "a/tokenizer.json", "a/b@", "a/b@../c", "@main"] {
        assert!(!is_id(text), "{text}");
    }
}

#[test]
fn the_variables_of_huggingface_hub_apply() {
    let scratch = Scratch::new();
    let with = |variables: Variables| environment(&scratch, variables);
    let caches: [(Variables, &str); 6] = [
        (&[("HF_HOME", "")], ".cache/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "~/x")], "x/huggingface/hub"),
        (&[("HF_HOME", "~/tilde")], "tilde/hub"),
        (&[("HF_HOME", "$HOME/${USER}"), ("USER", "me")], "me/hub"),
        (&[("HUGGINGFACE_HUB_CACHE", "~/old")], "old"),
        (&[("HUGGINGFACE_HUB_CACHE", "~/old"), ("HF_HUB_CACHE", "~/new")], "new"),
    ];
    for (variables, cache) in caches {
        assert_eq!(with(variables).cache, scratch.path(cache), "{variables:?}");
    }

    scratch.write(".cache/huggingface/token", "stored\n");
    scratch.write("other", "named\r\n");
    let tokens: [(Variables, Option<&str>); 5] = [
        (&[], Some("stored")),
        (&[("HF_TOKEN_PATH", "~/other")], Some("named")),
        (&[("HUGGING_FACE_HUB_TOKEN", "old"), ("HF_TOKEN", "")], Some("old")),
        (&[("HUGGING_FACE_HUB_TOKEN", "old"), ("HF_TOKEN", " new ")], Some("new")),
        (&[("HF_TOKEN", "new"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], None),
    ];
    for (variables, token) in tokens {
        assert_eq!(with(variables).token.as_deref(), token, "{variables:?}");
    }

    assert!(with(&[("TRANSFORMERS_OFFLINE", "True")]).offline && !with(&[("HF_HUB_OFFLINE", "0")]).offline);
    let timeouts = with(&[("HF_HUB_ETAG_TIMEOUT", "3"), ("HF_HUB_DOWNLOAD_TIMEOUT", "0")]);
    assert_eq!([timeouts.metadata_timeout, timeouts.download_timeout], [3, 30].map(Duration::from_secs));
}
