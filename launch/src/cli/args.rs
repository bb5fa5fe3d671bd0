//! The command line's grammar.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use primus_rt_commands::ExportType;
use primus_rt_runtime::Config;

use super::bench::BenchArgs;
use crate::console::Format;
use crate::context::Context;
use crate::failure::{self, Classified};
use crate::ranks::RanksArg;

/// The most ranks that `plan` and `rehearse` take.
const MOST_PLANNED_RANKS: u64 = 1 << 18;

/// Trains hybrids of Gated DeltaNet, Kimi Delta Attention, Mamba2 and attention, on CPUs and GPUs.
///
/// With no subcommand it trains. Under mpirun, srun or torchrun each process is one rank.
#[derive(Debug, Parser)]
#[command(name = "primus-rt", version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(arg_required_else_help = true, after_help = "To begin: primus-rt init && primus-rt --config run.toml")]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub config: Option<ConfigArgs>,
    #[command(flatten)]
    pub ranks: RanksArg,
    #[command(flatten)]
    pub train: TrainArgs,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Write a commented run.toml that trains as it stands
    Init {
        /// The folder to write it in, made if it is missing
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Tokenize text or conversations (JSON, Parquet, CSV, TSV) into Megatron .bin and .idx files
    Prepare(PrepareArgs),
    /// Download the model and tokenizer, and tokenize text, so that the job needs no network
    Fetch {
        #[command(flatten)]
        config: ConfigArgs,
        // Accepted so that a job's own options can be passed. What is fetched does not depend on it.
        #[command(flatten)]
        ranks: RanksArg,
    },
    /// Measure the loss on the validation data, of a checkpoint or else the starting weights
    Eval(EvalArgs),
    /// Run one step in the config's layout and on one rank, and compare every gradient
    Verify {
        #[command(flatten)]
        config: ConfigArgs,
        #[command(flatten)]
        ranks: RanksArg,
        #[command(flatten)]
        format: Format,
    },
    /// Rank the layouts of a config by memory and step time, without a GPU
    Plan(PlanArgs),
    /// Time one rank of a large job on this GPU, over simulated links
    Rehearse(RehearseArgs),
    /// Write a run's weights as a Hugging Face folder
    Export(ExportArgs),
    /// Turn a model's attention layers into GDN, KDA, Mamba2 or MLA
    Convert(ConvertArgs),
    /// Continue a prompt with a trained model
    Generate(GenerateArgs),
    /// Plot the loss, gradient norm, learning rate, speed and memory of runs, on one HTML page
    Report {
        /// Each run's output.dir, or a folder of runs
        #[arg(required = true, value_name = "RUN_DIR")]
        runs: Vec<PathBuf>,
        /// The page to write. Only an earlier report is replaced
        #[arg(long, value_name = "FILE", default_value = "report.html")]
        out: PathBuf,
    },
    /// Print the run.toml for a Megatron command line or an experiment file of AMD's Primus, and list what it lacks
    Translate {
        /// Primus's YAML file, or the arguments of pretrain_gpt.py or pretrain_mamba.py after `--`
        #[arg(
            required = true,
            value_name = "FILE.yaml | MEGATRON_FLAGS",
            trailing_var_arg = true,
            allow_hyphen_values = true
        )]
        flags: Vec<String>,
    },
    /// Time kernels, training steps and collectives
    Bench(BenchArgs),
    /// Show what this host offers, and check that its kernels and collectives compute correctly
    Doctor {
        #[command(flatten)]
        ranks: RanksArg,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Debug, Args)]
pub(crate) struct ConfigArgs {
    /// The run's settings
    #[arg(long, value_name = "FILE")]
    pub config: PathBuf,
    /// Override a dotted key with a TOML value, or a bare word as a string
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

impl ConfigArgs {
    pub fn load(&self, context: &Context) -> failure::Result<Config> {
        Config::load_with(&context.registry, &self.config, &self.set).classified()
    }
}

#[derive(Debug, Args)]
pub(crate) struct TrainArgs {
    /// Save and exit after this step, without shortening the schedule
    #[arg(long, value_name = "STEP", value_parser = clap::value_parser!(u64).range(1..))]
    pub stop_after: Option<u64>,
    /// Move an existing output.dir aside and start anew, unless the job has been requeued
    #[arg(long)]
    pub fresh: bool,
}

#[derive(Debug, Args)]
#[command(group(clap::ArgGroup::new("model").args(["run", "config"]).required(true)))]
pub(crate) struct EvalArgs {
    /// A run's output.dir or one checkpoint, with the settings that it was saved with
    #[arg(value_name = "RUN_DIR")]
    pub run: Option<PathBuf>,
    /// The run's settings, in place of RUN_DIR
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Override a dotted key with a TOML value, or a bare word as a string
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// The checkpoint's step [default: the newest]
    #[arg(long, value_name = "N")]
    pub step: Option<u64>,
    #[command(flatten)]
    pub ranks: RanksArg,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub(crate) struct ClusterArgs {
    /// The number of GPUs
    #[arg(long, value_name = "N", default_value = "1")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_PLANNED_RANKS))]
    pub ranks: usize,
    /// a100, h100, h200, b200, mi300x or mi355x, in nodes of eight; or a TOML file that describes a node
    #[arg(long, value_name = "NAME", default_value = "h100")]
    pub gpu: String,
}

#[derive(Debug, Args)]
pub(crate) struct RehearseArgs {
    #[command(flatten)]
    pub config: ConfigArgs,
    #[command(flatten)]
    pub cluster: ClusterArgs,
    /// The rank that this GPU plays
    #[arg(long, value_name = "R", default_value = "0")]
    pub rank: usize,
    /// Also time each collective and each kernel
    #[arg(long)]
    pub profile: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub(crate) struct PlanArgs {
    #[command(flatten)]
    pub config: ConfigArgs,
    #[command(flatten)]
    pub cluster: ClusterArgs,
    /// Plan only the config's own layout and train.recompute
    #[arg(long, conflicts_with = "all")]
    pub no_search: bool,
    /// Try every layout of a large job too, however long it takes
    #[arg(long)]
    pub all: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub(crate) struct PrepareArgs {
    /// Files, folders or globs
    #[arg(required = true, value_name = "INPUT")]
    pub inputs: Vec<PathBuf>,
    /// Write PREFIX.bin, PREFIX.idx and PREFIX.json
    #[arg(long, value_name = "PREFIX")]
    pub out: PathBuf,
    /// "bytes", a tokenizer.json, a folder that holds one, or a hub id
    #[arg(long, value_name = "T")]
    pub tokenizer: String,
    /// The token before each document, or "false" for none [default: the tokenizer's]
    #[arg(long, value_name = "TOKEN")]
    pub bos: Option<String>,
    /// The token after each document, or "false" for none [default: the tokenizer's]
    #[arg(long, value_name = "TOKEN")]
    pub eos: Option<String>,
    /// The column with the text, in JSON, Parquet, CSV or TSV
    #[arg(long, default_value = "text")]
    pub field: String,
    /// A Jinja file that renders conversations [default: the tokenizer's template]
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub(crate) struct ExportArgs {
    /// A run's output.dir
    #[arg(value_name = "RUN_DIR")]
    pub run: PathBuf,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// The checkpoint's step [default: the newest]
    #[arg(long, value_name = "N")]
    pub step: Option<u64>,
    /// Write the mean of these steps' checkpoints
    #[arg(long, value_name = "STEP,STEP,...", value_delimiter = ',')]
    pub average: Vec<u64>,
    /// The type of the stored weights [default: f32]
    #[arg(long, value_name = "f32|bf16")]
    pub dtype: Option<ExportType>,
    /// Keep the names and config of this folder or hub id, and copy the tensors that training skips
    #[arg(long, value_name = "DIR")]
    pub base: Option<PathBuf>,
    /// Write a LoRA run's adapters alone, as a folder for PEFT, instead of merging them
    #[arg(long)]
    pub adapter: bool,
    /// The family to export as [default: the run's]
    #[arg(long, value_name = "NAME")]
    pub family: Option<String>,
    /// Start a new file of weights beyond this size [default: 5 GB]
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u64).range(1..))]
    pub shard_size: Option<u64>,
}

#[derive(Debug, Args)]
pub(crate) struct ConvertArgs {
    /// A run, a checkpoint, a Hugging Face folder or a hub id
    #[arg(value_name = "SOURCE")]
    pub source: String,
    /// The mixers, repeated over the attention layers: gdn, kda, mamba2, mla, or attention to keep a layer
    #[arg(long, value_name = "MIXER,MIXER,...", value_delimiter = ',', required = true)]
    pub pattern: Vec<String>,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Set a size of the new mixers, such as model.mla.kv_rank=128 [default: the attention's heads]
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Start the new mixers at random, and not from the attention's projections
    #[arg(long)]
    pub random_mixers: bool,
}

#[derive(Debug, Args)]
pub(crate) struct GenerateArgs {
    /// A run, a checkpoint, a Hugging Face folder or a hub id
    #[arg(value_name = "DIR")]
    pub model: String,
    /// The text to continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: String,
    /// Take the prompt as a user's message, and print the model's reply
    #[arg(long)]
    pub chat: bool,
    /// The most tokens to add [default: 200, or as many as the model has room for]
    #[arg(long, value_name = "N")]
    pub tokens: Option<usize>,
    /// Divides the logits; 0 always takes the likeliest token [default: 0.8]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    pub temperature: Option<f64>,
    /// The same seed gives the same sample [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Where to compute: in f32 on the CPU, in bf16 on a GPU
    #[arg(long, default_value = "auto")]
    pub device: DeviceArg,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum DeviceArg {
    Auto,
    Cpu,
    Cuda,
    Rocm,
}
