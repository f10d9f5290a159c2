-- A candidate that a policy in shadow would have dropped. It was sent all the same.
SELECT * FROM _drops WHERE NOT superseded AND shadow
