//! The command `verify`: its table, and its exit status.

use primus_rt_collectives::Failure;
use primus_rt_commands::{Comparison, Verdict, Verification};

use super::args::ConfigArgs;
use crate::console::Format;
use crate::context::Context;
use crate::failure::{Classified, Result};
use crate::progress::Progress;
use crate::ranks::{RanksArg, Task};

/// How many gradients the table shows. The JSON value has them all.
const WORST: usize = 10;

pub(crate) fn task(config: &ConfigArgs, ranks: RanksArg, format: Format, context: &Context) -> Result<Task> {
    let config = config.load(context)?;
    config.check_ranks(context.world_size(ranks)).classified()?;
    let console = context.console.clone();
    let placed = config.clone();
    let task = Task::new(ranks, move |device, mesh| {
        let mut progress = Progress::new(&console, device, mesh.world());
        let found = primus_rt_commands::verify(&config, device, mesh, &mut progress).classified()?;
        if mesh.world().rank() == 0 {
            format.print(&found, describe(&found))?;
        }
        // A rank that fails ends the job, which must not happen before the result is out.
        mesh.world().barrier().classified()?;
        if found.ok { Ok(()) } else { Err(Failure::new(failure(&found), false)) }
    });
    Ok(task.placed_by(&placed))
}

fn describe(found: &Verification) -> String {
    let Verification { layout, precision, gradients, .. } = found;
    let scalars = [&found.loss, &found.grad_norm].into_iter().chain(&found.expert_load).chain(&found.aux_loss);
    let scalars = scalars.chain(&found.update);
    let rows = || scalars.clone().chain(gradients.iter().take(WORST));
    let width = rows().map(|row| row.name.len()).max().unwrap_or(0);
    let line = |row: &Comparison| {
        let mark = if row.is_ok() { "ok" } else { "FAILED" };
        format!("{:width$}  {:>8.1e}  {:>8.1e}  {mark}\n", row.name, row.error, row.bound)
    };
    let table: String = rows().map(line).collect();
    let count = gradients.len();
    let noisy = found.noisy_gradients();
    let verdict = match (found.verdict, gradients.iter().filter(|row| !row.is_ok()).count()) {
        (Verdict::Passed, _) => format!("passed: all {count} gradients match one rank's"),
        (Verdict::Inconclusive, _) => "inconclusive: no fault showed, but one could be hidden".into(),
        (Verdict::Failed, 0) => {
            "FAILED: a loss, the norm, the experts' load or the update differs from one rank's".into()
        }
        (Verdict::Failed, wrong) => format!("FAILED: {wrong} of {count} gradients differ from one rank's"),
    };
    let caveat = match noisy {
        0 => String::new(),
        _ => format!("rounding alone moves {noisy} of the gradients too far for a fault in them to show\n"),
    };
    let shrunk = if found.shrunk.is_some() { ", shrunk" } else { "" };
    format!("{:width$}  {:>8}  {:>8}\n{table}{caveat}{verdict} ({layout}, {precision}{shrunk})", "", "error", "bound")
}

fn failure(found: &Verification) -> &'static str {
    if found.verdict == Verdict::Inconclusive {
        "this model magnifies rounding too much to verify the layout on this device; try smaller random weights, with \
         --set model.init=random or a lower model.init_std, or f32 on CPU ranks, with --set train.device=cpu"
    } else if found.grad_norm.error.is_finite() {
        "the layout does not give the one-rank result; do not train in it. Run `primus-rt doctor` on the same ranks, \
         and set the keys of [parallel] back to 1 in turn to find the one at fault"
    } else {
        "the gradient is not finite, in the layout or on one rank; check whether one rank can train this config"
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::describe;

    fn table(verdict: &str, bounds: [f64; 4]) -> String {
        let error = if verdict == "failed" { 9.0 } else { 0.01 };
        let row = |bound| json!({"name": "a", "error": error, "bound": bound});
        let found = json!({
            "ok": verdict == "passed", "verdict": verdict, "layout": "dp 2", "precision": "bf16", "loss": row(0.1),
            "grad_norm": row(0.1), "gradients": bounds.map(row), "earlier": [],
        });
        describe(&serde_json::from_value(found).unwrap())
    }

    #[test]
    fn the_table_ends_with_the_verdict_and_counts_the_bounds_that_would_hide_a_fault() {
        let most = [0.6, 0.6, 0.6, 0.1];
        assert!(!table("passed", [0.1; 4]).contains("rounding"));
        assert!(table("inconclusive", most).contains("moves 3 of the gradients too far for a fault in them to show\n"));
        assert!(
            table("inconclusive", most).contains("\ninconclusive") && !table("inconclusive", most).contains("passed")
        );
        assert!(table("failed", most).contains("\nFAILED: 4 of 4"));
    }
}
