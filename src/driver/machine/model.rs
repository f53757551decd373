//! The cut-over in every interleaving: the real state machine and the real order of a fence, between
//! two drivers that crash or freeze at any moment, and two shards that each send to the other.
//!
//! What stands in for the servers: key `k` is on shard `k` under `[from]`, and on the other under `[to]`.

use super::*;
use crate::cutover::protocol::{Act, FENCE};
use stateright::{Checker, Model, Property};

const SHARDS: [usize; 2] = [0, 1];

#[derive(Clone, Copy, Default)]
struct Cutover {
    without_drain: bool,
    without_terms: bool,
    /// No switch begins at this epoch or later, and no driver takes a term past the last.
    last_epoch: i64,
    last_term: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    record: State,
    term: u8,
    seat: Option<usize>,
    drivers: [Option<Driver>; 2],
    shards: [Shard; 2],
    /// By key, the shard that has a write which the key's other home lacks.
    ahead: [Option<usize>; 2],
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Shard {
    term: u8,
    gate: Gate,
    /// The driver whose session holds the gate lock.
    lock: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Driver {
    term: u8,
    state: State,
    /// The shards on which the current task is done.
    done: [bool; 2],
    task: Task,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Task {
    Claim,
    Choose,
    /// By index in [`FENCE`].
    Fence(usize),
    /// After a setback.
    Undo,
    Publish,
    Record(Step, bool),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Start(usize),
    /// The driver's next task, on this shard if it is on any.
    Work(usize, usize),
    SetBack(usize),
    Crash(usize),
    /// The control database gives up on the driver, which may yet wake.
    Unseat,
    /// The shard ends the session that holds its lock, or restarts.
    Unlock(usize),
    Write(usize),
    Stream(usize),
}

impl World {
    /// As `reshard.admit` has it, for a writer that is in flight or comes now.
    fn takes(&self, shard: usize, key: usize) -> bool {
        let Shard { gate, lock, .. } = &self.shards[shard];
        lock.is_none() && gate.mode != Mode::Closed && owner(gate.writes, key) == shard
    }

    fn crash(&mut self, driver: usize) {
        self.drivers[driver] = None;
        self.seat.take_if(|seated| *seated == driver);
        self.shards.iter_mut().for_each(|shard| _ = shard.lock.take_if(|holder| *holder == driver));
    }
}

fn owner(side: Side, key: usize) -> usize {
    key ^ side as usize
}

impl Cutover {
    /// `None` if the driver has to wait. An error ends it, as it ends a shift.
    fn work(&self, world: &mut World, who: usize, at: usize, switching: bool) -> Option<Result<(), ()>> {
        let mut driver = world.drivers[who].clone().filter(|driver| !driver.done[at])?;
        let on_shards = !matches!(driver.task, Task::Choose | Task::Record(..));
        let (shard, seated) = (&mut world.shards[at], world.seat == Some(who));
        if on_shards && shard.term > driver.term && !self.without_terms || !on_shards && !seated {
            return Some(Err(()));
        }
        let then = match driver.task {
            Task::Claim => {
                shard.term = driver.term;
                shard.lock.take_if(|_| !self.without_terms);
                Task::Choose
            }
            Task::Choose => {
                let wish = if driver.state.writes() == Side::From { Wish::SwitchWrites } else { Wish::Rollback };
                let wish = if switching && driver.state.epoch < self.last_epoch { wish } else { Wish::Run };
                let step = next(&driver.state, wish, &[])?;
                driver.state = before(&driver.state, step);
                world.record = driver.state.clone();
                match step {
                    Step::Fence => Task::Fence(0),
                    Step::Publish => Task::Publish,
                    _ => Task::Record(step, true),
                }
            }
            Task::Fence(index) => {
                match FENCE[index] {
                    Act::Lock if shard.lock.replace(who).is_some() => return None,
                    Act::Drain if !self.without_drain && world.ahead.contains(&Some(at)) => return None,
                    Act::Close if shard.lock != Some(who) => return Some(Err(())),
                    Act::Close => shard.gate = Gate::of(&driver.state, Mode::Closed),
                    Act::Lock | Act::Drain => {}
                }
                if index + 1 < FENCE.len() { Task::Fence(index + 1) } else { Task::Record(Step::Fence, true) }
            }
            Task::Undo | Task::Publish => {
                shard.gate = Gate::of(&driver.state, Mode::Open);
                shard.lock.take_if(|holder| *holder == who);
                if driver.task == Task::Undo {
                    Task::Record(Step::Fence, false)
                } else {
                    Task::Record(Step::Publish, true)
                }
            }
            Task::Record(step, done) => {
                driver.state = after(&driver.state, step, if done { Outcome::Done } else { Outcome::Undone });
                world.record = driver.state.clone();
                Task::Choose
            }
        };
        driver.done[at] = true;
        if !on_shards || driver.done == [true; 2] {
            if driver.task == Task::Claim {
                driver.state = notice(
                    &driver.state,
                    &Evidence { gates: SHARDS.map(|shard| world.shards[shard].gate).into(), ..Evidence::default() },
                );
                if !seated {
                    return Some(Err(()));
                }
                world.record = driver.state.clone();
            }
            (driver.task, driver.done) = (then, [false; 2]);
        }
        world.drivers[who] = Some(driver);
        Some(Ok(()))
    }

    fn start(world: &mut World, who: usize) {
        (world.term, world.seat) = (world.term + 1, Some(who));
        world.drivers[who] =
            Some(Driver { term: world.term, state: world.record.clone(), done: [false; 2], task: Task::Claim });
    }

    /// With one driver frozen where it is, a new one alone leaves every key with exactly one owner.
    fn recovers(&self, world: &World) -> bool {
        let mut world = world.clone();
        world.crash(0);
        Self::start(&mut world, 0);
        while SHARDS.into_iter().any(|at| self.work(&mut world, 0, at, false) == Some(Ok(()))) {}
        let open = |shard: &Shard| shard.gate == Gate::of(&world.record, Mode::Open) && shard.lock.is_none();
        world.record.published && world.record.owed == Owed::Nothing && world.shards.iter().all(open)
    }
}

impl Model for Cutover {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let record =
            State { stage: Stage::Verified, armed: true, verified_at: Some(Timestamp::UNIX_EPOCH), ..State::new(1) };
        let shards = SHARDS.map(|_| Shard { term: 0, gate: Gate::of(&record, Mode::Open), lock: None });
        vec![World { record, term: 0, seat: None, drivers: [None, None], shards, ahead: [None; 2] }]
    }

    fn actions(&self, _: &World, actions: &mut Vec<Action>) {
        use Action::*;
        actions.extend(
            [0, 1]
                .into_iter()
                .flat_map(|n| [Start(n), Work(n, 0), Work(n, 1), SetBack(n), Crash(n), Unlock(n), Write(n), Stream(n)]),
        );
        actions.push(Unseat);
    }

    fn next_state(&self, last: &World, action: Action) -> Option<World> {
        let mut world = last.clone();
        match action {
            Action::Start(who)
                if world.seat.is_none() && world.drivers[who].is_none() && world.term < self.last_term =>
            {
                Self::start(&mut world, who)
            }
            Action::Start(_) => return None,
            Action::Work(who, at) => self.work(&mut world, who, at, true)?.unwrap_or_else(|()| world.crash(who)),
            Action::SetBack(who) => {
                let fencing =
                    |driver: &&mut Driver| matches!(driver.task, Task::Fence(_) | Task::Record(Step::Fence, true));
                let driver = world.drivers[who].as_mut().filter(fencing)?;
                (driver.task, driver.done) = (Task::Undo, [false; 2]);
            }
            Action::Crash(who) => world.crash(who),
            Action::Unseat => world.seat = None,
            Action::Unlock(shard) => world.shards[shard].lock = None,
            Action::Write(key) => world.ahead[key] = Some(SHARDS.into_iter().find(|&shard| world.takes(shard, key))?),
            // The stream sends only from the side that owns writes.
            Action::Stream(key) => _ = world.ahead[key].take_if(|shard| *shard == owner(last.record.writes(), key))?,
        }
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always("one owner", |_, world| {
                SHARDS.iter().all(|&key| !(world.takes(0, key) && world.takes(1, key)))
            }),
            Property::<Self>::always("no lost write", |_, world| {
                SHARDS
                    .iter()
                    .all(|&key| world.ahead[key].is_none_or(|shard| shard == owner(world.record.writes(), key)))
            }),
            Property::<Self>::always("recoverable", |model, world| model.recovers(world)),
            Property::<Self>::sometimes("switched, rolled back and switched again", |_, world| {
                world.shards.iter().all(|shard| shard.gate == Gate { epoch: 6, writes: Side::To, mode: Mode::Open })
            }),
        ]
    }
}

const REAL: Cutover = Cutover { without_drain: false, without_terms: false, last_epoch: 6, last_term: 3 };

#[test]
fn a_key_never_has_two_owners_and_a_switch_can_always_be_recovered() {
    let checked = REAL.checker().spawn_bfs().join();
    println!("{} states", checked.unique_state_count());
    checked.assert_properties();
}

#[test]
fn the_model_notices_a_missing_drain_or_term_check() {
    let found = |model: Cutover| model.checker().spawn_bfs().join().discoveries();
    assert!(found(Cutover { without_drain: true, last_term: 1, ..REAL }).contains_key("no lost write"));
    assert!(found(Cutover { without_terms: true, last_term: 2, last_epoch: 3, ..REAL }).contains_key("one owner"));
}
