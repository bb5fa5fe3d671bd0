//! Training on conversations, and `generate --chat`.

use std::process::Command;

use serde_json::{Value, json};

use crate::compare::Setup;
use crate::support::Launch::{Alone, Ranks};
use crate::support::{RUN, Scratch, assert_close, binary, finish, repository};

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn chat(question: &str, answer: &str) -> String {
    let messages = json!([{"role": "user", "content": question}, {"role": "assistant", "content": answer}]);
    format!("{}\n", json!({"messages": messages}))
}

/// A folder whose `run.toml` trains every mixer on `chats.jsonl`, with a template that the tokenizer lacks.
fn with_chats(rows: &str) -> Scratch {
    let scratch = Scratch::with_config(&format!(
        "model = {{ hidden_size = 32, layers = 4, pattern = ['gdn', 'attention', 'kda', 'mamba2'], mlp_size = 32, \
         gdn.key_dim = 8, kda.key_dim = 8, attention.head_dim = 8, mamba2 = {{ head_dim = 8, state_size = 8 }} }}\n\
         data = {{ train = 'chats.jsonl', seq_len = 96, tokenizer = {:?}, chat_template = {:?} }}\n\
         train = {{ steps = 4, global_batch = 2, device = 'cpu' }}\n\
         optimizer = {{ lr = 0.01 }}",
        repository("tests/fixtures/chat"),
        repository("tests/fixtures/chat/renaming.jinja")
    ));
    scratch.write("chats.jsonl", rows);
    scratch
}

fn python(script: &str) -> Command {
    let mut command = Command::new(std::env::var_os("PRIMUS_RT_PYTHON").unwrap_or_else(|| "python3".into()));
    command.arg(repository(script));
    command
}

#[test]
fn packed_conversations_have_the_losses_that_they_have_alone() {
    let rows = [chat("One?", "Yes."), chat("And two?", "No"), chat("3", "Perhaps so")];
    let scratch = with_chats(&rows.concat());
    let trained = scratch.train(Alone, &[]);
    trained.succeeds().says(&["3 conversations for training fill", "of 1 samples", "target   \"Yes.<|end|>\""]);
    let loss_and_targets = |rows: &str| {
        scratch.write("held.jsonl", rows);
        let result = scratch.eval(Alone, &["data.valid=held.jsonl"]);
        let targets = result["valid_targets"].as_f64().unwrap();
        [result["valid_loss"].as_f64().unwrap() * targets, targets]
    };
    let alone = rows.each_ref().map(|row| loss_and_targets(row));
    assert_eq!(alone.map(|[_, targets]| targets), [5.0, 3.0, 11.0]);
    let sums = [0, 1].map(|at| alone.iter().map(|row| row[at]).sum());
    assert_close("packed", &loss_and_targets(&rows.concat()), &sums, 1e-3);
}

#[test]
fn a_mix_with_text_trains_and_resumes_alike_in_any_layout() {
    let scratch = with_chats(&(0..30).map(|n: u64| chat(&format!("{n}?"), &n.pow(9).to_string())).collect::<String>());
    scratch.write("notes.txt", "Plain text counts whole. ".repeat(20));
    let one_rank = Setup::new("data.train=['chats.jsonl','notes.txt'] steps=5");
    let want = one_rank.train(&scratch);
    assert!(want.targets.iter().any(|&targets| targets < 96.0) && want.targets.iter().any(|&targets| targets > 96.0));
    one_rank.and("tp=2 ring=2").train(&scratch).assert_matches(&want, "tp and ring");

    // The checkpoint's copy stands in for a template that has gone.
    let template = scratch.write("own.jinja", std::fs::read(repository("tests/fixtures/chat/renaming.jinja")).unwrap());
    let one_rank = one_rank.and("data.chat_template=own.jinja");
    one_rank.run(&scratch, &["--fresh", "--stop-after", "2"]).succeeds();
    std::fs::remove_file(template).unwrap();
    one_rank.run(&scratch, &["--stop-after", "3"]).succeeds();
    assert_eq!(scratch.series(RUN, "loss"), want.losses[..3]);
    one_rank.and("dp=2 pp=2").run(&scratch, &[]).succeeds();
    assert_eq!(scratch.series(RUN, "targets"), want.targets);
    assert_close("resumed", &scratch.series(RUN, "loss"), &want.losses, 1e-4);
}

#[test]
fn a_run_and_its_export_reply_by_the_template_and_stop() {
    let scratch = with_chats(&[chat("a", "Yes"), chat("b", "No")].concat());
    scratch.train(Alone, &["train.steps=60", "train.global_batch=1", "data.seq_len=48"]).succeeds();
    scratch.run(&["export", RUN, "--out", "model"]).succeeds();
    for (model, question, reply) in [(RUN, "a", "Yes\n"), ("model", "b", "No\n")] {
        let args = ["generate", model, "--chat", "--prompt", question, "--temperature", "0", "--device", "cpu"];
        assert_eq!(scratch.run(&args).succeeds().stdout, reply);
    }
    // The ids of `</s>` and `<|end|>`.
    assert_eq!(
        serde_json::from_str::<Value>(&scratch.read("model/config.json")).unwrap()["eos_token_id"],
        json!([258, 261])
    );
    std::fs::remove_file(scratch.path("model/chat_template.jinja")).unwrap();
    scratch.run(&["generate", "model", "--chat", "--prompt", "a", "--device", "cpu"]).refuses(&["no chat template"]);
}

#[test]
fn an_export_that_cannot_stop_at_a_replys_end_says_so() {
    let scratch = with_chats(&chat("a", "b"));
    let trained = scratch.train(Alone, &["train.steps=1", "output.dir=base"]);
    assert!(!trained.succeeds().stderr.contains("not one token"));
    scratch.run(&["export", "base", "--out", "model"]).succeeds();
    let config = scratch.read("run.toml");
    scratch.write("run.toml", format!("model.from = 'model'\nlora.rank = 2\n{}", config.split_once('\n').unwrap().1));
    scratch.train(Alone, &["train.steps=1"]).succeeds();
    let adapter = |out| scratch.run(&["export", RUN, "--adapter", "--out", out]);
    assert!(!adapter("stops").succeeds().stderr.contains("eos_token_id"));

    // This base has never stopped at `<|end|>`.
    let mut settings: Value = serde_json::from_str(&scratch.read("model/config.json")).unwrap();
    settings["eos_token_id"] = json!(258);
    scratch.write("model/config.json", settings.to_string());
    scratch.train(Alone, &["train.steps=1", "--fresh"]).succeeds();
    adapter("runs-on").succeeds().says(&["eos_token_id=[258,261]"]);

    scratch.write(
        "words.jinja",
        "{% for m in messages %}{{ m.role }}:{{ m.content }}END{% endfor %}{{ 'assistant:' if add_generation_prompt }}",
    );
    let warning = ["ends a reply with [\"END\"], which is not one token", "stop_strings"];
    scratch.train(Alone, &["train.steps=1", "--fresh", "data.chat_template=words.jinja"]).succeeds().says(&warning);
    scratch.run(&["export", RUN, "--out", "merged"]).succeeds().says(&warning);
}

#[test]
fn text_that_hides_conversations_is_pointed_out_once() {
    let scratch = with_chats(&chat("a", "b").replacen('{', "{\"text\": \"A title\", ", 1).repeat(3));
    let finished = scratch.train(Ranks(2), &["train.steps=1"]);
    finished.succeeds().says(&["chats.jsonl, line 1 has both text in \"text\" and a conversation"]);
    assert_eq!(finished.stderr.matches("has both text").count(), 1, "{}", finished.stderr);
}

#[test]
fn a_bad_row_gives_one_message_on_any_number_of_ranks() {
    let scratch = with_chats(&(chat("a", "b") + &chat("a", "b").replace("assistant", "robot")));
    let finished = scratch.train(Ranks(2), &[]);
    finished.refuses(&["chats.jsonl, line 2: message 2 has the unknown role \"robot\""]);
    assert_eq!(finished.stderr.matches("robot").count(), 1, "{}", finished.stderr);
}

#[test]
#[ignore = "needs the network, and Python with torch and transformers"]
fn network_smollm2_instruct_has_the_loss_and_the_targets_of_transformers() {
    let scratch = Scratch::with_config(&format!(
        "model.from = {SMOLLM2:?}\n\
         data = {{ train = 'chats.jsonl', valid = 'chats.jsonl', seq_len = 96 }}\n\
         train = {{ steps = 1, global_batch = 2, device = 'cpu' }}"
    ));
    let turns =
        [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello!"), ("user", "2 + 2?"), ("assistant", "4")];
    let long = json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))});
    let rows = [format!("{long}\n"), chat("The capital of France?", "Paris."), chat("Say 世界", " 世界\n")].concat();
    let reference = finish(python("tests/e2e/chat_loss.py").arg(SMOLLM2).arg(scratch.write("chats.jsonl", rows)));
    let want = reference.succeeds().json();
    for (launch, layout) in [(Alone, &[][..]), (Ranks(4), &["parallel.pp=2", "parallel.ring=2"])] {
        let got = scratch.eval(launch, layout);
        assert_eq!(got["valid_targets"], want["targets"]);
        assert_close("loss", &[got["valid_loss"].as_f64().unwrap()], &[want["loss"].as_f64().unwrap()], 1e-4);
    }
}

#[test]
#[ignore = "needs the network, for Python with transformers and trl, which holds the templates"]
fn network_published_templates_render_as_in_transformers() {
    let families = ["llama3*", "qwen3*", "gemma3*", "mistral", "mistral_7b*", "mistral_nemo*", "smollm2*"];
    finish(python("tools/check_chat_templates.py").arg(binary()).args(families)).succeeds();
}
