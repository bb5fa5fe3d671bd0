//! Selects tensors by a glob over the names that the model's family gives them.

use std::collections::BTreeSet;

use glob::Pattern;

use super::{Export, FileTensor};

impl Export {
    /// Our names of the tensors whose name in the family matches the glob `pattern`, in which `*` also matches dots.
    ///
    /// If there is none, the error says what is wrong with the pattern and how to correct it.
    pub fn matching(&self, pattern: &str) -> Result<BTreeSet<String>, String> {
        select(&Vec::from_iter(&self.tensors), pattern)
    }

    /// As [`Self::matching`], but only among the tensors that have a gradient.
    pub fn matching_with_gradients(&self, pattern: &str) -> Result<BTreeSet<String>, String> {
        select(&Vec::from_iter(self.with_gradients()), pattern).map_err(|problem| match self.matching(pattern) {
            Ok(_) => {
                "no tensor that it matches trains; remove it, or match a LoRA's factors, such as \"*.lora_B.*\"".into()
            }
            Err(_) => problem,
        })
    }
}

fn select(tensors: &[&FileTensor], pattern: &str) -> Result<BTreeSet<String>, String> {
    let glob = Pattern::new(pattern).map_err(|error| format!("it is no glob ({}); use *, ? and [0-9]", error.msg))?;
    let matched = tensors.iter().filter(|tensor| glob.matches(&tensor.name));
    let names: BTreeSet<_> = matched.flat_map(|tensor| &tensor.parts).map(|(ours, _)| ours.name.clone()).collect();
    if !names.is_empty() {
        return Ok(names);
    }
    let words: Vec<_> = pattern.split(['.', '*']).filter(|word| !word.is_empty()).collect();
    let shared_words = |tensor: &FileTensor| words.iter().filter(|word| tensor.name.contains(*word)).count();
    let nearest = tensors.iter().rev().max_by_key(|tensor| shared_words(tensor));
    let example = nearest.map(|tensor| tensor.name.as_str()).unwrap_or_default();
    Err(format!("it matches no tensor; write a glob over whole names, such as {example:?}"))
}
