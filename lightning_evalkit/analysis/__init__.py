"""What is made of merged states beyond the metrics: the report, intervals, thresholds, findings and comparisons."""
