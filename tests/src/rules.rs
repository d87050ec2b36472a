//! What ucp's safe API must not let compile. A stable compiler does not check a case's error code,
//! so each has a twin that differs in one place and must compile.

macro_rules! rules {
    ($($name:ident, $code:ident: $before:literal [$good:literal, $bad:literal] $after:literal;)+) => {$(
        #[doc = rules!(@case "no_run", $before, $good, $after)]
        #[doc = rules!(@case concat!("compile_fail,", stringify!($code)), $before, $bad, $after)]
        mod $name {}
    )+};
    (@case $kind:expr, $($text:literal),+) => {
        concat!(
            "```", $kind, "\n",
            "fn case(worker: ucp::Worker, remote: ucp::RemoteRegion, region: ucp::Region) {\n",
            $($text,)+
            "\n}\n```"
        )
    };
}

rules! {
    a_region_is_not_a_slice, E0308:
        "let _: &[u8] = &region" [".to_vec()", ""] ";";
    raw_memory_is_registered_only_unsafely, E0133:
        "" ["unsafe", ""] "{ worker.context().register_raw(region.as_ptr(), 1, Default::default()) };";
    a_registered_vector_is_out_of_reach, E0382:
        "let mut bytes = vec![0]; worker.context().register(bytes" [".clone()", ""] "); bytes[0] = 1;";
    a_request_cannot_borrow_its_buffer, E0597:
        "let data = vec![0]; std::mem::forget(remote.start_put(0, " ["data", "&data[..]"] "));";
    a_buffer_comes_back_only_with_the_result, E0382:
        "let into = vec![0]; let get = remote.start_get(0, into); drop(" ["get.wait().1", "into"] ");";
    a_destination_is_not_read_inside_its_scope, E0503:
        "let (mut into, other) = ([0], [0]);
        worker.scope(|scope| { scope.get(&remote, 0, &mut into)?; Ok(" ["other", "into"] "[0]) });";
    two_operations_do_not_share_a_destination, E0499:
        "let (mut first, mut second) = ([0], [0]);
        worker.scope(|scope| { scope.get(&remote, 0, &mut first)?; scope.get(&remote, 0, &mut " ["second", "first"] ") });";
    a_ticket_does_not_leave_its_scope, E0521:
        "let (mut into, mut kept) = ([0], None);
        worker.scope(|scope| { kept = Some(scope.recv(1, &mut into)?" [".wait()", ""] "); Ok(()) });";
    a_messages_data_does_not_leave_its_handler, E0521:
        "let mut kept = Vec::new();
        worker.on_message(1, move |message| kept.push(message." ["take_data", "data"] "()));";
    a_handler_borrows_nothing, E0373:
        "let mut count = 0; worker.on_message(1, " ["move", ""] " |_| count += 1);";
    what_a_local_worker_made_stays_on_its_thread, E0277:
        "std::thread::spawn(move || drop(" ["region", "remote"] "));";
    a_local_request_stays_on_its_thread, E0277:
        "let receive = worker" [".context().shared_worker().unwrap()", ""] ".start_recv(1, vec![0]);
        std::thread::spawn(move || drop(receive));";
    atomics_have_32_or_64_bits, E0277:
        "remote.fetch(0, ucp::AtomicOp::Add, " ["1u32", "1u16"] ");";
}
