//! Compiling for AMD's GPUs, and reading the result.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use rayon::prelude::*;

use super::{stretched, with_signature_checks};
use crate::Vendor;
use crate::device::gpu::vendor::library::{Opened, Search};
use crate::device::gpu::vendor::{Compiler, amd};
use crate::device::gpu::{Grid, Limits, Program};

/// The starts of the names of the sources whose kernels must use MFMA.
const ON_MATRIX_CORES: [&str; 3] = ["attention", "delta", "grouped"];

#[test]
#[ignore = "needs hipRTC and LLVM 22"]
fn hiprtc_compiles_every_kernel_for_gfx942() {
    let compiler = Compiler::new(Vendor::Amd, "gfx942").unwrap();
    assert_all_fit(Limits::MI300X, |program, binary| {
        std::fs::write(binary, compiler.compile(program).map_err(|error| error.to_string())?).unwrap();
        Ok(())
    });
}

/// hipRTC knows this architecture only from ROCm 7 on. So a later clang gets hipRTC's options and built-in header.
/// It stops before linking, for which it would need ROCm 7's device libraries.
#[test]
#[ignore = "needs hipRTC, and clang and LLVM 22"]
fn clang_compiles_every_kernel_for_gfx950() {
    const AS_HIPRTC: &str = "-x hip --offload-device-only --no-gpu-bundle-output -nogpulib -nogpuinc -w \
                             -S -Xclang -emit-obj -D__HIPCC_RTC__ -D__AMDGCN_WAVEFRONT_SIZE=64 -include hiprtc_runtime.h";
    let built_in = built_in_header();
    assert_all_fit(Limits::MI355X, |program, binary| {
        let folder = binary.parent().unwrap();
        let sources = program.headers().chain([program.source]).map(|source| (source.name, source.text.as_bytes()));
        for (name, text) in sources.chain([("hiprtc_runtime.h", built_in)]) {
            std::fs::write(folder.join(name), text).unwrap();
        }
        let mut clang = Command::new("clang-22");
        clang.current_dir(folder).args(AS_HIPRTC.split_whitespace()).args(amd::compiler_options("gfx950"));
        clang.args(program.defines.iter().map(|(name, value)| format!("-D{name}={value}")));
        output(clang.arg(program.source.name).arg("-o").arg(binary)).map(drop)
    });
}

fn built_in_header() -> &'static [u8] {
    let files = &["libhiprtc-builtins.so"];
    let search = Search { name: files[0], files, newest: "__hipRTC_header", ..amd::COMPILER };
    let library = Opened::find(Vendor::Amd, &search).unwrap();
    // SAFETY: the symbols are an array and its length, in a library that stays loaded.
    unsafe {
        let len = *library.symbol::<*const u32>("__hipRTC_header_size").get().unwrap();
        std::slice::from_raw_parts(library.symbol(search.newest).get().unwrap(), len as usize)
    }
}

/// Asserts that every kernel compiles and fits the GPU. `compile` writes a program's binary to a path in an empty
/// folder.
fn assert_all_fit(limits: Limits, compile: impl Fn(&Program, &Path) -> Result<(), String> + Sync) {
    let meta = stretched(limits);
    let programs = meta.programs();
    let launches = meta.launches();
    let check = |program: &Program| {
        let folder = tempfile::tempdir().unwrap();
        let binary = folder.path().join("binary");
        compile(&with_signature_checks(program, &launches), &binary)?;
        let own = launches.iter().filter(|launch| launch.program == *program);
        let grids: HashMap<_, _> = own.map(|launch| (launch.kernel, &launch.grid)).collect();
        grids.into_iter().try_for_each(|(kernel, grid)| check_kernel(program, &binary, kernel, grid, limits))
    };
    let fault = |program| check(program).err().map(|fault| format!("{program}: {fault}"));
    let faults: Vec<_> = programs.par_iter().filter_map(fault).collect();
    assert!(faults.is_empty(), "{} of {} programs fail:\n{}", faults.len(), programs.len(), faults.join("\n"));
    println!("{} programs, {} launches", programs.len(), launches.len());
}

/// Checks what HIP would check of a launch, and the use of the matrix cores.
fn check_kernel(program: &Program, binary: &Path, kernel: &str, grid: &Grid, limits: Limits) -> Result<(), String> {
    let notes = output(Command::new("llvm-readelf-22").arg("--notes").arg(binary))?;
    let is_own = |entry: &&str| entry.contains(&format!(" {kernel}.kd\n"));
    let entry = notes.split("\n  - ").find(is_own).ok_or(format!("it has no kernel {kernel}"))?;
    let field = |name: &str| -> usize {
        entry.lines().find_map(|line| line.trim().strip_prefix(name)?.trim().parse().ok()).expect(name)
    };
    let shared = field(".group_segment_fixed_size:") + grid.shared_bytes;
    let scratch = field(".private_segment_fixed_size:");
    let code = output(Command::new("llvm-objdump-22").arg(format!("--disassemble-symbols={kernel}")).arg(binary))?;
    let mfmas = code.matches("v_mfma_").count();
    println!("{kernel} of {program}: {shared} bytes shared, {scratch} of scratch, {mfmas} MFMA");
    let needs_mfma = ON_MATRIX_CORES.iter().any(|start| program.source.name.starts_with(start));
    let faults = [
        (shared > limits.shared_bytes, format!("takes {shared} bytes of shared memory")),
        (field(".wavefront_size:") != limits.arch.warp(), "has waves of another size".into()),
        (grid.threads > field(".max_flat_workgroup_size:"), format!("cannot have {} threads", grid.threads)),
        (needs_mfma && mfmas == 0, "has no MFMA instruction".into()),
    ];
    faults.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, fault)| Err(format!("{kernel} {fault}")))
}

fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}
