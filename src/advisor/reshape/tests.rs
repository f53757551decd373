use super::*;
use crate::placement::Side;
use crate::plan::{Draft, Note, Outset, Plan, TableRule, default_spec};
use proptest::prelude::*;

const SCHEMES: [(&str, Option<&str>); 8] = [
    ("slots", None),
    ("slots", Some("postgres")),
    ("range", None),
    ("range", Some("sha256")),
    ("ring", None),
    ("rendezvous", None),
    ("jump", None),
    ("modulo", None),
];

/// What the parser makes of the plan that is written for a placement.
fn written_and_read(to: &Spec, comment: &str) -> Spec {
    let mut outset = Outset::new(Spec::new(vec!["old".into()], Scheme::Single));
    outset.tables.others = Some(TableRule::Key { from: vec!["k".into()], to: vec!["k".into()] });
    outset.addresses = to.names().into_iter().chain(&outset.spec.shards).map(|it| (it.clone(), "-".into())).collect();
    let (name, heading, notes) = ("test".into(), comment.into(), vec![Note::decide(comment)]);
    let draft = Draft { name, heading, outset, to: to.clone(), table_notes: BTreeMap::new(), notes, scatter: None };
    Plan::unexpanded(&draft.text(), "plan").unwrap().topology.placement(Side::To).spec().clone()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn any_series_of_changes_gives_plans_that_mean_what_was_meant(
        (scheme, hash) in prop::sample::select(&SCHEMES[..]),
        keys in prop::collection::btree_map("[^\0]{0,4}|-?[0-9]{1,3}|[\"'\\\\\n\r#]{1,5}", 0..20_i32, 0..80),
        steps in prop::collection::vec((0..3_usize, 0..2_usize, any::<bool>(), any::<bool>()), 1..4),
    ) {
        let weighed = keys.iter().map(|(text, &size)| (Key::from(text.as_str()), 1.5_f64.powi(size)));
        let weights = Weights { keys: weighed.collect(), ..Weights::default() };
        let mut names = (0..).map(|number| format!("s{number}"));
        let mut shards: Vec<_> = names.by_ref().take(4).collect();
        let fresh = default_spec(scheme, hash, &shards).unwrap();
        let Ok(mut spec) = lay_out(fresh, &shards, &weights) else { return Ok(()) };
        for (adds, drains, rebalance, splits) in steps {
            let (add, drain) = (Vec::from_iter(names.by_ref().take(adds)), Vec::from_iter(shards.drain(..drains)));
            shards.extend(add.clone());
            spec.pins.retain(|_, shard| !drain.contains(shard));
            let Ok(next) = resize(&spec, &Change { add: &add, drain: &drain, rebalance }, &weights) else { break };
            let new = names.next().unwrap();
            spec = match split(&next, &shards[0], &new, &weights) {
                Ok(halved) if splits => {
                    shards.push(new);
                    halved
                }
                _ => next,
            };
            prop_assert_eq!(BTreeSet::from_iter(spec.names()), BTreeSet::from_iter(&shards));
            prop_assert_eq!(&written_and_read(&spec, &keys.keys().cloned().collect::<String>()), &spec);
        }
    }
}
