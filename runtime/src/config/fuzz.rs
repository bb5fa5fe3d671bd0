use std::path::Path;

use super::Config;

/// Loading declares the model's parameters to check its layout, and it may have 1,024 layers.
const LARGEST_MODEL_BYTES: usize = 1024 * (16 << 10);

const SAMPLES: [&str; 3] = [
    include_str!("../../../configs/gdn-300m.toml"),
    r#"
[model]
hidden_size = 64
layers = 5
pattern = ["gdn", "kda", "mamba2", "attention", "mla"]
kda = { key_heads = 2, key_dim = 16 }
attention.heads = 4
rope_scaling = { kind = "yarn", factor = 4, original_length = 2048 }
[data]
train = [{ path = "a b", weight = 0.7 }, { path = 'é', weight = 1 }]
split = [949, 50, 1]
tokenizer = { vocab = "v.json", merges = "m.txt" }
skip = [[2, 3]]
seq_len = 16
[train]
steps = 50
global_batch = 4
time_limit_s = 60
[parallel]
tp = 2
pp = 2
timeout_s = 5
[checkpoint]
every_s = 1.5
keep = 2
"#,
    "model = { from = 'a/b', init = 'continue' }\ndata = { train = 'mock', seq_len = 8, eos = false }\n\
     train = { steps = 9, global_batch = 2 }\ncustom.when = 2020-01-02\n\
     \0optimizer={ lr = 1, schedule = 'wsd', betas = [0.9, 0.5], warmup_steps = 3 }\0output.dir=runs/x",
];

/// An input is a file, and then the overrides of `--set`, each after a zero byte.
#[test]
fn fuzzed_configs_are_refused_or_resolve_to_one_that_loads() {
    primus_rt_fuzz::run_within(LARGEST_MODEL_BYTES, 1500, &SAMPLES, |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let path = Path::new("/configs/run.toml");
        let parts: Vec<String> = text.split('\0').map(String::from).collect();
        let config = Config::parse(&parts[0], path, &parts[1..]).inspect_err(|error| assert!(error.is_refusal()))?;
        let steps = config.resolved.get("train.steps").unwrap_or(1);
        config.optimizer.learning_rate(steps).at(steps as f64);
        let resolved = config.resolved.to_string();
        // The sizes of a model are filled in once its vocabulary is known.
        if config.resolved.text("model.from").is_some() {
            assert_eq!(Config::parse(&resolved, path, &[]).map(|again| again.data), Ok(config.data.clone()));
        }
        // Either answer is right, but a panic is not.
        let _ = config.check_ranks(4);
        Ok::<_, crate::Error>(())
    });
}
