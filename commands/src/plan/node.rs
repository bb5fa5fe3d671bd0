//! The machines that a plan is for.

use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;

use primus_rt_collectives::Links;
use primus_rt_kernels::Card;
use primus_rt_runtime::{Error, Result};
use serde::Deserialize;

const MOST_BYTES: u64 = 1 << 16;
const KEYS: &str =
    "like, gpus, memory_gib, memory_gb_per_s, bf16_tflops, fp8_tflops, link_gb_per_s, network_gb_per_s and one_queue";

/// The built-in nodes: eight GPUs each, with a network port of 400 Gb/s for each GPU, or 200 for an A100.
const KNOWN: [(&str, Card, Links); 6] = [
    ("A100", Card::A100, Links { between: 25e9, ..eight(300e9) }),
    ("H100", Card::H100, eight(450e9)),
    ("H200", Card::H200, eight(450e9)),
    ("B200", Card::B200, eight(900e9)),
    ("MI300X", Card::MI300X, amd(448e9)),
    ("MI355X", Card::MI355X, amd(538e9)),
];

const fn eight(inside: f64) -> Links {
    Links { node_size: 8, nodes: 1, inside, is_switched: true, between: 50e9, has_one_queue: false }
}

const fn amd(inside: f64) -> Links {
    Links { is_switched: false, has_one_queue: true, ..eight(inside) }
}

/// A kind of GPU, and the links that join a cluster of them.
#[derive(Clone, Debug)]
pub struct Node {
    pub(super) name: String,
    pub(crate) card: Card,
    pub(super) links: Links,
}

/// A user's file that describes a node. A key that it leaves out has the value of the built-in node that it is `like`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Description {
    like: Option<String>,
    gpus: Option<u32>,
    memory_gib: Option<f64>,
    memory_gb_per_s: Option<f64>,
    bf16_tflops: Option<f64>,
    fp8_tflops: Option<f64>,
    link_gb_per_s: Option<f64>,
    network_gb_per_s: Option<f64>,
    one_queue: Option<bool>,
}

impl Node {
    /// The built-in node that `gpu` names, in any letter case, or else the node that the TOML file at that path
    /// describes.
    pub fn new(gpu: &str) -> Result<Self> {
        let described = || match File::open(Path::new(gpu)) {
            Ok(file) => Self::read(gpu, file).map_err(|problem| Error::refused(format!("{gpu}: {problem}"))),
            Err(cause) => Err(Error::refused(format!(
                "--gpu {gpu:?}: it is no known GPU, and no file: {cause}; use {}, or a TOML file with some of {KEYS}",
                names()
            ))),
        };
        Self::known(gpu).map_or_else(described, Ok)
    }

    fn known(name: &str) -> Option<Self> {
        let (name, card, links) = KNOWN.into_iter().find(|known| known.0.eq_ignore_ascii_case(name.trim()))?;
        Some(Self { name: name.into(), card, links })
    }

    fn read(name: &str, file: File) -> Result<Self, String> {
        let mut text = String::new();
        let read = file.take(MOST_BYTES).read_to_string(&mut text);
        if read.map_err(|cause| format!("{cause}; give --gpu a TOML file in UTF-8"))? as u64 == MOST_BYTES {
            return Err(format!("a node's description is under {} KiB; is this the right file?", MOST_BYTES >> 10));
        }
        let given: Description = toml::from_str(&text)
            .map_err(|error| format!("{}; a node has the keys {KEYS}", error.to_string().trim_end()))?;
        let like = given.like.as_deref().unwrap_or("h100");
        let Self { mut card, mut links, .. } =
            Self::known(like).ok_or_else(|| format!("like = {like:?}: use {}", names()))?;

        let gib = f64::from(1 << 30);
        let fp8_gain = card.fp8_flops / card.bf16_flops;
        let gpus = figure("gpus", given.gpus.map(f64::from), 1.0..=1024.0, 1.0)?;
        links.node_size = gpus.map_or(links.node_size, |gpus| gpus as usize);
        card.memory = figure("memory_gib", given.memory_gib, 2.0..=4096.0, gib)?.map_or(card.memory, |b| b as u64);
        let gigabytes = |key, value| figure(key, value, 0.01..=1e6, 1e9);
        card.bytes_per_s = gigabytes("memory_gb_per_s", given.memory_gb_per_s)?.unwrap_or(card.bytes_per_s);
        links.inside = gigabytes("link_gb_per_s", given.link_gb_per_s)?.unwrap_or(links.inside);
        links.between = gigabytes("network_gb_per_s", given.network_gb_per_s)?.unwrap_or(links.between);
        links.has_one_queue = given.one_queue.unwrap_or(links.has_one_queue);
        let teraflops = |key, value| figure(key, value, 0.1..=1e6, 1e12);
        card.bf16_flops = teraflops("bf16_tflops", given.bf16_tflops)?.unwrap_or(card.bf16_flops);
        card.fp8_flops = teraflops("fp8_tflops", given.fp8_tflops)?.unwrap_or(card.bf16_flops * fp8_gain);
        Ok(Self { name: name.into(), card, links })
    }
}

fn figure(key: &str, value: Option<f64>, range: RangeInclusive<f64>, unit: f64) -> Result<Option<f64>, String> {
    match value {
        Some(value) if !range.contains(&value) => {
            Err(format!("{key} = {value}: use a number from {} to {}", range.start(), range.end()))
        }
        _ => Ok(value.map(|value| value * unit)),
    }
}

fn names() -> String {
    KNOWN.map(|known| known.0.to_lowercase()).join(", ")
}
