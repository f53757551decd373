//! The comments on a plan, and its text and forecast.

use super::{Planner, Proposal};
use crate::advisor::reshape::{self, members};
use crate::advisor::{forecast, share, whole};
use crate::error::{Error, Result};
use crate::pg::sql;
use crate::placement::{Key, Scheme};
use crate::plan::{Draft, Note, Plan};
use crate::text::{printable, size};

/// The largest shard over the mean, past which the plan says so.
const UNEVEN: f64 = 1.2;

impl Planner<'_> {
    pub(super) fn explain(&mut self) {
        let Draft { outset, to, notes, .. } = &mut self.draft;
        let (from, resized) = (&outset.spec, self.roster.add.len() != self.roster.drain.len());
        let about = match (&from.scheme, &to.scheme) {
            (Scheme::Single, Scheme::Slots { .. }) => {
                "Slots can later change hands one by one, so a shard is added, drained or \
                 evened out with the least moving."
            }
            (Scheme::Modulo { .. }, Scheme::Modulo { .. }) if resized => {
                "Under modulo most keys move. With --scheme slots, which keeps the hash, only those move that must."
            }
            (Scheme::Jump { .. }, Scheme::Jump { .. })
                if resized && !from.shards.starts_with(&to.shards) && self.roster.add.is_empty() =>
            {
                "Jump can lose only its last place, so the last shard takes over the vacant one, and its keys move too."
            }
            (_, Scheme::Ring { vnodes: 1, .. }) => "The weights are numbers of points, chosen to even out the bytes.",
            (_, Scheme::Range { hash: None, .. }) => {
                "Keys past the last split all go to the last shard, so keys that grow pile up there."
            }
            _ => "",
        };
        notes.extend((!about.is_empty()).then(|| Note::plain(about)));
        let all: f64 = self.weights.keys.iter().map(|key| key.1).sum();
        if let (None, Some(shard)) = (&from.null_key, &to.null_key) {
            let nulls = share(self.weights.keys.iter().filter(|key| key.0 == Key::Null).map(|key| key.1).sum(), all);
            notes.push(match nulls > 0.0 {
                true => Note::decide(format!(
                    "{:.1}% of the data has a NULL key, and all of that goes to {shard}.",
                    100.0 * nulls
                )),
                false => Note::plain("A key column allows NULL, and without null_key such rows would be refused."),
            });
        }
        let skew = reshape::skew(to, &self.weights);
        if skew > UNEVEN && self.roster.isolate.is_empty() && self.roster.split.is_empty() {
            self.warnings.push(format!("the largest shard will be {skew:.1} times the mean; {}", self.why_uneven()));
        }
    }

    fn why_uneven(&self) -> String {
        let mean = self.weights.loads(&self.draft.to).values().sum::<f64>() / members(&self.draft.to).len() as f64;
        let unpinned = |key: Key| key.text().is_none_or(|text| !self.draft.to.pins.contains_key(&text));
        let giants = self.weights.keys.iter().filter(|&&(key, bytes)| bytes > mean && unpinned(key));
        match giants.max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((key, bytes)) => format!(
                "the key {} alone has {}, and a key is never divided; --isolate gives one a shard of its own",
                key.text().map_or("NULL".to_owned(), |text| printable(&text)),
                size(whole(*bytes))
            ),
            None if self.request.rebalance => "its keys and whole tables are too large to share out".to_owned(),
            None => "add --rebalance to even the shards out in the same move".to_owned(),
        }
    }

    pub(super) fn explain_scatter(&mut self) {
        let Draft { outset, to, scatter, .. } = &mut self.draft;
        if self.request.scatter_queries_filtered {
            outset.settings.insert("scatter_queries".into(), "filtered".into());
        }
        let (old, is_directory) = (outset.spec.names(), to.scheme == Scheme::Directory);
        let stays = is_directory || to.names().iter().any(|shard| old.contains(shard));
        *scatter = (stays && !outset.settings.contains_key("scatter_queries")).then(|| {
            Note::decide(
                "shards that stay in service hold others' rows during the move, which a query that names no key would \
                 count twice. The move is refused until you state scatter_queries = \"filtered\": the application has \
                 no such queries, or adds reshard.owns(key) to them.",
            )
        });
    }

    pub(super) fn finish(mut self) -> Result<Proposal> {
        let Draft { outset, to, notes, .. } = &mut self.draft;
        if outset.spec.matches(to) && self.roster.drain.is_empty() {
            let skew = reshape::skew(to, &self.weights);
            let why = if skew > UNEVEN { format!(", but {}", self.why_uneven()) } else { String::new() };
            return Err(Error::refused(format!(
                "no move would help: the largest shard is {skew:.2} times the mean{why}"
            )));
        }
        if to.names().len() > 1 && self.start.key_types.is_empty() {
            return Err(Error::usage("name the shard key with --key"));
        }
        let named = [outset.spec.names(), to.names()].concat().into_iter().cloned().collect::<Vec<_>>();
        let given = self.request.add.iter().filter(|new| !new.conninfo.is_empty());
        outset.addresses.extend(given.map(|new| (new.name.clone(), new.conninfo.clone())));
        outset.addresses.retain(|shard, _| named.contains(shard));
        let mut variables = outset.hide_addresses();
        for shard in &named {
            if !outset.addresses.contains_key(shard) {
                variables.insert(shard.clone(), outset.use_variable(shard));
            }
        }
        if outset.hide_hooks() {
            notes.push(Note::decide(
                "the last plan's [hooks] may hold a password, so they are left out. Copy them here.",
            ));
        }
        let text = self.draft.text();
        let mut plan = Plan::unexpanded(&text, "the new plan")?;
        let old = self.draft.outset.spec.names();
        let new = plan.topology.all().filter(|&shard| !old.iter().any(|name| *name == plan.topology.name(shard)));
        plan.topology.set_new(&new.collect());

        let forecast = forecast::of_census(&plan, &self.start.shards, &self.start.census);
        let empty = forecast.shards.iter().filter(|it| !it.retired && it.before_bytes == 0);
        let idle: Vec<_> = empty.filter(|it| it.after_bytes == 0).map(|it| &it.shard).collect();
        self.warnings.extend((!idle.is_empty()).then(|| format!("no sampled row goes to {}", sql::list(idle))));
        let Draft { name, table_notes, notes, scatter, .. } = self.draft;
        let of_tables =
            table_notes.into_iter().map(|(name, it)| Note { text: format!("table {name} {}", it.text), ..it });
        let open = scatter.into_iter().chain(of_tables).chain(notes).filter(|note| note.open);
        let decisions = open.map(|note| note.text).collect();
        Ok(Proposal { name, plan: text, forecast, decisions, variables, warnings: self.warnings })
    }
}
