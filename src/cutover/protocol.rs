//! The order of a fence. No I/O: `fence.rs` carries it out, and a test checks it in every interleaving.

/// Each is done on every shard before the next begins on any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Act {
    /// Take the gate lock alone. That waits for the writers of moving keys that are in flight, and
    /// holds up those that come later.
    Lock,
    /// Commit a marker, and wait until the shard's targets have everything before it.
    Drain,
    /// Close the gate, on the connection that holds its lock, which proves the lock was never lost.
    Close,
}

pub const FENCE: [Act; 3] = [Act::Lock, Act::Drain, Act::Close];
