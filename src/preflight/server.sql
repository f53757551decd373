-- What a move needs to know of a server and its database, beyond the tables.
WITH extension_member AS (SELECT classid, objid FROM pg_depend WHERE deptype = 'e')
SELECT json_build_object(
    'database', current_database(),
    'role', current_user,
    'encoding', current_setting('server_encoding'),
    'collation', (SELECT concat_ws(' ', datcollate, to_jsonb(d) ->> 'daticulocale', to_jsonb(d) ->> 'datlocale') FROM pg_database d WHERE datname = current_database()),
    'standby', pg_is_in_recovery(),
    'wal_level', current_setting('wal_level'),
    'free_slots', current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
    'free_senders', current_setting('max_wal_senders')::int
        - (SELECT count(*) FROM pg_stat_replication WHERE application_name NOT LIKE 'reshard check%'),
    'free_connections', current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
        - (SELECT count(*) FROM pg_stat_activity WHERE datid IS NOT NULL AND application_name !~ '^reshard (check|control|steering)'),
    'may_create', has_database_privilege(current_database(), 'CREATE') AND has_database_privilege(current_database(), 'TEMPORARY'),
    'superuser', current_setting('is_superuser') = 'on',
    'closed_schemas', ARRAY(SELECT nspname FROM pg_namespace WHERE NOT (has_schema_privilege(oid, 'CREATE') AND has_schema_privilege(oid, 'USAGE'))),
    'member_of', ARRAY(SELECT rolname FROM pg_roles WHERE pg_has_role(oid, 'USAGE')),
    'bypasses_row_security', (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user),
    'large_objects', EXISTS (SELECT FROM pg_largeobject_metadata),
    'roles', ARRAY(SELECT rolname FROM pg_roles),
    -- Each with whether it owns anything.
    'roles_in_use', ARRAY(SELECT json_build_array(pg_get_userbyid(role), bool_or(owns)) FROM (
        SELECT refobjid, deptype = 'o' FROM pg_shdepend d
        WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database()) AND refclassid = 'pg_authid'::regclass
          AND classid NOT IN ('pg_extension'::regclass, 'pg_publication'::regclass, 'pg_subscription'::regclass, 'pg_largeobject'::regclass)
          AND (classid, objid) NOT IN (TABLE extension_member)
          AND CASE WHEN classid = 'pg_namespace'::regclass THEN objid::regnamespace::text !~ '^(reshard$|pg_)'
                   ELSE coalesce((pg_identify_object(classid, objid, 0)).schema, '') !~ '^(reshard$|pg_)' END
        -- The server records no dependency on the role that initdb made.
        UNION SELECT relowner, true FROM pg_class
        WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'S') AND relnamespace::regnamespace::text !~ '^(reshard$|pg_)'
          AND ('pg_class'::regclass::oid, oid) NOT IN (TABLE extension_member)
    ) used(role, owns) GROUP BY role),
    'extensions', ARRAY(SELECT extname FROM pg_extension WHERE extname <> 'plpgsql'),
    'any_standby', current_setting('synchronous_standby_names') LIKE '%*%',
    'bounds_slots', current_setting('max_slot_wal_keep_size') <> '-1',
    'hides_replicas', EXISTS (SELECT FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid) WHERE a.datid IS NULL AND r.state IS NULL))
