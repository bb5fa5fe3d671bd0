//! Dry runs of a whole stage: training's own for its memory, and a whole step for its traffic.

use primus_rt_collectives::Mesh;
use primus_rt_kernels::Meta;
use primus_rt_runtime::Result;
use primus_rt_runtime::setup::Workload;
use primus_rt_runtime::train::{Step, Trainer, memory};

use super::estimate::{Candidate, Estimate};
use super::input::{PlanInput, blank_batch};
use super::space::SearchSpace;
use super::unit_dry_run;
use super::usage::BytesSent;

impl Estimate {
    /// The planning time that [`Self::make_exact`] takes, in about microseconds.
    pub(super) fn effort_to_be_exact(&self, input: &PlanInput, space: &SearchSpace) -> f64 {
        let parallel = space.parallel(self.candidate.choice);
        let count = input.sequences(&parallel).div_ceil(self.candidate.micro_batch);
        let chunks = parallel.layout.pp * parallel.virtual_stages;
        let steady = count.min(4 * parallel.layout.pp);
        let passes = 2 * steady + if input.ranks > 1 { count } else { 0 };
        let tokens = self.candidate.micro_batch * input.config.data.seq_len / parallel.layout.ring;
        1000.0 + passes as f64 * (2.0 * self.launches + tokens as f64 / 50.0) + (10 * chunks * count) as f64
    }

    /// Replaces the estimated memory and traffic, which are sums over the units, with those of dry runs of the whole
    /// stage.
    pub(super) fn make_exact(&mut self, input: &PlanInput, space: &SearchSpace) -> Result<()> {
        let candidate = self.candidate;
        let meta = || Meta::of(input.node.card);
        let workload = workload(input, space, candidate, self.stage, meta())?;
        let micro_batch = candidate.micro_batch;
        let batch = &blank_batch(workload.sequences * workload.seq_len);
        self.memory.total = memory::dry_run(&workload, batch, micro_batch)?.peak_memory() as f64;
        if input.ranks > 1 {
            let workload = self::workload(input, space, candidate, self.stage, meta().routing_evenly())?;
            let mesh = workload.mesh.clone();
            let mut trainer = Trainer::new(workload, micro_batch)?;
            // Every step but the first follows an update, which starts to gather its weights.
            unit_dry_run::update(&mut trainer.stage, trainer.optimizer.as_mut())?;
            let before = BytesSent::by(&mesh);
            let in_world = || mesh.world().traffic().network_bytes as f64;
            let in_world_before = in_world();
            trainer.step(&Step::dry(batch), |_| Ok(()))?;
            self.sent = BytesSent::by(&mesh) - before;
            // In a pipeline, another stage than this one may be the busiest.
            let others = if mesh.layout().pp > 1 { self.network_bytes } else { 0.0 };
            self.network_bytes = (self.sent.network + in_world() - in_world_before).max(others);
        }
        self.is_exact = true;
        Ok(())
    }
}

/// The workload of the first rank of a pipeline `stage`.
pub(super) fn workload<'a>(
    input: &'a PlanInput,
    space: &SearchSpace,
    candidate: Candidate,
    stage: usize,
    meta: Meta,
) -> Result<Workload<'a>> {
    let parallel = space.parallel(candidate.choice);
    let mesh = Mesh::meta_timed(input.ranks, input.ranks / parallel.layout.pp * stage, input.links, &[])?;
    let sequences = input.sequences(&parallel);
    input.workload(meta, &mesh, parallel, candidate.recompute, sequences)
}
