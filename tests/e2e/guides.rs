//! Runs the commands of the README and the guides, on tiny models and data.
//!
//! A `toml` block that starts with a comment such as `# run.toml` is written to that file, and the `sh` blocks run in
//! bash. Other programs than ours are left out.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Launch, RUN, Scratch, binary, finish, repository};

const PRELUDE: &str = r#"
set -e
primus-rt() {
    if [[ " $* " == *" --config "* ]]; then "$BINARY" "$@" $SHRUNK; else "$BINARY" "$@"; fi
}
srun() { "$@"; }
for other in pip cargo hf lm_eval salloc sbatch; do eval "$other() { :; }"; done
"#;
const SHRUNK: &str = "train.device=cpu train.global_batch=2 data.seq_len=64";
const TEMPLATE: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}\
                        {% if add_generation_prompt %}assistant: {% endif %}";
const TWO_STEPS: &str = "train.steps=2";

/// Runs the blocks of `page`, with `settings` added to each command that takes a config. `recipes` are copied from
/// the repository. Each replacement is applied to the page and to them, and must find something.
fn follow(page: &str, recipes: &[(&str, &str)], settings: &str, replacements: &[(&str, &str)]) -> Scratch {
    let scratch = with_model_and_data();
    let model = scratch.path("tiny");
    let paths = [page].into_iter().chain(recipes.iter().map(|&(from, _)| from));
    let mut texts: Vec<_> = paths.map(|path| fs::read_to_string(repository(path)).unwrap()).collect();
    for (from, to) in replacements {
        assert!(texts.iter().any(|text| text.contains(from)), "{page} has no {from:?}");
        let to = to.replace("MODEL", model.to_str().unwrap());
        texts.iter_mut().for_each(|text| *text = text.replace(from, &to));
    }
    for ((_, to), text) in recipes.iter().zip(&texts[1..]) {
        scratch.write(to, text);
    }
    let mut script = String::new();
    for (language, code) in texts[0].split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')) {
        match (language, code.lines().next().and_then(|line| line.strip_prefix("# "))) {
            ("toml", Some(name)) => drop(scratch.write(name, code)),
            ("sh", _) => script += code,
            _ => {}
        }
    }
    assert!(script.contains("primus-rt "), "{page} has no commands");
    let options: String =
        SHRUNK.split(' ').chain(settings.split_whitespace()).map(|set| format!(" --set {set}")).collect();
    let mut bash = Command::new("bash");
    bash.args(["-c", &(PRELUDE.to_owned() + &script)]).current_dir(scratch.path(""));
    finish(bash.env("BINARY", binary()).env("SHRUNK", options)).succeeds();
    scratch
}

/// A folder with a chat model in `tiny`, and data under each name that a guide uses.
fn with_model_and_data() -> Scratch {
    let scratch = Scratch::with_tiny_run();
    let model = "model={hidden_size=32,layers=4,pattern=['attention'],mlp_size=32,attention.heads=2}";
    scratch.train(Launch::Alone, &[model, "train.steps=1", "output.dir=source"]).succeeds();
    scratch.run(&["export", "source", "--out", "tiny"]).succeeds();
    scratch.write("tiny/chat_template.jinja", TEMPLATE);
    for (index, folder) in ["domain", "web", "books", "text", "fineweb/sample/10BT"].into_iter().enumerate() {
        let document = |n| json!({ "text": format!("{n} times {index} is {}.", n * index) }).to_string() + "\n";
        scratch.write(&format!("{folder}/part.jsonl"), (0..2000).map(document).collect::<String>());
    }
    scratch.write("corpus.txt", scratch.read("web/part.jsonl"));
    let message = |role, content: String| json!({ "role": role, "content": content });
    let chat =
        |n: u32| json!({ "messages": [message("user", format!("{n}²?")), message("assistant", (n * n).to_string())] });
    scratch.write("chats.jsonl", (0..60).map(|n| chat(n).to_string() + "\n").collect::<String>());
    scratch
}

fn exported(scratch: &Scratch, folder: &str) -> Value {
    serde_json::from_str(&scratch.read(&format!("{folder}/config.json"))).unwrap()
}

const BASE: (&str, &str) = ("HuggingFaceTB/SmolLM2-135M", "MODEL");
const INSTRUCT: (&str, &str) = ("HuggingFaceTB/SmolLM2-135M-Instruct", "MODEL");
const FEW_TOKENS: (&str, &str) = ("--prompt", "--tokens 2 --prompt");

#[test]
fn the_readme() {
    let scratch = follow("README.md", &[], TWO_STEPS, &[INSTRUCT, FEW_TOKENS]);
    assert_eq!(exported(&scratch, "my-model")["model_type"], "llama");
}

#[test]
fn pretraining() {
    let settings = "train.steps=2 model.hidden_size=16 model.layers=1 model.gdn.key_dim=8";
    let replacements = [("meta-llama/Llama-3.2-1B", "bytes"), ("--ranks 8", "--ranks 2"), FEW_TOKENS];
    let scratch = follow("docs/guides/pretraining.md", &[], settings, &replacements);
    assert_eq!(exported(&scratch, "gdn-300m-hf")["model_type"], "primus_rt");
}

#[test]
fn continued_pretraining() {
    let replacements =
        [BASE, ("step-004000", "step-000004"), ("warmup_steps = 100", "warmup_steps = 1"), ("000\n", "\n")];
    let shorter = [("1000 ", "1 "), ("=5000", "=5"), ("2000,3000,4000", "2,3,4"), ("[98, 2, 0]", "[998, 2, 0]")];
    let scratch = follow("docs/guides/continued-pretraining.md", &[], "", &[shorter, replacements].concat());
    assert_eq!(scratch.series("runs/cooled", "lr"), [0.0]);
    assert_eq!(scratch.series("runs/continue", "lr")[4], 3e-4);
}

#[test]
fn a_longer_context() {
    let replacements = [BASE, ("--ranks 8", "--ranks 4")];
    let scratch = follow("docs/guides/long-context.md", &[], TWO_STEPS, &replacements);
    assert_eq!(exported(&scratch, "long-hf")["max_position_embeddings"], 65536);
}

#[test]
fn a_chat_model() {
    let recipe = "configs/smollm2-chat.toml";
    let scratch = follow("docs/guides/chat.md", &[(recipe, recipe)], TWO_STEPS, &[INSTRUCT, FEW_TOKENS]);
    assert_eq!(scratch.read("smollm2-tuned/chat_template.jinja"), TEMPLATE);
}

#[test]
fn lora() {
    let scratch = follow("docs/guides/lora.md", &[], TWO_STEPS, &[BASE, FEW_TOKENS]);
    assert!(scratch.read("adapter/adapter_config.json").contains("LORA"));
}

#[test]
fn a_hybrid_by_distillation() {
    let recipes =
        [("configs/smollm2-hybrid/layerwise.toml", "layerwise.toml"), ("configs/smollm2-hybrid/kl.toml", "kl.toml")];
    let scratch = follow("docs/guides/distillation.md", &recipes, TWO_STEPS, &[BASE, ("my-model", "MODEL")]);
    assert_eq!(scratch.read("chat-hybrid/chat_template.jinja"), TEMPLATE);
    assert_eq!(scratch.series("runs/kl", "distill_loss").len(), 2);

    // The exported spec's fields are all in the manual.
    fn fields(value: &Value) -> Vec<&str> {
        match value {
            Value::Object(map) => {
                map.iter().flat_map(|(key, value)| [vec![key.as_str()], fields(value)].concat()).collect()
            }
            Value::Array(values) => values.iter().flat_map(fields).collect(),
            _ => Vec::new(),
        }
    }
    let manual = fs::read_to_string(repository("docs/spec.md")).unwrap();
    for field in fields(&exported(&scratch, "hybrid")["spec"]) {
        assert!(manual.contains(&format!("`{field}`")) || manual.contains(&format!("{field:?}")), "{field}");
    }
}

#[test]
fn a_sweep_of_rates() {
    let scratch = follow("docs/guides/rates.md", &[], "", &[("=1500", "=2")]);
    assert!(scratch.read("report.html").contains("lr-2e-3"));
}

#[test]
fn a_clusters_first_run() {
    let replacements = [
        ("--ranks 16", "--ranks 2"),
        ("srun primus-rt bench", "primus-rt bench --ranks 2 --bytes 64"),
        ("srun primus-rt verify", "primus-rt verify --ranks 2"),
        ("sbatch --nodes=2 examples/train.sbatch run.toml runs/first", "primus-rt --config run.toml"),
    ];
    assert_eq!(follow("docs/guides/cluster.md", &[], TWO_STEPS, &replacements).series(RUN, "loss").len(), 2);
}
