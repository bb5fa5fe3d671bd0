//! Where tokens go under expert parallelism: once to each rank or node that has any of their experts.

use super::{Permutation, cpu, gpu};
use crate::validate::Check;
use crate::{DType, Device, Error, Result, Tensor};

/// The most choices that are counted together, up to which a GPU's f32 sums are exact.
const MAX_COUNTED: usize = 1 << 24;

/// A map from experts to their *destinations*, which are nodes, ranks, or a rank's own experts.
#[derive(Clone)]
pub struct Destinations {
    /// I32 `[experts, 1]`: each expert's destination, or `count` if it has none.
    pub(super) table: Tensor,
    pub(super) count: usize,
}

impl Destinations {
    /// Uploads the map `of_expert` to `count` destinations. It leaves out the experts for which it gives `None`.
    pub fn new(device: &Device, count: usize, of_expert: impl IntoIterator<Item = Option<usize>>) -> Result<Self> {
        let entry = |destination: Option<usize>| destination.map_or(count, |destination| destination.min(count)) as i32;
        let table: Vec<_> = of_expert.into_iter().map(entry).collect();
        if table.is_empty() || !(1..=table.len()).contains(&count) {
            return Err(Error::argument("destinations", format!("{} experts cannot have {count}", table.len())));
        }
        Ok(Self { table: Tensor::from_i32(device, &table)?, count })
    }

    /// The most rows that [`Self::sort`] can make of these `choices`.
    pub fn most_rows(&self, choices: &Tensor) -> usize {
        choices.height() * choices.width().min(self.count)
    }

    /// Sets `tokens` to how many tokens have a choice at each destination, and `totals` to how many choices are there.
    /// Both are dense I32 `[1, destinations]`.
    pub fn count(&self, choices: &Tensor, tokens: &Tensor, totals: Option<&Tensor>) -> Result<()> {
        let check = self.check("count_choices", choices)?;
        check.that(choices.len() <= MAX_COUNTED, || format!("{choices:?} has over {MAX_COUNTED} choices"))?;
        for counts in [Some(tokens), totals].into_iter().flatten() {
            check.dense("the counts", counts, DType::I32, [1, self.count])?;
        }
        let count = if choices.device().is_cpu() { cpu::count } else { gpu::count };
        count(self, choices, tokens, totals)
    }

    /// Gives each token one row at each destination of its `choices`: that of its first choice there.
    ///
    /// `rows` must be at least their number, and for a GEMM exactly that. The host does not wait.
    pub fn sort(&self, choices: &Tensor, rows: usize) -> Result<Permutation> {
        self.check("sort_choices", choices)?;
        let keys = choices.empty_like()?;
        let find_keys = if choices.device().is_cpu() { cpu::find_keys } else { gpu::find_keys };
        find_keys(self, choices, &keys)?;
        Permutation::sort_keys(&keys, self.count + 1, self.count, rows)
    }

    /// As [`Self::sort`], for `choices` from simulated ranks, whose values mean nothing. It spreads exactly `rows` rows
    /// evenly over the tokens and the destinations.
    pub fn sort_made_up(&self, choices: &Tensor, rows: usize) -> Result<Permutation> {
        let fits = rows <= choices.len() || choices.device().is_meta();
        self.check("sort_choices", choices)?.that(fits, || format!("{choices:?} cannot have {rows} rows"))?;
        let keys = choices.empty_like()?;
        let make_up_keys = if choices.device().is_cpu() { cpu::make_up_keys } else { gpu::make_up_keys };
        make_up_keys(self.count, rows, &keys)?;
        Permutation::sort_keys(&keys, self.count + 1, self.count, rows)
    }

    fn check<'a>(&self, op: &'static str, choices: &'a Tensor) -> Result<Check<'a>> {
        let check = Check::new(op, choices);
        check.dense("choices", choices, DType::I32, choices.shape())?;
        check.that(choices.width() > 0, || "a token has no choices".into())?;
        check.dense("the destinations", &self.table, DType::I32, self.table.shape())?;
        Ok(check)
    }
}
