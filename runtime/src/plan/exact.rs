//! Dry runs of a whole stage: training's own for its memory, and a whole step for its traffic.

use primus_rt_collectives::Mesh;
use primus_rt_kernels::Meta;

use super::estimate::{Candidate, Estimate};
use super::rig;
use super::space::Space;
use super::subject::{Subject, blank_batch};
use super::tally::Sent;
use crate::trainer::{Step, Trainer};
use crate::workload::Workload;
use crate::{Result, memory};

impl Estimate {
    /// About the microseconds that [`Self::make_exact`] takes.
    pub(super) fn effort_to_be_exact(&self, subject: &Subject, space: &Space) -> f64 {
        let parallel = space.parallel(self.candidate.choice);
        let count = subject.sequences(&parallel).div_ceil(self.candidate.micro_batch);
        let (chunks, steady) = (parallel.layout.pp * parallel.virtual_stages, count.min(4 * parallel.layout.pp));
        let passes = 2 * steady + if subject.ranks > 1 { count } else { 0 };
        let tokens = self.candidate.micro_batch * subject.config.data.seq_len / parallel.layout.ring;
        1000.0 + passes as f64 * (2.0 * self.launches + tokens as f64 / 50.0) + (10 * chunks * count) as f64
    }

    pub(super) fn make_exact(&mut self, subject: &Subject, space: &Space) -> Result<()> {
        let (candidate, meta) = (self.candidate, || Meta::of(subject.node.card));
        let (workload, micro_batch) = (workload(subject, space, candidate, self.stage, meta())?, candidate.micro_batch);
        let batch = &blank_batch(workload.sequences * workload.seq_len);
        self.memory.total = memory::dry_run(&workload, batch, micro_batch)?.peak_memory() as f64;
        if subject.ranks > 1 {
            let workload = self::workload(subject, space, candidate, self.stage, meta().routing_evenly())?;
            let mesh = workload.mesh.clone();
            let mut trainer = Trainer::new(workload, micro_batch)?;
            // Every step but the first follows an update, which starts to gather its weights.
            rig::update(&mut trainer.stage, trainer.optimizer.as_mut())?;
            let before = Sent::by(&mesh);
            trainer.step(&Step::dry(batch), |_| Ok(()))?;
            self.sent = Sent::by(&mesh) - before;
        }
        self.is_exact = true;
        Ok(())
    }
}

/// That of the first rank of a `stage`.
pub(super) fn workload<'a>(
    subject: &'a Subject,
    space: &Space,
    candidate: Candidate,
    stage: usize,
    meta: Meta,
) -> Result<Workload<'a>> {
    let parallel = space.parallel(candidate.choice);
    let (mesh, sequences) =
        (Mesh::meta(subject.ranks, subject.ranks / parallel.layout.pp * stage)?, subject.sequences(&parallel));
    subject.workload(meta, &mesh, parallel, candidate.recompute, sequences)
}
