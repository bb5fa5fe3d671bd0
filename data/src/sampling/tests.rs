use crate::testing::{Scratch, assert_refused, firsts, read};
use crate::{Batch, Data, DataOptions, UNCOUNTED};

#[test]
fn unshuffled_samples_follow_each_other_and_wrap() {
    let scratch = Scratch::new();
    scratch.counting("t", 0, &[4, 7]);
    let batches = read(&scratch.options("t", 4, 2), 2);
    assert_eq!(batches[0].tokens, [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(batches[1].tokens, [8, 9, 10, 0, 1, 2, 3, 4]);
    assert_eq!(batches[1].targets, [9, 10, 0, 1, 2, 3, 4, 5]);
    assert_eq!(batches[1].positions, [0, 1, 2, 3, 0, 1, 2, 3]);

    scratch.counting("short", 0, &[3]);
    assert_eq!(read(&scratch.options("short", 7, 1), 1)[0].tokens, [0, 1, 2, 0, 1, 2, 0]);
}

#[test]
fn packing_restarts_at_documents_parts_samples_and_the_wrap() {
    let scratch = Scratch::new();
    scratch.counting("t/a", 0, &[2, 1, 0, 4]);
    scratch.counting("t/b", 7, &[]);
    scratch.counting("t/c", 7, &[3, 3]);
    let batch = &read(&DataOptions { packed: true, ..scratch.options("t", 5, 3) }, 1)[0];
    assert_eq!(batch.tokens, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 0, 1]);
    assert_eq!(batch.positions, [0, 1, 0, 0, 1, 0, 1, 0, 1, 2, 0, 1, 2, 0, 1]);
    assert_eq!(batch.targets, [1, -1, -1, 4, 5, 6, -1, 8, 9, -1, 11, 12, -1, 1, -1]);
    assert_eq!(batch.counted_targets(), 9);
}

#[test]
fn each_epoch_has_every_sample_once_in_a_new_order() {
    let scratch = Scratch::new();
    scratch.counting("t", 0, &[41]);
    let options = DataOptions { shuffle: true, ..scratch.options("t", 4, 3) };
    let starts = firsts(&read(&options, 10), 4);
    let epochs: Vec<&[i32]> = starts.chunks(10).collect();
    for epoch in &epochs {
        let mut sorted = epoch.to_vec();
        sorted.sort_unstable();
        assert!(sorted.into_iter().eq((0..40).step_by(4)) && !epoch.is_sorted(), "{epoch:?}");
    }
    assert!(epochs[0] != epochs[1] && epochs[1] != epochs[2]);
    assert_ne!(firsts(&read(&DataOptions { seed: 1, ..options }, 10), 4), starts);
}

/// A shuffled, packed mix with a split: `a` has ids below 1000.
fn everything(scratch: &Scratch) -> DataOptions {
    scratch.counting("a", 0, &[9; 30]);
    scratch.counting("b", 1000, &[5; 20]);
    let train = vec![scratch.source("a", Some(0.7)), scratch.source("b", Some(0.3))];
    DataOptions { train, shuffle: true, packed: true, split: Some(vec![8.0, 2.0]), ..scratch.options("a", 4, 12) }
}

fn joined(parts: &[Batch]) -> Batch {
    let join = |array: fn(&Batch) -> &Vec<i32>| parts.iter().flat_map(array).copied().collect();
    Batch { tokens: join(|b| &b.tokens), targets: join(|b| &b.targets), positions: join(|b| &b.positions) }
}

#[test]
fn any_number_of_ranks_reads_the_same_batches() {
    let scratch = Scratch::new();
    let data = Data::open(&everything(&scratch)).unwrap();
    let train = |rows| data.train_batches(&data.start(), rows).unwrap().nth(7).unwrap().unwrap();
    // Each counted target with its source, in any order.
    let valid = |ranks: usize, most_batches| {
        let batches = (0..ranks).flat_map(|rank| {
            data.valid_batches(rank * 12 / ranks..(rank + 1) * 12 / ranks, most_batches).unwrap().map(Result::unwrap)
        });
        let targets = batches.flat_map(|valid| valid.batch.targets.into_iter().map(move |id| (valid.source, id)));
        let mut targets: Vec<_> = targets.filter(|&(_, id)| id != UNCOUNTED).collect();
        targets.sort_unstable();
        targets
    };
    for ranks in [2, 3, 4, 12] {
        let rows = (0..ranks).map(|rank| rank * 12 / ranks..(rank + 1) * 12 / ranks);
        let (parts, cursors): (Vec<_>, Vec<_>) = rows.map(train).unzip();
        assert_eq!((joined(&parts), vec![train(0..12).1; ranks]), (train(0..12).0, cursors));
        assert_eq!([valid(ranks, 1), valid(ranks, u64::MAX)], [valid(1, 1), valid(1, u64::MAX)]);
    }
}

#[test]
fn a_mix_follows_its_weights_or_else_the_sizes() {
    let scratch = Scratch::new();
    let from_a = |options: &DataOptions| firsts(&read(options, 50), 4).iter().filter(|&&id| id < 1000).count();
    let mut options = everything(&scratch);
    assert_eq!(from_a(&options), 420);
    options.train[1].weight = Some(0.0);
    assert_eq!(from_a(&options), 600);
    options.train.iter_mut().for_each(|source| source.weight = None);
    assert_eq!(from_a(&options), 600 * 216 / (216 + 80) + 1);
}

#[test]
fn skipped_batches_are_passed_over() {
    let scratch = Scratch::new();
    let options = everything(&scratch);
    let all = read(&options, 9);
    let kept = read(&DataOptions { skip: vec![[4, 6], [1, 1], [5, 7]], ..options }, 4);
    assert_eq!(kept, [1, 2, 7, 8].map(|batch| all[batch].clone()));
}

#[test]
fn validation_counts_every_target_once() {
    let scratch = Scratch::new();
    scratch.counting("a", 0, &[6, 17]);
    scratch.counting("b", 1000, &[9]);
    for (packed, seq_len, global_batch) in [(false, 4, 3), (true, 4, 3), (false, 1, 7), (false, 64, 1)] {
        let valid = vec![scratch.source("a", None), scratch.source("b", None)];
        let data =
            Data::open(&DataOptions { valid, packed, ..scratch.options("mock", seq_len, global_batch) }).unwrap();
        let valid: Vec<_> = data.valid_batches(0..global_batch, u64::MAX).unwrap().map(Result::unwrap).collect();
        assert!(valid.iter().all(|valid| valid.source == valid.batch.tokens[0] as usize / 1000));
        let batches: Vec<Batch> = valid.into_iter().map(|valid| valid.batch).collect();
        assert_eq!(
            batches.len(),
            [22usize, 8].map(|targets| targets.div_ceil(seq_len).div_ceil(global_batch)).iter().sum::<usize>()
        );
        assert!(
            batches.iter().all(|batch| batch.tokens.len() == seq_len * global_batch && batch.counted_targets() > 0)
        );
        let mut targets: Vec<i32> = joined(&batches).targets.into_iter().filter(|&id| id != UNCOUNTED).collect();
        targets.sort_unstable();
        assert_eq!(targets, (1..23).chain(1001..1009).filter(|&id| !(packed && id == 6)).collect::<Vec<_>>());
    }
}

#[test]
fn a_few_validation_batches_leave_out_no_source() {
    let scratch = Scratch::new();
    scratch.counting("large", 0, &[400]);
    scratch.counting("small", 1000, &[9]);
    let valid = vec![scratch.source("large", None), scratch.source("small", None)];
    let data = Data::open(&DataOptions { valid, ..scratch.options("mock", 4, 3) }).unwrap();
    let batches = data.valid_batches(0..3, 1).unwrap().map(Result::unwrap);
    let targets: Vec<_> = batches.map(|valid| (valid.source, valid.batch.counted_targets())).collect();
    assert_eq!(targets, [(0, 12), (1, 4)]);
}

#[test]
fn epochs_end_at_the_same_step_from_wherever_they_are_counted() {
    let scratch = Scratch::new();
    // Thirty samples, in batches of three.
    scratch.counting("a", 0, &[121]);
    let plain = scratch.options("a", 4, 3);
    let skipping = DataOptions { skip: vec![[2, 3], [3, 4], [20, 25]], ..plain.clone() };
    for (options, epochs, steps) in [(&plain, 2.0, 20), (&plain, 0.1, 1), (&plain, 0.11, 2), (&skipping, 2.0, 16)] {
        let data = Data::open(options).unwrap();
        for done in [0, 1, steps] {
            let cursor = crate::testing::read_from(options, None, done).unwrap().1;
            assert_eq!(data.steps_to_epochs(&cursor, epochs), Some((steps - done) as i128), "{epochs} after {done}");
        }
    }
    let with_mock = |weight| {
        let train = vec![scratch.source("a", Some(1.0)), scratch.source("mock", Some(weight))];
        let data = Data::open(&DataOptions { train, ..plain.clone() }).unwrap();
        data.steps_to_epochs(&data.start(), 1.0)
    };
    assert_eq!([with_mock(0.0), with_mock(1.0)], [Some(10), None]);
}

#[test]
fn mock_data_covers_the_vocabulary_and_has_documents() {
    let scratch = Scratch::new();
    let options = DataOptions { vocab_size: Some(50), packed: true, shuffle: true, ..scratch.options("mock", 64, 32) };
    let batches = read(&options, 2);
    assert!(batches == read(&options, 2) && batches[0] != batches[1]);
    let mut ids = batches[0].tokens.clone();
    ids.sort_unstable();
    ids.dedup();
    assert!(ids.into_iter().eq(0..50));
    assert!((32..128).contains(&(64 * 32 - batches[0].counted_targets())));

    let data = Data::open(&DataOptions { split: Some(vec![9.0, 1.0]), ..options }).unwrap();
    assert_eq!((data.train_tokens(), data.valid_batch_count()), (None, 2));
}

#[test]
fn bad_options_are_refused_by_name() {
    let scratch = Scratch::new();
    type Change = fn(&mut DataOptions);
    let cases: [(Change, &str); 12] = [
        (|options| options.seq_len = 0, "data.seq_len = 0"),
        (|options| options.global_batch = usize::MAX, "train.global_batch"),
        (|options| options.train.clear(), "data.train = []"),
        (|options| options.train[0].weight = None, "1 of 2 sources have a weight"),
        (|options| options.train[0].weight = Some(f64::NAN), "weights [NaN, 0.3]"),
        (|options| options.train[0].weight = Some(-0.1), "weights [-0.1, 0.3]"),
        (|options| options.split = Some(vec![0.0, 1.0]), "data.split = [0.0, 1.0]"),
        (|options| options.split = Some(vec![1.0]), "data.split = [1.0]"),
        (|options| options.split = Some(vec![1e9, 1.0]), "under two tokens for validation"),
        (|options| options.valid = options.train.clone(), "data.valid is set too"),
        (|options| options.skip = vec![[0, 3]], "data.skip has [0, 3]"),
        (|options| options.skip = vec![[1, u64::MAX]], "skip at most"),
    ];
    for (change, message) in cases {
        let mut options = everything(&scratch);
        change(&mut options);
        assert_refused(Data::open(&options), &[message]);
    }
}
