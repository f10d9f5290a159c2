-- Scores, in the shape of release_figures.sql. They can arrive at any later time, so they have no rollup.
SELECT 'score:' || name AS figure, service, policy_release, count(*) AS n,
    sum(score) AS a, count(*) AS b, sum(score * score) AS aa, sum(score) AS ab, count(*) AS bb
FROM scores
WHERE $calls
GROUP BY 1, 2, 3
