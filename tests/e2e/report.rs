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
    scratch.run(&["report", RUN, "runs"]).refuses(&["runs/metrics.jsonl", "output.dir"]);
    assert!(scratch.snapshot("") == before);

    for steps in [3, 4] {
        write_metrics(&scratch, RUN, steps, 0, "");
        scratch.run(&["report", RUN]).succeeds().says(&["report.html"]);
        assert_eq!(data(&scratch.read("report.html"))[0]["step"], steps);
    }
}
