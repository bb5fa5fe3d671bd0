//! A check of each collective against known results.

use std::iter;

use primus_rt_kernels::{DType, Device, Tensor};

use crate::backend::meta::Used;
use crate::{Error, Group, Reduce, Result};

/// A number of elements that NCCL moves as it does the largest tensors.
const LARGE: usize = 3 << 19;

/// Runs every collective of `group` on `device`, and fails if an element is wrong. Every member must call it.
pub fn self_check(group: &Group, device: &Device) -> Result<()> {
    let everything = Used { all_reduce: true, reduce_scatter: true, ..Used::default() };
    // One element, an odd number, and enough to be sent in pieces.
    for shard in [1, 37, LARGE.div_ceil(group.size())] {
        for dtype in [DType::F32, DType::Bf16, DType::I32] {
            let case = Case { group, device, dtype };
            case.check_sums(shard, &everything)?;
            case.check_exchanges(shard)?;
        }
    }
    check_bytes(group)?;
    group.barrier()
}

/// As [`self_check`], but only for the all-gather and what is `used`, since NCCL takes memory for each kind and peer.
pub(crate) fn check_as_used(group: &Group, used: &Used, device: &Device) -> Result<()> {
    Case { group, device, dtype: DType::Bf16 }.check_sums(37, used)?;
    let case = Case { group, device, dtype: DType::F32 };
    if used.all_reduce || used.reduce_scatter {
        case.check_sums(LARGE.div_ceil(group.size()), used)?;
    }
    let between = |from: usize, to: usize| (0..37).map(move |index| ((from * 5 + to * 3 + index) % 251) as i32);
    let to = |&peer: &usize| Ok((peer, case.tensor(between(group.rank(), peer))?));
    let blank = |&peer: &usize| Ok((peer, case.tensor(iter::repeat_n(-1, 37))?));
    let sends = used.peers.iter().map(to).collect::<Result<_>>()?;
    let received = group.exchange(sends, used.peers.iter().map(blank).collect::<Result<_>>()?)?.wait()?;
    for (&peer, result) in used.peers.iter().zip(&received) {
        let expected: Vec<_> = between(peer, group.rank()).collect();
        case.expect(&format!("a send from its rank {peer}"), result, |index| expected[index])?;
    }
    Ok(())
}

fn check_bytes(group: &Group) -> Result<()> {
    let messages: Vec<Vec<u8>> = (0..group.size()).map(|rank| vec![rank as u8; rank % 4 * 3]).collect();
    let own = &messages[group.rank()];
    if group.all_gather_bytes(own)? != messages {
        return Err(Error::Transport("an all-gather of bytes gave wrong ones".into()));
    }
    if group.gather_bytes(own)? != (group.rank() == 0).then_some(messages) {
        return Err(Error::Transport("a gather of bytes gave wrong ones".into()));
    }
    Ok(())
}

/// How many ranks give each element a value other than 0. That keeps every partial sum exact in bf16.
const CONTRIBUTORS: usize = 4;

struct Case<'a> {
    group: &'a Group,
    device: &'a Device,
    dtype: DType,
}

impl Case<'_> {
    fn value(&self, rank: usize, index: usize) -> i32 {
        let gives = (rank + index) % self.group.size() < CONTRIBUTORS;
        if gives { ((index * 7 + rank * 3) % 31) as i32 - 15 } else { 0 }
    }

    fn check_sums(&self, shard: usize, used: &Used) -> Result<()> {
        let group = self.group;
        let rank = self.group.rank();
        let size = self.group.size();
        let of_all = |index| (0..size).map(move |rank| self.value(rank, index));
        // An all-reduce also takes a length that the ranks do not divide.
        let whole = shard * size;
        let odd = shard * size + 1;
        let all_reduce = |reduce| used.all_reduce.then(|| group.all_reduce(self.input(odd)?, reduce)).transpose();
        let sum = all_reduce(Reduce::Sum)?;
        let max = all_reduce(Reduce::Max)?;
        let scattered = used.reduce_scatter.then(|| group.reduce_scatter(self.input(whole)?)).transpose()?;
        let gathered = group.all_gather(self.input(whole)?)?;
        if let Some((sum, max)) = sum.zip(max) {
            self.expect("all-reduce (sum)", &sum.wait()?, |index| of_all(index).sum())?;
            self.expect("all-reduce (max)", &max.wait()?, |index| of_all(index).max().unwrap_or(0))?;
        }
        if let Some(scattered) = scattered {
            self.expect("reduce-scatter", &scattered.wait()?, |index| of_all(rank * shard + index).sum())?;
        }
        self.expect("all-gather", &gathered.wait()?, |index| self.value(index / shard, index))
    }

    /// An uneven all-to-all, and two messages round a ring, waited for in the other order.
    fn check_exchanges(&self, shard: usize) -> Result<()> {
        let group = self.group;
        let rank = self.group.rank();
        let size = self.group.size();
        let next = (rank + 1) % size;
        let previous = (rank + size - 1) % size;
        // A message's peer, length and tag. The sender and the receiver both compute the last two.
        let between = |peer, from: usize, to: usize| (peer, (from + 2 * to + 1) % 3 * shard / 2, from * size + to);
        let round = |peer, from: usize| vec![(peer, shard * size, from), (peer, shard, from + 1)];
        let all = [true, false].map(|sends| {
            (0..size).map(|peer| if sends { between(peer, rank, peer) } else { between(peer, peer, rank) }).collect()
        });
        let ring = [round(next, rank), round(previous, previous)];

        let element = |mark: usize, index: usize| ((mark * 5 + index) % 251) as i32;
        let start = |[sends, receives]: &[Vec<(usize, usize, usize)>; 2]| {
            let filled = |&(peer, length, mark)| Ok((peer, self.tensor((0..length).map(|i| element(mark, i)))?));
            let blank = |&(peer, length, _)| Ok((peer, self.tensor(iter::repeat_n(-1, length))?));
            let sends = sends.iter().map(filled).collect::<Result<_>>()?;
            group.exchange(sends, receives.iter().map(blank).collect::<Result<_>>()?)
        };
        let first = start(&all)?;
        let second = start(&ring)?;
        for (name, pending, [_, receives]) in [("a send", second, ring), ("all-to-all", first, all)] {
            for (result, (_, _, mark)) in pending.wait()?.iter().zip(receives) {
                self.expect(name, result, |index| element(mark, index))?;
            }
        }
        Ok(())
    }

    fn input(&self, length: usize) -> Result<Tensor> {
        self.tensor((0..length).map(|index| self.value(self.group.rank(), index)))
    }

    fn tensor(&self, values: impl ExactSizeIterator<Item = i32>) -> Result<Tensor> {
        let length = values.len();
        Ok(match self.dtype {
            DType::I32 => Tensor::from_i32(self.device, &values.collect::<Vec<_>>())?,
            _ => Tensor::from_f32(self.device, self.dtype, 1, length, &values.map(|x| x as f32).collect::<Vec<_>>())?,
        })
    }

    fn expect(&self, collective: &str, result: &Tensor, expected: impl Fn(usize) -> i32) -> Result<()> {
        let values = match self.dtype {
            DType::I32 => result.to_i32()?.into_iter().map(|x| x as f32).collect(),
            _ => result.to_f32()?,
        };
        // An expected value takes a term per rank, so a large job looks at a sample.
        let step = (self.group.size() / 8).max(1);
        match (0..values.len()).step_by(step).find(|&index| values[index] != expected(index) as f32) {
            None => Ok(()),
            Some(index) => Err(Error::Transport(format!(
                "{collective} into {result:?} gave {} at element {index}, not {}",
                values[index],
                expected(index)
            ))),
        }
    }
}
