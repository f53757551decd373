SELECT to_jsonb(m) || jsonb_build_object(
    'seconds_since_driver', extract(epoch FROM clock_timestamp() - driver_seen_at),
    'driver_alive', EXISTS (
        SELECT FROM pg_locks
        WHERE locktype = 'advisory' AND granted AND classid = $2::int::oid AND objid = hashtext(name)::oid
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database())))
FROM reshard.move m WHERE name = $1
