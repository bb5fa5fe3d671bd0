use super::*;

const MIB: usize = 1 << 20;

fn take(pool: &mut Pool, bytes: usize) -> Block {
    let next = pool.held();
    pool.take(bytes, |_| Ok::<_, ()>(next)).unwrap()
}

#[test]
fn a_freed_slab_is_cut_up_and_joins_again_in_any_order() {
    for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [1, 0, 2]] {
        let mut pool = Pool::default();
        let whole = take(&mut pool, 8 * MIB);
        pool.give_back(whole);
        let pieces = [1, 4, 2].map(|size| take(&mut pool, size * MIB));
        assert_eq!(pieces.map(|piece| piece.address as usize / MIB), [0, 1, 5]);
        order.into_iter().for_each(|piece| pool.give_back(pieces[piece]));
        assert_eq!((take(&mut pool, 8 * MIB), pool.peak()), (whole, whole.bytes));
    }
}

#[test]
fn neither_a_small_request_nor_a_neighbouring_slab_joins_a_large_one() {
    let mut pool = Pool::default();
    [take(&mut pool, MIB), take(&mut pool, MIB)].into_iter().for_each(|block| pool.give_back(block));
    let _ = [take(&mut pool, 4), take(&mut pool, 2 * MIB)];
    assert_eq!(pool.held() as usize, 4 * MIB + 512);
}

#[test]
fn a_later_step_repeats_the_first_ones_places() {
    let peak = |marks_steps: bool| {
        let mut pool = Pool::default();
        for _ in 0..3 {
            if marks_steps {
                pool.start_step();
            }
            let temporary = take(&mut pool, 10 * MIB);
            pool.give_back(temporary);
            // By best fit alone, a later step would put the first of these into the third one's slab.
            let saved = [4, 6, 5].map(|size| take(&mut pool, size * MIB));
            let logits = take(&mut pool, 9 * MIB);
            saved.into_iter().chain([logits]).for_each(|block| pool.give_back(block));
        }
        pool.peak() as usize / MIB
    };
    assert_eq!([peak(true), peak(false)], [24, 33]);
}

#[test]
fn a_few_extra_activations_leave_the_idle_slab_of_the_logits_whole() {
    let mut pool = Pool::default();
    let logits = take(&mut pool, 1024 * MIB);
    pool.give_back(logits);
    pool.start_step();
    let _saved = take(&mut pool, 20 * MIB);
    assert_eq!(take(&mut pool, 1024 * MIB), logits);
    pool.give_back(logits);
    pool.start_step();
    assert_eq!(take(&mut pool, 20 * MIB).address, logits.address, "the allowance is spent");
}

#[test]
fn layers_stop_stranding_the_remainders_of_their_temporaries_slabs() {
    let mut pool = Pool::default();
    let _state = take(&mut pool, 4096 * MIB);
    for _ in 0..60 {
        let temporary = take(&mut pool, 224 * MIB);
        pool.give_back(temporary);
        let _saved = [(); 3].map(|()| take(&mut pool, 64 * MIB));
    }
    // By best fit alone, each layer would strand 32 MiB.
    let waste = pool.peak() as usize / MIB - (4096 + 180 * 64);
    assert!(waste < 60 * 32 / 2, "{waste} MiB");
}

/// The peak of 3,000 steps through six layers of experts, whose `load` is a function of the step and the layer.
fn peak_of_steps(merges: bool, load: impl Fn(usize, usize) -> f64) -> u64 {
    let mut pool = Pool::default();
    for step in 0..3000 {
        let size = |layer, mib: f64| (mib * load(step, layer) * MIB as f64) as usize;
        pool.start_step();
        let mut saved = Vec::new();
        for layer in 0..6 {
            let arrived = take(&mut pool, size(layer, 200.0));
            saved.push([600 * MIB, size(layer, 320.0), size(layer, 160.0)].map(|bytes| take(&mut pool, bytes)));
            [take(&mut pool, size(layer, 320.0)), arrived].into_iter().for_each(|block| pool.give_back(block));
        }
        for (layer, saved) in saved.into_iter().enumerate().rev() {
            let gradients = [200.0, 320.0, 160.0].map(|mib| take(&mut pool, size(layer, mib)));
            gradients.into_iter().chain(saved).for_each(|block| pool.give_back(block));
        }
        if merges {
            pool.merge_if_grown(|_, _| Ok::<_, ()>(Some(0))).unwrap();
        }
    }
    pool.peak()
}

#[test]
fn merging_keeps_the_pool_near_what_the_largest_load_needs() {
    let needed = peak_of_steps(false, |_, _| 2.0);
    let rising = |step: usize, _| 1.0 + step as f64 / 3000.0;
    let swinging = |step: usize, layer: usize| 1.1 + 0.9 * (step as f64 / (7 + 40 * layer) as f64).sin();
    assert!(peak_of_steps(false, rising) > 3 * needed);
    for peak in [peak_of_steps(true, rising), peak_of_steps(true, swinging)] {
        assert!(peak < needed * 5 / 4, "{peak} bytes against {needed}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_that_is_defragmented_holds_little_more_than_its_largest_tensors() -> crate::Result<()> {
    let device = crate::Device::gpu(0)?;
    let before = device.peak_memory();
    for step in 0..3000 {
        let zeros = || crate::Tensor::zeros(&device, crate::DType::I32, 1000 + step, 1024);
        let [first, second] = [zeros()?, zeros()?];
        assert_eq!(second.rows(0..1)?.download_i32()?.wait()?, [0; 1024]);
        drop((first, second));
        device.defragment()?;
    }
    let needed = 2 * 4000 * 4096;
    assert!(device.peak_memory() - before < 2 * needed, "{} bytes", device.peak_memory());
    Ok(())
}

#[test]
fn draining_releases_only_wholly_free_slabs_and_keeps_the_peak() {
    let mut pool = Pool::default();
    let [freed, cut] = [take(&mut pool, 2048), take(&mut pool, 1024)];
    [freed, cut].into_iter().for_each(|block| pool.give_back(block));
    assert_eq!(take(&mut pool, 512).address, cut.address);
    assert_eq!(pool.drain(), [freed.address]);
    assert_eq!((pool.held(), pool.peak()), (1024, 3072));
}
