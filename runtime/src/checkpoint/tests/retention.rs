use super::*;
use crate::config::Checkpoints;

/// Saves `step` as a job with this `checkpoint.keep_every` would.
fn save_step(store: &Store, step: u64, keep_every: u64) {
    let run = RunState { config: format!("checkpoint.keep_every = {keep_every}"), ..run_at(step) };
    save_run(&store.folder(step), run, vec![vec![Region::whole("w", &[1])]], values).unwrap();
}

fn store_of(steps: impl IntoIterator<Item = u64>, keep_every: u64) -> (TempDir, Store) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::of_run(dir.path());
    steps.into_iter().for_each(|step| save_step(&store, step, keep_every));
    (dir, store)
}

fn keeping(store: &Store, keep: usize, keep_every: u64) -> Retention {
    Retention::new(store.clone(), &Checkpoints { every: 0, interval: None, keep, keep_every, background: true })
}

fn prune(mut retention: Retention, newest: u64) -> Retention {
    WATCHDOG
        .run(Path::new(""), move |progress| retention.prune(newest, progress).map(|()| retention))
        .flatten()
        .unwrap()
}

#[test]
fn the_newest_and_the_multiples_stay() {
    for (keep, keep_every, want) in [(1, 0, &[7][..]), (3, 0, &[5, 6, 7]), (2, 3, &[3, 6, 7]), (1, 2, &[2, 4, 6, 7])] {
        let (_dir, store) = store_of(1..=7, keep_every);
        prune(keeping(&store, keep, keep_every), 7);
        assert_eq!(store.steps().unwrap(), want);
    }
}

#[test]
fn a_milestone_outlasts_the_setting_that_made_it() {
    let (_dir, store) = store_of(1..=7, 3);
    for keep_every in [5, 0, 7] {
        prune(keeping(&store, 1, keep_every), 7);
        assert_eq!(store.steps().unwrap(), [3, 5, 6, 7]);
    }
}

#[test]
fn what_is_not_ours_is_neither_removed_nor_counted() {
    let (dir, store) = store_of([1, 2, 3, 4, 5, 8], 0);
    fs::write(store.folder(3).join("notes.txt"), "added by hand").unwrap();
    fs::write(store.folder(4).join(FILE), "damaged").unwrap();
    fs::rename(store.folder(5), dir.path().join("elsewhere")).unwrap();
    std::os::unix::fs::symlink(dir.path().join("elsewhere"), store.folder(5)).unwrap();
    [6, 9].into_iter().try_for_each(|step| fs::create_dir(store.folder(step))).unwrap();
    prune(keeping(&store, 2, 0), 8);
    assert_eq!(store.steps().unwrap(), [2, 3, 4, 5, 6, 8, 9]);
}

#[test]
fn a_later_save_parses_only_the_manifests_that_are_new_or_about_to_go() {
    let (_dir, store) = store_of(1..=5, 0);
    let retention = prune(keeping(&store, 4, 0), 5);
    // If it were parsed again, step 4 would no longer count, and step 2 would stay.
    fs::write(store.folder(4).join(FILE), "").unwrap();
    save_step(&store, 6, 0);
    let retention = prune(retention, 6);
    assert_eq!(store.steps().unwrap(), [3, 4, 5, 6]);

    fs::write(store.folder(3).join("notes.txt"), "added by hand").unwrap();
    save_step(&store, 7, 0);
    prune(retention, 7);
    assert_eq!(store.steps().unwrap(), [3, 4, 5, 6, 7]);
}

#[test]
fn a_checkpoint_stays_until_its_readers_are_done() {
    let (_dir, store) = store_of(1..=4, 0);
    let [first, second] = [1, 2].map(|step| Checkpoint::open(&store.folder(step), Mesh::single().world()).unwrap());
    let retention = prune(keeping(&store, 1, 0), 4);
    assert_eq!(store.steps().unwrap(), [1, 2, 4]);
    drop(first);
    second.release();
    prune(retention, 4);
    assert_eq!(store.steps().unwrap(), [4]);
}
