-- The functions of a key, made once for each type of key. The placements are written out in each, as
-- a further call would cost more than they do.

CREATE OR REPLACE FUNCTION reshard.guard(key {{type}}) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    from_owner int;
    to_owner int;
BEGIN
    IF current_setting('reshard.driver', true) = 'on' THEN
        RETURN false;
    END IF;
    from_owner := {{from_owner}};
    to_owner := {{to_owner}};
    IF from_owner = {{me}} AND to_owner = {{me}} THEN
        RETURN false;
    END IF;
    RETURN reshard.admit(from_owner, to_owner);
END $$;

CREATE OR REPLACE FUNCTION reshard.guard(old_key {{type}}, new_key {{type}}) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN current_setting('reshard.driver', true) IS DISTINCT FROM 'on'
        AND (reshard.guard(old_key) OR old_key IS DISTINCT FROM new_key AND reshard.guard(new_key));
END $$;

CREATE OR REPLACE FUNCTION reshard.owner(side text, key {{type}}) RETURNS text LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN ({{names}})[1 + (CASE side WHEN 'from' THEN {{from_owner}} WHEN 'to' THEN {{to_owner}} END)];
END $$;

CREATE OR REPLACE FUNCTION reshard.route(key {{type}}, OUT read_shard text, OUT write_shard text)
LANGUAGE sql STABLE PARALLEL SAFE AS $$
    SELECT reshard.owner(map ->> 'reads', key), reshard.owner(map ->> 'writes', key) FROM reshard.map
$$;

CREATE OR REPLACE FUNCTION reshard.owns(key {{type}}) RETURNS boolean LANGUAGE sql STABLE PARALLEL SAFE AS $$
    SELECT reshard.owner(map ->> 'writes', key) IS NOT DISTINCT FROM {{name}} FROM reshard.map
$$;

CREATE OR REPLACE FUNCTION reshard.enter(key {{type}}) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM reshard.guard(key);
END $$;

GRANT EXECUTE ON FUNCTION reshard.guard({{type}}), reshard.guard({{type}}, {{type}}), reshard.owner(text, {{type}}),
    reshard.route({{type}}), reshard.owns({{type}}), reshard.enter({{type}}), reshard.admit, reshard.carry TO PUBLIC;
