//! Token files that change under a running job, or between two jobs.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use super::{CONFIG, write_tokens};
use crate::running::{ENDLESS, Running};
use crate::runs::results;
use crate::support::{Launch, RUN, Scratch, with_config};

/// Applies `change` to `file` in mid-run. The job must save and name the file, and go on once that is restored.
fn assert_saves_and_fails(file: &str, change: fn(&File)) {
    let scratch = Scratch::with_config(CONFIG);
    write_tokens(&scratch, "t", 2, |position| position * 7 % 257);
    write_tokens(&scratch, "v", 2, |position| position * 5 % 257);
    let original = fs::read(scratch.path(file)).unwrap();
    let args = ["data.train=t", "data.valid=v", "data.packed=true", "eval.every=2", "eval.batches=1", ENDLESS];
    let mut job = Running::start(&scratch, &mut scratch.command(Launch::Ranks(2), &with_config(&[], &args)));
    job.wait_for("step 3/");
    change(&File::options().write(true).open(scratch.path(file)).unwrap());
    job.ends().exits(1).says(&[&format!("{file} was changed")]);

    let steps = scratch.series(RUN, "loss").len();
    assert!(scratch.path(&format!("{RUN}/checkpoints/step-{steps:06}/manifest.json")).exists());
    scratch.write(file, original);
    let stop = format!("--stop-after={}", steps + 1);
    for dir in [RUN, "unbroken"] {
        scratch.train(Launch::Ranks(2), &[&args[..], &[&stop, &format!("output.dir={dir}")]].concat()).succeeds();
    }
    assert_eq!(results(&scratch, RUN), results(&scratch, "unbroken"));
}

#[test]
fn a_truncated_token_file_is_named_after_a_save() {
    for file in ["t.bin", "t.idx", "v.bin"] {
        assert_saves_and_fails(file, |file| file.set_len(0).unwrap());
    }
}

#[test]
fn an_overwritten_token_file_is_not_trained_on() {
    assert_saves_and_fails("t.bin", |file| file.write_all_at(&[0; 2000], 0).unwrap());
}

#[test]
fn an_edit_between_the_sampled_windows_of_a_large_source_is_refused() {
    let scratch = Scratch::with_config(CONFIG);
    // Of so many tokens, half are sampled at the start.
    for (prefix, tokens) in [("t", 1 << 22), ("large", 1 << 26)] {
        scratch.write(&format!("{prefix}.idx"), super::index(1, tokens, 2));
        File::create(scratch.path(&format!("{prefix}.bin"))).unwrap().set_len(2 * u64::from(tokens)).unwrap();
    }
    let train = |stop| scratch.train(Launch::Ranks(2), &["data.train=['t', 'large']", stop]);
    let set_token = |id| File::options().write(true).open(scratch.path("t.bin"))?.write_all_at(&[id], 2 * 6000);
    train("--stop-after=1").succeeds();
    set_token(1).unwrap();
    train("--stop-after=2").refuses(&["t.bin", "differ"]);
    set_token(0).unwrap();
    train("--stop-after=2").succeeds();
}
