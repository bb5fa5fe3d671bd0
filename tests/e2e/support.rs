//! Scratch folders, running the binary, and reading what it writes.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

/// Where `run.toml` writes, unless it says otherwise.
pub const RUN: &str = "runs/run";

const TINY_RUN: &str = r#"
model = { hidden_size = 24, layers = 2, pattern = ["gdn", "kda"], mlp_size = 40, gdn.key_dim = 12, kda.key_dim = 8 }
data = { train = "text.jsonl", seq_len = 20 }
train = { steps = 6, global_batch = 6, device = "cpu" }
optimizer = { lr = 0.01 }
"#;

/// The binary under test.
pub fn binary() -> PathBuf {
    let path = std::env::var_os("PRIMUS_RT_BIN").unwrap_or_else(|| env!("CARGO_BIN_EXE_primus-rt").into());
    std::path::absolute(path).unwrap()
}

/// The absolute path of a file in the repository, which is the tests' working directory.
pub fn repository(path: &str) -> PathBuf {
    let path = std::path::absolute(path).unwrap();
    assert!(path.exists(), "{} is missing: run the tests from the repository's root", path.display());
    path
}

/// How a job's ranks are started.
#[derive(Clone, Copy, Debug)]
pub enum Launch {
    /// One rank.
    Alone,
    /// `--ranks N`.
    Ranks(usize),
    /// `mpirun -n N`.
    Mpirun(usize),
    /// `mpirun -n N`, with every NCCL rank on the same GPU.
    MpirunOnOneGpu(usize),
}

/// A folder that is the binary's working directory, and is removed when the test ends.
pub struct Scratch(TempDir, PathBuf);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap(), binary())
    }

    /// The same folder, in which commands start `program` in place of the binary.
    pub fn running(self, program: PathBuf) -> Self {
        Self(self.0, program)
    }

    /// A folder with `config` as its `run.toml`.
    pub fn with_config(config: &str) -> Self {
        let scratch = Self::new();
        scratch.write("run.toml", config);
        scratch
    }

    /// A folder with a `run.toml` that takes a moment on the CPU, and the `text.jsonl` that it trains on.
    pub fn with_tiny_run() -> Self {
        let scratch = Self::with_config(TINY_RUN);
        let document = |n: u32| format!("{{\"text\": \"The square of {n} is {}.\"}}\n", n * n);
        scratch.write("text.jsonl", (0..150).map(document).collect::<String>());
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file, and the folders above it.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// The command that starts the binary here with `args`.
    pub fn command(&self, launch: Launch, args: &[impl AsRef<OsStr>]) -> Command {
        let mut command = match launch {
            Launch::Alone | Launch::Ranks(_) => Command::new(&self.1),
            Launch::Mpirun(ranks) => mpirun(ranks),
            Launch::MpirunOnOneGpu(ranks) => mpirun_on_one_gpu(ranks),
        };
        if let Launch::Mpirun(_) | Launch::MpirunOnOneGpu(_) = launch {
            command.arg(&self.1);
        }
        command.args(args).current_dir(self.0.path()).stdin(Stdio::null());
        if let Launch::Ranks(ranks) = launch {
            command.args(["--ranks", &ranks.to_string()]);
        }
        command
    }

    /// Runs the binary on one rank.
    pub fn run(&self, args: &[&str]) -> Finished {
        finish(&mut self.command(Launch::Alone, args))
    }

    /// Runs `--config run.toml` with `args`, in which each `KEY=VALUE` stands for `--set KEY=VALUE`.
    pub fn train(&self, launch: Launch, args: &[&str]) -> Finished {
        finish(&mut self.command(launch, &with_config(&[], args)))
    }

    /// The line that `eval --json` prints, with `args` as for `train`.
    pub fn eval(&self, launch: Launch, args: &[&str]) -> Value {
        finish(&mut self.command(launch, &with_config(&["eval", "--json"], args))).succeeds().json()
    }

    /// Every line of `metrics.jsonl` in the run folder `dir`.
    pub fn metrics(&self, dir: &str) -> Vec<Value> {
        self.read(&format!("{dir}/metrics.jsonl")).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// One field of `metrics.jsonl`, from each line that has it. Null reads as NaN.
    pub fn series(&self, dir: &str, field: &str) -> Vec<f64> {
        self.metrics(dir).iter().filter_map(|line| line.get(field)).map(|x| x.as_f64().unwrap_or(f64::NAN)).collect()
    }

    /// The contents of every file under `dir`, to show that nothing has changed.
    pub fn snapshot(&self, dir: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let mut files = BTreeMap::new();
        let mut pending = vec![self.path(dir)];
        while let Some(path) = pending.pop() {
            if path.is_dir() {
                pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            }
            files.insert(path.clone(), fs::read(&path).unwrap_or_default());
        }
        files
    }
}

/// The arguments of a subcommand, with `args` as for [`Scratch::train`].
pub fn with_config<'a>(subcommand: &[&'a str], args: &[&'a str]) -> Vec<&'a str> {
    let expand =
        |&arg: &&'a str| if arg.contains('=') && !arg.starts_with('-') { vec!["--set", arg] } else { vec![arg] };
    subcommand.iter().copied().chain(["--config", "run.toml"]).chain(args.iter().flat_map(expand)).collect()
}

/// `mpirun` with its options, and no program yet.
pub fn mpirun(ranks: usize) -> Command {
    let mut command = Command::new("mpirun");
    command.args(["--oversubscribe", "--bind-to", "none", "--allow-run-as-root", "-n", &ranks.to_string()]);
    // With more ranks than cores, those that wait would starve the rest.
    command.env("OMPI_MCA_mpi_yield_when_idle", "1");
    command.env("OMPI_MCA_oob_tcp_if_include", "lo").env("OMPI_MCA_btl_tcp_if_include", "lo");
    command
}

/// NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
fn mpirun_on_one_gpu(ranks: usize) -> Command {
    let mut command = mpirun(ranks);
    command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
    command.args(["sh", "-c", r#"NCCL_HOSTID="rank$OMPI_COMM_WORLD_RANK" exec "$0" "$@""#]);
    command
}

/// Runs a command to its end.
pub fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Finished { code: output.status.code(), stdout, stderr }
}

/// A finished command's exit status and output.
#[derive(Debug)]
#[must_use = "check how it ended"]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Asserts exit status 0.
    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        self.exits(0)
    }

    /// Asserts exit status 2, and a message with all of `words`.
    #[track_caller]
    pub fn refuses(&self, words: &[&str]) -> &Self {
        self.exits(2).says(words)
    }

    /// Asserts the exit status, and that nothing panicked.
    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert!(self.code == Some(code), "exit status {:?}, not {code}:\n{}{}", self.code, self.stdout, self.stderr);
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        self
    }

    /// Asserts that standard error has all of `words`.
    #[track_caller]
    pub fn says(&self, words: &[&str]) -> &Self {
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in:\n{}", self.stderr);
        }
        self
    }

    /// Standard output, which must be one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}:\n{}", self.stdout))
    }
}

/// An F32 tensor from a safetensors file.
#[derive(Debug, PartialEq)]
pub struct Stored {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// Every tensor of a safetensors file, all of which must be F32.
pub fn read_safetensors(path: &Path) -> BTreeMap<String, Stored> {
    let bytes = fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| {
        assert_eq!(view.dtype(), Dtype::F32, "{name}");
        let values = view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        (name, Stored { shape: view.shape().to_vec(), values })
    });
    tensors.collect()
}

/// `‖got - want‖ / ‖want‖`, and 0 where they are equal.
pub fn relative_error(got: &[f32], want: &[f32]) -> f64 {
    assert_eq!(got.len(), want.len());
    let error: f64 = got.iter().zip(want).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    let size: f64 = want.iter().map(|&b| f64::from(b).powi(2)).sum();
    if error == 0.0 { 0.0 } else { (error / size).sqrt() }
}

/// Asserts that two series have one length, and differ nowhere by more than `bound`.
#[track_caller]
pub fn assert_close(what: &str, got: &[f64], want: &[f64], bound: f64) {
    let close = got.len() == want.len() && got.iter().zip(want).all(|(a, b)| (a - b).abs() <= bound);
    assert!(close && !want.is_empty(), "{what}: not within {bound:e}\n got {got:?}\nwant {want:?}");
}
