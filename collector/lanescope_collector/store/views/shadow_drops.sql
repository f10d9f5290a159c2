-- One row for each candidate that a policy in shadow mode would have dropped. The candidate was still sent.
SELECT * FROM _drops WHERE NOT superseded AND shadow
