//! The families that have only a fixture of odd sizes, against transformers: see `tests/fixtures/README.md`.

use crate::compare::{BF16_LOSS_BOUND, GRADIENT_BOUND, Setup, check_all, median};
use crate::fixtures::{Fixture, MORE, MORE_MOE, more_fixtures};
use crate::support::{Launch, RUN, Scratch, assert_close};

#[test]
fn one_rank_matches() {
    check_all(&Vec::from_iter(more_fixtures()), 2, |fixture| fixture.check(&Setup::new("micro_batch=4")));
}

/// With experts the bounds are wider, since rounding sends some tokens to other ones.
fn check_in_bf16(words: &str, workers: usize) {
    check_all(&[&MORE[..], &MORE_MOE].concat(), workers, |&model| {
        let fixture = Fixture { model, packed: true };
        let got = fixture.train(&Setup::new(words));
        let want = fixture.expected();
        let error = median(&got.gradient_errors(&want));
        let library = fixture.figure("bf16_distance").as_f64().unwrap();
        println!("{model}: the median gradient is off by {error:.1e}, and the library's by {library:.1e}");
        let (most, loss_bound) =
            if MORE_MOE.contains(&model) { (3.0, 2.0 * BF16_LOSS_BOUND) } else { (2.0, BF16_LOSS_BOUND) };
        assert!((GRADIENT_BOUND..most * library).contains(&error), "{model}: {error}, against {library}");
        assert_close(&format!("{model}: loss"), &got.losses, &want.losses, loss_bound);
    });
}

#[test]
fn bf16_is_about_as_exact_as_the_library_in_bf16() {
    check_in_bf16("precision=bf16", 2);
}

#[test]
#[ignore = "needs a GPU"]
fn one_gpu_rank_is_about_as_exact_as_the_library_in_bf16() {
    check_in_bf16("gpu", 11);
}

#[test]
fn a_head_of_flas_default_size_trains() {
    let scratch = Scratch::with_config(
        "model = { from = 'model', init = 'random' }\n\
         data = { train = 'mock', seq_len = 8 }\n\
         train = { steps = 1, global_batch = 1, device = 'cpu' }",
    );
    let config = r#"{"model_type": "gated_deltanet", "hidden_size": 16, "num_hidden_layers": 1, "num_heads": 1,
                     "vocab_size": 64}"#;
    scratch.write("model/config.json", config);
    scratch.train(Launch::Alone, &[]).succeeds();
    assert_close("the first loss", &scratch.series(RUN, "loss"), &[64_f64.ln()], 0.2);
}
