-- The oldest holders of some locks. A prepared transaction has no process, so it is found through
-- the lock on its own id.
WITH held AS (SELECT DISTINCT pid, virtualtransaction FROM pg_locks WHERE granted AND {{locks}})
SELECT who FROM (
    SELECT format('process %s (role %s, application "%s", %s, open for %s s)', pid, usename, application_name,
                  coalesce(state, 'state hidden'), coalesce(round(extract(epoch FROM now() - xact_start), 1)::text, '?')),
           xact_start
    FROM held JOIN pg_stat_activity USING (pid)
    UNION ALL
    SELECT format('prepared transaction %L', x.gid), x.prepared
    FROM held JOIN pg_locks own USING (virtualtransaction) JOIN pg_prepared_xacts x ON x.transaction = own.transactionid
    WHERE held.pid IS NULL
) holder(who, since)
ORDER BY since LIMIT 3
