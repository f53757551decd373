//! What `PARTITION BY HASH` computes for one column on a little-endian server: Bob Jenkins's lookup3,
//! seeded and widened to 64 bits in PostgreSQL's own way, which no crate has.

const SEED: [u32; 2] = [0x7a5b_2236, 0x7996_dcfd];
/// What combining a column's hash with those before it adds, when there are none.
pub const COMBINED: u64 = 0x49a0_f4dd_15e5_a8e3;
pub const SQL_SEED: u64 = (SEED[0] as u64) << 32 | SEED[1] as u64;

/// The halves are folded so that equal integers of every width hash alike.
pub fn of_integer(value: i64) -> u64 {
    let high = (value >> 32) as u32;
    of_bytes(&(value as u32 ^ if value < 0 { !high } else { high }).to_le_bytes())
}

pub fn of_bytes(bytes: &[u8]) -> u64 {
    let mut state = [0x9e37_79b9_u32.wrapping_add(bytes.len() as u32).wrapping_add(3_923_095); 3];
    absorb(&mut state, [SEED[0], SEED[1], 0]);
    mix(&mut state);
    let (blocks, rest) = bytes.as_chunks();
    for block in blocks {
        absorb(&mut state, words(block));
        mix(&mut state);
    }
    let mut last = [0; 12];
    last[..rest.len()].copy_from_slice(rest);
    let [a, b, c] = words(&last);
    absorb(&mut state, [a, b, c << 8]);
    for (round, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let before = state[(round + 1) % 3];
        let word = &mut state[(round + 2) % 3];
        *word = (*word ^ before).wrapping_sub(before.rotate_left(bits));
    }
    (u64::from(state[1]) << 32 | u64::from(state[2])).wrapping_add(COMBINED)
}

fn words(block: &[u8; 12]) -> [u32; 3] {
    std::array::from_fn(|index| u32::from_le_bytes(block.as_chunks().0[index]))
}

fn absorb(state: &mut [u32; 3], words: [u32; 3]) {
    *state = std::array::from_fn(|index| state[index].wrapping_add(words[index]));
}

fn mix(state: &mut [u32; 3]) {
    for (round, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
        let [this, next, before] = [round % 3, (round + 1) % 3, (round + 2) % 3];
        state[this] = state[this].wrapping_sub(state[before]) ^ state[before].rotate_left(bits);
        state[before] = state[before].wrapping_add(state[next]);
    }
}
