//! Distillation as users meet it. `layouts/objectives.rs` compares its numbers with PyTorch's.

use crate::compare::Setup;
use crate::layouts::generated::exported;
use crate::runs::{results, shards};
use crate::support::{Launch, RUN, Scratch, assert_close, repository, with_config};

const TEACHER: &str = "distill.teacher=teacher";
const LAYERWISE: &str = "distill.layerwise=true";

/// The tiny run's folder, with a run in `teacher` whose first mixer is attention, and which has these `changes` too.
fn with_teacher(changes: &[&str]) -> Scratch {
    let scratch = Scratch::with_tiny_run();
    let config = scratch.read("run.toml");
    scratch
        .write("run.toml", config.replace("[\"gdn\"", "[\"attention\"").replace("gdn.key_dim", "attention.head_dim"));
    scratch.train(Launch::Alone, &[&["output.dir=teacher"], changes].concat()).succeeds();
    scratch.write("run.toml", config);
    scratch
}

#[test]
fn a_model_that_teaches_itself_has_no_divergence_and_no_gradient() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Launch::Alone, &["output.dir=teacher"]).succeeds();
    let rest = scratch.read("run.toml").split_once("data =").unwrap().1.to_owned();
    scratch.write("run.toml", format!("model.from = \"teacher\"\ndata = {rest}"));
    scratch.train(Launch::Alone, &[TEACHER, "train.steps=1"]).succeeds().says(&["teacher: ", "distill 0.0000"]);
    assert_close("norm", &scratch.series(RUN, "grad_norm"), &[0.0], 1e-6);
}

#[test]
fn resuming_is_exact_and_eval_needs_no_teacher() {
    for mode in ["distill.weight=0.5", LAYERWISE] {
        let scratch = with_teacher(&[]);
        let setup = Setup::new("dp=2 pp=2 micro_batch=1 data.split=[9,1,0]").and(TEACHER).and(mode);
        setup.and("output.dir=whole").run(&scratch, &[]).succeeds();
        setup.run(&scratch, &["--stop-after", "3"]).succeeds();
        setup.run(&scratch, &[]).succeeds();
        assert_eq!(results(&scratch, RUN), results(&scratch, "whole"), "{mode}");
        assert!(shards(&scratch, RUN, 6) == shards(&scratch, "whole", 6), "{mode}");
        let losses = scratch.series(RUN, "distill_loss");
        assert!(losses[5] < losses[0], "{mode}: {losses:?}");

        std::fs::remove_dir_all(scratch.path("teacher")).unwrap();
        let evaluation = setup.run(&scratch, &["eval", "--json"]).succeeds().json();
        assert_close(mode, &[evaluation["valid_loss"].as_f64().unwrap()], &scratch.series(RUN, "valid_loss"), 1e-6);
    }
}

#[test]
fn layerwise_trains_only_the_changed_mixers() {
    let scratch = with_teacher(&[]);
    let run = Setup::new(TEACHER).and(LAYERWISE).train(&scratch);
    let names = Vec::from_iter(run.gradients.keys());
    assert!(!names.is_empty() && names.iter().all(|name| name.starts_with("model.layers.0.attn.")), "{names:?}");
    let weights = |lr: &str| {
        Setup::new(TEACHER).and(LAYERWISE).and("dp=2 precision=fp8").and(lr).train(&scratch);
        exported(&scratch)
    };
    let before = weights("optimizer.lr=0");
    for (name, after) in weights("optimizer.lr=0.01") {
        assert_eq!(after != before[&name], run.gradients.contains_key(&name), "{name}");
    }
    let way_out = "model.init = \"pretrained\"";
    scratch.train(Launch::Alone, &[TEACHER, "train.steps=9"]).refuses(&["distill.layerwise = false", way_out]);
}

#[test]
fn adapters_learn_from_a_teacher_in_a_pipeline_as_on_one_rank() {
    let scratch = with_teacher(&[]);
    let setup = Setup::new("lora.rank=2 train.z_loss=0.01").and(TEACHER);
    let want = setup.train(&scratch);
    setup.and("dp=2 pp=3 zero=3 micro_batch=1").train(&scratch).assert_matches(&want, "LoRA");
}

#[test]
fn a_teacher_with_another_tokenizer_is_refused_and_one_with_more_rows_is_not() {
    let tokenizer = format!("data.tokenizer={:?}", repository("tests/fixtures/released-0.1.0/tokenizer"));
    let scratch = with_teacher(&[&tokenizer, "model.vocab_size=512"]);
    let words = ["distill.teacher", "tokenizer \"bytes\"", "use a teacher with the student's tokenizer"];
    scratch.train(Launch::Alone, &[TEACHER]).refuses(&words);
    assert!(!scratch.path(RUN).exists());
    scratch.train(Launch::Alone, &[TEACHER, &tokenizer]).succeeds();
    scratch.train(Launch::Alone, &[TEACHER, &tokenizer, "model.vocab_size=600", "--fresh"]).succeeds();
}

#[test]
fn bad_settings_are_refused_by_name() {
    let scratch = with_teacher(&["model.attention.heads=1", "model.learned_positions=24"]);
    let cases: [(usize, &[&str], &str); 10] = [
        (1, &["distill.weight=0.5"], "distill.teacher is missing"),
        (1, &["distill.teacher=./nowhere"], "distill.teacher: "),
        (1, &[TEACHER, "distill.temperature=0"], "distill.temperature = 0: use a number from 0.01"),
        (1, &[TEACHER, LAYERWISE, "train.z_loss=0.1"], "train.z_loss = 0.1: distill.layerwise"),
        (1, &[TEACHER, LAYERWISE, "model.layers=4"], "has 4 layers of width 24, and the teacher 2"),
        (1, &[TEACHER, "data.seq_len=25"], "distill.teacher takes 24 tokens at most"),
        (1, &[TEACHER, LAYERWISE, "lora.rank=2"], "distill.layerwise = true: it trains the changed mixers whole"),
        (1, &[TEACHER, LAYERWISE, "train.freeze=[\"*.0.attn.*\"]"], "remove it or train.freeze"),
        (1, &["train.z_loss=-1"], "train.z_loss = -1: use a number from 0"),
        (2, &[TEACHER, "parallel.tp=2", "model.kda.key_heads=2"], "parallel.tp = 2: in distill.teacher, it does not"),
    ];
    for (ranks, args, message) in cases {
        scratch.train(Launch::Ranks(ranks), args).refuses(&[message]);
    }
}

#[test]
fn verify_and_plan_know_the_teacher() {
    let scratch = with_teacher(&[]);
    for mode in ["distill.weight=0.5", LAYERWISE] {
        Setup::new("dp=2 pp=2 micro_batch=1").and(TEACHER).and(mode).run(&scratch, &["verify"]).succeeds();
        scratch.run(&with_config(&["plan", "--ranks", "2"], &[TEACHER, mode])).succeeds();
    }
    let large = with_teacher(&["model.hidden_size=256", "model.mlp_size=1024", "train.steps=1"]);
    let memory = |args: &[&str]| {
        let plan = large.run(&with_config(&["plan", "--json", "--ranks", "1"], args)).succeeds().json();
        plan[0]["memory_bytes"].as_u64().unwrap_or_else(|| panic!("{plan}"))
    };
    let teacher_mlps = 2 * 3 * 256 * 1024 * 2;
    assert!(memory(&[TEACHER]) >= memory(&[]) + teacher_mlps);
}
