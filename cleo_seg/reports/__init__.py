"""What a run shows: report.md, scores.csv and the figures."""
