//! The examples' parts in one model. They are compiled in, so that a GPU host needs no other binary.

#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/latent_mlp.rs"]
mod latent_mlp;
#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/two_level_ring.rs"]
mod two_level_ring;
#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/v_schedule.rs"]
mod v_schedule;

use std::time::Duration;

use primus_rt_collectives::{Failure, Mesh, run_threads_strict};
use primus_rt_commands::verify;
use primus_rt_kernels::Device;
use primus_rt_runtime::{Config, Event, Registry};

use crate::copies::{Copies, job_with_timeout, say};
use crate::support::Scratch;

const MODEL: &str = r#"model = { hidden_size = 32, layers = 2, pattern = ["attention"], attention.head_dim = 16 }"#;
const SETTINGS: [&str; 5] = [
    "model.mlp=latent",
    "data.packed=true",
    "data.seq_len=60",
    "train={ steps = 1, global_batch = 4, micro_batch = 1, precision = 'bf16' }",
    "model.init_std=0.1",
];
const LAYOUTS: [&str; 2] =
    ["parallel={ ring = 4, context_exchange = 'two-level' }", "parallel={ pp = 2, tp = 2, schedule = 'v' }"];

/// Verifies several layouts. It needs four ranks.
fn verify_layouts(mesh: &Mesh, device: &Device) -> Result<(), Failure> {
    let mut registry = Registry::default();
    registry.add_schedule("v", v_schedule::VShape);
    registry.add_sublayer("latent", latent_mlp::LatentMlp::new);
    registry.add_exchange("two-level", two_level_ring::TwoLevelRing::open);
    let scratch = Scratch::with_tiny_run();
    let path = &scratch.write("run.toml", format!("{MODEL}\ndata.train = \"text.jsonl\""));
    for layout in LAYOUTS {
        let settings = Vec::from_iter(SETTINGS.into_iter().chain([layout]).map(String::from));
        let found = verify(&Config::load_with(&registry, path, &settings)?, device, mesh, &mut |_: Event| {})?;
        let nearest = &found.gradients[0];
        assert!(found.ok, "{layout}: {found:?}");
        if mesh.world().rank() == 0 {
            say(format!("{}: nearest to failing is {nearest:?}", found.layout));
        }
    }
    Ok(())
}

#[test]
fn threads_give_one_ranks_gradients() {
    run_threads_strict(4, |mesh| verify_layouts(&mesh, &Device::cpu())).unwrap();
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn gpu_ranks_give_one_ranks_gradients() {
    const NAME: &str = "library::together::gpu_ranks_give_one_ranks_gradients";
    let job = job_with_timeout(NAME, Copies::ChildrenOnOneGpu(4), Duration::from_secs(120), |job, _| {
        let device = Device::gpu(0)?;
        verify_layouts(&job.join(&device)?, &device)
    });
    println!("{}", job.succeeds().says(&["rank 0 is done", "rank 3 is done"]).stderr);
}
