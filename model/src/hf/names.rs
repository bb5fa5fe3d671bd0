//! How a family's files name and arrange our tensors. One table serves loading, export and gradient dumps.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::model::Model;
use crate::params::Region;
use crate::spec::BlockSpec;

const OUR_LAYERS: &str = "model.layers.";

pub(super) struct Names {
    /// For the tensors outside the layers.
    pub outer: &'static [Rule],
    /// What comes before a layer's number.
    pub layers: &'static str,
    /// For the tensors of a layer.
    pub block: fn(&BlockSpec) -> Vec<Rule>,
    /// The usual name for one that is found in a file, or `None` for a tensor that is no part of the language model.
    pub usual: fn(&str) -> Option<String>,
}

impl Names {
    pub const OURS: Self = Self { outer: &[], layers: OUR_LAYERS, block: |_| vec![], usual: |name| Some(name.into()) };

    /// The tensors of a checkpoint of `model`, block by block.
    ///
    /// Each expert has its own, unless `is_stored` knows the name of a stack of them.
    pub fn tensors(&self, model: &Model, is_stored: impl Fn(&str) -> bool) -> Vec<FileTensor> {
        let (mut groups, mut places) = (Vec::<(String, Arrangement, BTreeMap<_, _>)>::new(), BTreeMap::new());
        for tensor in model.tensors() {
            let alone = self.rename(model, &tensor.name);
            let (name, arrangement, turn) = in_stack(&alone.0).filter(|(name, ..)| is_stored(name)).unwrap_or(alone);
            let place = *places.entry(name.clone()).or_insert(groups.len());
            if place == groups.len() {
                groups.push((name, arrangement, BTreeMap::new()));
            }
            groups[place].2.insert(turn, tensor);
        }
        let stack = |(name, how, sources): (_, _, BTreeMap<_, _>)| FileTensor::stack(name, how, sources.into_values());
        groups.into_iter().map(stack).collect()
    }

    /// The file's tensor that ours is a part of, and which of its parts.
    fn rename(&self, model: &Model, ours: &str) -> (String, Arrangement, usize) {
        let in_layer = ours.strip_prefix(OUR_LAYERS).and_then(|rest| {
            let (layer, local) = rest.split_once('.')?;
            let block = model.spec.blocks.get(layer.parse::<usize>().ok()?)?;
            Some((format!("{}{layer}.", self.layers), local, (self.block)(block)))
        });
        let (prefix, local, rules) = in_layer.unwrap_or((String::new(), ours, self.outer.to_vec()));
        let expert = split_expert(local);
        let pattern = expert.map_or(local.into(), |(module, _, matrix)| format!("{module}.experts.*.{matrix}"));
        let renamed = rules.iter().find_map(|rule| {
            rule.ours.iter().enumerate().find_map(|(turn, module)| {
                let rest = pattern.strip_prefix(module).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
                let name = format!("{prefix}{}{rest}", rule.theirs);
                let numbered = expert.map(|(_, number, _)| name.replace('*', &number.to_string()));
                Some((numbered.unwrap_or(name), rule.arrangement, turn))
            })
        });
        renamed.unwrap_or((format!("{prefix}{local}"), Arrangement::Stacked, 0))
    }
}

/// What stands before `.experts.`, the expert's number, and what follows that.
fn split_expert(name: &str) -> Option<(&str, usize, &str)> {
    let (module, rest) = name.split_once(".experts.")?;
    let (number, matrix) = rest.split_once('.')?;
    Some((module, number.parse().ok()?, matrix))
}

/// The tensor of all a layer's experts that one expert's matrix would be a part of, and which of its parts.
fn in_stack(name: &str) -> Option<(String, Arrangement, usize)> {
    let (module, expert, matrix) = split_expert(name)?;
    let (stack, matrices, turn) = match matrix {
        "gate_proj.weight" => ("gate_up_proj", 2, 0),
        "up_proj.weight" => ("gate_up_proj", 2, 1),
        "down_proj.weight" => ("down_proj", 1, 0),
        _ => return None,
    };
    Some((format!("{module}.experts.{stack}"), Arrangement::ByExpert(matrices), expert * matrices + turn))
}

/// One of their modules is these of ours, stacked by rows. The first rule that covers a tensor applies.
///
/// A `*` stands for an expert's number.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    theirs: &'static str,
    ours: &'static [&'static str],
    arrangement: Arrangement,
}

#[derive(Clone, Copy, PartialEq)]
enum Arrangement {
    Stacked,
    Transposed,
    ByHead(usize),
    /// `[experts, rows, columns]`, with so many matrices for each expert.
    ByExpert(usize),
    OnHeadAxis,
}

impl Rule {
    pub const fn new(theirs: &'static str, ours: &'static [&'static str]) -> Self {
        Self { theirs, ours, arrangement: Arrangement::Stacked }
    }

    /// Their matrix is `[in, out]`.
    pub const fn transposed(self) -> Self {
        Self { arrangement: Arrangement::Transposed, ..self }
    }

    /// The stack is made for each head in turn.
    pub const fn by_head(self, heads: usize) -> Self {
        Self { arrangement: Arrangement::ByHead(heads), ..self }
    }

    /// Their vector is `[1, 1, heads, 1]`.
    pub const fn on_head_axis(self) -> Self {
        Self { arrangement: Arrangement::OnHeadAxis, ..self }
    }
}

/// A tensor as a family's files hold it, and how it is made of ours.
#[derive(Clone, Debug)]
pub struct FileTensor {
    /// Its name in the file.
    pub name: String,
    /// Its shape in the file.
    pub shape: Vec<usize>,
    /// Stretches of the elements of our tensors. One after another, they are this one or its transpose.
    pub(super) parts: Vec<(Region, Range<usize>)>,
    transposed: bool,
}

impl FileTensor {
    fn stack(name: String, arrangement: Arrangement, sources: impl Iterator<Item = Region>) -> Self {
        let sources: Vec<_> = sources.collect();
        let heads = if let Arrangement::ByHead(heads) = arrangement { heads } else { 1 };
        let parts = (0..heads).flat_map(|head| {
            sources.iter().map(move |source| {
                let len = source.elements() / heads;
                (source.clone(), head * len..(head + 1) * len)
            })
        });
        let mut shape = sources[0].shape.clone();
        shape[0] = sources.iter().map(|source| source.shape[0]).sum();
        let transposed = arrangement == Arrangement::Transposed && shape.len() == 2;
        match arrangement {
            Arrangement::Transposed if transposed => shape.reverse(),
            Arrangement::ByExpert(matrices) => {
                shape = vec![sources.len() / matrices, matrices * sources[0].shape[0], shape[1]];
            }
            Arrangement::OnHeadAxis => shape = vec![1, 1, shape[0], 1],
            _ => {}
        }
        Self { name, shape, parts: parts.collect(), transposed }
    }

    /// Whether it is the bias by which a router chooses its experts. That has no gradient, and is always kept in F32.
    pub fn is_selection_bias(&self) -> bool {
        self.name.ends_with(".e_score_correction_bias")
    }

    /// Its values, in the file's order. `source` is asked once for each of our tensors that it is made of, whole.
    /// Those are all in one block.
    ///
    /// # Panics
    /// If `source` gives fewer values than the region has.
    pub fn assemble<V: AsRef<[f32]>, E>(&self, mut source: impl FnMut(&Region) -> Result<V, E>) -> Result<Vec<f32>, E> {
        let regions: BTreeMap<_, _> = self.parts.iter().map(|(ours, _)| (&ours.name, ours)).collect();
        let sources = regions.into_iter().map(|(name, region)| Ok((name, source(region)?)));
        let sources: BTreeMap<_, _> = sources.collect::<Result<_, E>>()?;
        let parts: Vec<_> = self.parts.iter().map(|(ours, part)| &sources[&ours.name].as_ref()[part.clone()]).collect();
        let stacked = parts.concat();
        if !self.transposed {
            return Ok(stacked);
        }
        let mut values = vec![0.0; stacked.len()];
        stacked.into_iter().enumerate().for_each(|(index, value)| values[self.position(index)] = value);
        Ok(values)
    }

    /// Where the file has the element that is number `index` of the parts.
    pub(super) fn position(&self, index: usize) -> usize {
        match self.shape[..] {
            [rows, columns] if self.transposed => index % rows * columns + index / rows,
            _ => index,
        }
    }

    /// Takes the tensors of `set` as one stack, and cuts that again into pieces of these numbers of rows.
    pub(super) fn recut(set: &mut [Self], rows: &[usize]) {
        let mut parts: Vec<_> = set.iter_mut().flat_map(|tensor| tensor.parts.drain(..)).rev().collect();
        for (tensor, &rows) in set.iter_mut().zip(rows) {
            tensor.shape[0] = rows;
            let mut missing: usize = tensor.shape.iter().product();
            while missing > 0
                && let Some((ours, part)) = parts.pop()
            {
                let cut = part.start + part.len().min(missing);
                parts.extend((cut < part.end).then(|| (ours.clone(), cut..part.end)));
                missing -= cut - part.start;
                tensor.parts.push((ours, part.start..cut));
            }
        }
    }
}
