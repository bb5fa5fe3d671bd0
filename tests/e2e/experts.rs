//! Mixtures of experts by sizes: layouts, balancing, resuming and refusals.

use crate::compare::{Setup, check_all, median};
use crate::support::Launch::{Alone, Ranks};
use crate::support::{RUN, Scratch, assert_close};

const CONFIG: &str = r#"
data = { train = "text.jsonl", seq_len = 21, packed = true }
train = { steps = 4, global_batch = 4, device = "cpu" }
optimizer = { lr = 0.003 }
moe = { aux_loss = 1.0, bias_update = 0.01 }

[model]
hidden_size = 24
layers = 3
init_std = 0.2
mlp_size = 40
gdn.key_dim = 12
moe = { experts = 8, size = 10, router = "sigmoid", groups = 2, top_groups = 1, shared_size = 9, dense_layers = 1 }
"#;

fn scratch() -> Scratch {
    let scratch = Scratch::with_tiny_run();
    scratch.write("run.toml", CONFIG);
    scratch
}

#[test]
fn balancing_gives_the_same_run_in_every_layout() {
    let scratch = scratch();
    let figures = || ["aux_loss", "expert_load", "idle_experts"].map(|field| scratch.series(RUN, field)).concat();
    let want = Setup::new("").train(&scratch);
    let want_figures = figures();
    // Two layers, each a little above its even value of 1.
    assert!(want_figures.len() == 12 && (2.0..3.0).contains(&want_figures[0]), "{want_figures:?}");
    for words in [
        "micro_batch=3 recompute=full",
        "ring=2",
        "tp=2",
        "dp=4 ep=4",
        "dp=4 ring=2 ep=8 ranks_per_node=3 recompute=full",
        "dp=2 ep=2 pp=2 schedule=zero-bubble micro_batch=1 zero=2 recompute=selective",
        "ulysses=2 ep=2 pp=2 schedule=interleaved virtual_stages=2 micro_batch=1 recompute=full",
        "dp=4 ring=2 tp=2 ep=2 replicas=2 zero=3",
    ] {
        Setup::new(words).and(Setup::STRICT).train(&scratch).assert_matches(&want, words);
        assert_close(words, &figures(), &want_figures, 1e-4);
    }
}

#[test]
fn a_checkpoint_resumes_at_another_ep() {
    let scratch = scratch();
    scratch.train(Alone, &["output.dir=whole"]).succeeds();
    scratch.train(Ranks(4), &["parallel.ep=4", "--stop-after", "1"]).succeeds();
    scratch.train(Ranks(8), &["parallel.ep=2", "parallel.tp=2", "parallel.zero=3", "--stop-after", "3"]).succeeds();
    scratch.train(Alone, &[]).succeeds();
    for field in ["loss", "grad_norm", "aux_loss", "expert_load"] {
        assert_close(field, &scratch.series(RUN, field), &scratch.series("whole", field), 1e-4);
    }
}

#[test]
fn evaluating_between_steps_changes_no_bit() {
    let scratch = scratch();
    let run = ["parallel.ep=2", "data.valid=text.jsonl", "eval.batches=1"];
    scratch.train(Ranks(2), &[&run[..], &["output.dir=seldom"]].concat()).succeeds();
    scratch.train(Ranks(2), &[&run[..], &["eval.every=1"]].concat()).succeeds();
    for field in ["loss", "aux_loss", "expert_load"] {
        assert_eq!(scratch.series(RUN, field), scratch.series("seldom", field));
    }
    let last = scratch.series(RUN, "valid_loss")[3];
    assert!((scratch.eval(Alone, &run[1..])["valid_loss"].as_f64().unwrap() - last).abs() < 1e-4);
}

#[test]
fn experts_recite_what_they_have_learned() {
    let scratch = scratch();
    let line = "Naïve café quiz.";
    scratch.write("text.jsonl", format!("{{\"text\": \"{line}\"}}\n").repeat(40));
    scratch.train(Alone, &["train.steps=80", "optimizer.lr=0.02", "moe.aux_loss=0.01"]).succeeds();
    let sample = scratch.run(&["generate", RUN, "--device", "cpu", "--prompt", "Naï", "--temperature", "0"]);
    assert_eq!(sample.succeeds().stdout.trim_end(), line);
}

/// A lost reduction costs a gradient half of itself or more, which the bounds of routed experts must be able to show.
fn assert_verifies(words: &str, most: f64) {
    let setup = Setup::new("dp=2 ep=2 data.seq_len=128 model.init_std=0.05").and(words);
    let report = setup.run(&scratch(), &["verify", "--json"]).succeeds().json();
    // The comparison in the config's own precision.
    let report = report["earlier"].get(0).unwrap_or(&report);
    let gradients = report["gradients"].as_array().unwrap();
    let routed = gradients.iter().filter(|tensor| tensor["name"].as_str().unwrap().contains(".experts."));
    let bounds: Vec<_> = routed.map(|tensor| tensor["bound"].as_f64().unwrap()).collect();
    let widest = bounds.iter().copied().fold(0.0, f64::max);
    println!("{words}: bounds up to {widest:.1e}; nearest to failing is {}", gradients[0]);
    assert!(bounds.len() == 48 && widest < most, "{words}: {bounds:?}");
    assert!(report["expert_load"]["error"] == 0.0, "{words}: {}", report["expert_load"]);
}

#[test]
fn verify_passes_and_holds_experts_to_the_bounds_of_other_tensors() {
    for (precision, most) in [("f32", 1e-3), ("bf16", 0.2), ("fp8", 0.6), ("mxfp8", 0.6)] {
        assert_verifies(&format!("tp=2 precision={precision}"), most);
    }
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn verify_passes_with_experts_on_two_gpu_ranks() {
    assert_verifies("gpu", 0.5);
}

#[test]
fn experts_in_fp8_resume_exactly_and_at_another_ep() {
    for precision in ["train.precision=fp8", "train.precision=mxfp8"] {
        let scratch = scratch();
        let layout = [precision, "parallel.ep=2", "parallel.zero=3"];
        let train = |more: &[&str]| scratch.train(Ranks(4), &[&layout[..], more].concat());
        let whole = train(&["output.dir=whole"]);
        assert!([&whole.succeeds().stdout, &whole.stderr].iter().any(|log| log.contains("exactly through")));
        train(&["--stop-after", "1"]).succeeds();
        train(&["--stop-after", "3"]).succeeds();
        scratch.train(Ranks(4), &[precision, "parallel.ep=4"]).succeeds();
        let [got, want] = [RUN, "whole"].map(|dir| scratch.series(dir, "loss"));
        assert_eq!(got[..3], want[..3], "{precision}");
        assert_close(precision, &got, &want, 0.05);
    }
}

#[test]
fn what_cannot_run_is_refused_with_the_way_out() {
    let scratch = scratch();
    scratch.train(Alone, &["parallel.ep=2"]).refuses(&["parallel.ep = 2", "replicas = 1", "--set parallel.ep=1"]);
    let on_six = ["parallel.ep=3", "train.global_batch=6"];
    scratch.train(Ranks(6), &on_six).refuses(&["the experts, which are 8", "--set parallel.ep=2"]);
    for (keys, words) in [
        (&["model.moe.top_k=5"][..], "model.moe.top_k = 5: use a number from 1 to 4"),
        (&["model.moe.groups=3"], "model.moe.groups = 3: use a divisor of the 8 experts"),
        (&["model.moe.experts=0"], "model.moe.experts = 0"),
        (&["model.moe.dense_layers=3"], "model.moe.dense_layers = 3: it leaves none"),
        (&["model.mlp=gelu"], "model.moe = { ... }: no layer uses this table"),
        (&["model.moe.router=softmax", "model.moe.groups=1"], "moe.bias_update = 0.01: only a sigmoid router"),
        (&["model={ hidden_size = 8, layers = 1 }"], "moe.aux_loss = 1: this model has no experts"),
    ] {
        scratch.train(Alone, keys).refuses(&[words]);
    }
    Scratch::with_tiny_run()
        .train(Ranks(2), &["parallel.ep=2"])
        .refuses(&["parallel.ep = 2: this model has no experts"]);
}

#[test]
#[ignore = "needs a GPU"]
fn balanced_experts_on_two_gpu_ranks_match_the_cpu() {
    let scratch = scratch();
    let gpu = Setup::new("gpu dp=2 ep=2");
    let figures = |setup: &Setup| (setup.train(&scratch).losses, scratch.series(RUN, "aux_loss"));
    let want = figures(&Setup::new(""));
    let got = figures(&gpu);
    assert_close("loss", &got.0, &want.0, 0.1);
    assert_close("aux_loss", &got.1, &want.1, 0.1);
}

/// A rank has tokens for four chunks. The second layer's routes can differ by rounding, so the bounds are loose.
#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_chunks_cross_uneven_nodes_and_no_delay_changes_a_bit() {
    let base = Setup::new("gpu dp=4 steps=2 global_batch=16 micro_batch=4 data.seq_len=256 data.train=mock");
    check_all(&["precision=bf16", "precision=fp8 recompute=full"], 2, |words| {
        let want = base.and(words).train(&scratch());
        let spread = base.and(words).and("ep=4 ranks_per_node=3");
        let got = spread.train(&scratch());
        let error = median(&got.gradient_errors(&want));
        println!("{words}: the median gradient is off by {error:.4}");
        assert!(error < 0.1, "{words}: {error}");
        assert_close(words, &got.losses, &want.losses, 0.02);
        for change in ["overlap=false", "PRIMUS_RT_DELAY=communication", "PRIMUS_RT_DELAY=compute"] {
            assert!(spread.and(change).train(&scratch()) == got, "{words} {change}");
        }
    });
}

/// Each token takes all experts, so that there is no choice for rounding to change.
#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_experts_in_fp8_are_about_as_exact_as_the_cpu() {
    let base = Setup::new("dp=2 model.moe.top_k=8 model.moe.top_groups=2 model.init_std=0.05");
    let cases = ["fp8", "mxfp8"].map(|precision| [(precision, "ep=2"), (precision, "zero=3 recompute=full")]).concat();
    check_all(&cases, cases.len(), |(precision, layout)| {
        let scratch = scratch();
        let cpu = base.and(&format!("{layout} precision={precision}"));
        let [exact, peer, got] = [&base, &cpu, &cpu.and("gpu")].map(|setup| setup.train(&scratch));
        let [peer_error, error] = [&peer, &got].map(|run| {
            median(&run.gradient_errors(&exact).into_iter().filter(|(name, _)| name.contains(".experts.")).collect())
        });
        println!(
            "{precision} {layout}: the experts' median gradient is off by {error:.3}, and {peer_error:.3} on the CPU"
        );
        assert!((0.5..1.5).contains(&(error / peer_error)), "{precision} {layout}");
        assert_close("loss", &got.losses, &exact.losses, 0.05);
    });
}
