CREATE TABLE version AS SELECT 0 AS number;

-- A node gets a new id each time it joins. Its leases last as long as its row.
CREATE TABLE nodes (id serial PRIMARY KEY, name text NOT NULL, expires_at timestamptz NOT NULL);
-- `name` is a session's key or a duty. Messages up to `inherited` were there before this holder.
CREATE TABLE leases (name text PRIMARY KEY, node int NOT NULL, epoch bigserial, inherited bigint NOT NULL);
-- What is too large for a notification.
CREATE UNLOGGED TABLE parcels (id bigserial PRIMARY KEY, sent_at timestamptz NOT NULL DEFAULT now(), body bytea NOT NULL);

-- JSON is kept as bytes: jsonb would reorder it, and refuses \u0000.
CREATE TABLE inbox (seq bigserial, run_id text PRIMARY KEY, session_key text NOT NULL, body bytea NOT NULL);
CREATE INDEX ON inbox (session_key, seq);
CREATE TABLE outcomes (
    seq bigserial UNIQUE, run_id text PRIMARY KEY, session_key text NOT NULL, ended_at bigint NOT NULL, body bytea NOT NULL
);
CREATE INDEX ON outcomes (session_key, seq);
CREATE TABLE outbox (seq bigserial, id text PRIMARY KEY, channel text NOT NULL, body bytea NOT NULL);
CREATE TABLE records (kind text, id bytea, body bytea NOT NULL, PRIMARY KEY (kind, id));

-- `store` is the first agent of those that share a sessions folder, and `file` a name in that folder.
CREATE TABLE sessions (
    key text PRIMARY KEY, agent text NOT NULL, store text NOT NULL, file text COLLATE "C" NOT NULL, updated_at bigint NOT NULL,
    is_archived boolean NOT NULL, names bytea NOT NULL, body bytea NOT NULL
);
CREATE INDEX ON sessions (updated_at);
CREATE INDEX ON sessions (store, file);
CREATE INDEX ON sessions (substr(names, 1, 200));
-- `tally` holds the token totals of the first `tallied` bytes.
CREATE TABLE transcripts (
    id bigserial PRIMARY KEY, store text NOT NULL, file text COLLATE "C" NOT NULL, size bigint NOT NULL DEFAULT 0,
    tallied bigint NOT NULL DEFAULT 0, tally bytea, UNIQUE (store, file)
);
CREATE TABLE chunks (transcript bigint, start bigint, data bytea NOT NULL, PRIMARY KEY (transcript, start));
