use std::collections::VecDeque;

use primus_rt_model::Recompute;
use primus_rt_model::api::{self, bridge};

use super::ScheduleKind::{Interleaved, OneForwardOneBackward, ZeroBubble};
use super::Work::{Backward, BackwardInputs, BackwardWeights, Forward};
use super::program::{check_deadlock, ending_batches};
use super::*;

/// A chunk's times for the forward, the inputs' gradient and the weights'.
const TIMES: [[u64; 3]; 3] = [[1, 1, 1], [10, 13, 8], [4, 9, 3]];

fn pipeline(ranks: usize, virtual_stages: usize) -> Pipeline {
    Pipeline { ranks, virtual_stages, custom: bridge::no_options(), recompute: Recompute::None }
}

impl ScheduleKind {
    fn schedule(self, ranks: usize, chunks_per_rank: usize, micro_batches: usize) -> Result<ResolvedSchedule> {
        ResolvedSchedule::new(&self.into(), &pipeline(ranks, chunks_per_rank), micro_batches)
    }
}

/// A placement, and each rank's actions.
struct Listed(Vec<usize>, Vec<Vec<Action>>);

impl Schedule for Listed {
    fn actions(&self, _: &Pipeline, _: usize) -> api::Result<Vec<Action>> {
        Ok(self.1.concat())
    }

    fn placement(&self, _: &Pipeline) -> Vec<usize> {
        self.0.clone()
    }
}

impl Listed {
    fn resolve(self, micro_batches: usize) -> Result<ResolvedSchedule> {
        let pipeline = pipeline(self.1.len(), 1);
        ResolvedSchedule::new(&Named { name: "mine".into(), value: Arc::new(self) }, &pipeline, micro_batches)
    }
}

/// Ranks and micro-batches: fewer than the ranks, a multiple of them, and neither.
fn sizes() -> impl Iterator<Item = (usize, usize)> {
    (1..=6).flat_map(|ranks| (1..=3 * ranks + 2).map(move |micro_batches| (ranks, micro_batches)))
}

fn all_schedules() -> impl Iterator<Item = ResolvedSchedule> {
    let kinds = [(OneForwardOneBackward, 1), (ZeroBubble, 1), (Interleaved, 2), (Interleaved, 3)];
    sizes().flat_map(move |(p, m)| kinds.map(|(kind, v)| kind.schedule(p, v, m).unwrap()))
}

fn duration([f, b, w]: [u64; 3]) -> impl Fn(Work) -> u64 {
    move |work| match work {
        Forward => f,
        Backward => b + w,
        BackwardInputs => b,
        BackwardWeights => w,
    }
}

/// How long each rank idles in a step.
fn bubble(schedule: &ResolvedSchedule, times: [u64; 3]) -> u64 {
    let ends = schedule.end_times(duration(times)).unwrap();
    let step = ends.iter().flatten().max().unwrap();
    step - schedule.actions[0].iter().map(|action| duration(times)(action.work)).sum::<u64>()
}

/// The most micro-batches, counted per chunk, of which a rank holds anything.
fn most_held(actions: &[Action]) -> i32 {
    let change = |work| i32::from(work == Forward) - i32::from(matches!(work, Backward | BackwardWeights));
    let held = actions.iter().scan(0, |held, action| {
        *held += change(action.work);
        Some(*held)
    });
    held.max().unwrap()
}

#[test]
fn each_bubble_equals_its_formula() {
    for ((p, m), times @ [f, b, w]) in sizes().flat_map(|size| TIMES.map(|times| (size, times))) {
        let bubble = |kind: ScheduleKind, v| bubble(&kind.schedule(p, v, m).unwrap(), times);
        let what = format!("{p} ranks, {m} micro-batches, {times:?}");
        let later = p as u64 - 1;
        assert_eq!(bubble(OneForwardOneBackward, 1), later * (f + b + w), "{what}");
        if m >= p {
            assert_eq!(bubble(ZeroBubble, 1), later * (f + b - w), "{what}");
            // The times are a chunk's here, which is a v-th of the rank's.
            (1..=4).for_each(|v| assert_eq!(bubble(Interleaved, v), later * (f + b + w), "{what}, {v} chunks"));
        }
    }
}

#[test]
fn under_recompute_zero_bubble_puts_less_off_and_still_idles_less_than_1f1b() {
    for ((p, m), times @ [f, b, w]) in sizes().flat_map(|size| TIMES.map(|times| (size, times))) {
        let [selective, full] = [Recompute::Selective, Recompute::Full].map(|recompute| {
            ResolvedSchedule::new(&ZeroBubble.into(), &Pipeline { recompute, ..pipeline(p, 1) }, m).unwrap()
        });
        let later = p as u64 - 1;
        assert!(bubble(&selective, times) <= bubble(&full, times), "{p} ranks, {m} micro-batches, {times:?}");
        assert!((later * (f + b - w)..=later * (f + b)).contains(&bubble(&full, times)), "{p}, {m}, {times:?}");
        assert!(full.held_passes().concat().iter().all(|held| held.weight_passes <= 1));
    }
}

#[test]
fn the_idle_share_is_the_bubble_over_the_step() {
    for (kind, v, share) in
        [(OneForwardOneBackward, 1, 3.0 / 11.0), (Interleaved, 2, 3.0 / 19.0), (ZeroBubble, 1, 1.0 / 9.0)]
    {
        assert!((kind.schedule(4, v, 8).unwrap().idle_share().unwrap() - share).abs() < 1e-12, "{kind:?}");
    }
}

#[test]
fn no_rank_holds_more_micro_batches_than_there_are_ranks() {
    for (p, m) in sizes() {
        let held =
            |kind: ScheduleKind| Vec::from_iter(kind.schedule(p, 1, m).unwrap().actions.iter().map(|a| most_held(a)));
        assert_eq!(held(OneForwardOneBackward), Vec::from_iter((0..p).map(|rank| m.min(p - rank) as i32)));
        assert_eq!(held(ZeroBubble), vec![m.min(p) as i32; p]);
    }
}

#[test]
fn no_program_deadlocks_and_every_input_is_there_in_time() {
    let variants = |schedule: ResolvedSchedule| [schedule.forwards(), schedule.clone().in_rounds(), schedule];
    for schedule in all_schedules().chain([v_shaped(3, 4)]).flat_map(variants) {
        let programs = schedule.programs().unwrap();
        let chunks = schedule.holders.len();
        check_deadlock("", &programs).unwrap();
        for program in programs {
            let mut at_hand = Vec::new();
            for instruction in program {
                let (taken, given): (Vec<_>, Vec<_>) = match instruction {
                    Instruction::Compute { action, .. } => {
                        (Vec::from_iter(action.input(chunks)), Vec::from_iter(action.output(chunks)))
                    }
                    Instruction::P2pBatch(P2pBatch { sends, receives }) => {
                        (sends.iter().map(|send| send.1).collect(), receives.iter().map(|receive| receive.1).collect())
                    }
                };
                assert!(taken.iter().all(|message| at_hand.contains(message)), "{schedule:?}");
                at_hand.retain(|message| !taken.contains(message));
                at_hand.extend(given);
            }
            assert_eq!(at_hand, []);
        }
    }
}

/// The time of a step in which a batch of transfers takes no time, but blocks its rank until its peers have reached it.
fn blocking_time(schedule: &ResolvedSchedule) -> u64 {
    let mut programs = Vec::from_iter(schedule.programs().unwrap().into_iter().map(VecDeque::from));
    let mut clocks = vec![0; programs.len()];
    loop {
        for (program, clock) in programs.iter_mut().zip(&mut clocks) {
            while let Some(&Instruction::Compute { action, .. }) = program.front() {
                *clock += action.work.usual_duration();
                program.pop_front();
            }
        }
        let batches = Vec::from_iter(programs.iter().map(|program| program.front().and_then(Instruction::batch)));
        let before = clocks.clone();
        let ending = ending_batches(&batches);
        for (rank, batch) in ending.iter().enumerate() {
            let peers = batch.iter().flat_map(|batch| batch.sends.iter().chain(&batch.receives));
            clocks[rank] = peers.map(|&(peer, _)| before[peer]).fold(before[rank], u64::max);
        }
        let ends = Vec::from_iter(ending.iter().map(Option::is_some));
        if !ends.contains(&true) {
            return clocks.into_iter().max().unwrap();
        }
        programs.iter_mut().zip(ends).filter(|(_, ends)| *ends).for_each(|(program, _)| drop(program.pop_front()));
    }
}

#[test]
fn in_rounds_interleaving_loses_nothing_to_transfers_that_block() {
    for (p, v, m) in [(2, 2, 16), (3, 3, 7), (4, 2, 8), (5, 4, 40), (8, 2, 64), (8, 4, 8)] {
        let schedule = Interleaved.schedule(p, v, m).unwrap();
        let ideal = 3 * (v * m + p - 1) as u64;
        assert!(p % 3 != 2 || m < 8 * p || blocking_time(&schedule) > ideal * 5 / 4, "{p} {v} {m}");
        assert_eq!(blocking_time(&schedule.in_rounds()), ideal, "{p} {v} {m}");
    }
}

/// Chunks go down the ranks and up again, so the last rank hands one to itself.
fn v_shaped(ranks: usize, micro_batches: usize) -> ResolvedSchedule {
    let of_rank = |rank: usize| {
        let down = rank;
        let up = 2 * ranks - 1 - rank;
        let passes = [(Forward, down), (Forward, up), (Backward, up), (Backward, down)];
        passes
            .iter()
            .flat_map(|&(work, chunk)| (0..micro_batches).map(move |micro| Action { work, chunk, micro }))
            .collect()
    };
    Listed((0..ranks).chain((0..ranks).rev()).collect(), (0..ranks).map(of_rank).collect())
        .resolve(micro_batches)
        .unwrap()
}

#[test]
fn a_steady_rank_sends_an_output_and_receives_a_gradient_in_one_batch() {
    let program = OneForwardOneBackward.schedule(2, 1, 8).unwrap().program(0).unwrap();
    let is_paired = |instruction: &&Instruction| matches!(instruction, Instruction::P2pBatch(batch) if (batch.sends.len(), batch.receives.len()) == (1, 1));
    assert_eq!(program.iter().filter(is_paired).count(), 6);
}

#[test]
fn one_rank_alternates_and_only_its_final_backward_is_last() {
    let compute = |(work, micro, last)| Instruction::Compute { action: Action { work, chunk: 0, micro }, last };
    let want = [(Forward, 0, false), (Backward, 0, false), (Forward, 1, false), (Backward, 1, true)].map(compute);
    for kind in [OneForwardOneBackward, Interleaved, ZeroBubble] {
        assert_eq!(kind.schedule(1, 1, 2).unwrap().program(0).unwrap(), want);
    }
}

#[test]
fn faulty_schedules_are_refused() {
    let refused = |change: fn(&mut Listed), words: &str| {
        let ResolvedSchedule { holders, actions, .. } = OneForwardOneBackward.schedule(2, 1, 2).unwrap();
        let mut listed = Listed(holders, actions);
        change(&mut listed);
        let error = listed.resolve(2).and_then(|schedule| schedule.program(0)).unwrap_err();
        let message = error.to_string();
        assert!(error.is_refusal() && message.starts_with("parallel.schedule = \"mine\": "), "{message}");
        assert!(message.contains(words), "{message}");
    };
    refused(|listed| listed.1[1].truncate(3), "chunk 1 takes micro-batch 1 through [Forward]");
    refused(|listed| listed.1[1].swap(0, 1), "chunk 1 takes micro-batch 0 through [Backward, Forward]");
    refused(|listed| listed.1[0].push(Action::new(Forward, 0, 0)), "through [Forward, Backward, Forward]");
    refused(|listed| listed.1[0][0].chunk = 2, "only 2 chunks and 2 micro-batches");
    refused(|listed| listed.1[0][0].micro = usize::MAX, "only 2 chunks and 2 micro-batches");
    refused(|listed| listed.0 = vec![0, 0], "puts chunks on the ranks [0, 0]");
    refused(|listed| listed.0 = vec![0, 1, 2], "each rank from 0 to 1");
    // Rank 0 wants a gradient before its second forward, and rank 1 that forward's output before any backward.
    refused(|listed| listed.1.iter_mut().for_each(|actions| actions.swap(1, 2)), "would deadlock, with rank 0 in");
}

#[test]
fn a_shortened_step_holds_as_much_as_the_whole() {
    let long = [(OneForwardOneBackward, 1), (ZeroBubble, 1), (Interleaved, 3)].map(|(kind, v)| kind.schedule(4, v, 40));
    for schedule in long.into_iter().map(Result::unwrap).chain([v_shaped(2, 40)]) {
        let held =
            |schedule: &ResolvedSchedule| Vec::from_iter(schedule.actions.iter().map(|actions| most_held(actions)));
        assert_eq!(held(&schedule.shortened()), held(&schedule), "{}", schedule.name);
    }
    assert_eq!(OneForwardOneBackward.schedule(4, 1, 40).unwrap().shortened().actions[0].len(), 2 * 15);
}

#[test]
fn sends_that_cross_deadlock_unless_they_are_batched() {
    let [output, gradient] = [false, true].map(|is_gradient| Message { to: 0, is_gradient, micro: 0 });
    let batch = |sends: &[_], receives: &[_]| {
        Instruction::P2pBatch(P2pBatch { sends: sends.to_vec(), receives: receives.to_vec() })
    };
    let apart = |peer, out, back| vec![batch(&[(peer, out)], &[]), batch(&[], &[(peer, back)])];
    let together = |peer, out, back| vec![batch(&[(peer, out)], &[(peer, back)])];
    assert!(check_deadlock("", &[apart(1, output, gradient), apart(0, gradient, output)]).is_err());
    assert!(check_deadlock("", &[together(1, output, gradient), apart(0, gradient, output)]).is_err());
    assert!(check_deadlock("", &[together(1, output, gradient), together(0, gradient, output)]).is_ok());
}

#[test]
fn stages_are_balanced_with_the_head_counted() {
    let model = |layers, head| [vec![0.0], vec![10.0; layers], vec![head]].concat();
    assert_eq!(balance(&model(7, 10.0), 4), [0..3, 3..5, 5..7, 7..9]);
    assert_eq!(balance(&model(8, 40.0), 2), [0..7, 7..10]);
    assert_eq!(balance(&model(6, 90.0), 4), [0..3, 3..5, 5..7, 7..8]);
    assert_eq!(balance(&model(2, 5.0), 4), [0..1, 1..2, 2..3, 3..4]);
}

#[test]
fn no_split_has_a_faster_slowest_stage() {
    let costs = [0.0, 7.0, 3.0, 3.0, 12.0, 1.0, 8.0, 3.0, 15.0];
    let slowest = |cuts: &[usize]| cuts.windows(2).map(|c| costs[c[0]..c[1]].iter().sum::<f64>() as u64).max();
    for count in 1..=costs.len() {
        let choices = (0..256u32).filter(|choice| choice.count_ones() as usize == count - 1);
        let cuts = |choice: u32| Vec::from_iter((0..=9).filter(|at| (choice << 1 | 0x201) >> at & 1 == 1));
        let got: Vec<_> = [0].into_iter().chain(balance(&costs, count).iter().map(|chunk| chunk.end)).collect();
        assert_eq!(Some(slowest(&got)), choices.map(|choice| slowest(&cuts(choice))).min(), "{count}");
    }
}

#[test]
fn micro_batches_cover_every_sequence_once() {
    assert_eq!(micro_batches(5, 2), [0..2, 2..4, 4..5]);
    assert!(micro_batches(3, 8).into_iter().flatten().eq(0..3));
    assert!(micro_batches(0, 8).is_empty());
}
