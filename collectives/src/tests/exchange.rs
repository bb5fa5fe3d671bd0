//! Sends and receives.

use primus_rt_kernels::{DType, Device, Tensor};

use super::row;
use crate::{Axis, Error, Group, Layout, Mesh, Result, run_threads, run_threads_strict};

pub(super) fn send(group: &Group, peer: usize, value: f32) -> Result<()> {
    group.exchange(vec![(peer, row(&[value]))], Vec::new())?.wait().map(drop)
}

pub(super) fn receive(group: &Group, peer: usize) -> Result<f32> {
    Ok(group.exchange(Vec::new(), vec![(peer, row(&[0.0]))])?.wait()?[0].to_f32()?[0])
}

#[test]
fn views_of_one_buffer_are_sent_and_received() {
    let buffers = run_threads_strict(3, |mesh| {
        let own = mesh.world().rank() as f32 + 1.0;
        let buffer = row(&[own, 0.0, 0.0, 0.0, -1.0]).reshape(5, 1)?;
        let views = |row_of: fn(usize) -> usize| {
            (0..3).map(|peer| (peer, buffer.rows(row_of(peer)..row_of(peer) + 1).unwrap())).collect()
        };
        mesh.world().exchange(views(|_| 0), views(|peer| peer + 1))?.wait()?;
        Ok(buffer.to_f32()?[1..].to_vec())
    });
    assert_eq!(buffers.unwrap(), [[1.0, 2.0, 3.0, -1.0]; 3]);
}

#[test]
fn only_the_ranks_named_take_part() {
    let received = run_threads_strict(3, |mesh| match mesh.world().rank() {
        0 => Ok(receive(mesh.world(), 2)?),
        1 => Ok(mesh.world().exchange(vec![(0, row(&[]))], Vec::new())?.wait()?.len() as f32),
        _ => Ok(send(mesh.world(), 0, 7.0).map(|()| 2.0)?),
    });
    assert_eq!(received.unwrap(), [7.0, 0.0, 2.0]);
}

#[test]
fn groups_with_the_same_ranks_keep_their_messages_apart() {
    let received = run_threads(2, |mesh| {
        let mesh = mesh.with_layout(Layout { ring: 2, ..Layout::default() })?;
        let ring = mesh.group(Axis::Ring);
        let context = mesh.group(Axis::Context);
        if ring.rank() == 0 {
            send(ring, 1, 1.0)?;
            send(context, 1, 2.0)?;
        }
        mesh.world().barrier()?;
        Ok(if ring.rank() == 1 { vec![receive(context, 0)?, receive(ring, 0)?] } else { Vec::new() })
    });
    assert_eq!(received.unwrap()[1], [2.0, 1.0]);
}

#[test]
fn unsuitable_messages_are_errors() {
    let mesh = Mesh::meta(2, 0).unwrap();
    let pair = || row(&[0.0; 2]);
    let with_gaps = row(&[0.0; 4]).reshape(2, 2).unwrap().columns(0..1).unwrap();
    let in_bf16 = Tensor::zeros(&Device::cpu(), DType::Bf16, 1, 2).unwrap();
    for (why, sends, receives) in [
        ("no rank 2", vec![(2, pair())], vec![]),
        ("has gaps", vec![], vec![(1, with_gaps)]),
        ("sends itself", vec![(0, pair())], vec![]),
        ("sends itself", vec![(0, pair())], vec![(0, in_bf16)]),
    ] {
        let error = mesh.world().exchange(sends, receives).err();
        assert!(matches!(&error, Some(Error::Misuse(message)) if message.contains(why)), "{why}: {error:?}");
    }
    assert_eq!(mesh.world().traffic().calls, 0);
}
