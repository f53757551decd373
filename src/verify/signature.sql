-- Tables, their files, columns and identities; the guards, which get a new xmin if they are so much
-- as disabled and enabled; the publication; the sequences; and the rows that a stream did not find.
WITH watched AS (
    SELECT c.* FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p', 'f', 'S') AND n.nspname !~ '^pg_' AND n.nspname <> 'reshard'
      AND (c.relkind = 'S' OR {{others_ignored}} = coalesce(
          coalesce(pg_partition_root(c.oid), c.oid) = ANY (ARRAY[{{exceptions}}]::regclass[]), false))
), fact AS (
    SELECT ROW(oid, relnamespace, relname, relreplident, relispartition, CASE WHEN relkind <> 'S' THEN relfilenode END)::text FROM watched
    UNION ALL
    SELECT ROW(attrelid, attnum, attname, atttypid, atttypmod, attgenerated)::text
    FROM pg_attribute JOIN watched w ON w.oid = attrelid WHERE attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT ROW(oid, xmin)::text FROM pg_trigger WHERE tgname LIKE 'reshard\_guard\_%'
    UNION ALL
    SELECT ROW(r.oid, p.xmin)::text FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid WHERE p.pubname = {{publication}}
    UNION ALL
    SELECT ROW(source, misses)::text FROM reshard.flow WHERE misses > 0
)
SELECT count(*) || ':' || coalesce(sum(hashtextextended(fact, 0)), 0) FROM fact f(fact)
