//! What is particular to one lane or to listeners, with both ends in one process. A bare socket plays
//! a peer where no honest one would do. The suite `lanes` checks what all lanes have in common.

mod bare;
mod heard;
mod listen;
mod loopback;
mod node;
mod registry;
mod shm;
mod shm_processes;
mod tcp_handshakes;
mod tcp_transfers;
