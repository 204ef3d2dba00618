-- What a planning agent has ordered for a track. Its reasons are among the events.
CREATE TABLE directives (
  track INTEGER PRIMARY KEY REFERENCES tracks,
  priority REAL NOT NULL,
  direction TEXT NOT NULL,
  accepted TEXT NOT NULL,  -- why; empty unless it is
  reopenings INTEGER NOT NULL  -- since the last new best
);
PRAGMA user_version = 2;
