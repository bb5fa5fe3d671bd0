//! Each collective against sums that are known.

use primus_rt_kernels::{DType, Device, Tensor};

use crate::{Error, Group, Reduce, Result};

/// Runs every collective of `group` on `device`, and fails if an element is wrong. Every member must call it.
pub fn self_check(group: &Group, device: &Device) -> Result<()> {
    // One element, an odd number, and enough to be sent in pieces.
    for shard in [1, 37, (3_usize << 19).div_ceil(group.size())] {
        for dtype in [DType::F32, DType::Bf16, DType::I32] {
            Case { group, device, dtype }.check(shard)?;
        }
    }
    let message = |rank: usize| vec![rank as u8; rank % 4 * 3];
    if group.all_gather_bytes(&message(group.rank()))? != (0..group.size()).map(message).collect::<Vec<_>>() {
        return Err(Error::Transport("an all-gather of bytes gave wrong ones".into()));
    }
    group.barrier()
}

/// How many ranks give each element a value other than 0. That keeps every partial sum exact in bf16.
const GIVERS: usize = 4;

struct Case<'a> {
    group: &'a Group,
    device: &'a Device,
    dtype: DType,
}

impl Case<'_> {
    fn value(&self, rank: usize, index: usize) -> i32 {
        let gives = (rank + index) % self.group.size() < GIVERS;
        if gives { ((index * 7 + rank * 3) % 31) as i32 - 15 } else { 0 }
    }

    fn check(&self, shard: usize) -> Result<()> {
        let (group, rank, size) = (self.group, self.group.rank(), self.group.size());
        let of_all = |index| (0..size).map(move |rank| self.value(rank, index));
        // An all-reduce also takes a length that the ranks do not divide.
        let (whole, odd) = (shard * size, shard * size + 1);
        let sum = group.all_reduce(self.input(odd)?, Reduce::Sum)?;
        let max = group.all_reduce(self.input(odd)?, Reduce::Max)?;
        let scattered = group.reduce_scatter(self.input(whole)?)?;
        let gathered = group.all_gather(self.input(whole)?)?;
        self.expect("all-reduce (sum)", &sum.wait()?, |index| of_all(index).sum())?;
        self.expect("all-reduce (max)", &max.wait()?, |index| of_all(index).max().unwrap_or(0))?;
        self.expect("reduce-scatter", &scattered.wait()?, |index| of_all(rank * shard + index).sum())?;
        self.expect("all-gather", &gathered.wait()?, |index| self.value(index / shard, index))
    }

    fn input(&self, length: usize) -> Result<Tensor> {
        let values = (0..length).map(|index| self.value(self.group.rank(), index));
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
