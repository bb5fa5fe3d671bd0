//! A transformer layer: its sublayers, each with its norms and a residual connection.

use crate::autograd::{Residual, Tape, Var};
use crate::error::Result;
use crate::nn::{Linear, LinearInput, Norm, TokenInfo};
use crate::params::{Declare, Dim};
use crate::spec::{LayerSpec, ModelSpec, SublayerSpec};
use crate::sublayer::{self, Sublayer};

/// For each sublayer in turn, `x += residual_scale × post_norm(op(pre_norm(x)))`.
pub(crate) struct Layer {
    sublayers: Vec<ResidualBranch>,
}

/// A sublayer with what surrounds it.
struct ResidualBranch {
    pre_norm: Option<Norm>,
    op: Box<dyn Sublayer>,
    post_norm: Option<Norm>,
    /// The residual scale, over the [stream's unit](ModelSpec::stream_unit).
    factor: f32,
}

impl ResidualBranch {
    /// The stream's sum x, and `pre_norm(x)`.
    fn input(&self, t: &mut Tape, stream: Residual) -> Result<(Var, LinearInput)> {
        t.norm_before = t.norm_after.take();
        match self.pre_norm {
            Some(norm) => t.add_norm_for(stream, norm, self.op.input_projection()),
            None => t.add_and_fork(stream).map(|(residual, x)| (residual, x.into())),
        }
    }

    /// Whether the op ends in a linear layer whose output is added to the stream as it is.
    fn adds_linear_output(&self) -> bool {
        self.op.input_projection().is_some() && self.post_norm.is_none() && self.factor == 1.0
    }

    /// The norm and the linear layer with which this branch starts, if the `last` one can pass them its chunks.
    fn pipelined_after(&self, last: &Self) -> Option<(Norm, Linear)> {
        self.pre_norm.zip(self.op.input_projection()).filter(|_| last.adds_linear_output())
    }
}

impl Layer {
    pub fn new(declare: &mut Declare, model: &ModelSpec, spec: &LayerSpec) -> Result<Self> {
        // All ops are declared before the norms. That order fixes the flat buffers, and so the order of sums over them.
        let ops = spec.ops().zip(spec.names());
        let ops = ops.map(|(op, names)| sublayer::declare(&mut declare.within(&names.op), model, op));
        let ops = ops.collect::<Result<Vec<_>>>()?;
        let hidden = Dim::padded(model.hidden_size);
        let mut norm = |name: String, eps| Norm::new(declare, &name, model.norm, hidden, eps);
        let mut sublayers = Vec::new();
        for ((op, names), &SublayerSpec { residual_scale, .. }) in
            ops.into_iter().zip(spec.names()).zip(&spec.sublayers)
        {
            let pre_norm = names.pre_norm.map(|name| norm(name, model.stream_norm_eps()));
            let post_norm = names.post_norm.map(|name| norm(name, model.norm_eps));
            let factor = (residual_scale / model.stream_unit()) as f32;
            sublayers.push(ResidualBranch { pre_norm, op, post_norm, factor });
        }
        Ok(Self { sublayers })
    }

    /// The stream after the layer. In a [replay](Tape::is_replay), its last update may be left unwritten.
    ///
    /// If the `next` layer is given, it alone may read the stream, on a tape that has this one's `norm_after`.
    pub fn forward(&self, t: &mut Tape, stream: Residual, tokens: &TokenInfo, next: Option<&Self>) -> Result<Residual> {
        let unread = self.sublayers.last().filter(|last| t.is_replay() && last.post_norm.is_none());
        let read = self.sublayers.len() - usize::from(unread.is_some());
        let stream = (0..read).try_fold(stream, |stream, index| {
            let following = self.sublayers.get(index + 1).or_else(|| next?.sublayers.first());
            self.forward_sublayer(index, t, stream, tokens, following)
        })?;
        let Some(last) = unread else { return Ok(stream) };
        let (residual, x) = last.input(t, stream)?;
        let y = last.op.replay(t, x, tokens)?;
        self.join(read, t, residual, y)
    }

    /// The stream after the sublayer with this `index`. The norm of the `following` one may be under way by then.
    fn forward_sublayer(
        &self,
        index: usize,
        t: &mut Tape,
        stream: Residual,
        tokens: &TokenInfo,
        following: Option<&ResidualBranch>,
    ) -> Result<Residual> {
        let sublayer = &self.sublayers[index];
        let (residual, x) = sublayer.input(t, stream)?;
        if let Some((norm, reader)) = following.and_then(|following| following.pipelined_after(sublayer)) {
            t.norm_after = t.pipelined_norm(&residual.value, norm, reader)?;
        }
        if !sublayer.adds_linear_output() {
            let y = sublayer.op.forward(t, x, tokens)?;
            return self.join(index, t, residual, y);
        }
        t.residual = Some(residual);
        let y = sublayer.op.forward(t, x, tokens)?;
        Ok(match t.residual.take() {
            Some(residual) => Residual { residual, update: Some(y) },
            None => y.into(),
        })
    }

    /// `residual + residual_scale × post_norm(y)` for the sublayer with this `index`.
    pub fn join(&self, index: usize, t: &mut Tape, residual: Var, y: Var) -> Result<Residual> {
        let ResidualBranch { post_norm, factor, .. } = self.sublayers[index];
        match post_norm {
            Some(norm) => t.norm_onto(residual, factor, norm, y),
            None => Ok(Residual { residual, update: Some(t.scale(y, factor)?) }),
        }
    }

    /// The stream's sum x, and `op(pre_norm(x))` for the sublayer with this `index`.
    pub fn branch(&self, index: usize, t: &mut Tape, stream: Residual, tokens: &TokenInfo) -> Result<(Var, Var)> {
        let sublayer = &self.sublayers[index];
        let (residual, x) = sublayer.input(t, stream)?;
        Ok((residual, sublayer.op.forward(t, x, tokens)?))
    }

    /// The sum of the sublayers' [`Sublayer::mixing_cost`].
    pub fn mixing_cost(&self, seq_len: usize) -> f64 {
        self.sublayers.iter().map(|sublayer| sublayer.op.mixing_cost(seq_len)).sum()
    }
}
