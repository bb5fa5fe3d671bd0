//! A rank that trains on a made-up corpus, and ways to compare what ranks hold.

use std::collections::BTreeMap;
use std::ops::Range;

use primus_rt_collectives::{Axis, Group};

use super::*;

pub type Pieces = Vec<(Region, Vec<f32>)>;
pub type Tensors = BTreeMap<String, Vec<f32>>;

/// With a small epsilon, gradients that are mere rounding noise would make whole steps.
pub const OPTIMIZER: OptimizerOptions = OptimizerOptions {
    algorithm: Algorithm::AdamW(AdamW { betas: [0.9, 0.95], eps: 1e-3 }),
    weight_decay: 0.1,
    max_grad_norm: 1.0,
};
pub const LR: f64 = 0.01;

/// One rank's stage, with the pipeline's sends and receives around its passes.
pub struct Rank {
    pub stage: Stage,
    /// Absent if the rank only evaluates.
    pub optimizer: Option<Optimizer>,
    pub loss: Tensor,
    /// The lengths of the documents in each sequence.
    pub documents: &'static [usize],
    /// Whether the weight gradients are postponed until the input's gradient is sent.
    pub postpones: bool,
    /// The statistics of the last step.
    pub end: StepEnd,
    units: Range<usize>,
    pipeline: Group,
}

impl Rank {
    /// Pipeline stages get equally many units.
    pub fn new(model: &Model, device: &Device, mesh: &Mesh, mut options: StageOptions) -> Result<Self> {
        let pipeline = mesh.group(Axis::Pp).clone();
        options.holders = (0..model.units()).map(|unit| unit * pipeline.size() / model.units()).collect();
        let [start, end] = [0, 1].map(|past| options.holders.partition_point(|&rank| rank < pipeline.rank() + past));
        let mut stage = Stage::new(model, device, mesh, &options)?;
        stage.shards.initialize(1)?;
        let loss = Tensor::zeros(device, DType::F32, 1, 1)?;
        let optimizer = (options.purpose == Purpose::Train).then(|| Optimizer::new(&stage.shards, &OPTIMIZER));
        Ok(Self {
            stage,
            optimizer: optimizer.transpose()?,
            loss,
            documents: &[7, 3],
            postpones: false,
            end: StepEnd::default(),
            units: start..end,
            pipeline,
        })
    }

    pub fn on_cpu(model: &Model, mesh: &Mesh, precision: DType) -> Result<Self> {
        Self::new(model, &Device::cpu(), mesh, StageOptions::new(precision, Purpose::Train))
    }

    /// Runs these sequences of the corpus, forward and backward.
    pub fn pass(&mut self, sequences: Range<usize>, last: bool) -> Result<()> {
        with_batch(self.documents, sequences, |batch| self.run(batch, last))
    }

    pub fn run(&mut self, batch: &MicroBatch, last: bool) -> Result<()> {
        let input = self.receive(batch, -1)?;
        let goal = Goal::Train { loss: &self.loss, step_targets: 1 };
        let (output, pass) = self.stage.forward(self.units.clone(), batch, input, goal)?;
        self.send(output, 1)?;
        let d_output = self.receive(batch, 1)?;
        if self.postpones {
            let (d_input, weight_pass) = self.stage.backward_inputs(pass, d_output, last)?;
            return self.send(d_input, -1).and_then(|()| self.stage.backward_weights(weight_pass, last));
        }
        let d_input = self.stage.backward(pass, d_output, last)?;
        self.send(d_input, -1)
    }

    pub fn evaluate(&mut self, sequences: Range<usize>) -> Result<f32> {
        self.loss.zero()?;
        let goal = Goal::Evaluate { loss: &self.loss };
        let _ =
            with_batch(self.documents, sequences, |batch| self.stage.forward(self.units.clone(), batch, None, goal))?;
        Ok(self.loss.to_f32()?[0])
    }

    /// Returns the gradients' squared norm.
    pub fn update(&mut self, step: u64) -> Result<Tensor> {
        let grad_norm = self.stage.reduce_gradients()?;
        self.apply(step, &grad_norm).map(|()| grad_norm.squared().clone())
    }

    pub fn apply(&mut self, step: u64, grad_norm: &GradNorm) -> Result<()> {
        self.optimizer.as_mut().unwrap().update(&mut self.stage.shards, grad_norm, Update { lr: LR, number: step })?;
        self.stage.end_step(grad_norm.squared().to_f32()?[0].is_finite()).map(|end| self.end = end)
    }

    pub fn train(&mut self, steps: Range<u64>) -> Result<()> {
        steps.into_iter().try_for_each(|step| self.pass(0..2, true).and_then(|()| self.update(step).map(drop)))
    }

    pub fn gradients(&mut self) -> Result<Pieces> {
        self.stage.reduce_gradients()?;
        self.state(State::Gradient)
    }

    pub fn state(&self, state: State) -> Result<Pieces> {
        let mut pieces = Vec::new();
        for unit in 0..self.stage.shards.units() {
            if let State::Optimizer(_) = state {
                for (_, stored) in self.optimizer.as_ref().unwrap().stored(unit).iter().filter(|(its, _)| *its == state)
                {
                    pieces.extend(stored.read()?);
                }
            } else {
                pieces.extend(self.stage.shards.read(unit, state)?);
            }
        }
        Ok(pieces)
    }

    pub fn load(&mut self, state: State, tensors: &Tensors) -> Result<()> {
        let values = |region: &Region| Ok(indices(region).map(|index| tensors[&region.name][index]).collect());
        match state {
            State::Optimizer(_) => self.optimizer.as_mut().unwrap().load(state, values),
            _ => self.stage.shards.load(state, values),
        }
    }

    fn neighbour(&self, step: isize) -> Option<usize> {
        self.pipeline.rank().checked_add_signed(step).filter(|&rank| rank < self.pipeline.size())
    }

    fn send(&self, tensor: Option<Tensor>, step: isize) -> Result<()> {
        Ok(self
            .pipeline
            .exchange(self.neighbour(step).zip(tensor).into_iter().collect(), Vec::new())?
            .wait()
            .map(drop)?)
    }

    fn receive(&self, batch: &MicroBatch, step: isize) -> Result<Option<Tensor>> {
        let Some(peer) = self.neighbour(step) else { return Ok(None) };
        Ok(self.pipeline.exchange(Vec::new(), vec![(peer, self.stage.boundary(batch)?)])?.wait()?.pop())
    }
}

/// Calls `run` with these `sequences` of the corpus. The last token of a document predicts nothing, unless it ends
/// the sequence.
pub fn with_batch<T>(documents: &[usize], sequences: Range<usize>, run: impl FnOnce(&MicroBatch) -> T) -> T {
    let one: Vec<_> = documents.iter().flat_map(|&length| 0..length as i32).collect();
    let seq_len = one.len();
    let positions = one.repeat(sequences.len());
    let places = sequences.start * seq_len..sequences.end * seq_len;
    let token = |i: usize| (i * i % 19) as i32;
    let tokens: Vec<_> = places.clone().map(token).collect();
    let targets: Vec<_> =
        places.map(|i| if one.get(i % seq_len + 1) == Some(&0) { -1 } else { token(i + 1) }).collect();
    run(&MicroBatch { seq_len, tokens: &tokens, targets: &targets, positions: &positions })
}

pub fn indices(region: &Region) -> impl Iterator<Item = usize> {
    let width = region.shape[region.shape.len() - 1];
    region.rows.clone().flat_map(move |row| region.columns.clone().map(move |column| row * width + column))
}

/// Joins the ranks' pieces into whole tensors. Every element must be in exactly one piece.
pub fn assemble(pieces: Pieces) -> Tensors {
    let mut tensors = Tensors::new();
    for (region, values) in pieces {
        let tensor = tensors.entry(region.name.clone()).or_insert(vec![f32::NAN; region.shape.iter().product()]);
        for (index, value) in indices(&region).zip(values) {
            assert!(std::mem::replace(&mut tensor[index], value).is_nan(), "{region:?} overlaps another");
        }
    }
    assert!(tensors.values().flatten().all(|value| value.is_finite()));
    tensors
}

pub fn norm(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().map(|x| x * x).sum::<f32>().sqrt()
}

#[track_caller]
pub fn assert_close(got: &Tensors, want: &Tensors, bound: f32) {
    assert!(got.keys().eq(want.keys()));
    for (name, want) in want {
        let error = norm(got[name].iter().zip(want).map(|(a, b)| a - b)) / norm(want.iter().copied());
        assert!(error <= bound || got[name] == *want, "{name} is off by {error}");
    }
}
