-- Version 1. The files named upgrade_to_*.sql lead on from it.
CREATE TABLE run (
  id TEXT NOT NULL,
  config TEXT NOT NULL DEFAULT '',
  config_file TEXT NOT NULL DEFAULT '',
  hardware TEXT NOT NULL DEFAULT '',  -- the one device whose times count
  attempts INTEGER NOT NULL DEFAULT 0,
  seconds REAL NOT NULL DEFAULT 0,
  tokens INTEGER NOT NULL DEFAULT 0,
  max_attempts INTEGER,
  max_seconds REAL,
  max_tokens INTEGER,
  near_bound REAL,
  patience INTEGER,
  min_gain REAL,
  min_attempts INTEGER,
  max_pending INTEGER
);

CREATE TABLE teams (name TEXT PRIMARY KEY);

-- A problem whose files change gets a new row, so that its old times are kept but never compared.
CREATE TABLE problems (
  id INTEGER PRIMARY KEY,
  name TEXT NOT NULL,
  digest TEXT NOT NULL,
  subset TEXT NOT NULL,
  directory TEXT NOT NULL,
  workloads TEXT NOT NULL,  -- one uuid a line
  present INTEGER NOT NULL DEFAULT 1,
  UNIQUE (name, digest)
);

-- One problem in one language.
CREATE TABLE tracks (
  id INTEGER PRIMARY KEY,
  problem INTEGER NOT NULL REFERENCES problems,
  language TEXT NOT NULL,  -- empty for any
  wanted INTEGER NOT NULL DEFAULT 1,
  state TEXT NOT NULL DEFAULT 'open',
  reason TEXT NOT NULL DEFAULT '',
  attempts INTEGER NOT NULL DEFAULT 0,
  best INTEGER NOT NULL DEFAULT 0,
  latency_ms REAL NOT NULL DEFAULT 0,
  efficiency REAL NOT NULL DEFAULT 0,
  UNIQUE (problem, language)
);

CREATE TABLE efforts (
  track INTEGER NOT NULL REFERENCES tracks,
  team TEXT NOT NULL,
  judged INTEGER NOT NULL DEFAULT 0,
  pending INTEGER NOT NULL DEFAULT 0,
  since_gain INTEGER NOT NULL DEFAULT 0,
  recent_gain REAL NOT NULL DEFAULT 0,
  declined TEXT NOT NULL DEFAULT '',
  PRIMARY KEY (track, team)
) WITHOUT ROWID;

-- Each worker and its present turn.
CREATE TABLE workers (
  name TEXT PRIMARY KEY,
  team TEXT NOT NULL,
  track INTEGER NOT NULL DEFAULT 0,
  decision INTEGER NOT NULL DEFAULT 0 REFERENCES events,
  allowance INTEGER NOT NULL DEFAULT 0,
  used INTEGER NOT NULL DEFAULT 0,
  expires INTEGER NOT NULL DEFAULT 0,  -- Unix time
  attempts INTEGER NOT NULL DEFAULT 0,
  tokens INTEGER NOT NULL DEFAULT 0,
  fault TEXT NOT NULL DEFAULT ''
);
CREATE INDEX workers_by_track ON workers (track, expires);

CREATE TABLE attempts (
  id INTEGER PRIMARY KEY,
  track INTEGER NOT NULL REFERENCES tracks,
  worker TEXT NOT NULL,
  team TEXT NOT NULL,
  digest TEXT NOT NULL,
  language TEXT NOT NULL,
  note TEXT NOT NULL,
  family TEXT NOT NULL,  -- of kernels that differ only in their tunable values
  point TEXT NOT NULL,   -- those values
  stage TEXT NOT NULL DEFAULT 'queued',
  round INTEGER NOT NULL DEFAULT 1,
  tries INTEGER NOT NULL DEFAULT 0,
  status TEXT NOT NULL DEFAULT '',
  reason TEXT NOT NULL DEFAULT '',
  latency_ms REAL NOT NULL DEFAULT 0,
  speedup REAL NOT NULL DEFAULT 0,
  sol_score REAL NOT NULL DEFAULT 0
);
CREATE INDEX attempts_by_track ON attempts (track, digest);
CREATE INDEX attempts_by_stage ON attempts (stage, track);

CREATE TABLE sources (attempt INTEGER PRIMARY KEY REFERENCES attempts, solution TEXT NOT NULL);

CREATE TABLE verdicts (
  id INTEGER PRIMARY KEY,
  attempt INTEGER NOT NULL REFERENCES attempts,
  round INTEGER NOT NULL,
  tries INTEGER NOT NULL,
  hardware TEXT NOT NULL,
  traces TEXT NOT NULL,
  UNIQUE (attempt, round, tries)
);

-- Attempts with news that their worker has not been told.
CREATE TABLE inbox (worker TEXT NOT NULL, attempt INTEGER NOT NULL, PRIMARY KEY (worker, attempt)) WITHOUT ROWID;

-- Every decision and result, with its reason.
CREATE TABLE events (
  id INTEGER PRIMARY KEY,
  seconds REAL NOT NULL,
  kind TEXT NOT NULL,
  track INTEGER NOT NULL,
  worker TEXT NOT NULL,
  reason TEXT NOT NULL
);
CREATE INDEX events_by_track ON events (track);
