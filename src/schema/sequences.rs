//! Keeping ids unique across shards: disjoint strides before the copy, and a catch-up at each switch.

use crate::catalog::{self, Sequence, Stride};
use crate::error::Result;
use crate::fleet::{Move, each};
use crate::pg::sql;
use crate::placement::{ShardId, Side};
use std::collections::BTreeSet;

/// Past this many values, a restart is cheaper than drawing them.
const MOST_DRAWN: i64 = 100_000;

/// A stride with a residue for each shard. `next` has the next value of each shard that is in service.
///
/// Each of those keeps to the values that it could issue before, so shards that were disjoint stay so
/// at every moment while they are altered one by one. Residues are as far apart as the sources' are
/// now, so an application that takes each value as a block of `increment` ids keeps working.
pub fn stride(increment: i64, next: &[Option<i128>]) -> Option<Stride> {
    let step = i128::from(increment).abs();
    let first = next.iter().flatten().next()?;
    let gcd = |mut a: i128, mut b: i128| {
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a.abs()
    };
    let spacing = next.iter().flatten().fold(step, |spacing, value| gcd(spacing, value - first));
    (1..=next.len() as i128).find_map(|factor| {
        let length = step * factor;
        let mut taken = BTreeSet::new();
        let mut free = |from: i128, by: i128| {
            (0..length / by).map(|k| (from + k * by).rem_euclid(length)).find(|&r| taken.insert(r))
        };
        let mut residues: Vec<_> = next.iter().map(|next| next.map(|next| free(next, step))).collect();
        let residues =
            residues.iter_mut().map(|residue| residue.unwrap_or_else(|| free(*first, spacing)).map(|r| r as i64));
        let residues = residues.collect::<Option<_>>()?;
        Some(Stride { increment: (length * i128::from(increment.signum())).try_into().ok()?, residues })
    })
}

/// For each sequence, the furthest of the next values on the shards of a side.
pub async fn furthest(mv: &Move, side: Side) -> Result<Vec<i128>> {
    let sequences = &mv.layout.sequences;
    if sequences.is_empty() {
        return Ok(Vec::new());
    }
    let read =
        |&shard: &ShardId| catalog::next_values(mv.session(shard), sequences.iter().map(|sequence| &sequence.name));
    let values = each(mv.topology().placement(side).shards(), read).await?;
    let furthest = |(i, sequence): (usize, &Sequence)| {
        values.iter().map(|values| values[i]).max_by_key(|value| value * i128::from(sequence.increment.signum()))
    };
    Ok(sequences.iter().enumerate().filter_map(furthest).collect())
}

/// Sets every shard's sequences on their way. Doing it again only skips some values.
pub async fn separate(mv: &Move) -> Result<()> {
    let furthest = furthest(mv, Side::From).await?;
    let on_shard = async |shard| {
        mv.run(shard, include_str!("sequences.sql")).await?;
        for (sequence, &at_least) in mv.layout.sequences.iter().zip(&furthest) {
            if sequence.stride.is_some() || !mv.topology().serves(Side::From, shard) {
                restart(mv, shard, sequence, at_least).await?;
            }
        }
        Ok(())
    };
    each(mv.topology().all(), on_shard).await.map(drop)
}

async fn restart(mv: &Move, shard: ShardId, sequence: &Sequence, at_least: i128) -> Result<()> {
    let name = sql::table(&sequence.name);
    let (increment, residue) = match &sequence.stride {
        Some(stride) => (stride.increment, stride.residues[shard.0].to_string()),
        None => (sequence.increment, "NULL".to_owned()),
    };
    mv.alter(
        shard,
        &name,
        &format!("SELECT reshard.restart_sequence({}, {increment}, {residue}, {at_least})", sql::literal(&name)),
    )
    .await
}

/// The query that takes a shard's sequences past `furthest`, and gives for each whether it did.
pub fn advance(mv: &Move, furthest: &[i128]) -> String {
    let names = sql::list(mv.layout.sequences.iter().map(|sequence| sql::literal(&sql::table(&sequence.name))));
    let values = sql::list(furthest.iter().map(i128::to_string));
    format!(
        "SELECT reshard.advance_sequence(s, v, {MOST_DRAWN}) FROM unnest(ARRAY[{names}]::regclass[], ARRAY[{values}]::numeric[]) u(s, v)"
    )
}

/// Takes the shards of a side past the other side's values, which leaves little to do in the pause.
pub async fn catch_up(mv: &Move, side: Side) -> Result<()> {
    if mv.layout.sequences.is_empty() {
        return Ok(());
    }
    let furthest = furthest(mv, side.other()).await?;
    let on_shard = async |&shard: &ShardId| {
        let done = mv.session(shard).texts(&mv.work(&advance(mv, &furthest))).await?;
        for ((sequence, &at_least), done) in mv.layout.sequences.iter().zip(&furthest).zip(&done[1..]) {
            if done.as_deref() != Some("t") {
                restart(mv, shard, sequence, at_least).await?;
            }
        }
        Ok(())
    };
    each(mv.topology().placement(side).shards(), on_shard).await.map(drop)
}

/// Gives back the increments from before the move.
pub async fn restore(mv: &Move, shard: ShardId) -> Result<()> {
    for sequence in mv.layout.sequences.iter().filter(|sequence| sequence.stride.is_some()) {
        let name = sql::table(&sequence.name);
        mv.alter(shard, &name, &format!("ALTER SEQUENCE IF EXISTS {name} INCREMENT BY {}", sequence.increment)).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(increment: i64, next: &[Option<i128>]) -> (i64, Vec<i64>) {
        let stride = stride(increment, next).unwrap();
        (stride.increment, stride.residues)
    }

    #[test]
    fn each_shard_gets_its_own_residue() {
        assert_eq!(found(1, &[Some(501), None, None]), (3, vec![0, 1, 2]));
        assert_eq!(found(1, &[Some(8), Some(8), None]), (3, vec![2, 0, 1]));
        assert_eq!(found(-1, &[Some(-5), None]), (-2, vec![1, 0]));
    }

    #[test]
    fn interleaved_sources_keep_their_values() {
        assert_eq!(found(2, &[Some(11), Some(20), None]), (4, vec![3, 0, 1]));
        assert_eq!(found(4, &[Some(3), Some(4), Some(5), None]), (4, vec![3, 0, 1, 2]));
    }

    #[test]
    fn blocks_of_ids_do_not_overlap() {
        assert_eq!(found(50, &[Some(101), None, None]), (150, vec![101, 1, 51]));
        assert_eq!(found(100, &[Some(1), Some(51), None]), (200, vec![1, 51, 101]));
    }
}
