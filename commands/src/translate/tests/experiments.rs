//! Experiment files, in a checkout that is laid out as AMD's Primus is.

use std::fs;

use primus_rt_runtime::config::ModelConfig;
use primus_rt_runtime::setup::adapt_spec;
use tempfile::TempDir;

use super::*;

const STACKS: &str = "primus.backends.megatron.core.models.hybrid.hybrid_mamba_mla_layer_specs";
const PRESETS: [(&str, &str); 4] = [
    ("modules/megatron/pre_trainer.yaml", "extends: [../base.yaml]\ntrain_iters: 9\nglobal_batch_size: 4\n"),
    ("modules/base.yaml", "train_iters: 1\nlr: 2.0e-4\nbf16: true\nfp8: null\nseq_length: 64\ndino_size: 3\n"),
    (
        "models/megatron/language_model.yaml",
        "normalization: LayerNorm\nnorm_epsilon: 1.0e-5\nadd_bias_linear: false\nuntie_embeddings_and_output_weights: true\n\
         quick_geglu: false\nmtp_num_layers: null\ntiktoken_num_special_tokens: 1000\n",
    ),
    (
        "models/megatron/small.yaml",
        "extends: language_model.yaml\nmodel_type: mamba\nnum_layers: 24\nhidden_size: 1024\nffn_hidden_size: 4096\n\
         swiglu: true\nnormalization: RMSNorm\nuntie_embeddings_and_output_weights: false\nvocab_size: 128256\n\
         hybrid_attention_ratio: 0.25\nposition_embedding_type: none\nrotary_base: 500000\nnum_attention_heads: 16\n\
         q_lora_rank: 672\nkv_lora_rank: 64\nqk_head_dim: 32\nqk_pos_emb_head_dim: 32\nv_head_dim: 64\n\
         linear_num_key_heads: 4\nlinear_num_value_heads: 8\nlinear_key_head_dim: 64\nlinear_value_head_dim: 64\n\
         mamba_state_dim: 64\n",
    ),
];

/// Translates an experiment with these lines as its overrides, and then `flags`.
fn of_experiment(overrides: &str, flags: &[&str]) -> Result<Translation> {
    let checkout = TempDir::new().unwrap();
    let write = |name: &str, text: &str| {
        let path = checkout.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        path.display().to_string()
    };
    PRESETS.iter().for_each(|(name, text)| drop(write(&format!("primus/configs/{name}"), text)));
    let trainer = "modules:\n pre_trainer:\n  framework: megatron\n  config: pre_trainer.yaml\n  model: small";
    write("examples/parent.yaml", &format!("{trainer}\n  overrides:\n   mock_data: True\n   seed: 1"));
    let overrides = overrides.replace('\n', "\n   ");
    let text = format!("extends: ../parent.yaml\nmodules:\n pre_trainer:\n  overrides:\n   {overrides}");
    let file = write("examples/one/exp.yaml", &text);
    translate(&Vec::from_iter([file].into_iter().chain(flags.iter().map(|&flag| flag.into()))))
}

/// Asserts that a translation has the model of a recipe in `configs/`.
#[track_caller]
fn assert_recipes_model(translation: &Translation, recipe: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../configs/{recipe}.toml"));
    let [ours, wanted] =
        [Config::parse(&translation.to_string(), &path, &[]), Config::load(&path, &[])].map(|config| {
            let config = config.unwrap();
            let ModelConfig::Sizes(sizes) = &config.model else { panic!("{recipe} has no sizes") };
            let spec = adapt_spec(&config, sizes.clone().spec(128_256).unwrap()).unwrap();
            // The length that an export states is no part of the model.
            let mut spec = serde_json::json!(spec);
            spec["context_length"] = ().into();
            spec
        });
    assert!(ours == wanted, "{recipe}:\n{}", translation.config);
}

#[test]
fn each_stack_gives_its_recipes_model() {
    let of_stack = |name: &str, more: &str| {
        of_experiment(&format!("spec: ['{STACKS}', '{name}']\nlayernorm_epsilon: 1.0e-6\n{more}"), &[]).unwrap()
    };
    assert_recipes_model(&of_stack("gdn_hybrid_stack_spec_no_te", ""), "gdn-hybrid-300m");
    assert_recipes_model(&of_stack("gdn_hybrid_stack_spec", "hybrid_attention_ratio: 0.0"), "gdn-300m");
    assert_recipes_model(&of_stack("mamba_hybrid_stack_spec_no_te", ""), "mamba-hybrid-300m");
    let kda = "hybrid_attention_ratio: 0\nlinear_num_key_heads: 8\nlinear_key_head_dim: 32";
    assert_recipes_model(&of_stack("kda_hybrid_stack_spec", kda), "kda-300m");
    assert_keys(&of_stack("hybrid_stack_spec", ""), "model.mamba2.heads=16");
}

#[test]
fn later_files_variables_and_flags_override_and_only_what_the_user_wrote_is_listed() {
    let overrides = "seed: ${PRIMUS_RT_NEVER_SET:7}\nsave: out/${CARGO_PKG_NAME:other}\nmy_option: 3\nsequence_parallel: 1\nlr: 1e-3\n\
                     data_path: 3 a 1 b\nsplit: [9, 1]\nlora: {enabled: yes, dim: 4}";
    let translation = of_experiment(overrides, &["--lr", "0.5"]).unwrap();
    let dir = std::env::var("CARGO_PKG_NAME").unwrap_or("other".into());
    assert_keys(
        &translation,
        &format!(
            "train.seed=7; output.dir='out/{dir}'; train.steps=9; optimizer.lr=0.5; train.precision='bf16'; lora.rank=4; \
             data.train=[{{ path = 'a', weight = 3.0 }}, {{ path = 'b', weight = 1.0 }}]; data.split=[9.0, 1.0, 0.0]"
        ),
    );
    let lost = translation.lost.join("\n");
    assert!(lost.contains("my_option: 3: ") && !lost.contains("dino") && !lost.contains("tiktoken"), "{lost}");
}

#[test]
fn a_bad_experiment_is_refused() {
    let cases = [
        ("save: ${PRIMUS_RT_NEVER_SET}", "PRIMUS_RT_NEVER_SET is not set"),
        ("quick_geglu: true", "quick_geglu: true: there is no such activation"),
        ("num_layers: many", "num_layers: many: give it"),
        ("lr: [", "exp.yaml: while parsing"),
        (&format!("a: &a [1]\nb: [{}]", "*a, ".repeat(99)), "99 aliases"),
    ];
    for (overrides, problem) in cases {
        let error = of_experiment(overrides, &[]).unwrap_err();
        assert!(error.is_refusal() && error.to_string().contains(problem), "{error}");
    }
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("exp.yaml");
    let cases = [
        ("extends: exp.yaml", "extend itself"),
        ("hidden_size: 8", "no modules.pre_trainer"),
        ("modules: {pre_trainer: {framework: torchtitan}}", "torchtitan"),
        ("modules: {pre_trainer: {model: gone.yaml}}", "models/megatron/gone.yaml is not found"),
    ];
    for (text, problem) in cases {
        fs::write(&path, text).unwrap();
        let error = translate(&[path.display().to_string()]).unwrap_err();
        assert!(error.is_refusal() && error.to_string().contains(problem), "{error}");
    }
}

#[test]
#[ignore = "needs a checkout of github.com/AMD-AGI/Primus, in PRIMUS_RT_PRIMUS"]
fn primuss_zebra_llama_files_translate_and_give_the_recipes_models() {
    let checkout = std::env::var_os("PRIMUS_RT_PRIMUS").expect("set PRIMUS_RT_PRIMUS to the checkout's path");
    let recipes = [
        ("1B-pretrain", "zebra-llama-1b"),
        ("3B-pretrain", "zebra-llama-3b"),
        ("8B-pretrain", "zebra-llama-8b"),
        ("1B_gdn_pure-pretrain", "gdn-1b"),
        ("1B_gdn_pure_100B-pretrain", "gdn-1b-100b"),
        ("1B_kda-pretrain", "kda-hybrid-1b"),
        ("1B_kda_pure-pretrain", "kda-1b"),
        ("300M_gdn_hybrid-pretrain", "gdn-hybrid-300m"),
        ("300M_gdn_pure-pretrain", "gdn-300m"),
        ("300M_kda_pure-pretrain", "kda-300m"),
        ("300M_mamba_hybrid-pretrain", "mamba-hybrid-300m"),
    ];
    let mut compared = 0;
    for entry in fs::read_dir(Path::new(&checkout).join("examples/megatron/configs/MI300X")).unwrap() {
        let path = entry.unwrap().path();
        let Some(name) = path.file_stem().unwrap().to_str().unwrap().strip_prefix("zebra_llama_") else { continue };
        let translation = translate(&[path.display().to_string()]).unwrap();
        assert!(translation.refused.is_empty(), "{name}:\n{translation}");
        if let Some((_, recipe)) = recipes.iter().find(|(file, _)| *file == name) {
            assert_recipes_model(&translation, recipe);
            compared += 1;
        }
    }
    assert_eq!(compared, recipes.len());
}
