//! Layers that only a `primus_rt` config can state.

use serde_json::{Value, json};

use super::{TRAINING, json_of, loss_of, train_and_export, with_model};
use crate::support::{Launch, RUN, Scratch, assert_close};

/// Trains and exports a model with an MLP alone, three sublayers in a layer, norms on both sides or none, and scales.
pub(super) fn train_unusual_layers() -> (Scratch, f64) {
    let scratch = with_model("hidden_size = 24, layers = 1, init_std = 0.2, gdn.key_dim = 12, moe = { size = 8 }");
    scratch.train(Launch::Alone, &["output.dir=usual", "train.steps=1"]).succeeds();
    scratch.run(&["export", "usual", "--out", "unusual"]).succeeds();
    let mut config = json_of(&scratch, "unusual/config.json");
    let [gdn, moe] = [0, 1].map(|index| config["spec"]["layers"][0]["sublayers"][index]["op"].clone());
    let mlp = |activation, gated| json!({"mlp": {"kind": "dense", "size": 20, "bias": true, "activation": activation, "gated": gated}});
    let sublayer = |op: &Value, [pre_norm, post_norm]: [bool; 2], scale: f64| json!({"op": op, "pre_norm": pre_norm, "post_norm": post_norm, "residual_scale": scale});
    config["spec"]["layers"] = json!([
        {"sublayers": [sublayer(&mlp("gelu_tanh", true), [true, true], 0.3)]},
        {"sublayers": [
            sublayer(&moe, [true, false], 2.0),
            sublayer(&gdn, [true, true], 1.0),
            sublayer(&mlp("silu", false), [false, true], 0.5),
        ]},
        {"sublayers": [sublayer(&gdn, [false, false], 0.7)]},
    ]);
    scratch.write("unusual/config.json", config.to_string());
    scratch.write("run.toml", format!("model = {{ from = 'unusual', init = 'random' }}{TRAINING}"));
    let loss = train_and_export(&scratch, &[], &[]);
    assert_eq!(json_of(&scratch, "out/config.json")["spec"]["layers"], config["spec"]["layers"]);
    (scratch, loss)
}

#[test]
fn any_list_of_sublayers_is_trained_planned_and_read_back() {
    let (scratch, loss) = train_unusual_layers();
    assert_close("read back", &[loss_of(&scratch, "out")], &[loss], 1e-6);
    assert_eq!(json_of(&scratch, "out/config.json")["format"], 2);
    assert_eq!(json_of(&scratch, &format!("{RUN}/checkpoints/step-000003/manifest.json"))["contents"]["version"], 2);
    let plan = scratch.run(&["plan", "--config", "run.toml", "--ranks", "2", "--gpu", "h100", "--json"]);
    assert!(plan.succeeds().stdout.contains("memory"));
}
