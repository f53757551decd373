//! Handing cells from full shards to empty ones. A cell is a run of slots, a range of keys, or one key.

/// Of the mean shard. A larger cell is passed over where it does not fit; a smaller one ends a run.
const SMALL: f64 = 0.02;
/// Larger cells are placed first when their shard leaves, while there is still room for them.
const LARGE: f64 = 0.1;

#[derive(Clone, Copy, Debug)]
pub struct Cell {
    pub holder: usize,
    pub bytes: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Gives,
    Takes,
    Both,
    Leaves,
}

struct Levels<'a> {
    cells: &'a mut [Cell],
    roles: &'a [Role],
    loads: Vec<f64>,
    /// Of cells. A shard that stays keeps one, since a range cannot name a shard that has none.
    counts: Vec<usize>,
    mean: f64,
}

/// Evens the shards out as far as their roles allow, in long runs of cells. `fixed` is what else each
/// shard holds. Some shard must take.
pub fn level(cells: &mut [Cell], fixed: &[f64], roles: &[Role]) {
    let (mut loads, mut counts) = (fixed.to_vec(), vec![0; roles.len()]);
    for cell in &*cells {
        loads[cell.holder] += cell.bytes;
        counts[cell.holder] += 1;
    }
    let mean = loads.iter().sum::<f64>() / roles.iter().filter(|&&role| role != Role::Leaves).count() as f64;
    let mut levels = Levels { cells, roles, loads, counts, mean };
    levels.evict(LARGE * mean);
    levels.pour();
    levels.evict(0.0);
    if (0..8 * roles.len()).take_while(|_| levels.relieve()).count() > 0 {
        levels.pour();
    }
}

/// Deals cells out in their order, one run to each shard of `to`: so that the fullest is as empty as it
/// can be, and within that evenly. Each comes with what else it holds, and gets a cell if there are enough.
pub fn deal(cells: &mut [&mut Cell], to: &[(usize, f64)]) {
    let (mut left, mut next) = (cells.iter().map(|cell| cell.bytes).sum::<f64>(), 0);
    let all = left + to.iter().map(|shard| shard.1).sum::<f64>();
    let most = crossing(all * 2.0, |most| earliest_starts(cells, to, most)[0] == 0);
    let starts = earliest_starts(cells, to, most);
    for (place, &(shard, fixed)) in to.iter().enumerate() {
        let room = |level: f64| to[place..].iter().map(|&(_, fixed)| (level - fixed).max(0.0)).sum::<f64>();
        let (level, mut load) = (crossing(all, |level| room(level) >= left), fixed);
        let end = cells.len().saturating_sub(to.len() - place - 1).max(next + 1).min(cells.len());
        let needed = starts[place + 1].max(next + 1);
        let fits = |load: f64, bytes: f64| load + bytes / 2.0 <= level && load + bytes <= most;
        while next < end && (next < needed || fits(load, cells[next].bytes)) {
            (load, left) = (load + cells[next].bytes, left - cells[next].bytes);
            cells[next].holder = shard;
            next += 1;
        }
    }
}

/// Where each run begins if the shards, from the last back, each take cells up to `most`. One more
/// entry marks the end.
fn earliest_starts(cells: &[&mut Cell], to: &[(usize, f64)], most: f64) -> Vec<usize> {
    let mut starts = vec![cells.len(); to.len() + 1];
    for (place, &(_, mut load)) in to.iter().enumerate().rev() {
        let taken = cells[..starts[place + 1]].iter().rev().take_while(|cell| {
            load += cell.bytes;
            load <= most
        });
        starts[place] = starts[place + 1] - taken.count();
    }
    starts
}

/// The lowest level up to `most` that is `enough`.
fn crossing(most: f64, enough: impl Fn(f64) -> bool) -> f64 {
    let halve = |(low, high): (f64, f64), _| match low.midpoint(high) {
        middle if enough(middle) => (low, middle),
        middle => (middle, high),
    };
    (0..50).fold((0.0, most), halve).1
}

impl Levels<'_> {
    fn takers(&self) -> impl Iterator<Item = usize> {
        (0..self.roles.len()).filter(|&shard| matches!(self.roles[shard], Role::Takes | Role::Both))
    }

    fn may_give(&self, shard: usize) -> bool {
        match self.roles[shard] {
            Role::Takes => false,
            Role::Gives | Role::Both => self.counts[shard] > 1,
            Role::Leaves => true,
        }
    }

    fn emptiest(&self) -> usize {
        self.takers().min_by(|&a, &b| self.loads[a].total_cmp(&self.loads[b])).expect("a shard that takes")
    }

    fn hand(&mut self, cell: usize, to: usize) {
        let Cell { holder, bytes } = self.cells[cell];
        self.loads[holder] -= bytes;
        self.loads[to] += bytes;
        self.counts[holder] -= 1;
        self.counts[to] += 1;
        self.cells[cell].holder = to;
    }

    /// Places the cells of this size or more that are on shards that leave, the largest first.
    fn evict(&mut self, least: f64) {
        let stranded = |cell: &Cell| self.roles[cell.holder] == Role::Leaves && cell.bytes >= least;
        let mut cells: Vec<_> = (0..self.cells.len()).filter(|&cell| stranded(&self.cells[cell])).collect();
        cells.sort_by(|&a, &b| self.cells[b].bytes.total_cmp(&self.cells[a].bytes));
        cells.into_iter().for_each(|cell| self.hand(cell, self.emptiest()));
    }

    /// Finds the level at which what lies above it fills the room below, and has each shard give that
    /// from its last cells.
    fn pour(&mut self) {
        let mut movable = vec![Vec::new(); self.roles.len()];
        for (index, cell) in self.cells.iter().enumerate() {
            let role = self.roles[cell.holder];
            if role == Role::Leaves || self.may_give(cell.holder) && cell.bytes > 0.0 && cell.bytes <= self.mean {
                movable[cell.holder].push(index);
            }
        }
        let most: Vec<f64> = movable.iter().map(|cells| cells.iter().map(|&it| self.cells[it].bytes).sum()).collect();
        let surplus = |shard: usize, level: f64| match self.roles[shard] {
            Role::Leaves => most[shard],
            _ => (self.loads[shard] - level).max(0.0).min(most[shard]),
        };
        let level = crossing(self.loads.iter().sum(), |level| {
            let room: f64 = self.takers().map(|shard| (level - self.loads[shard]).max(0.0)).sum();
            room >= (0..most.len()).map(|shard| surplus(shard, level)).sum()
        });
        let floors: Vec<_> = (0..most.len()).map(|shard| self.loads[shard] - surplus(shard, level)).collect();
        let takers: Vec<_> = self.takers().filter(|&shard| self.loads[shard] < level).collect();
        for (giver, mut cells) in movable.into_iter().enumerate() {
            for &taker in &takers {
                let mut passed = Vec::new();
                while let Some(&cell) = cells.last().filter(|_| self.may_give(giver)) {
                    let wanted = (self.loads[giver] - floors[giver]).min(level - self.loads[taker]);
                    let (bytes, leeway) = (self.cells[cell].bytes, SMALL * self.mean / 2.0);
                    if bytes - wanted < leeway.min(bytes / 2.0) {
                        self.hand(cell, taker);
                    } else if bytes <= 2.0 * leeway || wanted <= 0.0 {
                        break;
                    } else {
                        passed.push(cell);
                    }
                    cells.pop();
                }
                cells.extend(passed.into_iter().rev());
            }
        }
    }

    /// Moves the one cell that best narrows the gap between a full shard and the emptiest, if any
    /// narrows it by enough to be worth moving.
    fn relieve(&mut self) -> bool {
        let taker = self.emptiest();
        let gain = |&cell: &usize| {
            let Cell { holder, bytes } = self.cells[cell];
            let gap = self.loads[holder] - self.loads[taker];
            let worth = self.may_give(holder) && gap > 2.0 * SMALL * self.mean && bytes <= 0.8 * gap;
            if worth { bytes * (gap - bytes) } else { 0.0 }
        };
        let best = (0..self.cells.len()).filter(|cell| gain(cell) > 0.0).max_by(|a, b| gain(a).total_cmp(&gain(b)));
        best.map(|cell| self.hand(cell, taker)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn loads(cells: &[Cell], shards: usize) -> Vec<f64> {
        (0..shards).map(|shard| cells.iter().filter(|it| it.holder == shard).map(|it| it.bytes).sum()).collect()
    }

    fn cells(sizes: &[&[u32]]) -> Vec<Cell> {
        let of =
            |(holder, sizes): (usize, &&[u32])| sizes.iter().map(|&it| Cell { holder, bytes: it.into() }).collect();
        sizes.iter().enumerate().flat_map::<Vec<_>, _>(of).collect()
    }

    #[test]
    fn a_giant_stays_alone_and_the_rest_is_shared() {
        let mut cells = cells(&[&[[600].as_slice(), &[1; 100]].concat(), &[1; 300]]);
        level(&mut cells, &[0.0; 3], &[Role::Gives, Role::Gives, Role::Both]);
        assert_eq!(loads(&cells, 3), [600.0, 200.0, 200.0]);
    }

    #[test]
    fn two_giants_are_parted() {
        let mut cells = cells(&[&[450, 450], &[1; 100]]);
        level(&mut cells, &[0.0; 2], &[Role::Both; 2]);
        assert_eq!(loads(&cells, 2), [500.0, 500.0]);
    }

    #[test]
    fn a_run_does_not_add_to_a_giant() {
        let mut cells = cells(&[&[[1; 130].as_slice(), &[140], &[1; 130]].concat()]);
        deal(&mut Vec::from_iter(&mut cells), &[(0, 0.0), (1, 0.0), (2, 0.0), (3, 0.0)]);
        assert!(loads(&cells, 4).iter().all(|load| (1.0..=140.0).contains(load)));
    }

    proptest! {
        #[test]
        fn a_drain_moves_only_that_shard_and_overfills_none(
            sizes in prop::collection::vec((0..5usize, 0..1000u32), 1..300),
        ) {
            let before: Vec<_> = sizes.iter().map(|&(holder, bytes)| Cell { holder, bytes: bytes.into() }).collect();
            let mut after = before.clone();
            level(&mut after, &[0.0; 5], &[Role::Leaves, Role::Takes, Role::Takes, Role::Takes, Role::Takes]);
            prop_assert!(before.iter().zip(&after).all(|(old, new)| (old.holder == 0) == (old.holder != new.holder)));
            let (old, new) = (loads(&before, 5), loads(&after, 5));
            let mean = old.iter().sum::<f64>() / 4.0;
            prop_assert!((1..5).all(|shard| new[shard] <= old[shard].max(mean + 1000.0)));
        }

        #[test]
        fn a_new_shard_gets_its_share_and_no_other_gets_any(sizes in prop::collection::vec(1..100u32, 2000)) {
            let before: Vec<_> =
                sizes.iter().zip(0..).map(|(&it, at)| Cell { holder: at / 500, bytes: it.into() }).collect();
            let mut after = before.clone();
            level(&mut after, &[0.0; 5], &[Role::Gives, Role::Gives, Role::Gives, Role::Gives, Role::Both]);
            prop_assert!(before.iter().zip(&after).all(|(old, new)| [old.holder, 4].contains(&new.holder)));
            let mean = f64::from(sizes.iter().sum::<u32>()) / 5.0;
            prop_assert!(loads(&after, 5).iter().all(|load| (load / mean - 1.0).abs() < 0.02));
        }
    }
}
