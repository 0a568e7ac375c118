"""The implementation of `turnkeep import`. `pipeline` runs the steps.

A reader (`jsonl_reader` or `spring_reader`) parses the entire file into `staging`, a temporary SQLite database. The
planning steps then modify or remove staged records:

1. `time_inference` dates the turns that have no time.
2. `spring_overlap` and `deduplication` match the records with what the tenant has stored.
3. `erasure_filter` removes the records that an erasure covers.
4. `tombstone_merge` compares the tombstones of the turns that are already stored.
5. `conflicts` reports the records that the stored data cannot accept.
6. `renumbering` updates the references to turns that are stored under another seq.
7. `cost_estimate` estimates the model calls for the rest.

Nothing is written to PostgreSQL until these steps have finished and `writer` runs.
"""
