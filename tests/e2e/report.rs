//! The command `report`. The `chromium` tests look at its page after the script has run.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Launch, RUN, Scratch, finish};

/// Metrics whose loss is 2, except for a null at step 2 and a spike to 50 at `spike`.
fn write_metrics(scratch: &Scratch, dir: &str, steps: u64, spike: u64, end: &str) {
    let line = |step| {
        let loss = [(2, "null"), (spike, "50")].iter().find(|&&(at, _)| at == step).map_or("2", |&(_, loss)| loss);
        format!("{{\"step\":{step},\"loss\":{loss},\"grad_norm\":0.{step},\"lr\":{step}e-9,\"mfu\":null}}\n")
    };
    scratch.write(&format!("{dir}/metrics.jsonl"), (1..=steps).map(line).collect::<String>() + end);
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let rest = text.split_once(start).unwrap_or_else(|| panic!("no {start:?} in:\n{text}")).1;
    rest.split_once(end).unwrap().0
}

fn data(page: &str) -> Value {
    serde_json::from_str(between(page, "type=\"application/json\">", "</script>")).unwrap()
}

/// The body of `report.html` as a browser without a network has it, up to the scripts.
fn rendered(scratch: &Scratch) -> String {
    let mut chromium = Command::new("chromium");
    chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--dump-dom", "--enable-logging=stderr"]);
    chromium.args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]);
    chromium.arg(format!("--user-data-dir={}", scratch.path("profile").display()));
    let finished = finish(chromium.arg(scratch.path("report.html")).env("HOME", scratch.path("")));
    // An exception, or a request that the page's policy blocks, would show here.
    assert!(!finished.succeeds().stderr.contains(":CONSOLE"), "{}", finished.stderr);
    between(&finished.stdout, "<body>", "<script id=\"data\"").to_owned()
}

/// The height of each point of a plot's first path of that class. The top is 0.
fn heights(body: &str, plot: &str, class: &str) -> Vec<f64> {
    let plot = between(body, &format!("<section id=\"{plot}\">"), "</section>");
    let path = between(plot, &format!("class=\"{class}\" d=\""), "\"");
    path.split(['M', ' ', 'Z']).filter_map(|point| Some(point.split_once(',')?.1.parse().unwrap())).collect()
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_draws_every_plot_and_shows_names_as_text() {
    let scratch = Scratch::with_tiny_run();
    scratch.train(Launch::Alone, &["data.split=[9, 1]", "output.dir=a/<script>"]).succeeds();
    let hostile = "</script><img src=x onerror=\"document.body.remove()\"><!--";
    write_metrics(&scratch, &format!("b/{hostile}"), 5, 4, "{\"step\":6,\"lo");
    scratch.write("c/<script>/metrics.jsonl", "");
    scratch.write("moe/metrics.jsonl", "{\"step\":1,\"expert_load\":3}\n{\"step\":2,\"expert_load\":1.5}\n");
    scratch.run(&["report", "a/<script>", &format!("b/{hostile}"), "c/<script>", "moe"]).succeeds();

    let body = rendered(&scratch);
    let escaped = hostile.replace('<', "&lt;").replace('>', "&gt;");
    assert!(body.contains(">a/&lt;script&gt;</label>") && body.contains(&escaped), "{body}");
    assert!(!["<script", "<img", "NaN", "Infinity", "undefined", "id=\"mfu\""].iter().any(|text| body.contains(text)));
    assert!(body.contains("<td>finished</td><td>6</td><td>720</td>") && body.contains("class=\"nulls\""), "{body}");
    for plot in ["loss", "grad_norm", "lr", "tokens_per_s", "peak_memory_bytes"] {
        assert_eq!(heights(&body, plot, "mean").len(), 6, "{plot}");
    }
    assert!(heights(&body, "lr", "mean").is_sorted_by(|a, b| a < b), "the rate falls");
    assert_eq!(heights(&body, "valid_loss", "mean").len(), 1);
    assert!(matches!(heights(&body, "expert_load", "mean")[..], [first, last] if first < last), "the load falls");
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_shows_one_spike_in_a_million_steps_from_a_small_page() {
    let scratch = Scratch::new();
    write_metrics(&scratch, "long", 1_000_000, 654_321, "");
    scratch.run(&["report", "long"]).succeeds();
    let page = scratch.read("report.html");
    assert!(page.len() < 400_000, "{} bytes", page.len());
    let spans = data(&page)[0]["series"]["loss"]["spans"].as_array().unwrap().clone();
    assert!(spans.iter().any(|span| span[5] == 50.0 && span[6] == 654_321));

    let heights = heights(&rendered(&scratch), "loss", "range");
    assert_eq!(heights.iter().filter(|&&height| (0.0..50.0).contains(&height)).count(), 1);
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_hides_a_run_zooms_and_names_the_step_under_the_pointer() {
    const USER: &str = r##"<script>
        document.querySelector("tbody input").click();
        const plot = document.querySelector("#loss svg"), box = plot.getBoundingClientRect();
        for (const [kind, share] of [["down", 0.4], ["up", 0.6], ["move", 0.5]])
            plot.dispatchEvent(new PointerEvent("pointer" + kind, { clientX: box.left + share * box.width }));
        </script>"##;
    let scratch = Scratch::new();
    ["first", "<i>"].iter().for_each(|dir| write_metrics(&scratch, dir, 100, 0, ""));
    scratch.run(&["report", "first", "<i>"]).succeeds();
    scratch.write("report.html", scratch.read("report.html") + USER);
    let body = rendered(&scratch);
    assert!((20..30).contains(&heights(&body, "lr", "mean").len()), "{body}");
    let tip = between(&body, "id=\"tip\"", "</div>");
    assert!(tip.contains("&lt;i&gt;</b> 2 at step 4") && !tip.contains("first"), "{tip}");
}

/// Trains two patterns at three rates into `runs/`, validating on two sources. Attention has twice the batch.
fn with_ablation() -> Scratch {
    let scratch = Scratch::with_config(
        "model = { hidden_size = 24, layers = 2, mlp_size = 40 }\n\
         data = { train = 'squares.txt', valid = ['held/squares.txt', 'held/words.txt'], seq_len = 20 }\n\
         train = { steps = 12, global_batch = 2, device = 'cpu' }\n\
         eval.every = 4",
    );
    let squares =
        |numbers: std::ops::Range<u32>| numbers.map(|n| format!("{n} squared is {}. ", n * n)).collect::<String>();
    scratch.write("squares.txt", squares(0..99));
    scratch.write("held/squares.txt", squares(99..102));
    scratch.write("held/words.txt", "Nothing like the training text.");
    for (pattern, batch) in [("gdn", 2), ("attention", 4)] {
        for rate in [3, 10, 30] {
            let keys = [
                format!("model.pattern=['{pattern}']"),
                format!("train.global_batch={batch}"),
                format!("optimizer.lr={rate}e-3"),
                format!("output.dir=runs/{pattern}-{rate}"),
            ];
            scratch.train(Launch::Alone, &keys.each_ref().map(String::as_str)).succeeds();
        }
    }
    scratch
}

#[test]
fn a_folder_gives_its_runs_with_their_sizes_and_the_keys_that_differ() {
    let scratch = with_ablation();
    let again = scratch.train(Launch::Alone, &["--fresh", "optimizer.lr=3e-3", "output.dir=runs/gdn-3"]);
    std::fs::remove_dir_all(scratch.path("runs/gdn-10/checkpoints")).unwrap();
    scratch.run(&["report", "runs", "runs/gdn-3"]).succeeds();
    let runs = data(&scratch.read("report.html"));
    let column = |field: &str| Value::from_iter(runs.as_array().unwrap().iter().map(|run| run[field].clone()));
    assert_eq!(column("name"), json!(["attention-3", "attention-10", "attention-30", "gdn-3", "gdn-10", "gdn-30"]));
    let parameters = runs[3]["parameters"].as_u64().unwrap();
    again.succeeds().says(&[&format!("{},{:03}", parameters / 1000, parameters % 1000)]);
    assert!(runs[4]["parameters"] == parameters && runs[0]["parameters"] != parameters);
    let keys = &runs[4]["keys"];
    assert_eq!([&keys["model.pattern"], &keys["optimizer.lr"]], [r#"["gdn"]"#, "0.01"]);
    assert!(
        ["model.hidden_size", "model.gdn.key_dim", "output.dir"].iter().all(|key| keys.get(key).is_none()),
        "{keys}"
    );
    let seconds: f64 = scratch.series("runs/gdn-3", "tokens_per_s").iter().map(|speed| 40.0 / speed).sum();
    assert!((runs[3]["seconds"].as_f64().unwrap() / seconds - 1.0).abs() < 1e-9);
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_compares_six_runs_by_tokens_and_time_with_smoothing() {
    let scratch = with_ablation();
    scratch.run(&["report", "runs"]).succeeds();
    let page = scratch.read("report.html");
    let after = |actions: &str| {
        let set = "const set = (id, value, kind) => \
                   Object.assign(document.getElementById(id), { value }).dispatchEvent(new Event(kind));";
        scratch.write("report.html", format!("{page}<script>{set}{actions}</script>"));
        let body = rendered(&scratch);
        assert!(!["NaN", "Infinity", "undefined"].iter().any(|text| body.contains(text)), "{body}");
        body
    };
    // Where each run's line of the loss ends, in pixels from the left.
    let ends = |body: &str| -> Vec<f64> {
        let lines = between(body, "<section id=\"loss\">", "</section>").split("class=\"mean\" d=\"").skip(1);
        let last_x = |line: &str| line.split('"').next()?.rsplit(' ').next()?.split(',').next()?.parse().ok();
        lines.map(|line| last_x(line).unwrap()).collect()
    };
    let plain = after("");
    assert_eq!(between(&plain, "id=\"legend\"", "</div>").matches("<button").count(), 6);
    let differences = between(&plain, "id=\"differences\"", "</section>");
    assert!(differences.contains("<th>optimizer.lr</th>") && differences.contains("<td>[\"attention\"]</td>"));
    for source in ["squares.txt", "words.txt"] {
        let plot = between(&plain, &format!("<h2>Validation loss: {source}</h2>"), "</section>");
        assert_eq!(plot.matches("class=\"mean\"").count(), 6, "{source}");
    }
    assert!(matches!(ends(&plain)[..], [first, .., last] if first == last));

    let by_tokens = after("set('axis', 'tokens', 'change'); set('smoothing', 1, 'input');");
    let [wide, narrow] = [0, 5].map(|run| ends(&by_tokens)[run] - 58.0);
    assert!((wide / narrow - 2.0).abs() < 0.01, "twice the batch is twice the tokens: {wide} and {narrow}");
    let raw = heights(&by_tokens, "loss", "raw");
    let weights = (0..12).map(|step| 0.9f64.powi(11 - step));
    let average = weights.clone().zip(&raw).map(|(weight, y)| weight * y).sum::<f64>() / weights.sum::<f64>();
    assert!(raw == heights(&plain, "loss", "mean") && (heights(&by_tokens, "loss", "mean")[11] - average).abs() < 0.2);

    let by_time = ends(&after("set('axis', 'seconds', 'change'); document.querySelector('#legend button').click();"));
    let seconds = |run: usize| data(&page)[run]["seconds"].as_f64().unwrap();
    assert_eq!(by_time.len(), 5);
    assert!(((by_time[0] - 58.0) / (by_time[4] - 58.0) * seconds(5) / seconds(1) - 1.0).abs() < 0.05);
}

#[test]
fn nulls_and_damage_lose_no_other_step() {
    let scratch = Scratch::new();
    write_metrics(&scratch, "runs/torn", 3, 3, "{\"step\":4,\"lo");
    scratch.write("runs/odd/metrics.jsonl", b"\xef\xbb\xbf{\"step\":1}\r\n\r\n\0\xff\n{\"step\":2,\"loss\":1e300}");
    let finished = scratch.run(&["report", "runs/torn/", "runs/odd", "--out", "new/page.html"]);
    assert!(!finished.succeeds().says(&["runs/odd", "from line 3"]).stderr.contains("torn"), "{}", finished.stderr);
    let runs = data(&scratch.read("new/page.html"));
    let means = |run: &Value| {
        Value::from_iter(run["series"]["loss"]["spans"].as_array().unwrap().iter().map(|span| span[3].clone()))
    };
    assert_eq!((&runs[0]["name"], means(&runs[0])), (&json!("torn"), json!([2.0, null, 50.0])));
    assert_eq!((&runs[1]["name"], means(&runs[1])), (&json!("odd"), json!([null, 1e300])));
}

#[test]
fn only_an_earlier_report_is_replaced() {
    let scratch = Scratch::new();
    write_metrics(&scratch, RUN, 3, 0, "");
    scratch.write("mine.html", "<!doctype html>");
    scratch.write("other.html.partial", "");
    std::os::unix::fs::symlink("mine.html", scratch.path("link.html")).unwrap();
    let before = scratch.snapshot("");
    for out in ["mine.html", "link.html", "other.html", "runs/run/metrics.jsonl", "runs", "mine.html/inner"] {
        scratch.run(&["report", RUN, "--out", out]).refuses(&["--out", out]);
    }
    scratch.run(&["report", RUN, "other"]).refuses(&["other/metrics.jsonl", "output.dir"]);
    assert!(scratch.snapshot("") == before);

    for steps in [3, 4] {
        write_metrics(&scratch, RUN, steps, 0, "");
        scratch.run(&["report", RUN]).succeeds().says(&["report.html"]);
        assert_eq!(data(&scratch.read("report.html"))[0]["step"], steps);
    }
}
