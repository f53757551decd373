-- What applications call, made once for each list of argument types.

CREATE OR REPLACE FUNCTION reshard.route({{parameters}}, OUT read_shard text, OUT write_shard text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    writes text := (reshard.seen()).writes;
BEGIN
    write_shard := ({{names}})[1 + (CASE writes WHEN 'from' THEN {{from_owner}} ELSE {{to_owner}} END)];
    read_shard := write_shard;
    IF EXISTS (SELECT FROM reshard.sides s WHERE s.reads <> s.writes) THEN
        read_shard := ({{names}})[1 + {{to_owner}}];
    END IF;
END $$;

CREATE OR REPLACE FUNCTION reshard.owns({{parameters}}) RETURNS boolean LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN coalesce(CASE (reshard.seen()).writes WHEN 'from' THEN {{from_owner}} ELSE {{to_owner}} END, {{unlisted}})
        IS NOT DISTINCT FROM {{me}};
END $$;

CREATE OR REPLACE FUNCTION reshard.enter({{parameters}}) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    from_owner int := {{from_guarded}};
    to_owner int := {{to_guarded}};
BEGIN
    PERFORM reshard.admit_row(from_owner, to_owner);
    -- A snapshot from before a switch lacks the last rows that the other owner took.
    IF from_owner <> to_owner AND current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        IF (reshard.seen()).epoch IS DISTINCT FROM pg_sequence_last_value('reshard.gate') >> 3 THEN
            RAISE 'writes are being switched; try again' USING ERRCODE = '40001';
        END IF;
    END IF;
END $$;

GRANT EXECUTE ON FUNCTION reshard.route({{parameters}}), reshard.owns({{parameters}}), reshard.enter({{parameters}}) TO PUBLIC;
