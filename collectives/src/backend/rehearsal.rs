//! The back end of rehearsals: one real rank, whose peers and links are simulated.
//!
//! Each collective is a [`Transfer`], queued as NCCL's kernel would be. The peers answer as this rank would: an
//! all-gather repeats its shard, a sum leaves its values, and an exchange returns what it sent.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use primus_rt_kernels::ops::Transfer;
use primus_rt_kernels::{Device, Event, Gpu, Stream, Tensor};

use super::links::GroupLinks;
use super::{Backend, InFlight, Label, Work};
use crate::{Result, lock};

/// The simulated links of a [rehearsed](crate::Mesh::rehearsed) rank, which can be made to take no time.
pub struct Rehearsal {
    device: Device,
    is_instant: AtomicBool,
    /// The start and end of each kernel that filled received tensors while the links took no time.
    fills: Mutex<Vec<[Event; 2]>>,
    /// The start of the last collective. NCCL's ordered launches start none before the one ahead of it.
    last_start: Mutex<Option<Event>>,
}

impl Rehearsal {
    /// The track of a [recording](Device::record) that shows the device's waits for collectives.
    pub const WAITS: &str = "waits";

    pub(crate) fn new(device: &Device) -> Self {
        let is_instant = AtomicBool::new(false);
        Self { device: device.clone(), is_instant, fills: Mutex::default(), last_start: Mutex::default() }
    }

    /// Makes later collectives take no time, or the links' time again.
    pub fn set_instant(&self, is_instant: bool) {
        self.is_instant.store(is_instant, Ordering::Relaxed);
    }

    /// The seconds that instant collectives have still taken since the last call, to fill what they received. The
    /// device must have finished them.
    pub fn take_overhead_seconds(&self) -> Result<f64> {
        lock(&self.fills).drain(..).map(|[start, end]| Ok(end.milliseconds_since(&start)? / 1e3)).sum()
    }

    fn fill(&self, transfer: &Transfer) -> Result<()> {
        let Some(gpu) = self.device.as_gpu() else { return Ok(transfer.fill()?) };
        let start = gpu.stream().record_time()?;
        transfer.fill()?;
        lock(&self.fills).push([start, gpu.stream().record_time()?]);
        Ok(())
    }
}

/// One group of a rehearsed rank.
pub(crate) struct Rehearsed {
    rehearsal: Arc<Rehearsal>,
    group: GroupLinks,
    /// The group's communication stream, on a GPU.
    stream: Option<Arc<Stream>>,
}

impl Rehearsed {
    pub fn new(rehearsal: Arc<Rehearsal>, group: GroupLinks) -> Result<Self> {
        let stream = rehearsal.device.as_gpu().map(|gpu| gpu.stream().new_urgent().map(Arc::new)).transpose()?;
        Ok(Self { rehearsal, group, stream })
    }

    fn transfer(&self, work: Work) -> Result<Transfer> {
        let GroupLinks { rank, size, .. } = self.group;
        // This rank's shard, and the shards before and after it.
        let shards = |whole: &Tensor| -> Result<_> {
            let rows = whole.reshape(size, whole.len() / size)?;
            Ok((vec![rows.rows(rank..rank + 1)?], vec![rows.rows(0..rank)?, rows.rows(rank + 1..size)?]))
        };
        let tensors = |messages: &[(usize, Tensor)]| messages.iter().map(|(_, tensor)| tensor.clone()).collect();
        let (sent, received) = match work {
            Work::AllReduce(whole, _) => (vec![whole.clone()], vec![whole.clone()]),
            Work::AllGather(whole) => shards(whole)?,
            Work::ReduceScatter(whole) => shards(whole).map(|(own, others)| ([own.clone(), others].concat(), own))?,
            Work::Exchange { sends, receives } => (tensors(sends), tensors(receives)),
        };
        Ok(Transfer::new(&sent, &received)?)
    }
}

impl Backend for Rehearsed {
    fn start(&self, label: Label, work: Work) -> Result<Option<Arc<dyn InFlight>>> {
        if self.rehearsal.is_instant.load(Ordering::Relaxed) {
            let is_sum = matches!(work, Work::AllReduce(..) | Work::ReduceScatter(_));
            return if is_sum { Ok(None) } else { self.rehearsal.fill(&self.transfer(work)?).map(|()| None) };
        }
        let transfer = self.transfer(work)?;
        let time = Duration::from_secs_f64(self.group.seconds(label, work));
        let sms = self.group.sms(label, work);
        let bytes = work.sent_bytes(self.group.size);
        let device = &self.rehearsal.device;
        let (Some(gpu), Some(stream)) = (device.as_gpu(), &self.stream) else {
            device.timed(Rehearsal::WAITS, || title(label, bytes), || transfer.run(time, sms, None))?;
            return Ok(None);
        };
        stream.wait(&gpu.stream().record()?)?;
        let last_start = &mut *lock(&self.rehearsal.last_start);
        last_start.iter().try_for_each(|start| stream.wait(start))?;
        *last_start = Some(stream.record()?);
        gpu.timed_on(stream, label.group(), || title(label, bytes), || transfer.run(time, sms, Some(stream)))?;
        Ok(Some(Arc::new(Running { gpu: gpu.clone(), label, bytes, end: stream.record()? })))
    }

    fn split(&self, members: &[usize], rank: usize) -> Result<Arc<dyn Backend>> {
        let rehearsal = self.rehearsal.clone();
        let group = self.group.part(members, rank);
        Ok(Arc::new(match group.links.has_one_queue {
            true => Self { rehearsal, group, stream: self.stream.clone() },
            false => Self::new(rehearsal, group)?,
        }))
    }

    fn device(&self) -> Device {
        self.rehearsal.device.clone()
    }

    fn is_simulated(&self) -> bool {
        true
    }

    fn network_bytes(&self, label: Label, work: Work) -> usize {
        self.group.network_bytes(label, work)
    }
}

/// A collective's name in a recording, with what it sends rounded to a power of two, so that those of one kind match.
fn title(label: Label, bytes: usize) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        ..0.7 => format!("{label}, small"),
        mebibytes => format!("{label}, about {} MiB", mebibytes.log2().round().max(0.0).exp2()),
    }
}

/// A simulated collective that has been queued on a GPU.
struct Running {
    gpu: Gpu,
    label: Label,
    bytes: usize,
    end: Event,
}

impl InFlight for Running {
    fn wait(&self) -> Result<()> {
        let stream = self.gpu.stream();
        Ok(self.gpu.timed_on(stream, Rehearsal::WAITS, || title(self.label, self.bytes), || stream.wait(&self.end))?)
    }

    fn is_due(&self) -> bool {
        true
    }

    fn has_ended(&self) -> bool {
        true
    }
}
