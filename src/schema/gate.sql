WITH new AS (
    UPDATE reshard.shard SET epoch = {{epoch}}, reads = '{{reads}}', writes = '{{writes}}', locations = {{locations}}
    WHERE epoch IS DISTINCT FROM {{epoch}} RETURNING 1
)
SELECT pg_notify('reshard', '{{epoch}}'), CASE WHEN '{{reads}}' = '{{writes}}' THEN setval('reshard.lease', 1) END FROM new;
{{open}}
