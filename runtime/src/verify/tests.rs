use std::path::Path;

use primus_rt_collectives::run_threads;

use super::*;
use crate::config::Precision;

const CONFIG: &str = r#"
data = { train = "mock", seq_len = 16 }
train = { steps = 1, global_batch = 2 }

[model]
hidden_size = 16
layers = 2
pattern = ["gdn", "attention"]
mlp_size = 24
vocab_size = 31
init_std = 0.1
gdn.key_dim = 8
attention.heads = 2
"#;
const EXPERTS: &str = "model.moe={ experts = 4, size = 16 }";

/// Drops each of a step's reductions in turn. All ranks of these layouts make the same ones.
#[test]
fn it_fails_if_any_one_reduction_is_dropped() {
    let layouts: [(usize, &[&str]); 6] = [
        (2, &["parallel.tp=2"]),
        (2, &["parallel.ring=2", "parallel.zero=3"]),
        (4, &["parallel.ulysses=2", "parallel.replicas=2"]),
        (2, &["parallel.tp=2", "train.precision=bf16"]),
        (4, &[EXPERTS, "parallel.ep=2", "parallel.tp=2", "train.precision=bf16"]),
        (4, &[EXPERTS, "parallel.ep=2", "parallel.replicas=2", "train.global_batch=4", "train.precision=bf16"]),
    ];
    for (ranks, settings) in layouts {
        let settings: Vec<_> = settings.iter().map(|text| text.to_string()).collect();
        let config = Config::parse(CONFIG, Path::new("run.toml"), &settings).unwrap();
        let passes = |mesh: Mesh| Ok(verify(&config, &Device::cpu(), &mesh, &mut |_: Event| {})?.ok);
        assert_eq!(run_threads(ranks, passes).unwrap(), vec![true; ranks], "{settings:?}");

        let verdicts = (0..40).map(|nth| run_threads(ranks, |mesh| passes(mesh.dropping_reduction(nth))).unwrap()[0]);
        let verdicts: Vec<_> = verdicts.collect();
        // Only those past the step's last reduction pass.
        assert!(verdicts.is_sorted() && !verdicts[5] && verdicts[39], "{settings:?}: {verdicts:?}");
    }
}

#[test]
fn a_gradient_of_zeros_allows_rounding_and_no_more() {
    let results = |zeros: f32| {
        let gradients = [("usual".into(), vec![3.0, 4.0]), ("zeros".into(), vec![0.0, zeros])].into();
        Results { loss: 1.0, norms: vec![5.0], load: None, gradients }
    };
    for (left, ok) in [(0.0, true), (1e-7, true), (0.01, false), (f32::NAN, false)] {
        let error = results(left).deviation_from(&results(0.0));
        assert_eq!(Verification::judge(String::new(), Precision::F32, None, 1, &error, &[]).ok, ok, "{left}");
    }
}

#[test]
fn the_loss_of_few_targets_may_move_with_the_noise() {
    let results = |loss, gradient| Results {
        loss,
        norms: vec![1.0],
        load: None,
        gradients: [("weight".into(), vec![gradient])].into(),
    };
    let deviation = |loss, gradient| results(loss, gradient).deviation_from(&results(1.0, 1.0));
    let (error, noise) = (deviation(1.01, 1.0), [deviation(1.0, 1.25)]);
    for (targets, bound, ok) in [(64, 1.0 / 32.0, true), (1 << 20, 1.0 / 256.0, false)] {
        let found = Verification::judge(String::new(), Precision::Fp8, None, targets, &error, &noise);
        assert_eq!((found.loss.bound, found.ok), (bound, ok));
    }
}
