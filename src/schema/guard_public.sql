-- What applications call, made once for each list of key types.

CREATE OR REPLACE FUNCTION reshard.route({{parameters}}, OUT read_shard text, OUT write_shard text)
LANGUAGE sql STABLE PARALLEL SAFE AS $$
    SELECT reshard.owner(map ->> 'reads', {{keys}}), reshard.owner(map ->> 'writes', {{keys}}) FROM reshard.map
$$;

CREATE OR REPLACE FUNCTION reshard.owns({{parameters}}) RETURNS boolean LANGUAGE sql STABLE PARALLEL SAFE AS $$
    SELECT reshard.owner(map ->> 'writes', {{keys}}) IS NOT DISTINCT FROM {{name}} FROM reshard.map
$$;

CREATE OR REPLACE FUNCTION reshard.enter({{parameters}}) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM reshard.guard({{keys}});
END $$;

GRANT EXECUTE ON FUNCTION reshard.route({{parameters}}), reshard.owns({{parameters}}), reshard.enter({{parameters}}) TO PUBLIC;
