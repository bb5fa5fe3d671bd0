//! The `primus-rt` binary.

fn main() -> std::process::ExitCode {
    primus_rt::Program::new().main()
}
