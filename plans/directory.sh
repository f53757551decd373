#!/bin/sh
# A `switch` hook that writes the moved tenants' shards into the application's own directory:
#
#   CREATE TABLE tenant_shards (tenant_id bigint PRIMARY KEY, shard text NOT NULL)
#
# It fails unless each side pins every tenant that moves, or is one shard. To run it twice does no harm.
# DIRECTORY_URL is its database; `ps` can show that, so keep the password in ~/.pgpass.
set -eu

psql -Xq -v ON_ERROR_STOP=1 -v side="$RESHARD_SIDE" -d "$DIRECTORY_URL" <<'SQL'
\set map `cat "$RESHARD_MAP_FILE"`
INSERT INTO tenant_shards (tenant_id, shard)
SELECT key::bigint, coalesce(spec -> 'pins' ->> key, CASE spec ->> 'scheme' WHEN 'single' THEN spec -> 'shards' ->> 0 END)
FROM CAST(:'map' AS jsonb) map, jsonb_extract_path(map, :'side') spec,
     jsonb_object_keys(coalesce(map #> '{from,pins}', '{}') || coalesce(map #> '{to,pins}', '{}')) key
ON CONFLICT (tenant_id) DO UPDATE SET shard = excluded.shard;
SQL
