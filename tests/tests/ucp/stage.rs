//! Stops a transfer between two workers of one thread at any stage.

use crate::peer::{Subject, drive, guarded};
use rucx_tests::Patience;
use ucp::{Endpoint, Memory, Region, RegionOptions, RemoteRegion, Request, Worker};

/// Two workers that take turns when the test says so.
pub struct Stage<'a> {
    pub workers: [&'a Worker; 2],
    pub endpoints: [Endpoint; 2],
    pub region: Region,
    pub remote: RemoteRegion,
}

impl<'a> Stage<'a> {
    pub fn new(ours: &'a Worker, theirs: &'a Worker, len: usize) -> Self {
        let endpoint = ours.connect(theirs.address()).unwrap();
        let alone = ours.address() == theirs.address();
        let back = if alone {
            endpoint.clone()
        } else {
            theirs.connect(ours.address()).unwrap()
        };
        let region = guarded(
            theirs.context(),
            Memory::User,
            len,
            RegionOptions::default(),
        );
        let stage = Self {
            remote: endpoint.unpack(&region.key()).unwrap(),
            region,
            workers: [ours, theirs],
            endpoints: [endpoint, back],
        };
        stage.finish(stage.remote.start_get(0, vec![0])).0.unwrap();
        stage
    }

    /// Takes `count` turns that get somewhere, and says whether the request has ended.
    pub fn advance<T, B>(&self, request: &mut Request<T, B>, count: usize) -> bool {
        let (mut turns, mut patience) = (0, Patience::new("a turn"));
        for worker in self.workers.into_iter().cycle() {
            if turns == count || request.is_done() {
                break;
            }
            let events = worker.progress();
            patience.turn(events);
            turns += usize::from(events > 0);
        }
        request.is_done()
    }

    pub fn finish<T, B>(&self, mut request: Request<T, B>) -> (ucp::Result<T>, B) {
        drive(&self.workers, "a request", || request.is_done());
        request.wait()
    }

    pub fn flush(&self) {
        let mut flush = self.endpoints[0].start_flush();
        drive(&self.workers, "a flush", || flush.is_done());
        flush.wait().unwrap();
    }

    pub fn assert_no_request_is_left(&self) {
        drive(&self.workers, "the requests to go", || {
            self.workers.iter().all(|worker| worker.census()[2] == 0)
        });
    }
}

/// Calls `case` with ever more turns, until it says that the request had ended by then.
pub fn at_every_stage(subject: &Subject, mut case: impl FnMut(usize, usize) -> bool) {
    for len in subject.sizes().into_iter().skip(1) {
        let mut stages = (0..6).chain((3..40).map(|shift| 1 << shift));
        assert!(stages.any(|turns| case(len, turns)));
    }
}
