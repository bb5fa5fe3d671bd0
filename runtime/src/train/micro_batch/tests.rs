use std::path::Path;

use primus_rt_collectives::{Mesh, run_threads};

use super::*;
use crate::train::memory::dry_run;
use crate::train::{Step, Trainer};
use crate::{Config, Event};

#[test]
fn the_cut_is_the_fewest_even_micro_batches_that_fit() {
    for (share, most, room) in (1..40).flat_map(|share| (0..12).flat_map(move |m| (0..12).map(move |r| (share, m, r))))
    {
        let got = largest_even_cut(share, most, |micro_batch| Ok(micro_batch <= room)).unwrap();
        assert_eq!(got, share.div_ceil(share.div_ceil(most.min(room).max(1))), "{share} {most} {room}");
    }
}

/// Calls `work` with one rank's workload for a recipe, on the meta device.
fn with_recipe<T>(
    recipe: &str,
    overrides: &[&str],
    mesh: &Mesh,
    work: impl FnOnce(&Workload, &Batch) -> Result<T>,
) -> Result<T> {
    let overrides: Vec<_> = overrides.iter().map(|text| text.to_string()).collect();
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../configs/{recipe}.toml"));
    let config = Config::load(&path, &overrides)?;
    let device = Device::meta();
    let session = Session::open(&config, &device, mesh, Purpose::Train, None, &mut |_: Event| {})?;
    let data = &session.inputs.data;
    work(&session.workload(), &data.train_batches(&data.start(), session.rows())?.next().unwrap()?.0)
}

/// The micro-batch, and the memory of this rank.
fn choice(recipe: &str, overrides: &[&str], mesh: &Mesh, card_gib: u64) -> Result<(usize, u64)> {
    let (choice, meta) = with_recipe(recipe, overrides, mesh, |workload, batch| {
        MicroBatchChoice::for_gpu(workload, batch, card_gib << 30)
    })?;
    Ok((choice.micro_batch, meta.peak_memory()))
}

fn first_of(ranks: usize) -> Mesh {
    Mesh::meta(ranks, 0).unwrap()
}

#[test]
fn the_default_micro_batch_follows_the_card_and_keeps_a_pipeline_full() {
    assert_eq!(choice("gdn-300m", &[], &first_of(8), 500).unwrap().0, 32);
    let (micro_batch, needed) = choice("gdn-300m", &[], &first_of(8), 16).unwrap();
    assert!((2..32).contains(&micro_batch) && needed < 15 << 30, "{micro_batch} takes {needed}");
    assert_eq!(choice("gdn-300m", &["parallel.pp=2", "train.global_batch=256"], &first_of(8), 500).unwrap().0, 8);
}

#[test]
fn the_stage_that_needs_most_sets_every_ranks_micro_batch() {
    let settings = ["parallel.pp=2", "train.global_batch=256"];
    let alone = [0, 1].map(|rank| choice("gdn-300m", &settings, &Mesh::meta(2, rank).unwrap(), 24).unwrap().0);
    assert_ne!(alone[0], alone[1]);
    let together = run_threads(2, |mesh| Ok(choice("gdn-300m", &settings, &mesh, 24)?.0)).unwrap();
    assert_eq!(together, [alone[0].min(alone[1]); 2]);
}

#[test]
fn a_dry_run_of_some_micro_batches_takes_the_memory_of_all() {
    for (schedule, chunks) in [("1f1b", 1), ("zero-bubble", 1), ("interleaved", 2)] {
        let keys = [format!("parallel.schedule={schedule}"), format!("parallel.virtual_stages={chunks}")];
        let settings = [&keys[0], &keys[1], "parallel.pp=3", "train.global_batch=33"];
        for mesh in (0..3).map(|rank| Mesh::meta(3, rank).unwrap()) {
            let peaks = with_recipe("gdn-300m", &settings, &mesh, |workload, batch| {
                let mut trainer = Trainer::new(workload.clone(), 2)?;
                (0..2).try_for_each(|_| trainer.step(&Step::dry(batch), |_| Ok(())).map(drop))?;
                Ok([&dry_run(workload, batch, 2)?, &workload.device].map(|device| device.peak_memory() as f64))
            });
            let [some, all] = peaks.unwrap();
            assert!((some / all - 1.0).abs() < 0.01, "{schedule}, rank {}: {some} of {all}", mesh.world().rank());
        }
    }
}

#[test]
fn recipes_fit_the_gpus_that_they_are_meant_for() {
    let small =
        ["gdn-hybrid-300m", "mamba-hybrid-300m", "mamba-370m", "kda-hybrid-1b", "zebra-llama-1b", "zebra-llama-3b"];
    let large = [("gpt-7b", 4), ("gpt-13b", 8), ("gpt-175b", 128), ("llama3-8b", 64), ("llama3-70b", 64)];
    let on_80_gb = small.map(|recipe| (recipe, 8)).into_iter().chain(large).chain([("llama2-7b", 8)]);
    let on_80_gb = on_80_gb.map(|(recipe, ranks)| (recipe, ranks, 79));
    for (recipe, ranks, card_gib) in on_80_gb.chain([("zebra-llama-8b", 8, 139)]) {
        // The first and the last stage of a pipeline.
        for rank in [0, ranks - 1] {
            let (micro_batch, needed) = choice(recipe, &[], &Mesh::meta(ranks, rank).unwrap(), card_gib).unwrap();
            println!("{recipe}, rank {rank} of {ranks}: {} at micro-batch {micro_batch}", gibibytes(needed));
            assert!(needed < (card_gib - 5) << 30, "{recipe} needs {needed}");
        }
    }
}

#[test]
fn fp8_needs_at_most_a_twentieth_more_memory_than_bf16() {
    let cases = [
        ("gdn-300m", 1, "train.global_batch=16 train.micro_batch=16"),
        ("gdn-300m", 1, "train.global_batch=4 train.micro_batch=4 train.bf16_head=false"),
        ("gdn-300m", 1, "train.global_batch=1 train.micro_batch=1"),
        ("gdn-300m", 1, "train.global_batch=32 train.micro_batch=32 model.vocab_size=256"),
        ("gdn-hybrid-300m", 2, "train.global_batch=16 train.micro_batch=8"),
        ("gdn-1b", 4, "train.global_batch=32 train.micro_batch=4 parallel.pp=4 parallel.schedule=zero-bubble"),
        ("gdn-1b", 2, "train.global_batch=8 train.micro_batch=8 parallel.tp=2"),
        ("gdn-1b", 2, "train.global_batch=2 train.micro_batch=1"),
        ("gdn-1b", 8, "train.global_batch=64 train.micro_batch=8 parallel.zero=3"),
        ("gdn-1b", 8, "train.global_batch=8 train.micro_batch=1 parallel.zero=3"),
        ("mamba-370m", 4, "train.global_batch=32 train.micro_batch=4 parallel.pp=4 parallel.schedule=zero-bubble"),
        ("llama2-7b", 8, "train.global_batch=2 train.micro_batch=1 parallel={tp=8}"),
        ("llama3-8b", 64, "train.global_batch=64 train.micro_batch=1 parallel.replicas=1 parallel.zero=3"),
    ];
    let mut worst = 0.0;
    let recomputing = |(recipe, ranks, words)| {
        ["none", "selective", "full"].map(|what| (recipe, ranks, format!("{words} train.recompute={what}")))
    };
    for (recipe, ranks, words) in cases.into_iter().flat_map(recomputing) {
        let [bf16, fp8, mxfp8] = ["bf16", "fp8", "mxfp8"].map(|precision| {
            let settings = format!("{words} train.precision={precision}");
            choice(recipe, &Vec::from_iter(settings.split(' ')), &first_of(ranks), 500).unwrap().1 as f64
        });
        println!("{recipe}, {words}: {:.3} in fp8 and {:.3} in mxfp8", fp8 / bf16, mxfp8 / bf16);
        worst = f64::max(worst, fp8.max(mxfp8) / bf16);
    }
    assert!(worst <= 1.05, "{worst}");
}

#[test]
fn what_cannot_fit_is_refused_with_its_size_and_the_keys() {
    let error = choice("gdn-300m", &["train.micro_batch=64", "parallel.replicas=2"], &first_of(8), 16).unwrap_err();
    assert!(error.is_refusal());
    let keys = ["train.micro_batch = 64", "lower train.micro_batch", "train.recompute", "parallel.zero"];
    for words in ["card of 16.0 GiB", "GiB per GPU", "lower parallel.replicas"].iter().chain(&keys) {
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn nccls_share_counts_against_a_micro_batch_that_is_given() {
    let settings = ["train.micro_batch=8", "parallel.ring=8"];
    let needed = choice("gdn-300m", &settings, &first_of(8), 500).unwrap().1;
    let error = choice("gdn-300m", &settings, &first_of(8), (needed >> 30) + 1).unwrap_err();
    assert!(error.is_refusal() && error.to_string().contains("and NCCL about"), "{error}");
}

#[test]
fn the_first_rank_that_lacks_free_memory_is_named() {
    assert_eq!(shortage(&[[5, 5], [1, 9]]), None);
    let warning = shortage(&[[5, 5], [3 << 30, 2 << 30]]).unwrap();
    assert!(warning.starts_with("rank 1 may need 3.0 GiB") && warning.contains("leave it 2.0 GiB"), "{warning}");
}

/// Calls `work` with a rank's workload on the CPU, for a model of these sizes and one sequence.
fn on_cpu<T>(
    model: &str,
    settings: &[&str],
    mesh: &Mesh,
    work: impl FnOnce(&Session, &Batch) -> Result<T>,
) -> Result<T> {
    let text = format!(
        "model = {{ {model} }}\ndata = {{ train = 'mock', seq_len = 4096 }}\ntrain = {{ steps = 1, global_batch = 1 }}"
    );
    let settings: Vec<_> = settings.iter().map(|text| text.to_string()).collect();
    let config = Config::parse(&text, Path::new("run.toml"), &settings)?;
    let device = Device::cpu();
    let session = Session::open(&config, &device, mesh, Purpose::Train, None, &mut |_: Event| {})?;
    let data = &session.inputs.data;
    work(&session, &data.train_batches(&data.start(), session.rows())?.next().unwrap()?.0)
}

/// The estimate is meant to be the larger, since the CPU's ops also take scratch memory that is not in tensors.
#[test]
fn the_cpus_estimate_is_near_what_its_tensors_take() {
    // A GPU's workspaces, which do not grow with the run.
    const WORKSPACE_MIB: f64 = 100.0;
    let models = [
        "hidden_size = 24, layers = 2, pattern = ['gdn', 'kda'], gdn.key_dim = 3, kda.key_dim = 8",
        "hidden_size = 32, layers = 4, pattern = ['mamba2'], mlp = 'none'",
        "hidden_size = 16, layers = 2, pattern = ['attention', 'mla'], moe.experts = 4",
        "hidden_size = 16, layers = 1, vocab_size = 4000",
    ];
    for model in models {
        for setting in ["train.precision=f32", "train.precision=bf16", "train.recompute=full"] {
            let bytes = on_cpu(model, &[setting], &Mesh::single(), |session, batch| {
                let mut trainer = Trainer::load(session, MicroBatchChoice::new(session, batch)?.micro_batch)?;
                trainer.forward_and_backward(batch, 1)?;
                trainer.stage.reduce_gradients()?;
                Ok([cpu_memory(&session.workload(), batch, 1)?, session.device.peak_memory()])
            });
            let [estimate, taken] = bytes.unwrap().map(|bytes| bytes as f64 / f64::from(1 << 20));
            println!("{model}, {setting}: {estimate:.0} MiB for {taken:.0}");
            assert!((0.8 * taken..2.0 * taken + WORKSPACE_MIB).contains(&estimate), "{model}, {setting}");
        }
    }
}

#[test]
fn a_sequence_too_long_for_the_host_is_refused_for_all_its_ranks_together() {
    let model =
        "hidden_size = 24, layers = 2, pattern = ['gdn', 'kda'], mlp_size = 40, gdn.key_dim = 12, kda.key_dim = 8";
    let choose = |settings: &[&str], mesh: &Mesh, gib: u64| {
        on_cpu(model, settings, mesh, |session, batch| {
            MicroBatchChoice::for_cpu(&session.workload(), batch, Some(gib << 30))
        })
    };
    // Its tensors take 6.3 KiB for each token, and so 1.6 GiB.
    let one_rank = ["data.seq_len=262144"];
    let error = choose(&one_rank, &Mesh::single(), 1).err().unwrap();
    assert!(error.is_refusal() && error.to_string().contains("lower data.seq_len"), "{error}");
    assert!(choose(&one_rank, &Mesh::single(), 3).is_ok());
    let four_ranks = ["data.seq_len=262144", "parallel.ring=4"];
    assert_eq!(run_threads(4, |mesh| Ok(choose(&four_ranks, &mesh, 1).is_ok())).unwrap(), [false; 4]);
}
