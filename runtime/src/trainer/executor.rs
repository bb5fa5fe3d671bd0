//! The interpreter that runs a rank's program, whatever the schedule.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use primus_rt_collectives::{Axis, Group, Pending};
use primus_rt_kernels::{Device, Tensor};
use primus_rt_model::{Goal, MicroBatch, Pass, Stage, WeightPass};

use crate::output::trace::PASSES;
use crate::schedule::{Action, Exchange, Instruction, Message, Work};
use crate::workload::Workload;
use crate::{Error, Result};

/// An exchange holds its tensors until it is waited for. In a steady pipeline, older ones than these have ended.
const MOST_IN_FLIGHT: usize = 3;

/// One run of a program.
pub(super) struct Executor<'a> {
    stage: &'a mut Stage,
    device: &'a Device,
    /// The blocks of each chunk of the model.
    chunks: &'a [Range<usize>],
    batches: &'a [MicroBatch<'a>],
    p2p: P2pBuffers<'a>,
    /// By chunk and micro-batch.
    passes: HashMap<(usize, usize), Pass>,
    weight_passes: HashMap<(usize, usize), WeightPass>,
}

impl<'a> Executor<'a> {
    pub fn new(
        stage: &'a mut Stage,
        workload: &'a Workload,
        chunks: &'a [Range<usize>],
        batches: &'a [MicroBatch<'a>],
    ) -> Self {
        let (device, group) = (&workload.device, workload.mesh.group(Axis::Pp));
        let p2p = P2pBuffers { group, at_hand: HashMap::new(), in_flight: VecDeque::new() };
        Self { stage, device, chunks, batches, p2p, passes: HashMap::new(), weight_passes: HashMap::new() }
    }

    pub fn run(mut self, program: &[Instruction], mut goal: Goal) -> Result<()> {
        for instruction in program {
            match instruction {
                &Instruction::Compute { action, last } => self.compute(action, last, &mut goal)?,
                Instruction::Exchange(exchange) => {
                    self.p2p.start(exchange, |message| Ok(self.stage.boundary(&self.batches[message.micro])?))?;
                }
            }
        }
        self.p2p.wait_until(|p2p| p2p.in_flight.is_empty())
    }

    fn compute(&mut self, action: Action, last: bool, goal: &mut Goal) -> Result<()> {
        let input = action.input(self.chunks.len()).map(|message| self.p2p.take(message)).transpose()?;
        let output = self.device.timed(PASSES, || title(action), || self.pass(action, input, last, goal))?;
        self.p2p.at_hand.extend(action.output(self.chunks.len()).zip(output));
        Ok(())
    }

    fn pass(&mut self, action: Action, input: Option<Tensor>, last: bool, goal: &mut Goal) -> Result<Option<Tensor>> {
        let Action { work, chunk, micro } = action;
        let (key, too_soon) = ((chunk, micro), || Error::failed(format!("internal error: {action:?} comes too soon")));
        Ok(match work {
            Work::Forward => {
                let (output, pass) =
                    self.stage.forward(self.chunks[chunk].clone(), &self.batches[micro], input, reborrow(goal))?;
                self.passes.insert(key, pass);
                output
            }
            Work::Backward => self.stage.backward(self.passes.remove(&key).ok_or_else(too_soon)?, input, last)?,
            Work::BackwardInputs => {
                let (output, rest) =
                    self.stage.backward_inputs(self.passes.remove(&key).ok_or_else(too_soon)?, input)?;
                self.weight_passes.insert(key, rest);
                output
            }
            Work::BackwardWeights => {
                self.stage.backward_weights(self.weight_passes.remove(&key).ok_or_else(too_soon)?, last)?;
                None
            }
        })
    }
}

/// Its name in a trace.
fn title(Action { work, chunk, micro }: Action) -> String {
    let pass = match work {
        Work::Forward => "forward",
        Work::Backward => "backward",
        Work::BackwardInputs => "input backward",
        Work::BackwardWeights => "weight backward",
    };
    format!("{pass} {micro} of chunk {chunk}")
}

fn reborrow<'a>(goal: &'a mut Goal) -> Goal<'a> {
    match *goal {
        Goal::Train { loss, step_targets } => Goal::Train { loss, step_targets },
        Goal::Evaluate { loss } => Goal::Evaluate { loss },
        Goal::Observe(ref mut found) => Goal::Observe(found),
    }
}

/// The tensors between chunks, from when they are made or expected until they are read or sent.
struct P2pBuffers<'a> {
    group: &'a Group,
    at_hand: HashMap<Message, Tensor>,
    /// Oldest first, each with the messages that it brings.
    in_flight: VecDeque<(Vec<Message>, Pending<Vec<Tensor>>)>,
}

impl P2pBuffers<'_> {
    fn start(&mut self, exchange: &Exchange, buffer: impl Fn(Message) -> Result<Tensor>) -> Result<()> {
        self.wait_until(|p2p| p2p.in_flight.len() < MOST_IN_FLIGHT)?;
        let sends = exchange.sends.iter().map(|&(peer, message)| Ok((peer, self.take(message)?)));
        let sends = sends.collect::<Result<_>>()?;
        let receives = exchange.receives.iter().map(|&(peer, message)| Ok((peer, buffer(message)?)));
        let pending = self.group.exchange(sends, receives.collect::<Result<_>>()?)?;
        self.in_flight.push_back((exchange.receives.iter().map(|&(_, message)| message).collect(), pending));
        Ok(())
    }

    fn take(&mut self, message: Message) -> Result<Tensor> {
        self.wait_until(|p2p| p2p.at_hand.contains_key(&message))?;
        self.at_hand.remove(&message).ok_or_else(|| Error::failed(format!("internal error: {message:?} never came")))
    }

    /// Waits for the oldest exchanges. That orders a GPU's streams, and does not block the host.
    fn wait_until(&mut self, is_enough: impl Fn(&Self) -> bool) -> Result<()> {
        while !is_enough(self)
            && let Some((messages, pending)) = self.in_flight.pop_front()
        {
            self.at_hand.extend(messages.into_iter().zip(pending.wait()?));
        }
        Ok(())
    }
}
