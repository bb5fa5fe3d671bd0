//! Tests that need the vendors' compilers, libraries or headers, but no GPU.

mod amd;
pub mod bindings;
mod signature;

use std::collections::HashSet;
use std::path::Path;

use rayon::prelude::*;

use self::signature::with_signature_checks;
use crate::check::cases;
use crate::device::gpu::vendor::Compiler;
use crate::device::gpu::{Arch, Limits, Program};
use crate::device::meta::Meta;
use crate::{Device, Vendor};

/// A meta device that has run all of `self_check`'s cases.
fn checked(limits: Limits) -> Meta {
    let meta = Meta::new(limits);
    for (name, case) in cases::ALL {
        case(&Device::Meta(meta.clone())).unwrap_or_else(|error| panic!("{name}: {error}"));
    }
    meta
}

/// A meta device that has also run the largest attention heads, which have tilings of their own and fill shared memory.
/// Each runs both with dS stored and with dS recomputed.
fn stretched(limits: Limits) -> Meta {
    let meta = checked(limits);
    for dims in [[192, 128], [256, 256]] {
        for offset in [0, 1] {
            cases::attention_at(&Device::Meta(meta.clone()), dims, offset).unwrap();
        }
    }
    meta
}

/// Where ptxas cannot prove that wgmmas may overlap, it serializes them, and only notes that in its report.
#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_hoppers_kernels_with_their_signatures_and_without_serializing_wgmma() {
    let meta = stretched(Limits::H100);
    let compiler = Compiler::new(Vendor::Nvidia, "sm_90a").unwrap();
    let launches = meta.launches();
    let check = |program: &Program| match compiler.ptxas_report(&with_signature_checks(program, &launches)) {
        Ok(report) => {
            (report.contains("serialized") || !report.contains("registers")).then(|| format!("{program}: {report}"))
        }
        Err(error) => Some(error.to_string()),
    };
    let faults: Vec<_> = meta.programs().par_iter().filter_map(check).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_portable_kernels_with_the_signatures_that_their_launches_assume() {
    let a100 = Limits { sms: 108, shared_bytes: 163 << 10, arch: Arch::Sm80, fp8: false, ..Limits::H100 };
    let b200 = Limits { sms: 148, arch: Arch::Sm80, mxfp8: true, ..Limits::H100 };
    let metas = [("sm_80", checked(a100)), ("sm_100", checked(b200))];
    for (architecture, meta) in metas {
        let compiler = Compiler::new(Vendor::Nvidia, architecture).unwrap();
        let launches = meta.launches();
        let compile = |program| compiler.compile(&with_signature_checks(program, &launches));
        meta.programs().par_iter().for_each(|program| match compile(program) {
            Ok(binary) => assert!(binary.starts_with(b"\x7fELF"), "{program} gave no cubin"),
            Err(error) => panic!("{error}"),
        });
    }
}

/// Makes sure that no kernel is missing from `doctor`, nor from the tests that compile kernels and check their
/// signatures.
#[test]
fn the_self_check_launches_every_kernel() {
    let sources = sources_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(sources.len() > 20);
    let mut missing = Vec::new();
    let metas = [Limits::H100, Limits::MI300X, Limits::MI355X].map(checked);
    for meta in &metas {
        let launched: HashSet<_> =
            meta.launches().iter().map(|launch| (launch.program.source.name, launch.kernel)).collect();
        for Program { source, .. } in meta.programs() {
            let declared = kernels_in(source.text).map(|name| (source.name, name));
            missing.extend(declared.filter(|kernel| !launched.contains(kernel)).map(|(_, name)| name));
        }
        // Only Hopper's own sources may be left out on another card.
        let is_run = |source: &str| launched.iter().any(|(name, _)| *name == source);
        let due = sources.iter().filter(|source| source.starts_with("hopper_") == (meta.limits.arch == Arch::Sm90));
        missing.extend(due.map(String::as_str).filter(|source| !is_run(source)));
    }
    missing.sort();
    missing.dedup();
    assert!(missing.is_empty(), "no case runs {missing:?}");
}

/// The names after each `KERNEL(…)`, but for those that a macro stands for.
fn kernels_in(text: &str) -> impl Iterator<Item = &str> {
    text.split("KERNEL(").skip(1).filter_map(|rest| {
        let mut depth = 1;
        let end = rest.find(|c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            depth == 0
        });
        let name = rest[end.unwrap() + 1..].split('(').next().unwrap().trim();
        name.starts_with(char::is_lowercase).then_some(name)
    })
}

fn sources_in(path: &Path) -> Vec<String> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources_in(&entry.unwrap().path())).collect(),
        Err(_) if path.extension() == Some("cu".as_ref()) => vec![path.file_name().unwrap().to_string_lossy().into()],
        Err(_) => Vec::new(),
    }
}
