//! The tensors of a source that training skips.

use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use super::{from_folder, json_of, loss_of, train_and_export, with_model};
use crate::support::{Launch, RUN, Scratch, assert_close, repository};

const UNTRAINED: [&str; 2] = ["model.visual.pos_embed.weight", "mtp.fc.weight"];
const BYTES: [u8; 6] = [1, 2, 3, 4, 5, 6];

/// A scratch folder with Qwen3.5 as it is published, in `base`.
fn with_multimodal_base() -> Scratch {
    let scratch = with_model("");
    let fixture = repository("tests/fixtures/models/qwen3-5");
    let text_config: Value = serde_json::from_slice(&fs::read(fixture.join("config.json")).unwrap()).unwrap();
    let tied = &text_config["tie_word_embeddings"];
    let config = json!({"model_type": "qwen3_5", "text_config": text_config, "vision_config": {"depth": 1},
                        "tie_word_embeddings": tied});
    let file = fs::read(fixture.join("model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    tensors.iter_mut().for_each(|(name, _)| *name = name.replacen("model.", "model.language_model.", 1));
    tensors.extend(UNTRAINED.map(|name| (name.into(), TensorView::new(Dtype::F16, vec![3], &BYTES).unwrap())));
    scratch.write("base/model.safetensors", safetensors::serialize(tensors, None).unwrap());
    scratch.write("base/config.json", config.to_string());
    scratch.write("base/preprocessor_config.json", "{}");
    scratch
}

/// The export in `out` has the tensors of the folder `base`, and exactly its untrained ones are unchanged.
#[track_caller]
fn assert_kept(scratch: &Scratch, out: &str, base: &str) {
    let files = [out, base].map(|folder| fs::read(scratch.path(folder).join("model.safetensors")).unwrap());
    let [exported, source] = [0, 1].map(|index| SafeTensors::deserialize(&files[index]).unwrap());
    assert_eq!(exported.len(), source.len());
    for (name, tensor) in source.iter() {
        assert_eq!(exported.tensor(name).unwrap() == tensor, UNTRAINED.contains(&name), "{name}");
    }
    assert_eq!(json_of(scratch, &format!("{out}/config.json"))["vision_config"], json!({"depth": 1}));
    assert_eq!(scratch.read(&format!("{out}/preprocessor_config.json")), "{}");
}

#[test]
fn they_are_kept_while_the_source_can_be_read_and_else_named() {
    let scratch = with_multimodal_base();
    let loss = train_and_export(&scratch, &from_folder("base"), &[]);
    assert_kept(&scratch, "out", "base");
    assert_close("kept", &[loss_of(&scratch, "out")], &[loss], 1e-6);

    let child = [from_folder(RUN), vec!["output.dir=child".into(), "train.steps=1".into()]].concat();
    scratch.train(Launch::Alone, &Vec::from_iter(child.iter().map(String::as_str))).succeeds();
    scratch.run(&["export", "child", "--out", "of-child"]).succeeds();
    assert_kept(&scratch, "of-child", "base");

    let names = ["model.visual.*", "mtp.*", "--base"];
    scratch.run(&["export", RUN, "--out", "own", "--family", "primus_rt"]).succeeds().says(&names);
    fs::rename(scratch.path("base"), scratch.path("moved")).unwrap();
    scratch.run(&["export", RUN, "--out", "text"]).succeeds().says(&names);
    assert_close("text alone", &[loss_of(&scratch, "text")], &[loss], 1e-6);

    scratch.run(&["export", RUN, "--out", "based", "--base", "moved"]).succeeds();
    assert_kept(&scratch, "based", "moved");
    assert_close("base", &[loss_of(&scratch, "based")], &[loss], 1e-6);
}

#[test]
fn a_run_from_random_weights_takes_none_of_them() {
    let scratch = with_multimodal_base();
    train_and_export(&scratch, &[from_folder("base"), vec!["model.init=random".into()]].concat(), &[]);
    assert_eq!(json_of(&scratch, "out/config.json")["model_type"], "qwen3_5_text");
}
