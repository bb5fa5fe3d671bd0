//! The flags of Megatron-LM and Megatron-DeepSpeed, or an experiment file of AMD's Primus, as a `run.toml`.

mod adapters;
mod data;
mod experiment;
mod experts;
mod flags;
mod frequency;
mod groups;
mod layers;
mod model;
mod parallel;
mod reasons;
mod recurrent;
#[cfg(test)]
mod tests;
mod training;
mod yaml;

use std::fmt;
use std::path::Path;

use primus_rt_model::ModelSpec;
use primus_rt_runtime::config::{ModelConfig, Resolved};
use primus_rt_runtime::setup::adapt_spec;
use primus_rt_runtime::{Config, Error, Result};

use self::flags::{Fate, Flags};

/// The longest time limit that a config takes: thirty years. Megatron-DeepSpeed's scripts give more to mean no limit.
const MOST_MINUTES: i64 = 16_000_000;

/// A config, with lists of the flags that it does not carry over. It displays as a `run.toml` with the lists as
/// comments.
#[derive(Clone, Debug)]
pub struct Translation {
    config: String,
    refused: Vec<String>,
    lost: Vec<String>,
    needless: Vec<String>,
}

struct Translator {
    flags: Flags,
    config: Resolved,
}

/// A flag that only changes its name: its spellings, its key, and its type with Megatron's default.
type Row = (&'static str, &'static str, Type);

enum Type {
    Whole(Option<i64>),
    Real(Option<f64>),
    /// The flag is in minutes, and the key in seconds.
    Minutes,
    /// The key is true with the flag, and is left out without it.
    Switch,
}

/// Translates the arguments of Megatron's `pretrain_gpt.py` or `pretrain_mamba.py`. If the first is a YAML file, it is
/// an experiment of AMD's Primus, and the others override it.
///
/// A malformed value, an unreadable file and an architecture that a config cannot describe are errors.
pub fn translate(arguments: &[String]) -> Result<Translation> {
    let flags = match arguments {
        [file, more @ ..] if experiment::is_file(file) => experiment::flags(file.as_ref())?.parse(more)?,
        _ => Flags::default().parse(arguments)?,
    };
    let mut translator = Translator { flags, config: Resolved::default() };
    translator.model()?;
    translator.check_architecture()?;
    let has_validation = translator.data()?;
    translator.training()?;
    let lora_fault = translator.lora()?;
    translator.parallel()?;
    translator.intervals(has_validation)?;
    translator.decoupled_rate()?;

    let config = translator.config.to_string();
    // The loader itself says what training would refuse, under a heading if there are several faults.
    let refusal = Config::parse(&config, Path::new("run.toml"), &[]).err().map(|error| error.to_string());
    let faults = refusal.iter().flat_map(|text| text.lines());
    let faults = faults.filter_map(|line| line.strip_prefix("  ").or(line.strip_prefix("run.toml: ")));
    let refused = faults.chain(lora_fault.as_deref()).map(printable);
    let mut translation = Translation { refused: refused.collect(), config, lost: Vec::new(), needless: Vec::new() };
    for flag in translator.flags.iter() {
        let (list, why) = match (&flag.fate, reasons::why_needless(&flag.name)) {
            (Fate::Carried, _) => continue,
            (Fate::Unread, _) if flag.is_default => continue,
            (Fate::Left(why) | Fate::Blocks(why), _) => (&mut translation.lost, why.as_str()),
            (Fate::Unread, Some(why)) => (&mut translation.needless, why),
            (Fate::Unread, None) => (&mut translation.lost, reasons::why_lost(&flag.name)),
        };
        list.push(printable(&format!("{}: {why}", flag.shown)));
    }
    Ok(translation)
}

impl Translator {
    /// Refuses flags that make the model another than the config's.
    fn check_architecture(&self) -> Result<()> {
        let blocking = self.flags.iter().filter_map(|flag| {
            let why = match &flag.fate {
                Fate::Blocks(why) => why.clone(),
                Fate::Unread => reasons::why_blocking(&flag.name)?,
                _ => return None,
            };
            Some(format!("\n  {}", printable(&format!("{}: {why}", flag.shown))))
        });
        match blocking.collect::<String>() {
            lines if lines.is_empty() => Ok(()),
            lines => Err(Error::refused(format!(
                "there is no config, since these decide the architecture and cannot be carried over; leave them out \
                 to translate the model without them:{lines}"
            ))),
        }
    }

    /// The architecture in `[model]` with a vocabulary of `vocab_size`, whatever the other tables lack. There is none if
    /// training would refuse it.
    fn spec(&self, vocab_size: usize) -> Option<ModelSpec> {
        let mut alone =
            Resolved::parse("data = { train = 'mock', seq_len = 2 }\ntrain = { steps = 1, global_batch = 1 }");
        alone.set("model", self.config.get::<toml::Value>("model")?);
        let config = Config::parse(&alone.to_string(), Path::new("run.toml"), &[]).ok()?;
        let ModelConfig::Sizes(mut sizes) = config.model.clone() else { return None };
        sizes.vocab_size = None;
        adapt_spec(&config, sizes.spec(vocab_size).ok()?).ok()
    }

    fn carry(&mut self, rows: &[Row]) -> Result<()> {
        let Self { flags, config } = self;
        for (names, key, kind) in rows {
            match *kind {
                Type::Whole(default) => config.set(key, flags.whole(names)?.or(default)),
                Type::Real(default) => config.set(key, flags.real(names)?.or(default)),
                Type::Minutes => config.set(key, flags.whole(names)?.map(|minutes| minutes.min(MOST_MINUTES) * 60)),
                Type::Switch => config.set(key, flags.switch(names)?.then_some(true)),
            }
        }
        Ok(())
    }
}

impl Translation {
    /// Each list that has entries, as a heading and an indented line for each.
    pub fn lists(&self) -> impl Iterator<Item = String> {
        let lists = [
            ("Training refuses this config until these are changed:", &self.refused),
            ("Not carried over, so the run may differ from Megatron's:", &self.lost),
            ("Not carried over, and not needed here:", &self.needless),
        ];
        let filled = lists.into_iter().filter(|(_, entries)| !entries.is_empty());
        filled.map(|(heading, entries)| format!("{heading}\n  {}", entries.join("\n  ")))
    }
}

impl fmt::Display for Translation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# Translated from Megatron's flags and defaults. Paths are relative to this file.")?;
        for list in self.lists() {
            writeln!(f, "#\n# {}", list.replace('\n', "\n# "))?;
        }
        write!(f, "\n{}", self.config)
    }
}

/// Escapes control characters, so that a user's text cannot end a TOML comment or control a terminal.
fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}
