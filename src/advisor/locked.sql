SELECT format('table %s is locked by process %s', relation::regclass, pid) FROM pg_locks
WHERE mode = 'AccessExclusiveLock' AND locktype = 'relation'
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
ORDER BY relation LIMIT 1
