//! Exports whose weights are computed from those of checkpoints.

use super::{HYBRID, json_of, loss_of, train_and_export, with_model};
use crate::support::{Launch, RUN, assert_close, read_safetensors};

#[test]
fn an_average_is_the_mean_of_its_steps_exports() {
    let scratch = with_model(HYBRID);
    scratch.train(Launch::Ranks(2), &["data.seq_len=16"]).succeeds();
    let export = |out: &str, options: &[&str]| scratch.run(&[&["export", RUN, "--out", out], options].concat());
    let [first, last] = ["1", "3"].map(|step| {
        export(step, &["--step", step]).succeeds();
        read_safetensors(&scratch.path(&format!("{step}/model.safetensors")))
    });
    export("mean", &["--average", "3,1"]).succeeds().says(&["the mean of steps"]);
    let mean = read_safetensors(&scratch.path("mean/model.safetensors"));
    assert!(mean.keys().eq(last.keys()) && mean != last);
    for (name, tensor) in mean {
        let pairs = first[&name].values.iter().zip(&last[&name].values);
        assert!(pairs.map(|(first, last)| (first + last) / 2.0).eq(tensor.values), "{name}");
    }
    export("no", &["--average", "1,7"]).refuses(&["--average 7", "[1, 2, 3]"]);
    export("no", &["--average", "1,2,1"]).refuses(&["step 1 twice"]);
    export("no", &["--average", "1,2", "--step", "2"]).refuses(&["--step"]);
    assert!(!scratch.path("no").exists());
}

#[test]
fn mla_with_plain_yarn_is_exported_in_deepseeks_form_with_the_same_loss() {
    let yarn = "rope_scaling = { kind = 'yarn', factor = 40, original_length = 32 }";
    for queries in ["", ", q_rank = 6"] {
        let mla = format!("mla = {{ heads = 2, kv_rank = 10, plain_dim = 6, rope_dim = 4, norm_eps = 1e-6{queries} }}");
        let scratch =
            with_model(&format!("hidden_size = 24, layers = 1, init_std = 0.5, pattern = ['mla'], {mla}, {yarn}"));
        let loss = train_and_export(&scratch, &["train.steps=1".into()], &[]);
        let config = json_of(&scratch, "out/config.json");
        assert_eq!(config["model_type"], "deepseek_v3");
        for keys in [&config["rope_parameters"], &config["rope_scaling"]] {
            assert_eq!([&keys["mscale"], &keys["mscale_all_dim"]], [1.0, 1.0]);
            assert!(keys["attention_factor"].is_null());
        }
        assert_close("loss", &[loss_of(&scratch, "out")], &[loss], 1e-5);
    }
}
