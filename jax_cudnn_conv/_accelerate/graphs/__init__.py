"""A traced program as a graph, and the steps that bring its images into one form."""
