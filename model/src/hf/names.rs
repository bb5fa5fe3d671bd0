//! How a family's files name and arrange our tensors. One table serves loading, export and gradient dumps.

use std::collections::BTreeMap;

use super::file_tensor::{Arrangement, FileTensor};
use crate::model::Model;
use crate::spec::LayerSpec;

const OUR_LAYERS: &str = "model.layers.";

/// Looks up how many rows a checkpoint stores under a name.
pub(super) type StoredRows<'a> = &'a dyn Fn(&str) -> Option<usize>;

pub(super) struct Names {
    /// The rules for the tensors outside the layers.
    pub outer: &'static [Rule],
    /// The name prefix before a layer's number. Its first part is the base model's prefix.
    pub layers: &'static str,
    /// The rules for the tensors of a layer.
    pub layer: fn(&LayerSpec) -> Vec<Rule>,
    /// Turns the other spellings that published files have into the name that the rules give.
    pub usual: fn(String) -> String,
    /// Modules that a checkpoint may hold beside the language model.
    pub untrained: &'static [Untrained],
    /// The name endings of stored tensors that the family's library does not read.
    pub unused: &'static [&'static str],
    /// Adapts the expected tensors to a checkpoint that divides them in another way.
    pub recut: fn(&mut [FileTensor], StoredRows),
}

/// A module that training skips and an export keeps, such as a vision tower.
pub(super) struct Untrained {
    /// The prefix of the names of the module's tensors.
    pub prefix: &'static str,
    /// The config key whose presence shows that a model has the module.
    pub key: &'static str,
}

impl Names {
    pub const OURS: Self = Self {
        outer: &[],
        layers: OUR_LAYERS,
        layer: |_| vec![],
        usual: |name| name,
        untrained: &[],
        unused: &[],
        recut: |_, _| {},
    };

    /// The name that the rules give to the tensor that a file calls `stored`.
    pub fn usual_name(&self, stored: &str) -> String {
        // A base model, such as `LlamaModel`, saves its tensors without its own prefix.
        (self.usual)(if self.knows_module(stored) { stored.into() } else { format!("{}{stored}", self.base_prefix()) })
    }

    /// The prefix of the base model's tensors, such as `model.`.
    pub fn base_prefix(&self) -> &'static str {
        top_module(self.layers)
    }

    /// Whether a tensor's name starts with the base model, the LM head or an untrained module.
    pub fn knows_module(&self, name: &str) -> bool {
        let untrained = self.untrained.iter().map(|module| module.prefix);
        [self.base_prefix(), "lm_head."].into_iter().chain(untrained).any(|prefix| name.starts_with(prefix))
    }

    /// Whether the family's library passes over a stored tensor. Older files of any family hold RoPE's frequencies.
    pub fn is_unused(&self, name: &str) -> bool {
        self.unused.iter().chain(&[".inv_freq"]).any(|ending| name.ends_with(ending))
    }

    /// The name of the token embedding.
    pub fn embedding(&self) -> String {
        const OURS: &str = "model.embeddings";
        format!("{}.weight", self.outer.iter().find(|rule| rule.ours == [OURS]).map_or(OURS, |rule| rule.theirs))
    }

    /// The tensors of a checkpoint of `model`, layer by layer.
    ///
    /// Each expert has tensors of its own, unless `is_stored` knows the name of a stack of all experts.
    pub fn tensors(&self, model: &Model, is_stored: impl Fn(&str) -> bool) -> Vec<FileTensor> {
        let mut groups = Vec::<(String, Arrangement, BTreeMap<_, _>)>::new();
        let mut places = BTreeMap::new();
        for tensor in model.tensors() {
            let alone = self.rename(model, &tensor.name);
            let stack = stacks_for(&alone.0).find(|(name, ..)| is_stored(name));
            let (name, arrangement, turn) = stack.unwrap_or(alone);
            let place = *places.entry(name.clone()).or_insert(groups.len());
            if place == groups.len() {
                groups.push((name, arrangement, BTreeMap::new()));
            }
            groups[place].2.insert(turn, tensor);
        }
        let stack = |(name, how, sources): (_, _, BTreeMap<_, _>)| FileTensor::stack(name, how, sources.into_values());
        groups.into_iter().map(stack).collect()
    }

    /// Maps our tensor's name to that of the file's tensor that holds it, with the arrangement and its index there.
    fn rename(&self, model: &Model, ours: &str) -> (String, Arrangement, usize) {
        let in_layer = ours.strip_prefix(OUR_LAYERS).and_then(|rest| {
            let (layer, local) = rest.split_once('.')?;
            let spec = model.spec.layers.get(layer.parse::<usize>().ok()?)?;
            Some((format!("{}{layer}.", self.layers), local, (self.layer)(spec)))
        });
        let (prefix, local, rules) = in_layer.unwrap_or((String::new(), ours, self.outer.to_vec()));
        let expert = split_expert(local);
        let pattern = expert.map_or(local.into(), |(module, _, matrix)| format!("{module}.experts.*.{matrix}"));
        let renamed = rules.iter().find_map(|rule| {
            rule.ours.iter().enumerate().find_map(|(turn, module)| {
                let rest = pattern.strip_prefix(module).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
                let name = format!("{prefix}{}{rest}", rule.theirs);
                let numbered = expert.map(|(_, number, _)| name.replace('*', &number.to_string()));
                let earlier = match (rule.arrangement, expert) {
                    (Arrangement::ByExpert(matrices), Some((_, number, _))) => number * matrices,
                    _ => 0,
                };
                Some((numbered.unwrap_or(name), rule.arrangement, earlier + turn))
            })
        });
        renamed.unwrap_or((format!("{prefix}{local}"), Arrangement::Stacked, 0))
    }
}

/// The first part of a tensor's name, with its dot.
pub(super) fn top_module(name: &str) -> &str {
    name.split_inclusive('.').next().unwrap_or_default()
}

/// Splits a name into the module before `.experts.`, the expert's number and the matrix after it.
fn split_expert(name: &str) -> Option<(&str, usize, &str)> {
    let (module, rest) = name.split_once(".experts.")?;
    let (number, matrix) = rest.split_once('.')?;
    Some((module, number.parse().ok()?, matrix))
}

/// Maps the name of one expert's matrix to each tensor that may stack all of a layer's experts, with the arrangement
/// and its index there.
fn stacks_for(name: &str) -> impl Iterator<Item = (String, Arrangement, usize)> {
    const STACKS: [(&str, &[&str]); 3] = [
        ("gate_up_proj", &["gate_proj.weight", "up_proj.weight"]),
        ("up_proj", &["up_proj.weight"]),
        ("down_proj", &["down_proj.weight"]),
    ];
    STACKS.into_iter().filter_map(move |(stack, matrices)| {
        let (module, expert, matrix) = split_expert(name)?;
        let index = expert * matrices.len() + matrices.iter().position(|&stacked| stacked == matrix)?;
        Some((format!("{module}.experts.{stack}"), Arrangement::ByExpert(matrices.len()), index))
    })
}

/// Maps one module of the family to the modules of ours that it stacks by rows.
///
/// The first rule that covers a tensor applies. A `*` stands for an expert's number.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    theirs: &'static str,
    ours: &'static [&'static str],
    arrangement: Arrangement,
}

impl Rule {
    pub const fn new(theirs: &'static str, ours: &'static [&'static str]) -> Self {
        Self { theirs, ours, arrangement: Arrangement::Stacked }
    }

    /// Marks the family's matrix as `[in, out]`.
    pub const fn transposed(self) -> Self {
        Self { arrangement: Arrangement::Transposed, ..self }
    }

    /// Marks the modules as stacked head by head.
    pub const fn by_head(self, heads: usize) -> Self {
        Self { arrangement: Arrangement::ByHead(heads), ..self }
    }

    /// Marks the family's tensor as a stack of all experts.
    pub const fn by_expert(self) -> Self {
        Self { arrangement: Arrangement::ByExpert(self.ours.len()), ..self }
    }

    /// Marks the family's vector as `[1, 1, heads, 1]`.
    pub const fn on_head_axis(self) -> Self {
        Self { arrangement: Arrangement::OnHeadAxis, ..self }
    }
}
