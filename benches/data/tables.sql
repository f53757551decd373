-- A table of 100 rows, with its sequence, for every 500 of the scale.
SET synchronous_commit = off;
SELECT format('CREATE TABLE t%s (tenant_id int NOT NULL, id bigserial, name text NOT NULL, PRIMARY KEY (tenant_id, id));
               INSERT INTO t%1$s (tenant_id, name) SELECT n, md5(n::text) FROM generate_series(1, 100) n', t)
FROM generate_series(1, :scale / 500) t \gexec
