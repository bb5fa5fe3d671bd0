use super::{Destinations, Permutation};
use crate::device::cpu::{fill_rows, read};
use crate::{Result, Tensor, ops};

/// `offsets` has a place for each value of the `keys`, and one more.
pub(super) fn sort(keys: &Tensor, offsets: &Tensor, sorted: &Permutation) -> Result<()> {
    let values = offsets.len() - 1;
    let keys: Vec<_> = keys.to_i32()?.into_iter().map(|key| (key as usize).min(values - 1)).collect();
    let mut counts = vec![0; values];
    let mut slots: Vec<i32> = Vec::with_capacity(keys.len());
    for &key in &keys {
        slots.push(counts[key]);
        counts[key] += 1;
    }
    let mut starts = vec![0];
    for (key, count) in counts.iter().enumerate() {
        starts.push(starts[key] + count);
    }
    for (slot, key) in slots.iter_mut().zip(keys) {
        *slot = if key < sorted.groups.experts() { *slot + starts[key] } else { -1 };
    }
    offsets.write_raw(&starts)?;
    sorted.slots.write_raw(&slots)
}

/// The rows among a token's `slots`.
fn rows_of(slots: &[i32]) -> impl Iterator<Item = usize> {
    slots.iter().filter_map(|&slot| usize::try_from(slot).ok())
}

pub(super) fn permute(slots: &Tensor, x: &Tensor, rows: &Tensor) -> Result<()> {
    let mut tokens = vec![None; rows.height()];
    for (token, slots) in slots.to_i32()?.chunks(slots.width()).enumerate() {
        rows_of(slots).for_each(|row| tokens[row] = Some(token));
    }
    let x = read(x)?;
    fill_rows([rows], |index, [row]| tokens[index].iter().for_each(|&token| row.copy_from_slice(x.row(token))))
}

pub(super) fn unpermute(slots: &Tensor, rows: &Tensor, addend: Option<&Tensor>, y: &Tensor) -> Result<()> {
    let top_k = slots.width();
    let slots = slots.to_i32()?;
    let rows = read(rows)?;
    fill_rows(
        [y],
        #[inline(always)]
        |token, [y]| {
            y.fill(0.0);
            for row in rows_of(&slots[token * top_k..][..top_k]) {
                y.iter_mut().zip(rows.row(row)).for_each(|(sum, value)| *sum += value);
            }
        },
    )?;
    addend.map_or(Ok(()), |addend| ops::add(addend, y))
}

/// The destination of each choice, or the number of destinations if it has none.
fn destinations_of(destinations: &Destinations, choices: &Tensor) -> Result<Vec<i32>> {
    let table = destinations.table.to_i32()?;
    Ok(choices.to_i32()?.into_iter().map(|expert| table[(expert as usize).min(table.len() - 1)]).collect())
}

/// As [`destinations_of`], but a token's later choices at the same destination have none.
fn keys_of(destinations: &Destinations, choices: &Tensor) -> Result<Vec<i32>> {
    let none = destinations.count as i32;
    let all = destinations_of(destinations, choices)?;
    let key = |own: &[i32], k: usize| if own[..k].contains(&own[k]) { none } else { own[k] };
    Ok(all.chunks(choices.width()).flat_map(|own| (0..own.len()).map(move |k| key(own, k))).collect())
}

pub(super) fn find_keys(destinations: &Destinations, choices: &Tensor, keys: &Tensor) -> Result<()> {
    keys.write_raw(&keys_of(destinations, choices)?)
}

pub(super) fn make_up_keys(destinations: usize, rows: usize, keys: &Tensor) -> Result<()> {
    let rows_before = |choice: usize| choice * rows / keys.len();
    let key = |choice| {
        let row = rows_before(choice);
        (if rows_before(choice + 1) > row { row % destinations } else { destinations }) as i32
    };
    keys.write_raw(&Vec::from_iter((0..keys.len()).map(key)))
}

pub(super) fn count(
    destinations: &Destinations,
    choices: &Tensor,
    tokens: &Tensor,
    totals: Option<&Tensor>,
) -> Result<()> {
    let write_counts = |keys: Vec<i32>, target: &Tensor| {
        let mut counts = vec![0_i32; destinations.count + 1];
        keys.into_iter().for_each(|key| counts[key as usize] += 1);
        target.write_raw(&counts[..destinations.count])
    };
    write_counts(keys_of(destinations, choices)?, tokens)?;
    totals.map_or(Ok(()), |totals| write_counts(destinations_of(destinations, choices)?, totals))
}
