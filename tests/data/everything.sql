-- One of each kind of object that an application's schema has.
CREATE ROLE app_owner;
CREATE ROLE app_reader;
CREATE SCHEMA shop AUTHORIZATION app_owner;
CREATE EXTENSION citext;
CREATE EXTENSION pg_trgm SCHEMA shop;
CREATE TYPE shop.state AS ENUM ('new', 'paid');
CREATE TYPE shop.span AS RANGE (subtype = float8);
CREATE TYPE shop.place AS (city text, zip int);
CREATE DOMAIN shop.amount AS numeric(8, 2) NOT NULL DEFAULT 0 CHECK (VALUE >= 0);
CREATE COLLATION shop.bytes (locale = 'C');
CREATE TABLE shop.item (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    mail citext UNIQUE,
    name text COLLATE shop.bytes,
    state shop.state,
    price shop.amount,
    weight shop.span,
    origin shop.place,
    parent bigint REFERENCES shop.item DEFERRABLE
) WITH (fillfactor = 80);
ALTER TABLE shop.item OWNER TO app_owner, ALTER name SET STATISTICS 500, CLUSTER ON item_pkey;
INSERT INTO shop.item (mail, name, state, price, weight, origin)
SELECT n || '@Example.com', 'item ' || n, 'new', n, '[1,2)', ('Oslo', n)::shop.place FROM generate_series(1, 100) n;
CREATE INDEX item_name ON shop.item USING gin (name shop.gin_trgm_ops);
CREATE STATISTICS shop.item_stats ON state, price FROM shop.item;
CREATE FUNCTION shop.touch() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = shop AS $$
BEGIN
--
-- A comment; with a semicolon.
--
    RETURN NEW;
END $$;
CREATE TRIGGER touch BEFORE UPDATE ON shop.item FOR EACH ROW EXECUTE FUNCTION shop.touch();
CREATE FUNCTION shop.total() RETURNS numeric LANGUAGE sql BEGIN ATOMIC SELECT sum(price) FROM shop.item; END;
CREATE PROCEDURE shop.nothing() LANGUAGE sql AS 'SELECT 1';
CREATE AGGREGATE shop.glue (text) (sfunc = textcat, stype = text);
CREATE OPERATOR shop.=== (leftarg = int, rightarg = int, function = int4eq);
CREATE VIEW shop.names WITH (security_barrier) AS SELECT id, name FROM shop.item GROUP BY id;
CREATE RULE keep AS ON DELETE TO shop.names DO INSTEAD NOTHING;
ALTER TABLE shop.item ENABLE ROW LEVEL SECURITY;
CREATE POLICY paid ON shop.item TO app_reader USING (state = 'paid');
GRANT USAGE ON SCHEMA shop TO app_reader;
GRANT SELECT (id, name) ON shop.item TO app_reader;
REVOKE EXECUTE ON FUNCTION shop.total FROM PUBLIC;
ALTER DEFAULT PRIVILEGES FOR ROLE app_owner IN SCHEMA shop GRANT SELECT ON TABLES TO app_reader;
COMMENT ON TABLE shop.item IS 'It''s for sale';
COMMENT ON COLUMN shop.item.name IS E'two\nlines';
COMMENT ON INDEX shop.item_name IS 'for search';
COMMENT ON CONSTRAINT item_parent_fkey ON shop.item IS 'a tree';
