//! What to tell a user who wrote an unknown key: the key that was probably meant, or else the keys that exist.

use std::collections::BTreeSet;

/// The advice that ends the error for the unknown dotted `key`.
pub(super) fn advice(key: &str, known: &[String]) -> String {
    let key = key.to_lowercase();
    let near = nearest(&key, known);
    if !near.is_empty() {
        return format!("did you mean {}?", near.join(" or "));
    }
    let mut table = split(&key).0;
    while !table.is_empty() && entries(table, known).is_empty() {
        table = split(table).0;
    }
    let names = Vec::from_iter(entries(table, known)).join(", ");
    if table.is_empty() { format!("the tables are {names}") } else { format!("[{table}] has {names}") }
}

/// The known keys that are nearest to `key`, if any is near: misspelled, in the wrong table, or with words left out.
fn nearest<'a>(key: &str, known: &'a [String]) -> Vec<&'a str> {
    let (table, name) = split(key);
    // A key of a table that does not exist, such as another program's, is not a misplaced key of ours.
    let may_be_misplaced = known.iter().any(|other| typos(table, split(other).0).is_some()) || table.is_empty();
    // The tables inside one table, such as those of two mixers, are alternatives: one's key is no use to the other.
    let is_inner = table.contains('.') && known.iter().any(|other| split(other).0 == table);
    let distance = |other: &str| {
        let (other_table, other_name) = split(other);
        match (typos(table, other_table), typos(name, other_name)) {
            _ if is_inner && other_table != table && split(other_table).0 == split(table).0 => None,
            (Some(in_table), Some(in_name)) => Some((0, in_table + in_name)),
            (None, Some(0)) if may_be_misplaced => Some((1, 0)),
            (Some(in_table), None) if has_words(name, other_name) || has_words(other_name, name) => Some((2, in_table)),
            (None, Some(in_name)) if may_be_misplaced => Some((3, in_name)),
            // Such as `model.attention_heads`, or `moe.experts` for `model.moe.experts`.
            _ => (typos(key, other) == Some(0) || other.ends_with(&format!(".{key}"))).then_some((0, 0)),
        }
    };
    let least = known.iter().filter_map(|other| distance(other)).min();
    let nearest = known.iter().map(String::as_str).filter(|other| least.is_some() && distance(other) == least);
    Vec::from_iter(nearest.collect::<BTreeSet<_>>())
}

/// The number of edits between two words, if it is at most a quarter of the longer. Separators do not count.
fn typos(a: &str, b: &str) -> Option<usize> {
    let [a, b] = [a, b].map(|word| word.replace(['_', '-', '.'], ""));
    let edits = strsim::damerau_levenshtein(&a, &b);
    (4 * edits <= a.len().max(b.len())).then_some(edits)
}

/// Whether `name` has every word of `part`, as `warmup_steps` has `warmup`.
fn has_words(name: &str, part: &str) -> bool {
    part.split('_').all(|word| name.split('_').any(|other| other == word))
}

/// A dotted key's table, and its name in that table.
fn split(key: &str) -> (&str, &str) {
    key.rsplit_once('.').unwrap_or(("", key))
}

/// The names of the keys and tables directly inside `table`, which is empty for the top level.
fn entries<'a>(table: &str, known: &'a [String]) -> BTreeSet<&'a str> {
    let prefix = if table.is_empty() { String::new() } else { format!("{table}.") };
    known.iter().filter_map(|key| key.strip_prefix(&prefix)?.split('.').next()).collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::Config;

    fn refusal(key: &str) -> String {
        let config = "model = { hidden_size = 8, layers = 1 }\ndata = { train = 'mock', seq_len = 8 }\n\
                      train = { steps = 1, global_batch = 1 }";
        Config::parse(config, Path::new("run.toml"), &[format!("{key}=1")]).unwrap_err().to_string()
    }

    #[test]
    fn a_near_key_is_suggested() {
        let cases = [
            ("optimizer.warmup", "optimizer.warmup_steps"),
            ("train.warmup_steps", "optimizer.warmup_steps"),
            ("train.warmup_step", "optimizer.warmup_steps"),
            ("model.num_layers", "model.layers"),
            ("checkpoints.keep", "checkpoint.keep"),
            ("checkpoint.keep-every", "checkpoint.keep_every"),
            ("model.attention_window", "model.attention.window"),
            ("mla.q_rank", "model.mla.q_rank"),
            ("model.gdn.heads", "model.gdn.key_heads or model.gdn.value_heads"),
            ("train.batch", "train.global_batch or train.micro_batch"),
        ];
        for (key, want) in cases {
            let message = refusal(key);
            assert!(message.ends_with(&format!("unknown key; did you mean {want}?")), "{message}");
        }
        // `kda` is within two letters of `mla`, which has `heads`.
        assert!(refusal("model.kda.heads").contains("did you mean model.kda.key_heads or model.kda.value_heads?"));
    }

    #[test]
    fn a_key_that_is_near_none_gets_the_keys_that_exist() {
        let cases = [
            ("adapter.rank", "the tables are checkpoint, "),
            ("peft.size", "the tables are checkpoint, "),
            ("wandb.project", "the tables are checkpoint, "),
            ("model.dropout", "[model] has attention, "),
            ("model.vision.depth", "[model] has attention, "),
            ("eval.harness", "[eval] has batches, every"),
        ];
        for (key, want) in cases {
            let message = refusal(key);
            assert!(message.contains(&format!("{key} = 1: unknown key; {want}")), "{message}");
        }
        assert!(!refusal("adapter.rank").contains("q_rank"));
    }
}
