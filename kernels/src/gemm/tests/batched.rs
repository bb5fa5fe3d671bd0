use crate::Result;
use crate::gemm::BatchedGemm;
use crate::testing::{Data, Heads, Trial, grid, on_every_device};

struct Case {
    count: usize,
    sizes: [usize; 3],
    transposed: [bool; 2],
    beta: Option<f32>,
}

const USUAL: Case = Case { count: 3, sizes: [48, 80, 32], transposed: [false; 2], beta: None };

const CASES: [(&str, Case); 5] = [
    ("plain products", USUAL),
    ("one matrix", Case { count: 1, beta: Some(3.0), ..USUAL }),
    ("an addend", Case { beta: Some(-1.5), ..USUAL }),
    ("a transposed", Case { transposed: [true, false], ..USUAL }),
    ("b transposed, and a long sum", Case { transposed: [false, true], sizes: [16, 16, 2064], ..USUAL }),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &Case { count, sizes: [m, n, k], transposed, beta }: &Case) -> Result<()> {
    let mut batch = |[rows, columns]: [usize; 2], transposed: bool| {
        let shape = if transposed { [count * columns, rows] } else { [count * rows, columns] };
        t.skewed(t.dtype, shape, 0, false)
    };
    let a = batch([m, k], transposed[0])?;
    let b = batch([k, n], transposed[1])?;
    let c = batch([m, n], false)?;
    let addend = beta.map(|beta| (beta, &c.tensor));
    let got =
        BatchedGemm { transposed, alpha: 0.5, addend, ..BatchedGemm::new(count, &a.tensor, &b.tensor) }.compute()?;

    let at = |data: &Data, transposed: bool, matrix: usize, [row, column]: [usize; 2]| {
        let first = matrix * data.values.len() / count;
        if transposed { data[first + column][row] } else { data[first + row][column] }
    };
    let want = grid(count * m, n, |row, column| {
        let term = |i| at(&a, transposed[0], row / m, [row % m, i]) * at(&b, transposed[1], row / m, [i, column]);
        0.5 * (0..k).map(term).sum::<f64>() + f64::from(beta.unwrap_or(0.0)) * c[row][column]
    });
    t.check("the result", &got, Heads::exact(n), &want)
}
