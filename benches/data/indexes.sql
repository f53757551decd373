CREATE TABLE items AS
SELECT n % 1000 AS tenant_id, n AS id, hashint4(n) AS a, n % 97 AS b, n / 1000 AS c, md5(n::text) AS d, md5('e' || n)::uuid AS e,
       n / 7.0 AS f, date '2026-01-01' + n % 365 AS g, n % 2 = 0 AS h, left(md5('i' || n), 4) AS i
FROM generate_series(1, :scale) n;
ALTER TABLE items ADD PRIMARY KEY (tenant_id, id);
SELECT format('CREATE INDEX ON items (%s)', name) FROM unnest('{a, b, c, d, e, f, g, h, i}'::text[]) name \gexec
