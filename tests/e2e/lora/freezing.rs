//! `train.freeze`.

use super::bases::stored_tensors;
use crate::compare::{Setup, check_all};
use crate::fixtures::Fixture;
use crate::support::{RUN, read_safetensors};

const LLAMA: Fixture = Fixture { model: "llama", packed: true };
/// The first units, and one projection of a stack.
const FREEZE: &str = "train.freeze=['model.embed_tokens.*','model.layers.[01].*','*.k_proj.*']";

fn is_frozen(name: &str) -> bool {
    ["embed", "layers.0.", "layers.1.", "k_proj"].iter().any(|part| name.contains(part))
}

#[test]
fn the_other_gradients_are_the_librarys_in_any_layout() {
    let mut want = LLAMA.expected();
    want.gradients.retain(|name, _| !is_frozen(name));
    let alone = LLAMA.train(&Setup::new(FREEZE));
    assert!(alone.gradient_errors(&want).values().all(|&error| error < crate::compare::GRADIENT_BOUND));
    let layouts = ["pp=4 micro_batch=1 schedule=zero-bubble", "dp=2 tp=2 pp=2 zero=3 recompute=full"];
    check_all(&layouts, 2, |words| {
        LLAMA.train(&Setup::new(words).and(FREEZE).and(Setup::STRICT)).assert_matches(&alone, words)
    });
}

#[test]
fn frozen_tensors_are_not_saved_and_are_exported_bit_for_bit() {
    let scratch = LLAMA.scratch();
    Setup::new(FREEZE).and("steps=2 precision=bf16").run(&scratch, &[]).succeeds();
    let stored = stored_tensors(&scratch, 2);
    assert!(!stored.is_empty() && !stored.iter().any(|name| is_frozen(name)), "{stored:?}");

    scratch.run(&["export", RUN, "--out", "out"]).succeeds();
    let exported = read_safetensors(&scratch.path("out/model.safetensors"));
    for (name, base) in read_safetensors(&LLAMA.folder().join("model.safetensors")) {
        assert_eq!(exported[&name] == base, is_frozen(&name), "{name}");
    }
    scratch.run(&["export", RUN, "--adapter", "--out", "adapter"]).refuses(&["--adapter", "no [lora] table"]);
}
