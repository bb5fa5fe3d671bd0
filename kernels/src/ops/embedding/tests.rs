use super::{embed, embed_backward};
use crate::testing::{Heads, Tolerance, Trial, grid, on_every_device, round};
use crate::{DType, Device, Result, Tensor};

/// Tokens, the vocabulary and the width; and the padding id.
type Case = ([usize; 3], Option<i32>);

const FACTOR: f32 = 1.5;

const CASES: [(&str, Case); 8] = [
    ("one token", ([1, 131, 16], None)),
    ("rows that no token names", ([37, 1000, 100], None)),
    ("a padding id", ([100, 5, 100], Some(2))),
    ("every token is the padding id", ([9, 1, 16], Some(0))),
    ("one id throughout", ([3001, 1, 48], None)),
    ("frequent ids", ([1531, 9, 24], Some(4))),
    ("wide rows", ([9, 5, 5120], None)),
    ("many rows", ([20011, 3000, 40], Some(0))),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &([tokens, vocab, width], padding_id): &Case) -> Result<()> {
    let heads = Heads::padded(1, width);
    let id = |token| if token % 7 == 3 { -1 } else { t.random.uniform(&(0.0..vocab as f64)) as i32 };
    let ids: Vec<i32> = (0..tokens).map(id).collect();
    let table = t.input(vocab, heads, -1.0..1.0)?;
    let dy = t.input(tokens, heads, -1.0..1.0)?;

    t.poison_results(t.dtype, tokens, heads)?;
    let want_y = grid(tokens, width, |i, c| {
        table.values.get(ids[i] as usize).map_or(0.0, |row| round(t.dtype, f64::from(FACTOR) * row[c]))
    });
    t.check_within(Tolerance::relative(0.0), "y", &embed(&table.tensor, &ids, FACTOR)?, heads, &want_y)?;

    let dtable = t.parameter(vocab, heads, -1.0..1.0)?;
    let mut added = grid(vocab, width, |_, _| 0.0);
    for (&id, dy) in ids.iter().zip(&dy.values).filter(|&(&id, _)| id >= 0 && Some(id) != padding_id) {
        added[id as usize].iter_mut().zip(dy).for_each(|(sum, dy)| *sum += f64::from(FACTOR) * dy);
    }
    embed_backward(&dy.tensor, &ids, FACTOR, padding_id, &dtable.tensor)?;
    t.check_added("dtable", &dtable, &added)
}

#[test]
fn ids_outside_the_table_are_refused() -> Result<()> {
    let table = Tensor::zeros(&Device::cpu(), DType::F32, 5, 16)?;
    for id in [-2, 5] {
        assert!(embed(&table, &[0, id], 1.0).unwrap_err().to_string().contains("outside the table's 5 rows"));
    }
    Ok(())
}
