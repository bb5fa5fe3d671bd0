use std::collections::BTreeSet;

use primus_rt_model::{AdamW, Algorithm, OptimizerOptions};

use super::*;

const MINIMAL: &str = "[model]\nhidden_size = 32\nlayers = 2\n[data]\ntrain = \"web\"\nseq_len = 16\n\
                       [train]\nsteps = 50\nglobal_batch = 4\n";

fn parse(text: &str, overrides: &[&str]) -> Result<Config> {
    let overrides: Vec<_> = overrides.iter().map(|text| text.to_string()).collect();
    Config::parse(text, Path::new("/configs/small.toml"), &overrides)
}

fn refusal(text: &str, overrides: &[&str]) -> String {
    let error = parse(text, overrides).unwrap_err();
    assert!(error.is_refusal());
    error.to_string()
}

#[test]
fn defaults_are_the_documented_ones() {
    let config = parse(MINIMAL, &[]).unwrap();
    let rate = config.optimizer.learning_rate(50);
    let algorithm = Algorithm::AdamW(AdamW { betas: [0.9, 0.95], eps: 1e-8 });
    assert_eq!(config.optimizer.options, OptimizerOptions { algorithm, weight_decay: 0.1, max_grad_norm: 1.0 });
    assert_eq!((rate.lr, rate.min_lr), (3e-4, 3e-4 / 10.0));
    assert_eq!((rate.warmup_steps, rate.decay_steps, rate.cooldown_steps), (0, 50, 5));
    assert_eq!((config.checkpoint.keep, config.checkpoint.interval), (3, Some(Duration::from_secs(1800))));
    assert_eq!((config.device(), config.timeout()), (DeviceChoice::Auto, Duration::from_secs(600)));
    assert_eq!(config.output_dir(), std::env::current_dir().unwrap().join("runs/small"));
}

#[test]
fn paths_are_relative_to_where_they_were_written() {
    let config =
        parse(&format!("{MINIMAL}[output]\ndir = \"out/\"\n"), &["data.valid=held out", "output.dump=g"]).unwrap();
    let here = std::env::current_dir().unwrap();
    assert_eq!(config.resolved.text("data.train"), Some("/configs/web"));
    assert_eq!(config.resolved.text("output.dir"), Some("/configs/out"));
    assert_eq!(config.resolved.text("data.valid"), here.join("held out").to_str());
    assert_eq!(config.output.dump, Some(here.join("g")));
}

#[test]
fn files_as_people_save_them_give_the_clean_result() {
    let text = format!("{MINIMAL}precision = \"bf16\"\n[optimizer]\nlr = 1.0\n");
    let clean = parse(&text, &[]).unwrap().resolved.to_string();
    let variants = [
        format!("\u{feff}{text}"),
        text.replace('\n', "\r\n"),
        text.replace('\n', " # 注\n\n").trim_end().to_owned(),
        text.replace("1.0", "1").replace("bf16", "BF16"),
    ];
    for variant in variants {
        assert_eq!(parse(&variant, &[]).unwrap().resolved.to_string(), clean, "{variant:?}");
    }
}

#[test]
fn the_resolved_config_loads_as_itself() {
    let overrides = [
        "data.train=[{ path = 'a \"b\"', weight = 1 }, { path = 'mock', weight = 0.5 }]",
        "data.tokenizer={ vocab = 'v.json', merges = 'm.txt' }",
        "data.split=[9, 1]",
        "data.bos=false",
        "data.eos=<|end|>",
        "data.skip=[[2, 3]]",
        "custom.when=2020-01-02",
        "model={ from = '/models/one' }",
    ];
    let first = parse(MINIMAL, &overrides).unwrap();
    let second = parse(&first.resolved.to_string(), &[]).unwrap();
    assert_eq!(second.data, first.data);
    assert_eq!(second.resolved.changes_since(&first.resolved), [""; 0]);
    assert!(first.resolved.to_string().contains("when = 2020-01-02"));
    assert_eq!(second.custom().get("when").unwrap(), Some(String::from("2020-01-02")));
    assert_eq!(second.custom().get::<u8>("when.not").unwrap(), None);
}

#[test]
fn each_fault_names_the_key_the_value_and_the_way_out() {
    let cases = [
        ("train.stepz=3", "train.stepz = 3: unknown key; did you mean train.steps?"),
        ("train.lr=0.1", "did you mean optimizer.lr?"),
        ("optimiser.lr=0.1", "did you mean optimizer.lr?"),
        ("Train.Steps=1", "did you mean train.steps?"),
        ("steps=1", "did you mean train.steps?"),
        ("data.seqlen=1", "did you mean data.seq_len?"),
        ("train.microbatch=1", "did you mean train.micro_batch?"),
        ("model.gdn.key_head=1", "did you mean model.gdn.key_heads?"),
        ("parallel.dp=2", "parallel.dp = 2: use --ranks or the launcher"),
        ("parallel.cp=2", "parallel.cp = 2: use parallel.ulysses or parallel.ring"),
        ("eval=3", "eval = 3: this is a table; write [eval]"),
        ("train.steps=ten", "train.steps = \"ten\": use a whole number from 1 to"),
        ("train.steps=0", "train.steps = 0: use a whole number from 1 to"),
        ("train.micro_batch=-1", "train.micro_batch = -1: use a whole number"),
        ("data.seq_len=1.5", "data.seq_len = 1.5: use a whole number"),
        ("data.train=[]", "data.train = []: there is nothing to train on"),
        ("data.train=[{ path = 'a', wieght = 1 }]", "wieght = 1 }]: use a path or \"mock\""),
        ("data.skip=[[1, 2, 3]]", "data.skip = [[1, 2, 3]]: use a list of [first, last]"),
        ("data.eos=true", "data.eos = true: use a token in quotes, or false"),
        ("data.shuffle=1", "data.shuffle = 1: use true or false"),
        ("optimizer.lr=nan", "optimizer.lr = nan: use a number from 0"),
        ("optimizer.min_lr=1", "optimizer.min_lr = 1: it is above optimizer.lr"),
        ("optimizer.eps=0", "optimizer.eps = 0: use a number from 1e-30"),
        ("optimizer.betas=[0.9, 1]", "optimizer.betas = [0.9, 1]: use two numbers"),
        ("optimizer.betas=[0.9, 0.9, 0.9]", "use two numbers"),
        ("optimizer.schedule=step", "\"step\": use \"constant\", \"linear\", \"cosine\" or \"wsd\""),
        ("train.time_limit_s=inf", "train.time_limit_s = inf: use a number"),
        ("eval.every=5", "eval.every = 5: there is no validation data"),
        ("output.dir=", "output.dir = \"\": use a path"),
        ("model.layers=0", "model.layers = 0: use a number from 1"),
        ("model.gdn.key_dim=300", "model.gdn.key_dim = 300: use a number from 1 to 256"),
        ("model.init=pretrained", "there are no weights without model.from"),
        ("model={ from = '/m', layers = 2 }", "model.layers = 2: model.from gives the architecture"),
        ("model={ layers = 2 }", "model.hidden_size is missing"),
        ("model={}", "set model.from, or model.hidden_size and model.layers"),
        ("model.rope_theta=5e5", "model.rope_theta = 500000: no layer of this model has RoPE"),
        ("model.rope_scaling=yarn", "model.rope_scaling = \"yarn\": use a table"),
        ("train.steps", "--set train.steps: write a dotted key"),
    ];
    for (assignment, want) in cases {
        let message = refusal(MINIMAL, &[assignment]);
        assert!(message.contains(want) && !message.contains('\n'), "{assignment}: {message}");
    }
}

#[test]
fn either_vendors_gpu_may_be_chosen_but_not_for_f32() {
    assert_eq!(parse(MINIMAL, &["train.device=ROCm"]).unwrap().device(), DeviceChoice::Rocm);
    for device in ["train.device=cuda", "train.device=rocm"] {
        let message = refusal(MINIMAL, &[device, "train.precision=f32"]);
        assert!(message.contains("train.precision"), "{message}");
    }
}

#[test]
fn every_fault_is_reported_at_once() {
    let message = refusal(&MINIMAL.replace("seq_len", "seqlen"), &["optimizer.clip=-1", "model.mlp_size=0"]);
    for words in ["has 4 faults", "data.seqlen", "data.seq_len is missing", "optimizer.clip", "model.mlp_size"] {
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_syntax_error_names_its_line() {
    let message = refusal(&MINIMAL.replace("\"web\"", "“web”"), &[]);
    assert!(message.contains("small.toml, line 5") && message.contains("train = “web”"), "{message}");
    assert!(refusal(&MINIMAL.replace("layers =", "layers\u{a0}="), &[]).contains(r"`layers\u{a0}= 2`"));
}

#[test]
fn deep_nesting_is_refused() {
    let dotted = ["a"; 70].join(".");
    let texts = [
        format!("x = {}{}", "[".repeat(100_000), "]".repeat(100_000)),
        format!("x = {}{}", "[".repeat(40), "]".repeat(40)),
        format!("x = {}1{}", format!("{{ {dotted} = ").repeat(70), "}".repeat(70)),
    ];
    for text in texts {
        for message in
            [refusal(&format!("{MINIMAL}[custom]\n{text}"), &[]), refusal(MINIMAL, &[&format!("eval.{text}")])]
        {
            assert!(message.len() < 500, "{message}");
        }
    }
    assert!(refusal(MINIMAL, &[&format!("custom.{dotted}=1")]).contains("nest more than 32 deep"));
}

#[test]
fn a_batch_that_the_ranks_do_not_divide_suggests_those_that_they_do() {
    let config = parse(MINIMAL, &[]).unwrap();
    config.check_ranks(2).unwrap();
    assert!(config.check_ranks(3).unwrap_err().to_string().contains("such as 3 or 6"));
    assert!(config.check_ranks(8).unwrap_err().to_string().contains("such as 8,"));
}

/// The keys in the first column of each table that has defaults, under the TOML tables that were named last.
fn keys_in(manual: &str) -> BTreeSet<String> {
    let quoted = |text: &str| Vec::from_iter(text.split('`').skip(1).step_by(2).map(String::from));
    let mut keys = BTreeSet::new();
    let mut tables = Vec::new();
    let mut has_defaults = false;
    for line in manual.lines() {
        let first_cell = line.strip_prefix('|').and_then(|row| row.split('|').next());
        let (named, words): (Vec<_>, Vec<_>) =
            quoted(first_cell.unwrap_or(line)).into_iter().partition(|word| word.starts_with("[model."));
        if let Some(heading) = line.strip_prefix("## ") {
            tables = vec![heading.to_owned()];
        } else if !named.is_empty() {
            tables = named;
        }
        has_defaults = first_cell.is_some() && (has_defaults || line.contains("| Default |"));
        for table in tables.iter().filter(|_| has_defaults) {
            keys.extend(words.iter().map(|word| format!("{}.{word}", table.trim_matches(['[', ']']))));
        }
    }
    keys
}

#[test]
fn the_manual_has_a_row_for_every_key_and_for_no_other() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/configuration.md");
    let listed = keys_in(&std::fs::read_to_string(&path).unwrap());
    let mut reader = Reader::new(Document::parse("", &path).unwrap(), Registry::default());
    let (_, keys) = reader.noting_keys(|reader| Config::read(reader, &path));
    let keys: BTreeSet<_> = keys.into_iter().filter(|key| key != "custom").collect();
    let astray: Vec<_> = keys.symmetric_difference(&listed).collect();
    assert!(keys.len() > 60 && astray.is_empty(), "only in the manual, or only in the code: {astray:?}");
}

#[test]
fn every_shipped_config_loads() {
    let list = |folder: &Path| std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    let entries: Vec<_> = list(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../configs"));
    let files = entries.into_iter().flat_map(|path| if path.is_dir() { list(&path) } else { vec![path] });
    let loaded: Result<Vec<_>> = files.map(|path| Config::load(&path, &[])).collect();
    assert!(loaded.unwrap().len() > 10);
}
