mod traffic;

use std::collections::BTreeSet;
use std::path::Path;

use primus_rt_collectives::Mesh;
use primus_rt_kernels::{Device, Meta};
use primus_rt_model::Purpose;
use primus_rt_runtime::setup::Session;
use primus_rt_runtime::train::{MicroBatchChoice, Step, Trainer};

use super::estimate::{Candidate, Estimate, Estimator};
use super::*;

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

/// The first word names a file in `configs/`, and the rest are its `--set`.
fn recipe(text: &str) -> Config {
    let words = words(text);
    Config::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../configs/{}.toml", words[0])), &words[1..])
        .unwrap()
}

fn rows(config: &Config, ranks: usize, gpu: &str, fixed: &str) -> Vec<PlanRow> {
    let options = PlanOptions { ranks, node: Node::new(gpu).unwrap(), fixed: words(fixed), all: false };
    plan(config, &options, &mut |_: Event| {}).unwrap().rows
}

/// Calls `work` with the sum of the parts for the config as it stands, which must set a micro-batch.
fn with_sum<T>(config: &Config, ranks: usize, work: impl FnOnce(&PlanInput, &SearchSpace, Estimate) -> T) -> T {
    let node = Node::new("h100").unwrap();
    let input = &PlanInput::open(config, ranks, &node, &mut |_: Event| {}).unwrap();
    let space = &SearchSpace::new(input, &[]);
    let sequences = input.sequences(&config.parallel);
    let micro_batch = config.train.micro_batch.unwrap().min(sequences);
    let recompute = config.train.recompute;
    let sum = Estimator::new(input, space).estimate(Candidate { choice: space.own, micro_batch, recompute }, sequences);
    work(input, space, sum.unwrap())
}

/// If a kernel is made faster, measure these again with `tools/check_plan.py`, and refit the meta device's clock.
#[test]
fn step_times_are_within_a_fifth_of_those_that_the_clock_was_fitted_on() {
    let measured_ms = [
        (212.5, "gdn-300m train.global_batch=32 train.micro_batch=32"),
        (230.7, "gdn-300m train.global_batch=32 train.micro_batch=32 train.recompute=selective"),
        (
            15.7,
            "gdn-hybrid-300m model.hidden_size=128 model.mlp_size=256 model.vocab_size=512 data.seq_len=128 \
             train.global_batch=8 train.micro_batch=1",
        ),
        (72.3, "gdn-300m train.global_batch=8 train.micro_batch=1"),
        (38.5, "gdn-300m train.global_batch=8 train.micro_batch=1 data.seq_len=512"),
        (38.1, "mamba-370m model.layers=16 train.global_batch=8 train.micro_batch=8"),
        (60.1, "zebra-llama-1b model.layers=4 model.vocab_size=32000 train.global_batch=2 train.micro_batch=2"),
        (
            81.8,
            "gpt-7b model.layers=2 model.hidden_size=2048 model.attention.heads=16 parallel={} \
             train.recompute=selective train.global_batch=4 train.micro_batch=2",
        ),
        (82.8, "gdn-300m train.global_batch=16 train.micro_batch=16 train.precision=fp8"),
        (124.3, "gdn-300m train.global_batch=16 train.micro_batch=16 train.precision=mxfp8"),
        (
            22.6,
            "kda-300m model.layers=6 model.vocab_size=8192 model.mlp_size=1024 train.global_batch=2 \
             train.micro_batch=1 data.seq_len=16384",
        ),
    ];
    let ratios = measured_ms.map(|(ms, case)| with_sum(&recipe(case), 1, |_, _, sum| sum.step_s * 1e3 / ms));
    println!("{ratios:.3?}");
    assert!(ratios.iter().all(|ratio| (0.8..1.2).contains(ratio)), "{ratios:.2?}");
}

#[test]
fn the_parts_add_up_to_the_time_of_a_whole_step_on_one_rank() {
    for case in [
        "gdn-hybrid-300m train.global_batch=12 train.micro_batch=4 train.recompute=full",
        "mamba-370m train.global_batch=16 train.micro_batch=8",
        "qwen3-next-80b model.layers=8 parallel={} train.recompute=full train.global_batch=2 train.micro_batch=1",
    ] {
        let ratio = with_sum(&recipe(case), 1, |input, space, sum| {
            let meta = Meta::of(input.node.card);
            let workload = exact::workload(input, space, sum.candidate, 0, meta.clone()).unwrap();
            let batch = &input::blank_batch(workload.sequences * workload.seq_len);
            let mut trainer = Trainer::new(workload, sum.candidate.micro_batch).unwrap();
            let start = meta.now();
            let step = Step::dry(batch);
            trainer.step(&step, |_| Ok(())).unwrap();
            sum.step_s / (meta.now() - start)
        });
        assert!((ratio - 1.0).abs() < 0.04, "{case}: {ratio}");
    }
}

#[test]
fn the_parts_add_up_to_about_the_memory_of_the_fullest_stage() {
    let cases = [
        (1, "gdn-300m train.micro_batch=32"),
        (1, "kda-1b train.micro_batch=4 train.recompute=full train.precision=fp8"),
        (8, "zebra-llama-3b train.micro_batch=2 parallel.zero=2 parallel.replicas=2 train.recompute=selective"),
        (8, "gdn-1b train.micro_batch=4 parallel.pp=4 parallel.schedule=zero-bubble"),
        (8, "gdn-1b train.micro_batch=4 parallel.pp=2 parallel.schedule=interleaved parallel.virtual_stages=3"),
        (8, "llama2-7b train.micro_batch=2 parallel={tp=8} train.recompute=none"),
        (4, "gpt-7b train.micro_batch=1 parallel={ulysses=2,ring=2,zero=3} train.recompute=selective"),
        (8, "gpt-13b train.micro_batch=1 parallel={pp=2,zero=3} train.recompute=selective"),
        (64, "llama3-70b train.micro_batch=2 parallel={tp=4,replicas=2,zero=3} train.recompute=full"),
        (32, "kimi-linear-48b train.micro_batch=1 parallel={ring=2,ep=16,zero=2} train.recompute=full"),
        (16, "kimi-linear-48b train.micro_batch=1 parallel={tp=4,ring=2,ep=2,zero=3} train.recompute=full"),
        (256, "deepseek-v3 train.micro_batch=1 model.layers=12 parallel={pp=4,ep=64} train.recompute=full"),
    ];
    let ratios = cases.map(|(ranks, case)| {
        with_sum(&recipe(case), ranks, |input, space, sum| {
            let peak = |stage| {
                let workload = exact::workload(input, space, sum.candidate, stage, Meta::of(input.node.card)).unwrap();
                let batch = input::blank_batch(workload.sequences * workload.seq_len);
                memory::dry_run(&workload, &batch, sum.candidate.micro_batch).unwrap().peak_memory() as f64
            };
            let peaks: Vec<_> = (0..space.own.layout.pp).map(peak).collect();
            let fullest = peaks.iter().copied().fold(0.0, f64::max);
            assert!(peaks[sum.stage] > 0.97 * fullest, "{case}: stage {} of {peaks:?}", sum.stage);
            sum.memory.total / fullest
        })
    });
    println!("{ratios:.3?}");
    assert!(ratios.iter().all(|ratio| (0.9..1.1).contains(ratio)), "{ratios:.2?}");
}

#[test]
fn the_configured_row_has_the_micro_batch_and_the_memory_of_training() {
    for (ranks, case) in [(1, "gdn-1b"), (8, "zebra-llama-3b"), (2, "gdn-1b train.global_batch=46 data.split=[9,1]")] {
        let config = recipe(case);
        let device = Device::meta();
        let mesh = Mesh::meta(ranks, 0).unwrap();
        let session = Session::open(&config, &device, &mesh, Purpose::Train, None, &mut |_: Event| {}).unwrap();
        let data = &session.inputs.data;
        let batch = data.train_batches(&data.start(), session.rows()).unwrap().next().unwrap().unwrap().0;
        let card = Node::new("h100").unwrap().card.memory;
        let (chosen, stand_in) = MicroBatchChoice::for_gpu(&session.workload(), &batch, card).unwrap();

        let rows = rows(&config, ranks, "h100", "parallel=");
        let row = rows.iter().find(|row| row.configured).unwrap();
        assert_eq!((row.micro_batch, row.memory_bytes), (chosen.micro_batch, stand_in.peak_memory()), "{case}");
    }
}

#[test]
fn every_layout_that_training_takes_is_listed_and_no_other() {
    let text = "model = { hidden_size = 32, layers = 2, pattern = ['attention'], mlp = 'moe', attention.heads = 6, \
                moe = { experts = 4, top_k = 2, size = 16 } }
                data = { train = 'mock', seq_len = 24 }
                train = { steps = 1, global_batch = 6, micro_batch = 1 }";
    let parse = |settings: &[String]| Config::parse(text, Path::new("run.toml"), settings).unwrap();
    let mut legal = BTreeSet::new();
    for code in 0..6_usize.pow(6) {
        let degrees: [_; 6] = std::array::from_fn(|key| [1, 2, 3, 4, 6, 12][code / 6_usize.pow(key as u32) % 6]);
        let keys = ["tp", "pp", "ulysses", "ring", "ep", "replicas"].into_iter().zip(degrees);
        let settings = || Vec::from_iter(keys.map(|(key, degree)| format!("parallel.{key}={degree}")));
        let may_divide = degrees[..4].iter().product::<usize>() <= 12 && degrees[4] * degrees[5] <= 12;
        if may_divide && with_demands(&parse(&settings()), 12) {
            legal.insert(degrees);
        }
    }
    let rows = rows(&parse(&[]), 12, "h100", "train.micro_batch=1 train.recompute=none");
    let listed = rows.iter().map(|row| &row.parallel).map(|k| [k.tp, k.pp, k.ulysses, k.ring, k.ep, k.replicas]);
    assert!(legal.len() > 100 && listed.collect::<BTreeSet<_>>() == legal);
    let kinds = rows.iter().map(|row| (row.parallel.schedule.as_str(), row.parallel.zero)).collect::<BTreeSet<_>>();
    assert_eq!(kinds.len(), 9, "{kinds:?}");
}

fn with_demands(config: &Config, ranks: usize) -> bool {
    let primus_rt_runtime::config::ModelConfig::Sizes(sizes) = &config.model else { unreachable!() };
    let model = primus_rt_model::Model::new(&sizes.clone().spec(257).unwrap()).unwrap();
    let constraints = primus_rt_runtime::setup::LayoutConstraints {
        ranks,
        global_batch: config.data.global_batch,
        model: Some(&model),
    };
    constraints.faults(&config.parallel).is_empty()
}

#[test]
fn slower_links_and_no_overlap_cost_time_and_a_pipeline_idles_as_its_schedule_does() {
    let step = |ranks, case: &str| with_sum(&recipe(case), ranks, |_, _, sum| (sum.step_s, sum.bubble));
    let llama = "llama3-70b train.micro_batch=1 train.recompute=full";
    let tp = |degree| step(16, &format!("{llama} parallel={{tp={degree},zero=3}}")).0;
    assert!(tp(16) > 1.05 * tp(8), "tensor parallelism across nodes");
    let zero = |overlap| step(64, &format!("{llama} parallel={{tp=4,replicas=2,zero=3,overlap={overlap}}}")).0;
    assert!(zero(false) > 1.05 * zero(true));

    let pipeline = "gpt-175b model.vocab_size=512 parallel={tp=8,pp=4} train.global_batch=9 train.micro_batch=1 \
                    train.recompute=selective";
    let bubble = |schedule: &str| step(32, &format!("{pipeline} {schedule}")).1;
    let plain = bubble("");
    assert!((plain - 3.0 / 12.0).abs() < 0.01, "{plain}");
    let interleaved = bubble("parallel.schedule=interleaved parallel.virtual_stages=2");
    assert!((interleaved - 1.5 / 10.5).abs() < 0.01, "{interleaved}");
    assert!(bubble("parallel.schedule=zero-bubble") < 0.7 * plain);
}
