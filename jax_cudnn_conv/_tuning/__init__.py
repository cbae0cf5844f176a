"""The choice of a plan for each pass: candidates, cost model, search and cache."""
