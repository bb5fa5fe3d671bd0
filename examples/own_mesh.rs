//! Collectives on a mesh of one's own, with no model: an all-reduce in two levels, a transpose and rings.
//!
//!     cargo run --release --example own_mesh
//!
//! It runs six CPU threads. Under mpirun or srun it takes any even number of processes. `--gpu` puts each on a GPU.

use std::process::ExitCode;

use primus_rt::{Axis, DType, DeviceChoice, Group, Layout, Mesh, Reduce, Result, Tensor};

fn main() -> ExitCode {
    let device =
        if std::env::args().any(|argument| argument == "--gpu") { DeviceChoice::Auto } else { DeviceChoice::Cpu };
    primus_rt::run_ranks(6, device, |mesh| {
        let mut layout = Layout::default();
        layout.tp = 2;
        let grid = mesh.with_layout(layout)?;
        two_level_sum(&grid)?;
        transpose(&grid)?;
        uneven_teams(&grid)?;
        grid.world().barrier()?;
        if grid.world().rank() == 0 {
            println!("all {} ranks got the right results", grid.world().size());
        }
        Ok(())
    })
}

/// A column of numbers on this rank's device.
fn column(mesh: &Mesh, values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    let values: Vec<_> = values.into_iter().map(|value| value as f32).collect();
    Tensor::from_slice(mesh.device(), DType::F32, [values.len(), 1], &values)
}

/// Scatters within a node, sums each shard across the nodes, and gathers again: only half crosses the slow links.
fn two_level_sum(grid: &Mesh) -> Result<()> {
    let world = grid.world();
    let node = grid.group(Axis::Tp);
    let across = grid.group(Axis::Dp);
    let own = column(grid, (0..8).map(|row| row * world.rank()))?;
    let shard = node.reduce_scatter(&own)?.wait()?;
    let shard = across.all_reduce(&shard, Reduce::Sum)?.wait()?;
    let sum = node.all_gather(&shard)?.wait()?;

    let ranks: usize = (0..world.size()).sum();
    assert_eq!(sum.to_vec()?, column(grid, (0..8).map(|row| row * ranks))?.to_vec()?);
    assert_eq!(sum.to_vec()?, world.all_reduce(&own, Reduce::Sum)?.wait()?.to_vec()?);
    Ok(())
}

/// Each rank starts with a row of a square matrix, and ends with a column.
fn transpose(grid: &Mesh) -> Result<()> {
    let world = grid.world();
    let entry = |row, column| 100 * row + column;
    let all = 0..world.size();
    let row = column(grid, all.clone().map(|at| entry(world.rank(), at)))?;
    let got = world.all_to_all(&row)?.wait()?;
    assert_eq!(got.to_vec()?, column(grid, all.map(|at| entry(at, world.rank())))?.to_vec()?);
    Ok(())
}

/// Groups that are no slice of the grid: every third rank, and the rest. Each passes its ranks' numbers round a ring.
fn uneven_teams(grid: &Mesh) -> Result<()> {
    let world = grid.world();
    let team_of = |rank: usize| usize::from(rank.is_multiple_of(3));
    let team = world.split(team_of)?;
    let members: Vec<_> = (0..world.size()).filter(|&rank| team_of(rank) == team_of(world.rank())).collect();

    let mut held = column(grid, [world.rank()])?;
    for hops in 1..=team.size() {
        held = pass_on(&team, held)?;
        assert_eq!(held.to_vec()?, [members[(team.rank() + team.size() - hops) % team.size()] as f32]);
    }
    Ok(())
}

fn pass_on(ring: &Group, held: Tensor) -> Result<Tensor> {
    let next = (ring.rank() + 1) % ring.size();
    let previous = (ring.rank() + ring.size() - 1) % ring.size();
    let arriving = held.zeros_like(held.dtype())?;
    Ok(ring.exchange(vec![(next, held)], vec![(previous, arriving)])?.wait()?.remove(0))
}
