//! Reading a rank's place from its launcher's variables.

use crate::{Launcher, Placement, Result};

const SLURM: &str = "SLURM_JOB_ID=7 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=3 PMIX_NAMESPACE=9";

/// The placement under `NAME=VALUE` pairs, of which the first counts.
fn place(variables: &str) -> Result<Option<Placement>> {
    let pairs: Vec<(&str, &str)> = variables.split(' ').filter_map(|pair| pair.split_once('=')).collect();
    Placement::read(&|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
}

#[test]
fn the_innermost_launcher_places_a_rank() {
    let step = format!("SLURM_STEP_ID=0 {SLURM}");
    let cases = [
        // Variables; launcher, rank, size, local rank, whether on one host, whether MPI can start.
        (String::new(), None),
        (SLURM.into(), None),
        (format!("SLURM_STEP_ID=4294967290 {SLURM}"), None),
        ("RANK=1 WORLD_SIZE=2".into(), None),
        (format!("{step} SLURM_STEP_TASKS_PER_NODE=4(x2)"), Some((Launcher::Slurm, 5, 8, 1, false, false))),
        (format!("{step} SLURM_STEP_TASKS_PER_NODE=8 PMIX_RANK=5"), Some((Launcher::Slurm, 5, 8, 1, true, true))),
        (format!("{step} {OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4"), Some((Launcher::OpenMpi, 3, 4, 3, true, true))),
        (
            format!("{step} PMI_RANK=2 PMI_SIZE=6 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2"),
            Some((Launcher::Mpich, 2, 6, 0, false, true)),
        ),
        (
            format!("{step} {OPEN_MPI} TORCHELASTIC_RUN_ID=none RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 LOCAL_WORLD_SIZE=8"),
            Some((Launcher::Torchrun, 9, 16, 1, false, false)),
        ),
    ];
    for (variables, expected) in cases {
        let found = place(&variables).unwrap();
        let found = found.map(|p| (p.launcher, p.rank, p.size, p.local_rank, p.one_host, p.serves_mpi));
        assert_eq!(found, expected, "{variables}");
    }
}

#[test]
fn a_wrong_variable_is_named() {
    for wrong in ["OMPI_COMM_WORLD_RANK=4", "OMPI_COMM_WORLD_SIZE=0", "OMPI_COMM_WORLD_LOCAL_RANK=x"] {
        let error = place(&format!("{wrong} {OPEN_MPI}")).unwrap_err();
        let (name, value) = wrong.split_once('=').unwrap();
        assert!(error.is_refusal() && error.to_string().starts_with(&format!("{name} = {value:?}")), "{error}");
    }
}

#[test]
fn the_key_follows_job_step_and_restart_but_not_the_rank() {
    let key = |variables: &str| place(&format!("{variables} SLURM_STEP_ID=0 {SLURM}")).unwrap().unwrap().key;
    assert_eq!(key(""), key("SLURM_PROCID=0 SLURM_LOCALID=0"));
    for other in ["SLURM_JOB_ID=8", "SLURM_STEP_ID=1", "SLURM_RESTART_COUNT=1"] {
        assert_ne!(key(""), key(other));
    }
}

#[test]
fn ranks_take_gpus_of_their_own() {
    let task = |local: usize| place(&format!("SLURM_LOCALID={local} SLURM_STEP_ID=0 {SLURM}")).unwrap().unwrap();
    assert_eq!([task(0).gpu(1), task(1).gpu(1), task(0).gpu(2), task(1).gpu(2)], [0, 0, 0, 1]);
}
