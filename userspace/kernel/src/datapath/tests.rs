use fairlead_abi::{IfIndex, Mac, Port, Protocol, Tuple};

use super::*;
use crate::objects::PROGRAMS;
use crate::test_run::{self, Place, Verdict};
use crate::tracer::frame;

/// No kernel here preempts a program, so the test plays the runs that were preempted.
#[test]
fn a_preempted_run_keeps_its_scratch_value() {
    let mut loader = Loader::new(FlowSizes::both(1), None);
    loader.constants.preemptible = 1;
    let (ebpf, _) = loader.create_maps(PROGRAMS).unwrap();
    let scratch = share_map(&ebpf, registry::SCRATCH).unwrap();
    let programs = Programs::new(ebpf, None);
    let [free, taken] = [0_u64, 1].map(|word| word.to_ne_bytes().repeat(scratch.value_bytes() / 8));
    let set = |slot: u32, value| scratch.update(&slot.to_ne_bytes(), value).unwrap();
    let get = |slot: u32| {
        let mut value = free.clone();
        scratch.lookup(&slot.to_ne_bytes(), &mut value).unwrap();
        value
    };

    for addresses in [["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]] {
        let [source, destination] = addresses.map(|it| it.parse::<std::net::IpAddr>().unwrap());
        let tuple = Tuple {
            source: source.into(),
            destination: destination.into(),
            source_port: Port::new(40_000),
            destination_port: Port::new(80),
        };
        let run = || {
            let place = Place::Tc {
                device: IfIndex::LOOPBACK,
                arrived_on: IfIndex::NONE,
            };
            let program = programs.fd(programs::FROM_HOST).unwrap();
            let frame = frame::first_packet(Mac::default(), &tuple, Protocol::TCP);
            test_run::run(program, place, &frame, 3).unwrap().verdict
        };
        let last = scratch.capacity() - 1;
        (0..last).for_each(|slot| set(slot, &taken));
        set(last, &free);
        assert_eq!(run(), Verdict::Pass);
        assert!((0..last).all(|slot| get(slot) == taken));
        assert!(get(last) != free);

        set(last, &taken);
        assert_eq!(run(), Verdict::Drop);
        assert!(get(last) == taken);
    }
}
