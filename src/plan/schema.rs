//! The JSON Schema of a plan. The sections derive theirs; here are the values that they read by hand.

use super::File;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

pub fn json_schema() -> Value {
    // TOML has no null, and editors know draft 7 best.
    let no_null = |schema: &mut Schema| {
        if let Some(Value::Array(types)) = schema.get_mut("type") {
            types.retain(|name| name != "null");
        }
    };
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(no_null));
    settings.into_generator().into_root_schema_for::<File>().to_value()
}

pub(super) fn words<T>(known: &[(&str, T)]) -> Value {
    json!(known.iter().map(|(word, _)| word).collect::<Vec<_>>())
}

/// For `with`: an integer or text.
#[derive(schemars::JsonSchema)]
#[schemars(untagged, inline)]
#[expect(dead_code, reason = "only its schema is used")]
pub(super) enum Scalar {
    Integer(i64),
    Text(String),
}

pub(super) fn tables(_: &mut SchemaGenerator) -> Schema {
    let object = |properties: Value| {
        let required = Vec::from_iter(properties.as_object().into_iter().flatten().map(|(name, _)| name.clone()));
        json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false })
    };
    let (text, yes) = (json!({ "type": "string" }), json!({ "const": true }));
    let key = json!({ "anyOf": [text, { "type": "array", "items": text, "minItems": 1, "maxItems": 32 }] });
    let home = json!({ "anyOf": [text, object(json!({ "from": text, "to": text }))] });
    let rules = [
        ("The shard key: a column, or a list of them", key.clone()),
        ("A new shard key", object(json!({ "from": key, "to": key }))),
        ("The whole table is on one shard", object(json!({ "home": home }))),
        ("The same rows on every shard", object(json!({ "reference": yes }))),
        ("Created on new shards; its rows stay where they are", object(json!({ "ignore": yes }))),
    ];
    let rules = rules.map(|(description, mut rule)| {
        rule["description"] = json!(description);
        rule
    });
    json_schema!({ "type": "object", "additionalProperties": { "anyOf": rules } })
}
