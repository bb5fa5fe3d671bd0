//! AMD's GPUs, without one: what is said when ROCm or the card is missing, and whole runs on the emulator.

use std::fs;
use std::process::Command;

use crate::support::{Finished, Launch, Scratch, assert_close, binary, finish, repository, with_config};

const ON_ROCM: &str = "train.device=rocm";
const CHECKING: &str = "checking the kernels against the CPU";
const UNCHECKED: (&str, &str) = ("PRIMUS_RT_UNCHECKED", "1");

/// Runs `args` with every real card hidden, and returns also whether HIP was found.
fn without_cards(scratch: &Scratch, args: &[&str]) -> (Finished, bool) {
    let hidden = [("CUDA_VISIBLE_DEVICES", ""), ("ROCR_VISIBLE_DEVICES", "-1")];
    let run = |args: &[&str]| finish(scratch.command(Launch::Alone, args).envs(hidden));
    let report = run(&["doctor", "--json"]).succeeds().json();
    let hip = report["libraries"].as_array().unwrap().iter().find(|library| library["name"] == "HIP").unwrap();
    (run(args), hip["version"].is_string())
}

#[test]
fn rocm_is_refused_without_its_library_or_a_card() {
    let scratch = Scratch::with_tiny_run();
    let (run, has_hip) = without_cards(&scratch, &with_config(&[], &[ON_ROCM]));
    let missing = if has_hip { "no AMD GPU is visible" } else { "libamdhip64.so was not found" };
    run.refuses(&["train.device = \"rocm\"", missing, "train.device = \"cpu\""]);
    assert!(!scratch.path("runs").exists());
}

#[test]
#[ignore = "needs a host without ROCm"]
fn libraries_that_do_not_load_are_named_with_the_cause() {
    let scratch = Scratch::with_tiny_run();
    fs::create_dir_all(scratch.path("rocm/lib")).unwrap();
    for name in ["libamdhip64.so.7", "librccl.so"] {
        fs::write(scratch.path("rocm/lib").join(name), "cut off").unwrap();
    }
    let variables = [("CUDA_VISIBLE_DEVICES", ""), ("ROCM_PATH", "rocm"), ("LC_ALL", "C")];
    let run = |args: &[&str]| finish(scratch.command(Launch::Alone, args).envs(variables));
    let cause = "rocm/lib/libamdhip64.so.7: file too short";
    run(&with_config(&[], &[ON_ROCM])).refuses(&[cause]);
    run(&with_config(&[], &["train.device=auto"])).succeeds().says(&["using the CPU", cause]);
    let report = run(&["doctor"]);
    assert!(report.stdout.contains("rocm/lib/librccl.so: file too short"), "{}", report.stdout);
}

#[test]
#[ignore = "needs HIP"]
fn the_real_hip_without_a_card_is_refused_and_auto_takes_the_cpu() {
    let scratch = Scratch::with_tiny_run();
    let (run, has_hip) = without_cards(&scratch, &with_config(&[], &[ON_ROCM]));
    assert!(has_hip, "set ROCM_PATH");
    run.refuses(&["no AMD GPU is visible", "ROCR_VISIBLE_DEVICES"]);
    let (auto, _) = without_cards(&scratch, &with_config(&[], &["train.device=auto"]));
    assert!(!auto.succeeds().stderr.contains("GPU cannot be used"), "{}", auto.stderr);
    assert!(scratch.read("runs/run/run.toml").contains("device = \"cpu\""));
}

/// A tiny run, on the emulator of one architecture.
struct Host {
    scratch: Scratch,
    architecture: &'static str,
}

impl Host {
    fn new(architecture: &'static str) -> Self {
        Self { scratch: Scratch::with_tiny_run(), architecture }
    }

    fn run(&self, args: &[&str], variables: &[(&str, &str)]) -> Finished {
        let mut command = Command::new(repository("tools/gpu-emulator/run-rocm"));
        let folder = self.scratch.path("");
        command.args([self.architecture, "env", "PRIMUS_RT_CACHE=cache"]).arg(binary()).args(args);
        command.current_dir(&folder).env("TMPDIR", &folder).env("CUDA_VISIBLE_DEVICES", "");
        finish(command.envs(variables.iter().copied()))
    }

    fn train(&self, args: &[&str], variables: &[(&str, &str)]) -> Finished {
        let _ = fs::remove_dir_all(self.scratch.path("runs"));
        self.run(&with_config(&[], &[&["train.steps=3"], args].concat()), variables)
    }

    /// Asserts that the last run's losses are those of the CPU in this precision.
    fn assert_as_on_the_cpu(&self, precision: &str) {
        let cpu = Scratch::with_tiny_run();
        let precision = format!("train.precision={precision}");
        cpu.train(Launch::Alone, &["train.steps=3", &precision]).succeeds();
        assert_close(&precision, &self.scratch.series("runs/run", "loss"), &cpu.series("runs/run", "loss"), 0.01);
    }
}

/// One story, since compiling the kernels takes most of its time.
#[test]
#[ignore = "needs g++, and HIP's headers on CPATH"]
fn an_emulated_mi300_trains_only_after_passing_its_checks() {
    let host = Host::new("gfx942");
    let broken = [("EMULATED_FAULT", "rope")];
    host.train(&[ON_ROCM], &broken).exits(1).says(&[CHECKING, "nothing was trained", "rope: ", "primus-rt doctor"]);
    assert!(!host.scratch.path("runs").exists());
    let doctor = host.run(&["doctor"], &broken);
    doctor.exits(1).says(&["these checks failed: rope, ops that write FP8\n"]);
    for word in ["gfx942", "FP8 native, MXFP8 by the exact path", "hipBLASLt", "RCCL", "FAILED rope"] {
        assert!(doctor.stdout.contains(word), "no {word} in:\n{}", doctor.stdout);
    }

    host.train(&["train.device=auto"], &[]).succeeds().says(&[CHECKING]);
    assert!(host.scratch.read("runs/run/run.toml").contains("device = \"rocm\""));
    host.assert_as_on_the_cpu("bf16");
    let again = host.train(&[ON_ROCM, "train.precision=fp8"], &[]);
    assert!(!again.succeeds().stderr.contains(CHECKING), "{}", again.stderr);
    host.assert_as_on_the_cpu("fp8");

    // One rank's pass says nothing of RCCL.
    let on_two = [ON_ROCM, "--ranks", "2"];
    host.train(&on_two, &[("EMULATED_FAULT", "ncclReduceScatter")]).exits(1).says(&[CHECKING, "reduce-scatter"]);
    host.train(&on_two, &[("HIP_VISIBLE_DEVICES", "1,0")]).succeeds().says(&[CHECKING]);
    host.assert_as_on_the_cpu("bf16");
    // A pass is recorded by now, but each start checks the groups of its own layout.
    let in_layout = [&on_two[..], &["parallel.ring=2"]].concat();
    let faulty = host.train(&in_layout, &[("EMULATED_FAULT", "ncclReduceScatter")]);
    faulty.exits(1).says(&["the shard group's collectives failed: reduce-scatter"]);
    host.train(&on_two, &[("ROCR_VISIBLE_DEVICES", "1")]).refuses(&["this host shows 1"]);
    host.train(&on_two, &[("HIP_VISIBLE_DEVICES", "1,1")]).refuses(&["would share one GPU"]);
}

/// The other rank waits for ever, so only the stuck rank's own report can end this job before its timeout.
#[test]
#[ignore = "needs g++, and HIP's headers on CPATH"]
fn an_emulated_dead_link_ends_the_job_and_names_its_host() {
    let host = Host::new("gfx942");
    let run = host.run(
        &["bench", "collectives", "--ranks", "2", "--bytes", "64"],
        &[("EMULATED_FAULT", "ncclCommGetAsyncError")],
    );
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let cause = format!("rank 1: a link of {} has failed", name.trim());
    run.exits(1).says(&[&cause, "remote error: NET/IB: retries exceeded", "the reduce-scatter on world"]);
}

#[test]
#[ignore = "needs g++, and HIP's headers on CPATH"]
fn an_emulated_mi355_trains_with_its_own_mxfp8_gemms() {
    let host = Host::new("gfx950");
    let run = host.train(&[ON_ROCM, "train.precision=mxfp8"], &[UNCHECKED]);
    assert!(!run.succeeds().stderr.contains(CHECKING) && !run.stderr.contains("are not used"), "{}", run.stderr);
    host.assert_as_on_the_cpu("mxfp8");
}

#[test]
#[ignore = "needs g++, and HIP's headers on CPATH"]
fn an_emulated_desktop_card_is_refused_and_auto_takes_the_cpu() {
    let host = Host::new("gfx1100");
    host.train(&[ON_ROCM], &[]).refuses(&["gfx1100", "gfx942"]);
    host.train(&["train.device=auto"], &[]).succeeds().says(&["using the CPU", "gfx1100"]);
}
