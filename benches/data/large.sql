-- Values of 100 kB that do not compress.
CREATE TABLE files (tenant_id int NOT NULL, id int NOT NULL, body bytea NOT NULL, PRIMARY KEY (tenant_id, id));
INSERT INTO files
SELECT n % 1000, n, substr(noise, n, 100000)
FROM generate_series(1, :scale / 250) n,
     (SELECT string_agg(sha256(int4send(i)), '') FROM generate_series(1, 3200 + :scale / 8000) i) source(noise);
