//! The command `plan`, and the files in `configs/`.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Finished, Launch, Scratch, repository, with_config};

/// Each file in `configs/`, and the GPUs that its comment names.
const RECIPES: [(&str, usize, &str); 24] = [
    ("deepseek-v3", 2048, "h100"),
    ("first-run", 1, "h100"),
    ("gdn-1b", 8, "h100"),
    ("gdn-1b-100b", 8, "h100"),
    ("gdn-300m", 8, "h100"),
    ("gdn-hybrid-300m", 8, "h100"),
    ("gdn-hybrid-300m-muon", 8, "h100"),
    ("gpt-13b", 8, "h100"),
    ("gpt-175b", 128, "h100"),
    ("gpt-7b", 4, "h100"),
    ("kda-1b", 8, "h100"),
    ("kda-300m", 8, "h100"),
    ("kda-hybrid-1b", 8, "h100"),
    ("kimi-linear-48b", 32, "h100"),
    ("llama2-7b", 8, "h100"),
    ("llama3-70b", 64, "h100"),
    ("llama3-8b", 64, "h100"),
    ("llama3-8b-lora", 1, "small.toml"),
    ("mamba-370m", 8, "h100"),
    ("mamba-hybrid-300m", 8, "h100"),
    ("qwen3-next-80b", 64, "h100"),
    ("zebra-llama-1b", 8, "h100"),
    ("zebra-llama-3b", 8, "h100"),
    ("zebra-llama-8b", 8, "h200"),
];

/// What shrinks a recipe whose text has the first words.
const SHRINKING: [(&str, &str); 14] = [
    ("[model]", "model.hidden_size=32 model.layers=4 model.vocab_size=257 data.train=mock data.seq_len=16"),
    ("[train]", "train.steps=2 train.global_batch=4 train.device=cpu eval.batches=1 optimizer.warmup_steps=0"),
    ("mlp_size", "model.mlp_size=48"),
    ("cooldown_steps", "optimizer.cooldown_steps=1"),
    ("learned_positions", "model.learned_positions=16"),
    ("kimi_linear", "model.pattern=['kda','mla']"),
    ("[model.gdn]", "model.gdn.key_heads=2 model.gdn.value_heads=4 model.gdn.key_dim=8 model.gdn.value_dim=8"),
    ("[model.kda]", "model.kda.key_heads=2 model.kda.value_heads=2 model.kda.key_dim=8 model.kda.value_dim=8"),
    ("[model.mamba2]", "model.mamba2.heads=4 model.mamba2.groups=2 model.mamba2.head_dim=16 model.mamba2.state_size=8"),
    ("[model.attention]", "model.attention.heads=4"),
    ("kv_heads", "model.attention.kv_heads=2"),
    ("[model.mla]", "model.mla.heads=2 model.mla.kv_rank=16"),
    ("q_rank", "model.mla.q_rank=16"),
    ("[model.moe]", "model.moe.experts=16 model.moe.size=16 model.moe.shared_size=16"),
];

fn plan(scratch: &Scratch, args: &str) -> Finished {
    scratch.run(&with_config(&["plan"], &Vec::from_iter(args.split_whitespace())))
}

fn rows(scratch: &Scratch, args: &str) -> Vec<Value> {
    serde_json::from_value(plan(scratch, &format!("--json {args}")).succeeds().json()).unwrap()
}

fn with_recipe(name: &str) -> Scratch {
    Scratch::with_config(&fs::read_to_string(repository(&format!("configs/{name}.toml"))).unwrap())
}

#[test]
fn the_list_is_ranked_and_has_every_field() {
    let scratch = Scratch::with_tiny_run();
    let before = scratch.snapshot("");
    let rows = rows(&scratch, "--ranks 2");
    assert!(scratch.snapshot("") == before);
    assert!(rows.is_sorted_by(|a, b| a["step_s"].as_f64() <= b["step_s"].as_f64()));
    for row in &rows {
        let degrees = ["tp", "pp", "ulysses", "ring"].map(|key| row["parallel"][key].as_u64().unwrap());
        assert_eq!(degrees.iter().product::<u64>() * row["dp"].as_u64().unwrap(), 2, "{row}");
        let parts = ["weights", "optimizer", "activations", "buffers"].map(|key| row["memory"][key].as_u64().unwrap());
        assert!(row["memory_bytes"] == parts.iter().sum::<u64>() && parts[0] > 0, "{row}");
        assert!(row["fits"] == true && row["estimate"] == true && row["traffic_bytes"] != json!({}), "{row}");
        assert_eq!(row["bubble"].as_f64().unwrap() > 0.0, degrees[1] > 1, "{row}");
    }
    assert_eq!(rows.iter().filter(|row| row["configured"] == true).count(), 1);
    let table = plan(&scratch, "--ranks 2").stdout;
    assert!(table.contains(&format!(" {:.5} ", rows[0]["step_s"].as_f64().unwrap())), "{table}");
}

#[test]
fn recompute_lowers_memory_under_every_schedule() {
    let sizes = "model.layers=16 model.hidden_size=1024 model.vocab_size=32000 data.seq_len=8192 train.global_batch=16";
    let layout = "--ranks 4 --no-search parallel.pp=4 train.micro_batch=1 train.precision=bf16";
    let scratch = Scratch::with_config("data.train = 'mock'\ntrain.steps = 1");
    for mixer in ["attention", "gdn"] {
        for schedule in ["1f1b", "interleaved parallel.virtual_stages=2", "zero-bubble"] {
            let [none, selective, full] = ["none", "selective", "full"].map(|recompute| {
                let choices =
                    format!("model.pattern=['{mixer}'] parallel.schedule={schedule} train.recompute={recompute}");
                rows(&scratch, &format!("{sizes} {layout} {choices}"))[0]["memory_bytes"].as_f64().unwrap()
            });
            println!(
                "{mixer}, {schedule}: selective takes {:.2} of {none}, and full {:.2}",
                selective / none,
                full / none
            );
            assert!(selective < 0.95 * none && full < 0.6 * none, "{mixer}, {schedule}: {none}, {selective}, {full}");
        }
    }
}

#[test]
fn the_lines_to_paste_train() {
    let scratch = Scratch::with_tiny_run();
    for (ranks, fixed) in [(1, ""), (4, ""), (5, ""), (4, "parallel.schedule=interleaved parallel.pp=2")] {
        let text = plan(&scratch, &format!("--ranks {ranks} {fixed}")).succeeds().stdout.clone();
        assert_eq!(text.contains("These figures are estimates"), ranks > 1, "{text}");
        let options = text.lines().find(|line| line.trim_start().starts_with("--set")).unwrap().split_whitespace();
        let options: Vec<_> = options.filter(|&word| word != "--set").chain(["--fresh", "train.steps=1"]).collect();
        scratch.train(Launch::Ranks(ranks), &options).succeeds();

        let lines = text[text.find("[train]").unwrap()..].replace("[train]", "[train]\nsteps = 1\nglobal_batch = 6");
        let rest: Vec<_> =
            scratch.read("run.toml").lines().filter(|line| !line.starts_with("train")).map(String::from).collect();
        let pasted = Scratch::with_config(&format!("{}\n{lines}", rest.join("\n")));
        pasted.train(Launch::Ranks(ranks), &["data.train=mock", "train.device=cpu"]).succeeds();
    }
}

#[test]
fn set_holds_a_key_and_the_files_own_keys_are_always_listed() {
    let scratch = with_recipe("gdn-300m");
    let one = rows(&scratch, "train.micro_batch=7 train.recompute=full");
    assert!(one.len() == 1 && one[0]["micro_batch"] == 7 && one[0]["recompute"] == "full", "{one:?}");
    assert!(one[0]["exact"] == true && one[0]["estimate"] == false && one[0]["configured"] == true);

    let text = scratch.read("run.toml").replace("[train]", "[train]\nmicro_batch = 7\nrecompute = 'full'");
    let all = rows(&Scratch::with_config(&text), "");
    assert!(all.len() > 18 && all.contains(&one[0]));

    let held = rows(&scratch, "--ranks 4 parallel.tp=2 parallel.pp=1 parallel.zero=3 train.micro_batch=4");
    assert!(held.len() > 3 && held.iter().all(|row| row["parallel"]["tp"] == 2 && row["parallel"]["zero"] == 3));
}

#[test]
fn it_needs_no_data_and_no_weights() {
    let scratch = Scratch::with_config(
        "model.from = 'base'
         data = { train = 'gone', seq_len = 8 }
         train = { steps = 1, global_batch = 2, precision = 'f32' }",
    );
    let sizes = json!({
        "model_type": "llama", "vocab_size": 99, "hidden_size": 32, "intermediate_size": 64,
        "num_hidden_layers": 2, "num_attention_heads": 2,
    });
    scratch.write("base/config.json", sizes.to_string());
    plan(&scratch, "--ranks 2").succeeds().says(&["the figures are for bf16"]);
}

#[test]
fn each_known_node_and_a_described_one_give_their_own_figures() {
    let scratch = with_recipe("kda-hybrid-1b");
    scratch.write("slow.toml", "\u{feff}like = 'H100'\r\ngpus = 2\r\nnetwork_gb_per_s = 1\r\n");
    scratch.write("small.toml", "memory_gib = 16");
    let one = "--ranks 8 parallel={zero=3} train.micro_batch=4 train.recompute=none";
    let [a100, h100, h200, b200, mi300x, mi355x, slow, small] =
        ["a100", "h100", "H200", "b200", "mi300x", "MI355X", "slow.toml", "small.toml"]
            .map(|gpu| rows(&scratch, &format!("{one} --gpu {gpu}")).remove(0));
    for (faster, slower) in [(&h100, &a100), (&h200, &h100), (&b200, &h100), (&mi355x, &mi300x), (&h100, &slow)] {
        assert!(faster["step_s"].as_f64() < slower["step_s"].as_f64(), "{faster}\n{slower}");
    }
    assert!(h100["fits"] == true && small["fits"] == false && small["step_s"] == h100["step_s"]);
}

#[test]
fn bad_input_is_refused_with_the_way_out() {
    let scratch = with_recipe("gpt-175b");
    plan(&scratch, "--gpu v100").refuses(&["--gpu \"v100\"", "a100, h100, h200, b200, mi300x, mi355x", "memory_gib"]);
    for (text, words) in [
        ("memory_gb = 80", ["unknown field `memory_gb`", "memory_gib"]),
        ("gpus = 0", ["gpus = 0", "from 1 to 1024"]),
        ("bf16_tflops = nan", ["bf16_tflops = NaN", "use a number"]),
        ("like = 'tpu'", ["like = \"tpu\"", "mi355x"]),
        ("memory_gib = '80 GB'", ["line 1", "a node has the keys"]),
    ] {
        scratch.write("node.toml", text);
        plan(&scratch, "--gpu node.toml").refuses(&words).says(&["node.toml: "]);
    }
    plan(&scratch, "--ranks 0").refuses(&["--ranks"]);
    plan(&scratch, "--ranks 100003").refuses(&[
        "--ranks 100003: no layout",
        "train.global_batch = 256",
        "such as 65536",
    ]);
    plan(&scratch, "--ranks 64 parallel.tp=5").refuses(&["parallel.tp = 5", "The nearest that can run"]);
    plan(&scratch, "--ranks 64 --no-search parallel.tp=5").refuses(&["--no-search fixes", "parallel.tp = 5"]);
    plan(&scratch, "--ranks 1").refuses(&["nothing fits 1 x H100", "GiB of each", "more --ranks"]);
    let listed = plan(&scratch, "--ranks 1 --json").succeeds().says(&["nothing fits"]).json();
    assert!(listed.as_array().unwrap().iter().all(|row| row["fits"] == false) && listed[0].is_object());
}

#[test]
fn every_recipe_fits_the_gpus_that_it_is_meant_for_and_is_within_a_tenth_of_the_best() {
    let files = fs::read_dir(repository("configs")).unwrap().map(|entry| entry.unwrap().path());
    // Those that start from SmolLM2 need the network.
    let files = files.filter(|path| !path.file_name().unwrap().to_string_lossy().starts_with("smollm2"));
    assert_eq!(files.filter(|path| path.extension() == Some("toml".as_ref())).count(), RECIPES.len());
    for (name, ranks, gpu) in RECIPES {
        let scratch = with_recipe(name);
        scratch.write("small.toml", "memory_gib = 32");
        let finished = plan(&scratch, &format!("--json --ranks {ranks} --gpu {gpu}"));
        let rows: Vec<Value> = serde_json::from_value(finished.succeeds().json()).unwrap();
        let is_ordinary = ranks <= if scratch.read("run.toml").contains("[model.moe]") { 16 } else { 64 };
        assert!(!(is_ordinary && finished.stderr.contains("around the best")), "{name}: {}", finished.stderr);
        let [best, own] = [&rows[0], rows.iter().find(|row| row["configured"] == true).unwrap()];
        for row in [best, own] {
            assert!(row["fits"] == true && row["exact"] == true, "{name}: {row}");
        }
        assert!(own["step_s"].as_f64().unwrap() <= 1.1 * best["step_s"].as_f64().unwrap(), "{name}: {own}\n{best}");
    }
}

#[test]
fn the_largest_recipes_are_planned_for_16384_gpus() {
    for name in ["gpt-175b", "deepseek-v3"] {
        let finished = plan(&with_recipe(name), "--ranks 16384 --json");
        let best = &finished.succeeds().says(&["around the best were tried", "--all"]).json()[0];
        assert!(best["fits"] == true && best["exact"] == true && best["estimate"] == true, "{name}: {best}");
    }
}

#[test]
fn every_recipe_trains_when_shrunk_with_each_of_its_degrees_at_two() {
    for (name, ..) in RECIPES {
        let scratch = with_recipe(name);
        let text = scratch.read("run.toml");
        let has = |key: &&str| text.lines().any(|line| line.starts_with(&format!("{key} = ")));
        let degrees = ["tp", "pp", "ulysses", "ring", "ep", "replicas"].into_iter().filter(has);
        let degrees: Vec<_> = degrees.map(|key| format!("parallel.{key}=2")).collect();
        let sizes = SHRINKING.iter().filter(|(words, _)| text.contains(words)).flat_map(|(_, keys)| keys.split(' '));
        let settings: Vec<_> = sizes.chain(degrees.iter().map(String::as_str)).collect();
        println!("{name}");
        scratch.train(Launch::Ranks(1 << degrees.len()), &settings).succeeds();
        let losses = scratch.series("runs/run", "loss");
        assert!(losses.len() == 2 && losses.iter().all(|loss| (4.0..7.0).contains(loss)), "{name}: {losses:?}");
    }
}

#[test]
fn a_row_says_what_leaves_the_node_and_when_the_run_finishes() {
    let scratch = with_recipe("gdn-300m");
    let row = |args: &str| {
        rows(&scratch, &format!("--no-search train.micro_batch=4 {args}"))
            .into_iter()
            .find(|row| row["configured"] == true)
    };
    let figure = |row: &Value, key: &str| row[key].as_f64().unwrap();
    let [one_node, two_nodes] = ["--ranks 8", "--ranks 16 train.tokens=1e9"].map(|args| row(args).unwrap());
    assert_eq!(one_node["network_bytes"], 0);
    // Each of a node's eight ports carries one of the rings.
    let share = figure(&two_nodes, "network_bytes") / figure(&two_nodes["traffic_bytes"], "shard");
    assert!((share - 0.125).abs() < 1e-3, "{two_nodes}");
    let tokens = figure(&two_nodes, "finish_s") * figure(&two_nodes, "tokens_per_s");
    assert!((1e9..1.001e9).contains(&tokens), "{two_nodes}");
    assert!(row("train.epochs=2").unwrap()["finish_s"].is_null());
    assert!(figure(&row("--ranks 8 parallel.ranks_per_node=2").unwrap(), "network_bytes") > 0.0);
    let table = plan(&scratch, "--no-search --ranks 16").stdout;
    assert!(["tokens/s", "finish", " min ", "out of the node"].iter().all(|word| table.contains(word)), "{table}");
}

/// Trying every setting of the sizes nearest to the recipe's never came to this layout.
#[test]
fn the_search_of_a_large_job_finds_a_layout_far_from_the_configs() {
    let scratch = with_recipe("qwen3-next-80b");
    let known = rows(&scratch, "--ranks 512 parallel={tp=2,ring=2,ep=16,zero=3}").remove(0);
    let best = rows(&scratch, "--ranks 512").remove(0);
    assert!(known["fits"] == true && best["step_s"].as_f64() <= known["step_s"].as_f64(), "{best}\n{known}");
}
