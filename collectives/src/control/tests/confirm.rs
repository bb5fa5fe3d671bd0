use std::thread;

use crate::control::Control;
use crate::control::heartbeat::Heartbeat;
use crate::{Error, Failure, run_threads};

#[test]
fn threads_confirm_beside_their_collectives() {
    for size in [1, 3] {
        let answers = run_threads(size, |mesh| {
            let control = mesh.control().clone();
            let rank = mesh.world().rank();
            let confirm = move |round| control.confirm(&(rank + round), |parts| (rank, parts));
            let saver = thread::spawn(move || [0, 10].map(confirm));
            mesh.world().barrier()?;
            Ok(saver.join().unwrap().map(Result::unwrap))
        });
        let expected = [0, 10].map(|round| (0, (round..round + size).collect::<Vec<_>>()));
        assert_eq!(answers.unwrap(), vec![expected; size]);
    }
}

#[test]
fn a_rank_that_fails_before_it_confirms_wakes_the_others_and_is_the_cause() {
    for failing in 0..3 {
        let failure = run_threads(3, |mesh| {
            if mesh.world().rank() == failing {
                return Err::<(), _>(Failure::new("no disk", false));
            }
            let error = mesh.control().confirm(&(), |_| unreachable!("a part is missing") as ()).unwrap_err();
            assert!(matches!(error, Error::Aborted));
            Err(error.into())
        });
        assert_eq!(failure.unwrap_err().to_string(), format!("rank {failing}: no disk"));
    }
}

#[test]
fn a_busy_rank_waits_once_it_has_given_its_part_and_so_excuses_no_hang() {
    for (early, late) in [(0, 1), (1, 0)] {
        let controls = Control::for_threads(2);
        let waiting = |rank: usize| Heartbeat::new(controls[rank].clone()).status().progress.waiting;
        thread::scope(|scope| {
            scope.spawn(|| controls[early].confirm(&(), |_| assert_eq!(waiting(0), None)).unwrap());
            while waiting(early).is_none() {
                thread::yield_now();
            }
            let training = controls[early].watch(0);
            let in_the_background = waiting(early);
            let of_the_late = waiting(late);
            drop(training);
            controls[late].confirm(&(), |_| assert_eq!(waiting(0), None)).unwrap();
            assert_eq!((in_the_background, of_the_late), (None, None));
        });
        assert_eq!(waiting(early), None);
    }
}
