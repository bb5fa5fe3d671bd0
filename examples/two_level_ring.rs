//! Another context exchange for the built-in attention, on groups of its own: the ranks of a node gather their keys
//! and values, and those go round a ring of nodes. With one node it is a plain all-gather.
//!
//!     cargo run --release --example two_level_ring -- verify --config examples/two_level_ring.toml --ranks 6

use std::process::ExitCode;

use primus_rt::{
    Attention, Axis, Block, ContextExchange, DType, Error, Group, Mesh, Options, Pending, Program, Result, Tape,
    Tensor, Var,
};

fn main() -> ExitCode {
    Program::new().context_exchange("two-level", TwoLevelRing::open).main()
}

/// Keys and values, or their gradients.
type Pair = [Tensor; 2];

#[derive(Clone)]
pub(crate) struct TwoLevelRing {
    /// In the context group.
    rank: usize,
    node: Group,
    /// This rank, and those in the same place of the other nodes.
    ring: Group,
}

impl ContextExchange for TwoLevelRing {
    fn attend(&self, t: &mut Tape, qkv: [Var; 3], attention: &Attention) -> Result<Var> {
        let [q, k, v] = qkv.each_ref().map(Var::value);
        let own = [k, v];
        let mut attended = attention.begin(&q)?;
        self.circulate(&own, |source, all| {
            self.for_each_member(source, all, |rank, [k, v]| {
                attention.forward(Block::new((self.rank, &q), (rank, [&k, &v])), &attended)
            })
        })?;
        attended.output = attended.output.copied(q.dtype())?;

        // Only this rank's own keys are kept: the backward fetches the others again.
        let this = self.clone();
        let attention = attention.clone();
        t.record(qkv, attended.output.clone(), move |_, d_output| {
            let dq = q.zeros_like(DType::F32)?;
            let mut following = None;
            this.circulate(&own, |source, all| {
                // A node's gradients follow its keys round the ring, and so end at home.
                let sums = match following.take() {
                    Some(pending) => arrived(pending)?,
                    None => [all[0].zeros_like(DType::F32)?, all[1].zeros_like(DType::F32)?],
                };
                this.for_each_member(source, all, |rank, [k, v]| {
                    let [dk, dv] = this.rows_of(rank, &sums)?;
                    let block = Block::new((this.rank, &q), (rank, [&k, &v]));
                    attention.backward(block, &attended, &d_output, [&dq, &dk, &dv])
                })?;
                following = Some(this.pass_on(&sums)?);
                Ok(())
            })?;
            let sums = arrived(following.expect("a ring has at least one node"))?;
            let [dk, dv] = sums.map(|sum| this.node.reduce_scatter(&sum));
            Ok([dq, dk?.wait()?, dv?.wait()?])
        })
    }
}

impl TwoLevelRing {
    pub fn open(mesh: &Mesh, custom: &Options) -> Result<Self> {
        let context = mesh.group(Axis::Context);
        let node_size = custom.get("node_size")?.unwrap_or(2);
        if !context.size().is_multiple_of(node_size) {
            let way_out = format!("use a divisor of ring x ulysses = {}", context.size());
            return Err(Error::refused(format!("custom.node_size = {node_size}: {way_out}")));
        }
        let node = context.split(|rank| rank / node_size)?;
        let ring = context.split(|rank| rank % node_size)?;
        Ok(Self { rank: context.rank(), node, ring })
    }

    /// Calls `visit` with each node's number and its keys and values, while the next node's are on their way.
    fn circulate(&self, own: &Pair, mut visit: impl FnMut(usize, &Pair) -> Result<()>) -> Result<()> {
        let [k, v] = own.each_ref().map(|tensor| self.node.all_gather(tensor));
        let mut all = [k?.wait()?, v?.wait()?];
        let nodes = self.ring.size();
        for hops in 0..nodes {
            let next = (hops + 1 < nodes).then(|| self.pass_on(&all)).transpose()?;
            visit((self.ring.rank() + nodes - hops) % nodes, &all)?;
            all = next.map_or(Ok(all), arrived)?;
        }
        Ok(())
    }

    /// Calls `visit` with each context rank of a `node`, and its part of that node's keys and values.
    fn for_each_member(&self, node: usize, all: &Pair, visit: impl Fn(usize, Pair) -> Result<()>) -> Result<()> {
        let size = self.node.size();
        (node * size..(node + 1) * size).try_for_each(|rank| visit(rank, self.rows_of(rank, all)?))
    }

    fn rows_of(&self, rank: usize, [k, v]: &Pair) -> Result<Pair> {
        let member = rank % self.node.size();
        let each = k.shape()[0] / self.node.size();
        let rows = member * each..(member + 1) * each;
        Ok([k.rows(rows.clone())?, v.rows(rows)?])
    }

    /// Sends to the next node, and receives the like from the one before.
    fn pass_on(&self, pair: &Pair) -> Result<Pending<Vec<Tensor>>> {
        let rank = self.ring.rank();
        let size = self.ring.size();
        let sends = pair.iter().map(|tensor| ((rank + 1) % size, tensor.clone()));
        let receives = pair.iter().map(|tensor| Ok(((rank + size - 1) % size, tensor.zeros_like(tensor.dtype())?)));
        self.ring.exchange(sends.collect(), receives.collect::<Result<_>>()?)
    }
}

fn arrived(pending: Pending<Vec<Tensor>>) -> Result<Pair> {
    Ok(pending.wait()?.try_into().expect("two tensors were asked for"))
}
