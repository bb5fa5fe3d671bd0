//! An experiment file of AMD's Primus, as the Megatron flags that it stands for.
//!
//! Its trainer names two presets in Primus's checkout, a module's `config` and a `model`, and has `overrides`.

use std::path::{Path, PathBuf};

use primus_rt_runtime::{Error, Result};

use super::flags::Flags;
use super::yaml::{self, Setting, Settings, Value};

/// The model presets that hold only defaults, as every module preset does.
const DEFAULTS: [&str; 2] = ["language_model.yaml", "primus_megatron_model.yaml"];
/// The keys that are not named as their flags are.
const RENAMED: [(&str, &str); 7] = [
    ("no_add_bias_linear", "disable_bias_linear"),
    ("no_add_position_embedding", "no_position_embedding"),
    ("fp8", "fp8_format"),
    ("layernorm_epsilon", "norm_epsilon"),
    ("num_moe_experts", "num_experts"),
    ("layernorm_zero_centered_gamma", "apply_layernorm_1p"),
    ("virtual_pipeline_model_parallel_size", "num_virtual_stages_per_pipeline_rank"),
];
/// The keys whose list is one value on a command line.
const ONE_VALUE: [&str; 6] =
    ["moe_layer_freq", "linear_attention_freq", "no_rope_freq", "window_attn_skip_freq", "window_size", "split"];
/// The tokenizer types that Primus loads from Hugging Face start with one of these.
const HUGGING_FACE: [&str; 5] = ["DeepSeek", "Llama", "Mixtral", "Lfm", "Kimi"];
/// What Zebra-Llama's models have in the files that spell it out.
const ZEBRA_LLAMA: [(&str, &str); 6] = [
    ("normalization", "RMSNorm"),
    ("norm-epsilon", "1e-6"),
    ("position-embedding-type", "none"),
    ("disable-bias-linear", ""),
    ("hidden-dropout", "0"),
    ("attention-dropout", "0"),
];
const ZEBRA_LLAMAS_KDA: [(&str, &str); 4] = [
    ("linear-num-key-heads", "16"),
    ("linear-num-value-heads", "16"),
    ("linear-key-head-dim", "32"),
    ("linear-value-head-dim", "64"),
];

pub(super) fn is_file(word: &str) -> bool {
    !word.starts_with('-')
        && Path::new(word)
            .extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("yaml") || end.eq_ignore_ascii_case("yml"))
}

pub(super) fn flags(path: &Path) -> Result<Flags> {
    let refuse = |problem: &str| Error::refused(format!("{}: {problem}", path.display()));
    let file = yaml::load(path)?;
    let trainers =
        ["pre_trainer", "sft_trainer", "post_trainer"].map(|name| within(&file, &format!("modules.{name}.")));
    let trainer = trainers.into_iter().find(|trainer| !trainer.is_empty());
    let mut trainer =
        trainer.ok_or_else(|| refuse("it has no modules.pre_trainer; give an experiment file of Primus"))?;
    let mut take = |key: &str| match trainer.remove(key)?.value {
        Value::Text(text) => Some(text),
        _ => None,
    };
    if let Some(other) = take("framework").filter(|framework| framework != "megatron") {
        return Err(refuse(&format!("framework: {other:?} is not read; give a file for Primus's megatron back end")));
    }
    let [module, model] = [("config", "modules"), ("model", "models")]
        .map(|(key, folder)| take(key).map_or(Ok(Settings::new()), |name| yaml::load(&preset(path, folder, &name)?)));
    let mut settings = module?;
    let mut defaults: Vec<PathBuf> = settings.values().map(|setting| setting.file.clone()).collect();
    settings.extend(model?);
    let files = settings.values().map(|setting| setting.file.clone());
    defaults.extend(files.filter(|file| DEFAULTS.iter().any(|name| file.ends_with(name))));
    // A key beside `overrides` counts only if no preset has it.
    for (key, setting) in trainer.iter().filter(|(key, _)| !key.starts_with("overrides.")) {
        settings.entry(key.clone()).or_insert_with(|| setting.clone());
    }
    settings.extend(within(&trainer, "overrides."));
    if settings.get("layernorm_epsilon").is_some_and(|setting| setting.value != Value::Null) {
        settings.remove("norm_epsilon");
    }

    let mut flags = Flags::default();
    let has_bases = settings.remove("bases").is_some();
    for (key, Setting { value, file }) in &settings {
        push(&mut flags, key, value, defaults.contains(file));
    }
    if has_bases && settings.get("model_type").is_some_and(|kind| kind.value == Value::Text("mamba".into())) {
        complete_zebra_llama(&mut flags);
    } else if has_bases {
        flags.note("bases", "Primus reads only `extends`");
    }
    Ok(flags)
}

/// Gives a hybrid whose preset names its parent under `bases` the usual values of such models, and lists that. Primus does
/// not read the key, so nothing in its files decides these flags.
fn complete_zebra_llama(flags: &mut Flags) {
    let has_kda = flags.iter().any(|flag| flag.name == "spec" && flag.shown.contains("kda_"));
    let mut taken = Vec::new();
    for &(name, value) in ZEBRA_LLAMA.iter().chain(ZEBRA_LLAMAS_KDA.iter().filter(|_| has_kda)) {
        let is_given = flags.has(name) || (name == "disable-bias-linear" && flags.has("add-bias-linear"));
        if !is_given {
            let shown = format!("--{name} {value}").trim_end().to_owned();
            flags.push_setting(name, shown.clone(), value.split_whitespace().map(String::from).collect(), true);
            taken.push(shown);
        }
    }
    if !taken.is_empty() {
        let why = "Primus ignores this key and takes Megatron's defaults, where the config has Zebra-Llama's";
        flags.note("bases", &format!("{why} {}", taken.join(" ")));
    }
}

/// Adds the flag for a key. A key that is false becomes `--no-KEY`, and one that is null no flag.
fn push(flags: &mut Flags, key: &str, value: &Value, is_default: bool) {
    let (shown, values) = match value {
        Value::Null => return,
        Value::Bool(flag) => (flag.to_string(), Vec::new()),
        Value::Text(text) if key.ends_with("data_path") => {
            (text.clone(), text.split_whitespace().map(String::from).collect())
        }
        Value::Text(text) if key == "tokenizer_type" && HUGGING_FACE.iter().any(|family| text.starts_with(family)) => {
            (text.clone(), vec!["HuggingFaceTokenizer".into()])
        }
        Value::Text(text) => (text.clone(), vec![text.clone()]),
        Value::List(items) if items.is_empty() => return,
        Value::List(items) => {
            let list = format!("[{}]", items.join(","));
            (list.clone(), if ONE_VALUE.contains(&key) { vec![list] } else { items.clone() })
        }
    };
    let is_off = *value == Value::Bool(false);
    let name = if is_off { format!("no_{key}") } else { key.into() };
    let name = RENAMED.iter().find(|(key, _)| *key == name).map_or(&*name, |(_, flag)| flag);
    flags.push_setting(name, format!("{key}: {shown}"), values, is_default || is_off);
}

/// The settings whose keys start with `prefix`, without it.
fn within(settings: &Settings, prefix: &str) -> Settings {
    settings.iter().filter_map(|(key, setting)| Some((key.strip_prefix(prefix)?.into(), setting.clone()))).collect()
}

/// Finds a preset in the checkout that holds the experiment or the working directory, or else beside the experiment.
fn preset(experiment: &Path, folder: &str, name: &str) -> Result<PathBuf> {
    let name = if is_file(name) { name.into() } else { format!("{name}.yaml") };
    let in_checkout = Path::new("primus/configs").join(folder).join("megatron").join(&name);
    let starts = [experiment, Path::new(".")].map(|start| start.canonicalize().unwrap_or_default());
    let candidates = starts.iter().flat_map(|start| start.ancestors()).map(|root| root.join(&in_checkout));
    candidates.chain([experiment.with_file_name(&name)]).find(|path| path.is_file()).ok_or_else(|| {
        Error::refused(format!(
            "{}: its preset {} is not found; run translate inside a checkout of Primus, or put {name} beside the file",
            experiment.display(),
            in_checkout.display()
        ))
    })
}
