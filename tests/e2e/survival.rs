//! Kills, saves that never end, full disks and lost locks.

use std::fs;
use std::io::{self, BufRead, BufReader, Lines, PipeReader, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use safetensors::SafeTensors;
use serde_json::json;

use crate::running::{ENDLESS, Running};
use crate::runs::{checkpoints, results, shards, status};
use crate::support::Launch::{self, Alone, Ranks};
use crate::support::{Finished, RUN, Scratch, finish, with_config};

/// A job whose log is read as it comes. Dropping it kills it.
struct Piped {
    child: Child,
    lines: Lines<BufReader<PipeReader>>,
    log: String,
}

impl Piped {
    /// With `blank_lines` already in the pipe of its log.
    fn start(scratch: &Scratch, launch: Launch, args: &[&str], blank_lines: usize) -> Self {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(&vec![b'\n'; blank_lines]).unwrap();
        let child = scratch.command(launch, &with_config(&[], args)).stderr(writer).spawn().unwrap();
        Self { child, lines: BufReader::new(reader).lines(), log: String::new() }
    }

    /// Calls `meddle` after the job has tidied its folder and before its first step, while a full pipe holds it up.
    fn start_and(scratch: &Scratch, launch: Launch, args: &[&str], meddle: impl FnOnce()) -> Self {
        let job = Self::start(scratch, launch, args, 1 << 16);
        wait_for(&scratch.path("runs/run/status.json"));
        meddle();
        job
    }

    /// Reads up to a line that starts with `start`, and says whether one came before the end.
    fn read_to(&mut self, start: &str) -> bool {
        let lines = self.lines.by_ref().map(Result::unwrap).filter(|line| !line.is_empty());
        lines.inspect(|line| self.log += &format!("{line}\n")).any(|line| line.starts_with(start))
    }

    fn end(mut self) -> Finished {
        while self.read_to("") {}
        Finished { code: self.child.wait().unwrap().code(), stdout: String::new(), stderr: self.log.clone() }
    }

    /// Sends SIGKILL to the job or, under mpirun, to one of its ranks.
    fn kill(mut self, launch: Launch, choice: usize) -> Finished {
        match launch {
            Alone | Ranks(_) => self.child.kill().unwrap(),
            _ => {
                let children = Command::new("pgrep").args(["-P", &self.child.id().to_string()]).output().unwrap();
                let ranks: Vec<_> = str::from_utf8(&children.stdout).unwrap().lines().collect();
                assert!(Command::new("kill").args(["-9", ranks[choice % ranks.len()]]).status().unwrap().success());
            }
        }
        self.end()
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn wait_for(path: &Path) {
    let began = Instant::now();
    while !path.exists() {
        assert!(began.elapsed() < Duration::from_secs(60), "{} never came", path.display());
        sleep(Duration::from_millis(2));
    }
}

fn newest_step(scratch: &Scratch) -> u64 {
    checkpoints(scratch).iter().filter_map(|name| name.strip_prefix("step-")?.parse().ok()).max().unwrap_or(0)
}

/// Kills a run again and again: while it starts, trains and saves. `PRIMUS_RT_KILLS` overrides how often.
fn assert_kills_change_nothing(launch: Launch, kills: usize, settings: &[&str]) {
    let kills = std::env::var("PRIMUS_RT_KILLS").map_or(kills, |kills| kills.parse().unwrap());
    let scratch = Scratch::with_tiny_run();
    let mut state = 7u64;
    let mut below = |bound: u64| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) % bound
    };
    let run = [&["train.steps=100000", "train.global_batch=12", "optimizer.lr=0.001"], settings].concat();
    let mut newest = 0;
    let mut in_mid_save = 0;
    for _ in 0..kills {
        let saving = format!("checkpoint={{ keep = 1, every = {}, background = {} }}", 1 + below(2), below(4) > 0);
        let mut job = Piped::start(&scratch, launch, &[&run[..], &[&saving]].concat(), 0);
        // Only a rank that mpirun has started can be killed.
        let steps = below(6) + u64::from(!matches!(launch, Alone | Ranks(_)));
        assert!((0..steps).all(|_| job.read_to("step ")), "{}", job.log);
        sleep(Duration::from_micros(below(if steps == 0 { 60_000 } else { 10_000 })));
        let log = job.kill(launch, below(64) as usize).stderr;
        assert!(!log.contains("damaged") && !log.contains("another job"), "{log}");
        let saved = log.lines().filter_map(|line| line.strip_prefix("saved step ")?.split(' ').next()?.parse().ok());
        assert!(newest_step(&scratch) >= saved.fold(newest, u64::max), "a checkpoint is lost:\n{log}");
        newest = newest_step(&scratch);
        in_mid_save += usize::from(checkpoints(&scratch).iter().any(|name| name.ends_with(".partial")));
    }
    println!("{kills} kills of {launch:?}, {in_mid_save} in mid-save, over {newest} steps");
    let last = newest + 2;
    for dir in ["output.dir=runs/run", "output.dir=unbroken"] {
        let ended = scratch.train(launch, &[&run[..], &[dir, "--stop-after", &last.to_string()]].concat());
        assert!(!ended.succeeds().stderr.contains("damaged"), "{}", ended.stderr);
    }
    assert_eq!(results(&scratch, RUN), results(&scratch, "unbroken"));
    assert!(shards(&scratch, RUN, last) == shards(&scratch, "unbroken", last));
}

#[test]
fn kills_change_nothing_on_one_rank() {
    assert_kills_change_nothing(Alone, 12, &[]);
}

#[test]
fn kills_change_nothing_on_four_ranks() {
    assert_kills_change_nothing(Ranks(4), 12, &["parallel.pp=2", "parallel.zero=3"]);
}

#[test]
#[ignore = "needs MPI"]
fn kills_of_one_rank_change_nothing_under_mpi() {
    assert_kills_change_nothing(Launch::Mpirun(4), 3, &[]);
}

#[test]
#[ignore = "needs a GPU"]
fn kills_change_nothing_on_the_gpu() {
    assert_kills_change_nothing(Alone, 3, &["train.device=cuda"]);
}

/// The state is large and a step short, so that an update which did not wait would overtake the copy.
#[test]
#[ignore = "needs a GPU"]
fn a_background_save_on_the_gpu_holds_the_step_that_it_is_named_for() {
    let scratch = Scratch::with_tiny_run();
    let run = ["train.device=cuda", "model.mlp_size=262144", "train.steps=3", "checkpoint.every=2"];
    scratch.train(Alone, &run).succeeds().says(&["stalling training for at most"]);
    scratch.train(Alone, &[&run[..], &["output.dir=waited", "checkpoint.background=false"]].concat()).succeeds();
    assert!(shards(&scratch, RUN, 2) == shards(&scratch, "waited", 2));
}

const SAVES_AT_2_AND_4: [&str; 2] = ["data.train=mock", "checkpoint.every=2"];

/// Where rank 1 is going to write its shard of step 4.
fn second_shard(scratch: &Scratch) -> std::path::PathBuf {
    let partial = scratch.path("runs/run/checkpoints/step-000004.partial");
    fs::create_dir_all(&partial).unwrap();
    partial.join("shard-00001.safetensors")
}

#[test]
fn a_save_that_one_rank_never_finished_is_not_taken_for_a_checkpoint() {
    // Only in the background does training go on past a save that hangs.
    for (background, last_line) in
        [("checkpoint.background=true", "step 6/"), ("checkpoint.background=false", "step 4/")]
    {
        let scratch = Scratch::with_tiny_run();
        let run = [&SAVES_AT_2_AND_4[..], &[background]].concat();
        scratch.train(Ranks(2), &[&run[..], &["output.dir=unbroken"]].concat()).succeeds();
        // Opening a pipe that nobody reads never ends.
        let hang = || assert!(Command::new("mkfifo").arg(second_shard(&scratch)).status().unwrap().success());
        let mut job = Piped::start_and(&scratch, Ranks(2), &run, hang);
        assert!(job.read_to(last_line), "{}", job.log);
        wait_for(&second_shard(&scratch).with_file_name("shard-00000.safetensors"));
        drop(job);
        assert_eq!(checkpoints(&scratch), ["step-000002", "step-000004.partial"]);

        let words = ["step-000002", "did not finish saving step 4", "saved step 4"];
        scratch.train(Ranks(2), &run).succeeds().says(&words);
        assert_eq!(results(&scratch, RUN), results(&scratch, "unbroken"));
        assert!(shards(&scratch, RUN, 4) == shards(&scratch, "unbroken", 4));
    }
}

#[test]
fn a_full_disk_costs_only_a_checkpoint_that_the_save_replaces() {
    // The only checkpoint stays, whatever `keep` is.
    for (keep, kept) in [(1, "step-000003"), (2, "step-000003"), (3, "step-000002 step-000003")] {
        let scratch = Scratch::with_tiny_run();
        let saving = format!("checkpoint={{ every = 1, keep = {keep}, background = false }}");
        // The first attempt meets a full disk, and the next ones a folder in their way, until the test has looked.
        let meddle = || {
            symlink("/dev/full", second_shard(&scratch)).unwrap();
            scratch.write("runs/run/checkpoints/step-000004/in the way", "");
        };
        let mut job = Piped::start_and(&scratch, Ranks(2), &["data.train=mock", &saving, "--stop-after=4"], meddle);
        assert!(job.read_to("warning: step 4 was not saved"), "{}", job.log);
        let mut names = checkpoints(&scratch);
        names.retain(|name| !name.starts_with("step-000004"));
        assert_eq!(names.join(" "), kept);
        fs::rename(scratch.path("runs/run/checkpoints/step-000004"), scratch.path("out of the way")).unwrap();
        job.end().succeeds().says(&["saved step 4"]);
    }
}

/// Makes every save of `step` fail, until the returned file is removed.
fn block_saves_of(scratch: &Scratch, step: u64) -> std::path::PathBuf {
    scratch.write(&format!("runs/run/checkpoints/step-{step:06}.partial"), "not a folder")
}

#[test]
fn training_outlasts_a_save_that_fails_and_the_next_one_stands_in_for_its_milestone() {
    for background in [true, false] {
        let scratch = Scratch::with_tiny_run();
        let saving = format!("checkpoint={{ keep_every = 4, keep = 1, background = {background} }}");
        let run = ["data.train=mock", &saving];
        scratch.train(Ranks(2), &[&run[..], &["output.dir=unbroken"]].concat()).succeeds();
        let ended = Piped::start_and(&scratch, Ranks(2), &run, || drop(block_saves_of(&scratch, 4))).end();
        ended.succeeds().says(&["warning: step 4 was not saved", "will try again", "finished at step 6"]);
        assert_eq!(results(&scratch, RUN), results(&scratch, "unbroken"));
        assert!(shards(&scratch, RUN, 6) == shards(&scratch, "unbroken", 6));
        let is_milestone = |name: &String| scratch.path(&format!("{RUN}/checkpoints/{name}/milestone")).exists();
        assert_eq!(checkpoints(&scratch).into_iter().filter(is_milestone).count(), 1);
    }
}

#[test]
fn a_job_that_cannot_save_at_its_end_keeps_trying_for_a_while_and_harms_no_checkpoint() {
    let scratch = Scratch::with_tiny_run();
    let run = [&SAVES_AT_2_AND_4[..], &["checkpoint.keep=1"]].concat();
    let impatient = [&run[..], &["parallel.timeout_s=2"]].concat();
    let ended = Piped::start_and(&scratch, Ranks(2), &impatient, || drop(block_saves_of(&scratch, 6))).end();
    ended.exits(1).says(&["keeps trying", "error: step 6 was not saved", "step-000006.partial", "free space"]);
    assert_eq!(ended.stderr.matches("error:").count(), 1, "{}", ended.stderr);
    assert_eq!((&status(&scratch)["state"], &status(&scratch)["saved_step"]), (&json!("failed"), &json!(4)));

    let scratch = Scratch::with_tiny_run();
    let mut job = Piped::start_and(&scratch, Ranks(2), &run, || drop(block_saves_of(&scratch, 6)));
    while job.read_to("warning: step 6") && !job.log.contains("keeps trying") {}
    fs::remove_file(block_saves_of(&scratch, 6)).unwrap();
    job.end().succeeds();
    assert_eq!(checkpoints(&scratch), ["step-000006"]);
}

#[test]
fn the_status_says_failed_even_where_no_new_file_can_be_made() {
    let scratch = Scratch::with_tiny_run();
    let block = || fs::create_dir(scratch.path("runs/run/status.json.partial")).unwrap();
    Piped::start_and(&scratch, Alone, &["data.train=mock"], block).end().exits(1).says(&["status.json"]);
    assert_eq!(status(&scratch), json!({ "state": "failed", "step": 6, "saved_step": 6 }));
}

#[test]
fn a_save_that_hangs_ends_the_job_and_names_its_rank_and_file() {
    let cases = [
        (Ranks(2), "checkpoint.background=true", "rank 1", "shard-00001.safetensors"),
        (Ranks(2), "checkpoint.background=false", "rank 0", "manifest.json.partial"),
        (Alone, "checkpoint.background=true", "rank 0", "shard-00000.safetensors"),
    ];
    for (launch, background, rank, file) in cases {
        let scratch = Scratch::with_tiny_run();
        let run = [&SAVES_AT_2_AND_4[..], &[background]].concat();
        let hang = || {
            let pipe = second_shard(&scratch).with_file_name(file);
            assert!(Command::new("mkfifo").arg(pipe).status().unwrap().success());
        };
        let ended = Piped::start_and(&scratch, launch, &[&run[..], &["parallel.timeout_s=3"]].concat(), hang).end();
        ended.exits(1).reports_once("step 4 was not saved").says(&[&format!("{rank} has made no progress"), file]);
        assert_eq!(status(&scratch)["state"], "failed");
        assert_eq!(checkpoints(&scratch), ["step-000002"]);
        scratch.train(launch, &run).succeeds().says(&["step-000002", "finished at step 6"]);
    }
}

#[test]
fn a_lock_that_was_removed_is_taken_again() {
    let scratch = Scratch::with_tiny_run();
    let lock = scratch.path("runs/run/.lock-1");
    let run = ["data.train=mock", "train.steps=100000000", "checkpoint.every=2"];
    let mut job = Piped::start_and(&scratch, Ranks(2), &run, || fs::remove_file(&lock).unwrap());
    assert!(job.read_to("saved step 2") && lock.exists(), "{}", job.log);
    scratch.train(Alone, &run).refuses(&["another job"]);
}

#[test]
fn a_job_whose_folder_was_taken_over_commits_nothing() {
    // The other job still holds a lock, or has come and gone.
    for is_still_there in [true, false] {
        let scratch = Scratch::with_tiny_run();
        let take_over = || {
            if is_still_there {
                scratch.write("runs/run/.lock-2", "another job's");
            } else {
                fs::rename(scratch.write("next.toml", "another job's"), scratch.path("runs/run/run.toml")).unwrap();
            }
            fs::remove_file(scratch.path("runs/run/.lock-1")).unwrap();
        };
        Piped::start_and(&scratch, Ranks(2), &SAVES_AT_2_AND_4, take_over).end().exits(1).says(&["lost its lock"]);
        assert_eq!((newest_step(&scratch), status(&scratch)), (0, json!({ "state": "running", "step": 0 })));
    }
}

/// Trains as a user whom permission bits bind, even if the tests run as root.
fn train_unprivileged(scratch: &Scratch, args: &[&str]) -> Finished {
    const CAP_DAC_OVERRIDE: libc::c_ulong = 1;
    const CAP_DAC_READ_SEARCH: libc::c_ulong = 2;
    let drop_privileges = || {
        for capability in [CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH] {
            // SAFETY: the option takes one integer. It fails for an ordinary user, who has neither capability.
            unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) };
        }
        Ok(())
    };
    let mut command = scratch.command(Ranks(2), &with_config(&[], args));
    // SAFETY: between fork and exec it only makes system calls.
    finish(unsafe { command.pre_exec(drop_privileges) })
}

#[test]
fn a_checkpoint_or_folder_without_permission_is_refused_at_the_start() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Ranks(2), &["checkpoint.every=2", "--stop-after", "4"]).succeeds();
    let before = scratch.snapshot(RUN);
    let cases = [
        ("checkpoints/step-000004/shard-00001.safetensors", 0o000),
        ("checkpoints/step-000004/manifest.json", 0o000),
        ("checkpoints/step-000004", 0o000),
        ("checkpoints", 0o555),
        ("", 0o555),
    ];
    for (name, mode) in cases {
        let path = scratch.path(RUN).join(name);
        let permissions = path.metadata().unwrap().permissions();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        let refused = train_unprivileged(&scratch, &[]);
        fs::set_permissions(&path, permissions).unwrap();
        refused.refuses(&[name, "Permission denied"]);
        assert!(scratch.snapshot(RUN) == before, "{name}");
    }
}

#[test]
fn exports_complete_while_the_run_prunes_at_every_step() {
    let scratch = Scratch::with_tiny_run();
    let run = with_config(&[], &[ENDLESS, "train.global_batch=1", "checkpoint={ every = 1, keep = 1 }"]);
    let mut job = Running::start(&scratch, &mut scratch.command(Alone, &run));
    job.wait_for("saved step 1 ");
    for out in ["a", "b", "c", "d", "e"] {
        let exported = scratch.run(&["export", RUN, "--out", out]);
        assert!(!exported.succeeds().stderr.contains("warning"), "{}", exported.stderr);
    }
}

#[test]
fn metrics_that_were_moved_away_cost_no_checkpoint() {
    let scratch = Scratch::with_tiny_run();
    let rotate = || fs::rename(scratch.path("runs/run/metrics.jsonl"), scratch.path("rotated")).unwrap();
    Piped::start_and(&scratch, Alone, &["data.train=mock"], rotate).end().succeeds();
    assert_eq!(checkpoints(&scratch), ["step-000006"]);
}

#[test]
fn a_newest_checkpoint_that_is_gone_gets_a_warning() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &SAVES_AT_2_AND_4).succeeds();
    let want = results(&scratch, RUN);
    fs::remove_dir_all(scratch.path("runs/run/checkpoints/step-000006")).unwrap();
    let words = ["saved step 6, but that checkpoint is gone", "step-000004"];
    scratch.train(Alone, &SAVES_AT_2_AND_4).succeeds().says(&words);
    assert_eq!(results(&scratch, RUN), want);
}

/// A folder with a `model` whose gradient is not finite on any sequence with a `Z`.
fn with_model_that_overflows_on_z() -> Scratch {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Alone, &["model.tie_embeddings=false", "model.norm_eps=1e-30", "output.dir=base"]).succeeds();
    scratch.run(&["export", "base", "--out", "model"]).succeeds();
    // A large norm magnifies the gradient of an embedding of zeros until it overflows.
    let mut weights = fs::read(scratch.path("model/model.safetensors")).unwrap();
    let (header_len, header) = SafeTensors::read_metadata(&weights).unwrap();
    for (name, row, value) in [("model.embeddings.weight", usize::from(b'Z'), 0.0), ("model.norm.weight", 0, 1e8f32)] {
        let tensor = header.info(name).unwrap();
        let bytes = value.to_le_bytes().repeat(*tensor.shape.last().unwrap());
        weights[8 + header_len + tensor.data_offsets.0 + row * bytes.len()..][..bytes.len()].copy_from_slice(&bytes);
    }
    scratch.write("model/model.safetensors", weights);
    scratch
}

const TEXT_IN_ORDER: &str = "data={ train = 'text.txt', seq_len = 20, shuffle = false }";

#[test]
fn a_save_that_falls_on_a_non_finite_step_follows_the_next_one() {
    let scratch = with_model_that_overflows_on_z();
    scratch.write("text.txt", ["a".repeat(20), "Z".into(), "b".repeat(200)].concat());
    let run = ["model={ from = 'model' }", TEXT_IN_ORDER, "train.global_batch=1", "checkpoint={ every = 2, keep = 9 }"];
    scratch.train(Alone, &run).succeeds().says(&["step 2: the gradient is not finite"]);
    assert_eq!(checkpoints(&scratch), ["step-000003", "step-000004", "step-000006"]);
}

#[test]
fn five_bad_batches_cost_neither_the_updates_before_them_nor_a_checkpoint() {
    let scratch = with_model_that_overflows_on_z();
    // Steps 4 to 8 have a `Z`.
    scratch.write("text.txt", ["a".repeat(120), "Z".repeat(200), "b".repeat(200)].concat());
    let run = [TEXT_IN_ORDER, "train.global_batch=2", "train.steps=10", "optimizer.schedule=constant"];
    let train = |args: &[&str]| scratch.train(Ranks(2), &[&run, args].concat());
    let failed = train(&["model={ from = 'model' }", "checkpoint={ every = 2, keep = 1 }"]);
    failed.exits(1).says(&["step-000008.diverged-1"]).reports_once("step 8: the gradient is not finite, for 5 steps");
    assert_eq!(checkpoints(&scratch), ["step-000002", "step-000008.diverged-1"]);
    assert_eq!(status(&scratch), json!({ "state": "failed", "step": 8, "saved_step": 2 }));

    let branch = "model={ from = 'runs/run/checkpoints/step-000008.diverged-1', init = 'continue' }";
    train(&[branch, "output.dir=branch"]).succeeds();
    let skipping = ["model={ from = 'model' }", "data.skip=[[4, 8]]", "train.steps=5"];
    train(&skipping).succeeds().says(&["resuming from", "step-000002"]);
    assert_eq!(scratch.series("branch", "loss"), scratch.series(RUN, "loss")[3..]);
}
