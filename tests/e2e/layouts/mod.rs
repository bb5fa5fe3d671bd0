//! Every layout gives the one-rank result. These tests hold the fixtures against their libraries' figures.

mod bf16;
mod four_ranks;
pub mod generated;
mod objectives;
mod pitfalls;
mod refusals;

use std::ops::RangeInclusive;

use crate::compare::{Setup, check_all};
use crate::fixtures::{
    Fixture, MORE, MORE_MOE, ODD, ODD_MOE, USUAL, all_fixtures, fixtures, moe_fixtures, more_fixtures,
};

const SCHEDULES: [&str; 3] = ["schedule=1f1b", "schedule=interleaved virtual_stages=2", "schedule=zero-bubble"];
const EVERY_KIND: &str = "dp=4 tp=2 pp=2 ulysses=2 ring=2 replicas=2 zero=3";

/// The most that `tp x ulysses` can be, and the most stages.
fn limits(fixture: Fixture) -> (usize, usize) {
    match fixture.model {
        "fla-gdn-bare" => (1, 3),
        "fla-kda-attn-odd" => (1, 5),
        "qwen3-5-moe" => (4, 4),
        model if [&ODD[..], &ODD_MOE, &MORE, &MORE_MOE].concat().contains(&model) => (3, 4),
        _ => (4, 6),
    }
}

/// The degrees of `ep` above 1 that divide its experts.
pub fn expert_degrees(fixture: Fixture) -> &'static [usize] {
    if ODD_MOE.contains(&fixture.model) { &[3] } else { &[2, 4] }
}

/// Each fixture under each setup that `setups` gives for its limits, strictly either when plain or when packed.
fn check_each(setups: impl Fn(usize, usize) -> Vec<String>) {
    let of_fixture = |fixture: Fixture| {
        let (heads, stages) = limits(fixture);
        let turn = USUAL.iter().chain(&ODD).position(|&model| model == fixture.model).unwrap();
        let strictness = if turn.is_multiple_of(2) == fixture.packed { Setup::STRICT } else { "" };
        setups(heads, stages).into_iter().map(move |words| (fixture, Setup::new(&words).and(strictness)))
    };
    check(&Vec::from_iter(all_fixtures().flat_map(of_fixture)));
}

fn check(cases: &[(Fixture, Setup)]) {
    check_all(cases, 2, |(fixture, setup)| fixture.check(setup));
}

#[test]
fn tensor_parallelism_alone_matches() {
    check_each(|heads, _| Vec::from_iter((heads > 1).then(|| format!("tp={heads}"))));
}

#[test]
fn ulysses_alone_matches() {
    check_each(|heads, _| Vec::from_iter((heads > 1).then(|| format!("ulysses={heads}"))));
}

#[test]
fn a_ring_alone_matches() {
    check_each(|heads, _| vec![format!("ring={}", heads.max(2))]);
}

#[test]
fn each_schedule_alone_matches() {
    check_each(|_, stages| {
        let fitting = SCHEDULES.iter().filter(|schedule| stages >= 4 || !schedule.contains("virtual_stages"));
        fitting.map(|schedule| format!("pp=2 micro_batch=1 {schedule}")).collect()
    });
}

#[test]
fn sharding_alone_matches() {
    check_each(|_, _| {
        ["dp=2 zero=2 micro_batch=1", "dp=2 zero=3 micro_batch=1", "dp=4 replicas=2"].map(String::from).into()
    });
}

#[test]
fn expert_parallelism_alone_matches_the_moe_fixtures() {
    let setups = |fixture: Fixture| {
        expert_degrees(fixture).iter().map(move |ep| {
            // Three ranks cannot share a batch of four, but they can share each sequence.
            let words = format!("{}={ep} ep={ep}", if 4 % ep == 0 { "dp" } else { "ring" });
            let on_two_nodes = format!("ranks_per_node={} {}", ep - 1, Setup::STRICT);
            (fixture, Setup::new(&words).and(if fixture.packed { &on_two_nodes } else { "" }))
        })
    };
    check(&Vec::from_iter(moe_fixtures().flat_map(setups)));
}

/// The same series of choices every time.
pub struct Dice(u64);

impl Dice {
    /// `PRIMUS_RT_LAYOUT_SEED` draws another sample.
    pub fn new() -> Self {
        Self(std::env::var("PRIMUS_RT_LAYOUT_SEED").map_or(4, |seed| seed.parse().unwrap()))
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        choices[(self.0 >> 33) as usize % choices.len()]
    }

    /// A layout of 4 to 16 ranks that `fixture` can run in, with `ep`.
    pub fn setup(&mut self, fixture: Fixture, ep: usize) -> Setup {
        self.setup_of(4..=16, fixture, ep)
    }

    /// As [`Self::setup`], for some number of `ranks`.
    fn setup_of(&mut self, ranks: RangeInclusive<usize>, fixture: Fixture, ep: usize) -> Setup {
        let (heads, stages) = limits(fixture);
        loop {
            let degrees @ [dp, tp, pp, ulysses, ring] = [(); 5].map(|()| self.pick(&[1, 1, 2, 2, 3, 4]));
            let replicas = self.pick(&[1, 2, 3]);
            let zero = self.pick(&[1, 2, 3]);
            let micro_batch = self.pick(&[1, 1, 2, 3]);
            let schedule = self.pick(&SCHEDULES);
            let recompute = self.pick(&["none", "selective", "full"]);
            let chunks = if schedule.contains("virtual_stages") { 2 * pp } else { pp };
            let divides = heads % (tp * ulysses) == 0 && 4 % dp == 0 && dp * ulysses * ring % (replicas * ep) == 0;
            if divides && chunks <= stages && ranks.contains(&degrees.iter().product::<usize>()) {
                return Setup::new(&format!(
                    "dp={dp} tp={tp} pp={pp} ulysses={ulysses} ring={ring} replicas={replicas} zero={zero} {schedule} \
                     ep={ep} micro_batch={micro_batch} recompute={recompute} overlap={} ranks_per_node={}",
                    self.pick(&[true, true, false]),
                    self.pick(&[2, 3, 4, 5, 16])
                ));
            }
        }
    }
}

#[test]
fn a_random_sample_of_combinations_matches_also_in_strict_mode() {
    let mut dice = Dice::new();
    let mut cases = Vec::new();
    for fixture in all_fixtures() {
        cases.extend(["", Setup::STRICT].map(|strictness| (fixture, dice.setup(fixture, 1).and(strictness))));
    }
    check(&cases);
}

#[test]
fn a_random_sample_of_combinations_matches_the_moe_fixtures() {
    let mut dice = Dice::new();
    let mut cases = Vec::new();
    for fixture in moe_fixtures() {
        let degrees = expert_degrees(fixture);
        for (choices, strictness) in [(&[1, degrees[0]][..], ""), (degrees, Setup::STRICT)] {
            let ep = dice.pick(choices);
            cases.push((fixture, dice.setup(fixture, ep).and(strictness)));
        }
    }
    check(&cases);
}

#[test]
fn a_random_sample_of_combinations_matches_the_other_families() {
    let mut dice = Dice::new();
    let mut cases = Vec::new();
    for fixture in more_fixtures() {
        let ep = if MORE_MOE.contains(&fixture.model) { dice.pick(&[1, 3]) } else { 1 };
        cases.push((fixture, dice.setup(fixture, ep).and(if fixture.packed { Setup::STRICT } else { "" })));
    }
    check(&cases);
}

#[test]
fn every_kind_at_once_matches_in_strict_mode() {
    let setup = Setup::new(EVERY_KIND).and(Setup::STRICT);
    fixtures(&["qwen3-5"]).filter(|fixture| fixture.packed).for_each(|fixture| fixture.check(&setup));
}

#[test]
#[ignore = "needs MPI"]
fn every_kind_at_once_matches_on_64_mpi_ranks() {
    let fixture = Fixture { model: "qwen3-5", packed: true };
    let setup = Setup::new(EVERY_KIND).and("mpi");
    fixture.check(&setup);
    let larger = "global_batch=32 micro_batch=2 steps=2";
    let want = fixture.train(&Setup::new(larger));
    for schedule in SCHEDULES {
        fixture.train(&setup.and(larger).and(schedule)).assert_matches(&want, schedule);
    }
}
