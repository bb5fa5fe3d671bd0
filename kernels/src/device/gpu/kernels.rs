//! The kernels that one GPU has loaded.

use std::collections::HashMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::Program;
use super::cache::Cache;
use super::vendor::{Compiler, Context, Function, Module};
use crate::Result;

pub(super) struct Kernels {
    context: Arc<Context>,
    compiler: Compiler,
    cache: Cache,
    loaded: HashMap<Program, Loaded>,
}

struct Loaded {
    module: Module,
    functions: HashMap<&'static str, Function>,
}

impl Kernels {
    pub fn new(context: &Arc<Context>, architecture: &str) -> Result<Self> {
        let compiler = Compiler::new(context.vendor(), architecture)?;
        let cache = Cache::for_user(compiler.identity());
        Ok(Self { context: context.clone(), compiler, cache, loaded: HashMap::new() })
    }

    /// Loads those of `programs` that are new, compiling on every core.
    pub fn load(&mut self, programs: &[Program]) -> Result<()> {
        let cache = &self.cache;
        let compiler = &self.compiler;
        let new: Vec<_> = programs.iter().filter(|program| !self.loaded.contains_key(program)).collect();
        let binaries = new.par_iter().map(|program| cache.get_or_compile(program, || compiler.compile(program)));
        for (program, binary) in new.iter().zip(binaries.collect::<Result<Vec<_>>>()?) {
            let module = Module::load(&self.context, binary)?;
            self.loaded.insert((*program).clone(), Loaded { module, functions: HashMap::new() });
        }
        Ok(())
    }

    pub fn function(&mut self, program: &Program, name: &'static str, shared_bytes: usize) -> Result<Function> {
        let Some(Loaded { module, functions }) = self.loaded.get_mut(program) else {
            self.load(std::slice::from_ref(program))?;
            return self.function(program, name, shared_bytes);
        };
        if let Some(&function) = functions.get(name) {
            return Ok(function);
        }
        let function = module.function(name, shared_bytes)?;
        functions.insert(name, function);
        Ok(function)
    }
}
