//! The command line's grammar.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};

/// The most ranks that `--ranks` starts. CPU ranks keep a channel for each pair of them.
const MOST_RANKS: u64 = 256;

/// Trains Gated DeltaNet and Kimi Delta Attention language models, on CPUs and GPUs.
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
    /// Tokenise text, JSON Lines or Parquet into Megatron .bin and .idx files
    Prepare(PrepareArgs),
    /// Measure the loss on the validation data, of the newest checkpoint or else the starting weights
    Eval {
        #[command(flatten)]
        config: ConfigArgs,
        #[command(flatten)]
        ranks: RanksArg,
        #[command(flatten)]
        format: Format,
    },
    /// Time kernels and training steps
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

#[derive(Clone, Copy, Debug, Args)]
pub(crate) struct RanksArg {
    /// Run N ranks on this host: a process per GPU, or CPU threads [default: 1]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_RANKS))]
    pub ranks: Option<usize>,
}

#[derive(Clone, Copy, Debug, Args)]
pub(crate) struct Format {
    /// Print one JSON value on standard output
    #[arg(long)]
    pub json: bool,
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
pub(crate) struct PrepareArgs {
    /// Files, folders or globs
    #[arg(required = true, value_name = "INPUT")]
    pub inputs: Vec<PathBuf>,
    /// Write PREFIX.bin, PREFIX.idx and PREFIX.json
    #[arg(long, value_name = "PREFIX")]
    pub out: PathBuf,
    /// "bytes", a tokenizer.json, or a folder that holds one
    #[arg(long, value_name = "T")]
    pub tokenizer: String,
    /// The token before each document, or "false" for none [default: the tokenizer's]
    #[arg(long, value_name = "TOKEN")]
    pub bos: Option<String>,
    /// The token after each document, or "false" for none [default: the tokenizer's]
    #[arg(long, value_name = "TOKEN")]
    pub eos: Option<String>,
    /// The column of JSON Lines or Parquet
    #[arg(long, default_value = "text")]
    pub field: String,
}

#[derive(Debug, Args)]
pub(crate) struct BenchArgs {
    /// What to time [default: every case on a GPU, the two smallest on the CPU]
    #[arg(value_name = "CASE", value_parser = crate::commands::bench::names())]
    pub cases: Vec<String>,
    /// Also time each GPU kernel
    #[arg(long)]
    pub profile: bool,
    #[command(flatten)]
    pub ranks: RanksArg,
    #[command(flatten)]
    pub format: Format,
}
