//! Published models from the hub, against transformers 5.17 in f32.

use std::path::PathBuf;

use crate::support::Launch::Alone;
use crate::support::{RUN, Scratch};

const GPT2: &str = "openai-community/gpt2";
const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M";

/// The 1.1 MB "tiny Shakespeare" of karpathy/char-rnn.
fn shakespeare() -> PathBuf {
    let path = std::env::var_os("PRIMUS_RT_SHAKESPEARE").expect("set PRIMUS_RT_SHAKESPEARE to tiny Shakespeare's path");
    std::path::absolute(path).unwrap()
}

/// Asserts the losses and gradient norms of three steps from `model`, and returns the log.
fn assert_three_steps(model: &str, losses: [f64; 3], norms: [f64; 3]) -> String {
    let scratch = Scratch::with_config(&format!(
        "model.from = {model:?}\n\
         data = {{ train = {:?}, seq_len = 256, shuffle = false }}\n\
         train = {{ steps = 3, global_batch = 2, device = 'cpu' }}\n\
         optimizer = {{ lr = 1e-4, schedule = 'constant' }}",
        shakespeare()
    ));
    let finished = scratch.train(Alone, &[]);
    finished.succeeds();
    for (field, want) in [("loss", losses), ("grad_norm", norms)] {
        let got = scratch.series(RUN, field);
        assert!(
            got.len() == 3 && got.iter().zip(want).all(|(a, b)| (a / b - 1.0).abs() < 1e-3),
            "{got:?}, not {want:?}"
        );
    }
    finished.stderr
}

fn assert_greedy(model: &str, continuation: &str) {
    let prompt = "The capital of France is";
    let args = ["generate", model, "--prompt", prompt, "--tokens", "24", "--temperature", "0", "--device", "cpu"];
    assert_eq!(Scratch::new().run(&args).succeeds().stdout.trim_end(), format!("{prompt}{continuation}"));
}

#[test]
#[ignore = "needs the network, and tiny Shakespeare"]
fn network_gpt2_trains_as_in_transformers() {
    let log = assert_three_steps(GPT2, [4.47629, 4.32082, 4.01094], [27.9532, 15.6690, 13.7638]);
    assert!(log.contains("338026 tokens"), "{log}");
    assert_eq!(log.lines().filter(|line| line.to_lowercase().contains("dropout")).count(), 1, "{log}");
}

#[test]
#[ignore = "needs the network, and tiny Shakespeare"]
fn network_smollm2_trains_as_in_transformers() {
    assert_three_steps(SMOLLM2, [3.37579, 3.69669, 3.54565], [4.19498, 4.22792, 3.91312]);
}

#[test]
#[ignore = "needs the network"]
fn network_greedy_samples_are_those_of_transformers() {
    let republic = "the capital of the French Republic";
    assert_greedy(GPT2, &format!(" {republic}, and {republic} is {republic}."));
    let sentence = "the capital of the country.\n\nThe capital of";
    assert_greedy(SMOLLM2, &format!(" {sentence} France is {sentence}"));
}
