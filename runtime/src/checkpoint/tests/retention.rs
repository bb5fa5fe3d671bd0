use super::*;
use crate::config::Checkpoints;

fn store_of(steps: impl IntoIterator<Item = u64>) -> (TempDir, Store) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::of_run(dir.path());
    for step in steps {
        save(&store.folder(step), step, &[vec![Region::whole("w", &[1])]], values).unwrap();
    }
    (dir, store)
}

fn keeping(keep: usize, keep_every: u64) -> Checkpoints {
    Checkpoints { every: 0, interval: None, keep, keep_every, background: true }
}

#[test]
fn the_newest_and_the_multiples_stay() {
    for (keep, keep_every, want) in [(1, 0, &[7][..]), (3, 0, &[5, 6, 7]), (2, 3, &[3, 6, 7]), (1, 2, &[2, 4, 6, 7])] {
        let (_dir, store) = store_of(1..=7);
        store.prune(7, &keeping(keep, keep_every)).unwrap();
        assert_eq!(store.steps().unwrap(), want);
    }
}

#[test]
fn what_is_not_ours_is_neither_removed_nor_counted() {
    let (dir, store) = store_of([1, 2, 3, 4, 5, 8]);
    fs::write(store.folder(3).join("notes.txt"), "added by hand").unwrap();
    fs::write(store.folder(4).join(FILE), "damaged").unwrap();
    fs::rename(store.folder(5), dir.path().join("elsewhere")).unwrap();
    std::os::unix::fs::symlink(dir.path().join("elsewhere"), store.folder(5)).unwrap();
    [6, 9].into_iter().try_for_each(|step| fs::create_dir(store.folder(step))).unwrap();
    store.prune(8, &keeping(2, 0)).unwrap();
    assert_eq!(store.steps().unwrap(), [2, 3, 4, 5, 6, 8, 9]);
}
