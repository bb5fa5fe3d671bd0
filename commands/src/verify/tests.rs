mod experiments;
mod faulty_mesh;

use std::path::Path;

use primus_rt_collectives::run_threads;

use self::faulty_mesh::dropping_reduction;
use super::*;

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
        let passes =
            |mesh: Mesh| Ok(verify(&config, &Device::cpu(), &mesh, &mut |_: Event| {})?.verdict != Verdict::Failed);
        let verdict = |mesh: Mesh| Ok(verify(&config, &Device::cpu(), &mesh, &mut |_: Event| {})?.verdict);
        assert_eq!(run_threads(ranks, verdict).unwrap(), vec![Verdict::Passed; ranks], "{settings:?}");

        let verdicts = (0..40).map(|nth| run_threads(ranks, |mesh| passes(dropping_reduction(&mesh, nth))).unwrap()[0]);
        let verdicts: Vec<_> = verdicts.collect();
        // Only those past the step's last reduction pass.
        assert!(verdicts.is_sorted() && !verdicts[5] && verdicts[39], "{settings:?}: {verdicts:?}");
    }
}

#[test]
fn a_gradient_of_zeros_allows_rounding_and_no_more() {
    let results = |zeros: f32| {
        let gradients = [("usual".into(), vec![3.0, 4.0]), ("zeros".into(), vec![0.0, zeros])].into();
        Results { loss: 1.0, norms: vec![5.0], load: None, aux_loss: None, gradients }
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
        aux_loss: None,
        gradients: [("weight".into(), vec![gradient])].into(),
    };
    let deviation = |loss, gradient| results(loss, gradient).deviation_from(&results(1.0, 1.0));
    let error = deviation(1.01, 1.0);
    let noise = [deviation(1.0, 1.25)];
    for (targets, bound, verdict) in [(64, 1.0 / 32.0, Verdict::Inconclusive), (1 << 20, 1.0 / 256.0, Verdict::Failed)]
    {
        let found = Verification::judge(String::new(), Precision::Fp8, None, targets, &error, &noise);
        assert_eq!((found.loss.bound, found.verdict), (bound, verdict));
    }
}

#[test]
fn only_a_pass_whose_bounds_are_all_telling_is_ok() {
    let results = |values: [f32; 5]| Results {
        loss: 1.0,
        norms: vec![1.0],
        load: None,
        aux_loss: None,
        gradients: values.iter().enumerate().map(|(name, &value)| (name.to_string(), vec![value])).collect(),
    };
    let deviation = |values| results(values).deviation_from(&results([1.0; 5]));
    let cases = [
        ([1.0; 5], [1.1, 1.1, 1.0, 1.0, 1.0], Verdict::Passed),
        ([1.0; 5], [1.3, 1.0, 1.0, 1.0, 1.0], Verdict::Inconclusive),
        ([1.0; 5], [1.3, 1.3, 1.3, 1.0, 1.0], Verdict::Inconclusive),
        ([9.0; 5], [1.3, 1.3, 1.3, 1.0, 1.0], Verdict::Failed),
    ];
    for (layout, nudged, verdict) in cases {
        let found =
            Verification::judge(String::new(), Precision::Bf16, None, 1, &deviation(layout), &[deviation(nudged)]);
        assert_eq!((found.verdict, found.ok), (verdict, verdict == Verdict::Passed));
    }
}

/// The result on two ranks, for a device that has nothing sharper than `sharpest`.
fn with_sharpest(sharpest: Precision, settings: &[&str]) -> Verification {
    let settings: Vec<_> = settings.iter().map(|text| text.to_string()).collect();
    let config = Config::parse(CONFIG, Path::new("run.toml"), &settings).unwrap();
    let found = run_threads(2, |mesh| {
        let device = Device::cpu();
        let session = Session::open(&config, &device, &mesh, Purpose::Train, None, &mut |_: Event| {})?;
        Ok(compare_until_decided(session, sharpest, &mut |_: Event| {})?)
    });
    found.unwrap().remove(0)
}

/// Many layers of large weights magnify rounding.
const CHAOTIC: [&str; 3] = ["model.layers=8", "model.init_std=0.5", "train.precision=fp8"];

#[test]
fn an_inconclusive_comparison_goes_on_in_sharper_precisions() {
    let found = with_sharpest(Precision::F32, &CHAOTIC);
    let earlier: Vec<_> = found.earlier.iter().map(|earlier| (&*earlier.precision, earlier.verdict)).collect();
    assert_eq!(earlier, [("fp8", Verdict::Inconclusive), ("bf16", Verdict::Inconclusive)]);
    assert!(found.ok && found.precision == "f32" && found.shrunk.is_none(), "{found:?}");
}

#[test]
fn without_f32_it_goes_on_with_a_smaller_model_or_stays_inconclusive() {
    let found = with_sharpest(Precision::Bf16, &CHAOTIC);
    assert!(found.ok && found.precision == "bf16" && found.shrunk.unwrap().contains("layers from 8 to 2"));
    assert!(found.gradients.iter().all(|gradient| gradient.bound <= 0.5), "{:?}", found.gradients);
    let found = with_sharpest(Precision::Bf16, &["model.init_std=1", "model.hidden_size=128", "train.precision=bf16"]);
    assert!(!found.ok && found.verdict == Verdict::Inconclusive, "{found:?}");
}

#[test]
fn a_gradient_that_is_zero_but_for_rounding_decides_nothing() {
    // Without RoPE a key bias shifts all of a query's scores alike, which the softmax undoes.
    let key_bias = ["model.learned_positions=16", "model.attention.bias=true", "model.init_std=0.02"];
    for precision in ["train.precision=bf16", "train.precision=f32"] {
        let found = with_sharpest(Precision::F32, &[&key_bias[..], &[precision]].concat());
        assert!(found.ok && found.earlier.is_empty(), "{found:?}");
        assert_eq!(found.zero_gradients, ["model.layers.1.attn.k_proj.bias"]);
    }
}
