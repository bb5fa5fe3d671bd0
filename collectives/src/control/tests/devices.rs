use crate::control::coordinator;
use crate::control::wire::DeviceInfo;

#[test]
fn ranks_that_share_a_gpu_or_mix_devices_conflict() {
    let gpu = |card: u8, host: Option<&str>| DeviceInfo::Gpu {
        uuid: [card; 16],
        host_id: host.map(Into::into),
        nccl_id: vec![],
    };
    let conflict = |devices: [DeviceInfo; 2]| coordinator::conflict(&devices.each_ref());
    assert_eq!(conflict([gpu(0, None), gpu(1, None)]), None);
    assert_eq!(conflict([gpu(0, Some("a")), gpu(0, Some("b"))]), None);
    assert_eq!(conflict([DeviceInfo::Cpu, DeviceInfo::Cpu]), None);
    assert!(conflict([gpu(0, None), gpu(0, None)]).unwrap().contains("ranks 0 and 1 would share one GPU"));
    assert!(conflict([DeviceInfo::Cpu, gpu(0, None)]).unwrap().contains("rank 1 has a GPU and rank 0 has none"));
}
