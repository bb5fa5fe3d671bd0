//! The command `verify`. That it finds a dropped reduction is tested in `commands/`, where a test can drop one.

use std::fs;

use crate::compare::Setup;
use crate::fixtures::Fixture;
use crate::support::{Scratch, read_safetensors, repository};

const HYBRID: Fixture = Fixture { model: "qwen3-5", packed: true };

#[test]
fn a_right_layout_passes_and_nothing_is_written() {
    let scratch = HYBRID.scratch();
    let setup = Setup::new("tp=2 pp=2 ring=2 zero=3").and(Setup::STRICT);
    let before = scratch.snapshot("");
    let table = setup.run(&scratch, &["verify"]).succeeds().stdout.clone();
    for words in ["error", "bound", "grad_norm", "model.layers.", "passed: all", "dp 1 x tp 2 x pp 2 x ring 2"] {
        assert!(table.contains(words), "{table}");
    }
    let found = setup.run(&scratch, &["verify", "--json"]).succeeds().json();
    assert!(found["ok"] == true && found["shrunk"].is_null() && scratch.snapshot("") == before, "{found}");

    let gradients = found["gradients"].as_array().unwrap();
    let mut names: Vec<_> = gradients.iter().map(|row| row["name"].as_str().unwrap()).collect();
    names.sort_unstable();
    assert!(names.into_iter().eq(read_safetensors(&HYBRID.folder().join("model.safetensors")).keys()));
    assert!(gradients.iter().all(|row| row["bound"] == 3e-4) && gradients[0]["error"] != 0.0, "{found}");
}

/// A reduction that is left out costs a gradient half of itself or more, which must be past every bound.
fn assert_passes_in_bf16_with_telling_bounds(setup: &Setup) {
    let found = setup.and("precision=bf16").run(&HYBRID.scratch(), &["verify", "--json"]).succeeds().json();
    assert!(found["precision"] == "bf16" && found["earlier"] == serde_json::json!([]), "{found}");
    let gradients = found["gradients"].as_array().unwrap();
    println!("{setup}: nearest to failing is {}", gradients[0]);
    let too_wide: Vec<_> = gradients.iter().filter(|row| row["bound"].as_f64().unwrap() >= 0.5).collect();
    assert!(too_wide.is_empty(), "{too_wide:?}");
}

#[test]
fn bf16_passes_within_what_rounding_does() {
    assert_passes_in_bf16_with_telling_bounds(&Setup::new("dp=2 tp=2 ulysses=2 ring=2"));
}

#[test]
fn fp8_is_decided_in_a_sharper_precision() {
    let finished = Setup::new("tp=2 precision=fp8").run(&HYBRID.scratch(), &["verify", "--json"]);
    let found = finished.succeeds().says(&["in fp8, rounding could hide a fault", "again in bf16"]).json();
    assert!(found["verdict"] == "passed" && found["ok"] == true && found["precision"] == "bf16", "{found}");
    let first = &found["earlier"][0];
    assert!(first["verdict"] == "inconclusive" && first["ok"] == false && first["precision"] == "fp8", "{first}");
}

#[test]
#[ignore = "needs a GPU, NCCL and mpirun"]
fn gpu_ranks_pass_within_what_rounding_does() {
    assert_passes_in_bf16_with_telling_bounds(&Setup::new("gpu tp=2 ring=2 zero=3"));
}

#[test]
fn a_model_that_no_rank_holds_is_shrunk_and_the_layout_kept() {
    let recipe = fs::read_to_string(repository("configs/gpt-13b.toml")).unwrap();
    let narrow_heads = Setup::new("pp=2 model.attention.head_dim=4");
    let finished = narrow_heads.run(&Scratch::with_config(&recipe), &["verify", "--json"]);
    let found = finished.succeeds().says(&["shrunk the model", "kept the layout", "layers from 40 to 2"]).json();
    assert!(found["ok"] == true && found["layout"] == "dp 1 x pp 2, 1f1b, ZeRO 3" && found["shrunk"].is_string());
}

#[test]
fn a_gradient_that_is_not_finite_fails_with_its_result() {
    let scratch = HYBRID.scratch();
    let setup = Setup::new("dp=2 model.from=huge");
    let [config, mut weights] =
        ["config.json", "model.safetensors"].map(|name| fs::read(HYBRID.folder().join(name)).unwrap());
    weights.rchunks_mut(4).take(1000).for_each(|weight| weight.copy_from_slice(&f32::MAX.to_le_bytes()));
    scratch.write("huge/config.json", config);
    scratch.write("huge/model.safetensors", weights);
    let finished = setup.run(&scratch, &["verify", "--json"]);
    assert!(finished.exits(1).says(&["not finite"]).json()["verdict"] == "failed");
    assert!(finished.json()["ok"] == false);
    assert!(setup.run(&scratch, &["verify"]).exits(1).stdout.contains("FAILED"));
    Setup::new("tp=5").run(&scratch, &["verify"]).refuses(&["parallel.tp = 5"]);
}

#[test]
fn it_says_when_there_is_nothing_to_compare() {
    let scratch = Scratch::with_tiny_run();
    Setup::new("").run(&scratch, &["verify"]).succeeds().says(&["one rank has no layout to test"]);
    scratch.write("text.jsonl", "{\"text\": \"a\"}\n".repeat(5000));
    Setup::new("dp=2 data.packed=true data.eos=false").run(&scratch, &["verify"]).refuses(&["no counted target"]);
}
