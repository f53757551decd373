#!/bin/sh
# A `switch` hook that writes the moved tenants' shards into the application's own directory:
#
#   CREATE TABLE tenant_shards (tenant_id bigint PRIMARY KEY, shard text NOT NULL)
#
# DIRECTORY_URL is its database. To run it twice does no harm.
set -eu

psql -Xq -v ON_ERROR_STOP=1 -v side="$RESHARD_SIDE" -d "$DIRECTORY_URL" <<'SQL'
\set map `cat "$RESHARD_MAP_FILE"`
INSERT INTO tenant_shards (tenant_id, shard)
SELECT key::bigint, value FROM jsonb_each_text(:'map'::jsonb -> :'side' -> 'pins')
ON CONFLICT (tenant_id) DO UPDATE SET shard = excluded.shard;
SQL
